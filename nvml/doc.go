// Package nvml reports what the silicon says: the driver's kernel messages, its
// files under /proc, and its libraries, which run in child processes.
//
// It serves package agent, and its sources speak in that package's internal types.
package nvml
