package why

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A device plugin, a DRA driver and the runtime's hook all call NVML, and pass on what it says.

// silentGPU matches NVML's errors for a GPU that is listed and cannot be opened.
const silentGPU = `(nvml\.Device|device handle|nvml error|cuda error|nvml:|NVML_ERROR|getting device|device info).{0,80}(unknown error|ERROR_UNKNOWN|time(d )?out|reset required)|` +
	`driver (rpc )?error: timed out`

var notAnswering = diagnosis{
	model.LayerHardware, "gpu-not-answering", "cannot have its GPU, because a GPU of node {node} does not answer the driver. What refused the pod only passed that on.", []string{
		askTheNode, scanTheNode,
		"# If nvidia-smi fails or hangs on the node too, drain the node and reboot it. If it works, restart the device plugin's or DRA driver's pod there.",
	},
}

const seeDRADriver = "kubectl get pods -A -o wide --field-selector spec.nodeName={node} | grep -E 'dra|kubelet-plugin'"

// draSignatures are the kubelet's errors in preparing a claim, and those of NVIDIA's DRA driver within them.
var draSignatures = []signature{
	{anyOf(`DRA driver [\w.-]+ is not registered`, `not found in the list of registered DRA plugins`,
		`(NodePrepareResources|dynamic resources).*(connection refused|dra\.sock.*no such file|code = Unavailable)`), diagnosis{
		model.LayerDevicePlugin, "dra-driver-down", "cannot start: the DRA driver for its claim is not running on node {node}, or has not registered with the kubelet.", []string{
			seeDRADriver, "# If the driver has no pod there, check its DaemonSet's selector and tolerations. If it has, read its log.",
		},
	}},
	{anyOf(`channel[ -]\d+ (is )?already allocated`, `label already exists for a different ComputeDomain`), diagnosis{
		model.LayerDevicePlugin, "compute-domain-taken", "cannot start: the IMEX channel of node {node} still belongs to another claim or ComputeDomain.", []string{
			"kubectl get node {node} -L resource.nvidia.com/computeDomain", "kubectl get computedomains.resource.nvidia.com,resourceclaims -A",
			"# If the holder is gone, the DRA driver's record is stale: read its log.", seeDRADriver,
		},
	}},
	{anyOf(`ComputeDomain not found`, `different than the ComputeDomain's namespace`), diagnosis{
		model.LayerDevicePlugin, "compute-domain-missing", "cannot start: its claim names a ComputeDomain that does not exist in namespace {ns}.", []string{
			"kubectl get computedomains.resource.nvidia.com -A", "# Create the ComputeDomain in the pod's namespace, and then the pod again.",
		},
	}},
	{anyOf(`asserting ComputeDomain Ready`, `not ready in ComputeDomain`, `ComputeDomain not Ready`, `nvidia-imex daemon (not ready|readiness)`), diagnosis{
		model.LayerDevicePlugin, "compute-domain-not-ready", "cannot start until its ComputeDomain is ready on node {node}. The DRA driver works, and waits for the IMEX daemon there.", []string{
			"# The status lists each node. Older drivers wait until numNodes of them have joined, so check that every pod of the job has a node.",
			"kubectl -n {ns} describe computedomains.resource.nvidia.com",
			"# Read the log of the domain's daemon on this node:",
			"kubectl get pods -A -o wide -l resource.nvidia.com/computeDomain --field-selector spec.nodeName={node}",
		},
	}},
	{anyOf(`FailedPrepareDynamicResources`), diagnosis{model.LayerDevicePlugin, "claim-not-prepared", "cannot start: the DRA driver on node {node} cannot prepare its devices.", []string{
		"kubectl -n {ns} get resourceclaims", "# Read the log of the driver's kubelet plugin on that node.", seeDRADriver,
	}}},
}

// relayedCauses are what a failed GPU anywhere on the node can bring about.
var relayedCauses = []string{notAnswering.cause, "allocation-failed", "no-healthy-gpu", "nvidia-runtime-error", "claim-not-prepared", "assigned-gpu-missing", "driver-file-missing"}

// addRelayedSource puts the node's failed GPU before an error that only relays it.
func (p *podAnalyzer) addRelayedSource() {
	lead := p.lead()
	if lead == nil || !slices.Contains(relayedCauses, lead.Cause) {
		return
	}
	// A pod is rejected as it arrives, so a GPU that failed later had no part in that.
	const admission = 5 * time.Minute
	arrived, failedAt := p.pod.CreationTimestamp.Time, capacity.NodeCondition(p.node, api.NodeGPUProblem).LastTransitionTime
	if p.pod.Status.StartTime != nil {
		arrived = p.pod.Status.StartTime.Time
	}
	if capacity.IsFinished(p.pod) && !arrived.IsZero() && failedAt.Sub(arrived) > admission {
		return
	}
	states := p.gpuStatesOn(p.pod.Spec.NodeName)
	i := slices.IndexFunc(states, func(state nodeGPU) bool { return state.State == model.Failed.String() })
	if i < 0 {
		return
	}
	gpu := states[i]
	d := diagnosis{
		model.LayerHardware, causeGPUFailed, "cannot have its GPU, because " + nameGPU(gpu.name()) + " of node {node} has failed. What refused the pod only passed that on.",
		repair(gpu.Action, gpu.name().UUID),
	}
	rf := p.about(d, slices.Concat([]finding.Evidence{gpu.evidence}, lead.Evidence)...)
	rf.detail = p.pod.Spec.NodeName + " " + gpu.name().String()
	if capacity.IsFinished(p.pod) {
		rf.Fix = append(slices.DeleteFunc(rf.Fix, isAboutMoving), rejectionIsFinal)
	}
	p.findings = slices.Insert(p.findings, 0, rf)
}
