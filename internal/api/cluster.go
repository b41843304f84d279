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

// AnnotationGPU is on each GPUFailed, GPUDegraded and GPURecovered Event. It holds a
// GPUChange as JSON.
const AnnotationGPU = "gpuwitness.io/gpu"

// A GPUChange is a change in a GPU's health. Its names and values are those of an Incident.
type GPUChange struct {
	GPU      string `json:"gpu"` // the UUID, or else the PCI address
	GPUIndex *int   `json:"gpuIndex,omitempty"`
	PCI      string `json:"pci,omitempty"`
	State    string `json:"state"`
	Was      string `json:"was"`
	Action   string `json:"action"`
	// Problems are the codes of the GPU's problems. A fault, such as an Xid, has none.
	Problems []string `json:"problems,omitempty"`
	// Reasons and Advice are for people: why it is in this state, and what to do.
	Reasons []string `json:"reasons,omitempty"`
	Advice  string   `json:"advice,omitempty"`
}

// ReasonProbeSilent is the Event of a container whose probe is set up, and never
// reaches the agent.
const ReasonProbeSilent = "GPUProbeSilent"
