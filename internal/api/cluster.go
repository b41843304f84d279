package api

// The types of conditions. For each, True is bad.
const (
	NodeGPUProblem    = "GPUProblem"
	NodePluginProblem = "GPUDevicePluginProblem"
	PodGPUFault       = "gpuwitness.io/GPUFault"
)

// What remedies write and read.
const (
	TaintGPUFailed    = "gpuwitness.io/gpu-failed"
	AnnotationOnFault = "gpuwitness.io/on-fault"
	OnFaultEvict      = "evict"
	OnFaultIgnore     = "ignore"
)

// The reasons of the remedies' Events.
const (
	ReasonTainted       = "GPUNodeTainted"
	ReasonUntainted     = "GPUNodeUntainted"
	ReasonEvicted       = "GPUPodEvicted"
	ReasonRemedyRefused = "GPURemedyRefused"
	ReasonRemedyDryRun  = "GPURemedyDryRun"
)
