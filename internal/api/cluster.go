package api

// The types of conditions. For each, True is bad.
const (
	NodeGPUProblem    = "GPUProblem"
	NodePluginProblem = "GPUDevicePluginProblem"
	PodGPUFault       = "gpuwitness.io/GPUFault"
)
