// Package nvml reads the GPUs through the driver's files under /proc, and through
// NVML and DCGM, which run in child processes.
//
// It serves package agent, and its sources report that package's internal types.
package nvml
