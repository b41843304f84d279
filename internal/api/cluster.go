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

// AnnotationIncident is on each GPUXidError and GPUSXidError Event. It holds the
// Incident as JSON, without its lines. On a Pod or a workload, it has the one
// container that the Event is about, and the cause of that container's part.
const AnnotationIncident = "gpuwitness.io/incident"

// ReasonProbeSilent is the Event of a container whose probe is set up, and never
// reaches the agent.
const ReasonProbeSilent = "GPUProbeSilent"
