package api

import (
	"regexp"
	"slices"
	"strings"
)

// The reasons of Events.
const (
	ReasonXid       = "GPUXidError"
	ReasonSXid      = "GPUSXidError"
	ReasonFailed    = "GPUFailed"
	ReasonDegraded  = "GPUDegraded"
	ReasonRecovered = "GPURecovered"
	ReasonBlind     = "GPUMonitoringBlind"
	ReasonDrill     = "GPUDrill"
	ReasonJournal   = "GPUJournalProblem"

	ReasonPluginDown      = "GPUDevicePluginDown"
	ReasonPluginRecovered = "GPUDevicePluginRecovered"
	ReasonStillOffered    = "GPUStillOffered"
	ReasonWithheld        = "GPUWithheld"

	ReasonNetworkDown      = "GPUNetworkDown"
	ReasonNetworkDegraded  = "GPUNetworkDegraded"
	ReasonNetworkRecovered = "GPUNetworkRecovered"

	ReasonRestarted      = "GPUContainerRestarted"
	ReasonRestartFailed  = "GPURestartFailed"
	ReasonRestartLimited = "GPURestartLimited"
	ReasonJobPodFailed   = "GPUJobPodFailed"
	ReasonSettingInvalid = "GPUSettingInvalid"

	ReasonTainted       = "GPUNodeTainted"
	ReasonUntainted     = "GPUNodeUntainted"
	ReasonEvicted       = "GPUPodEvicted"
	ReasonRemedyRefused = "GPURemedyRefused"
	ReasonRemedyDryRun  = "GPURemedyDryRun"

	// The controller writes these on the node.
	ReasonRepair       = "GPURepair" // a step has begun
	ReasonRepairStuck  = "GPURepairStuck"
	ReasonRepairDryRun = "GPURepairDryRun"

	ReasonProbeSilent   = "GPUProbeSilent"   // a container's probe is set up, and never reaches the agent
	ReasonClaimUnlisted = "GPUClaimUnlisted" // the kubelet does not list a pod's GPU from DRA, so the agent cannot protect it
)

// The types of conditions. For each, True is bad.
const (
	NodeGPUProblem     = "GPUProblem"
	NodePluginProblem  = "GPUDevicePluginProblem"
	NodeGPUDegraded    = "GPUDegraded"
	NodeNetworkProblem = "GPUNetworkProblem"
	// The controller asks a node repairer for these.
	NodeRebootRequired      = "GPURebootRequired"
	NodeReplacementRequired = "GPUReplacementRequired"
	PodGPUFault             = "gpuwitness.io/GPUFault"
)

// The keys of the taints that remedies set, all with the effect NoSchedule.
const (
	TaintGPUFailed = "gpuwitness.io/gpu-failed"
	TaintDegraded  = "gpuwitness.io/degraded"
	// The cluster autoscaler takes a new node to have the taints of an old one, but
	// for those with this prefix. --remedy-status-taint chooses these keys.
	StatusTaintGPUFailed = "status-taint.cluster-autoscaler.kubernetes.io/gpuwitness-gpu-failed"
	StatusTaintDegraded  = "status-taint.cluster-autoscaler.kubernetes.io/gpuwitness-degraded"
)

// The keys that mean the same, and all of them.
var (
	FailedTaints   = []string{TaintGPUFailed, StatusTaintGPUFailed}
	DegradedTaints = []string{TaintDegraded, StatusTaintDegraded}
	Taints         = slices.Concat(FailedTaints, DegradedTaints)
)

// The codes of the problems that keep on-fault from working.
const (
	ProblemRuntimeUnreachable = "runtime-unreachable"
	ProblemRestartStuck       = "restart-stuck"
	ProblemRestartLimited     = "restart-limited"
	ProblemSettingInvalid     = "setting-invalid"
)

// The codes of a node's problem while its remedy waits for the fleet's budget.
const (
	ProblemBudgetFull         = "budget-full"
	ProblemDegradedBudgetFull = "degraded-budget-full"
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

var probeCommand = regexp.MustCompile(`(^|[/\s"'])gpuwitness-probe["']?\s(.*\s)?(live|ready)\b`)

// RunsProbe reports whether an exec probe's command runs gpuwitness-probe, by
// itself or through a shell.
func RunsProbe(command []string) bool { return probeCommand.MatchString(strings.Join(command, " ")) }
