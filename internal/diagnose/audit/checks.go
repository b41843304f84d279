package audit

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
)

// A check looks for one kind of mistake in the whole cluster.
type check struct {
	name     string
	severity Severity
	// summary follows the count of subjects: "3 GPU nodes" (the noun) "with no taint".
	noun, summary string
	advice        string
	needs         []input
	find          func(*clusterIndex, *findings)
}

// checks has taints first, then agents and probes, then what stops a drain.
var checks = []check{
	{
		name: "untainted-gpu-node", severity: Warning, noun: "GPU node", summary: "with no taint",
		advice: "Any pod can land there, and take the CPU and memory that the GPUs need. Give GPU pods and needed DaemonSets " +
			"the toleration first, then taint the nodes, and their node pool so that new nodes get the taint too.",
		needs: []input{nodes, wholeCluster}, find: untaintedNodes,
	},
	{
		name: "taint-key-mismatch", severity: Warning, noun: "GPU node", summary: "whose taint ExtendedResourceToleration will not match",
		advice: "That admission plugin tolerates only a NoSchedule taint whose key is the resource's name, so a GPU pod with no " +
			"toleration of its own stays Pending. Add such a taint and remove the old one, or skip this check if every GPU pod has the toleration.",
		needs: []input{nodes, wholeCluster}, find: mismatchedTaints,
	},
	{
		name: "stranded-gpus", severity: Error, noun: "node", summary: "with free GPUs that CPU-only pods have left too little CPU or memory",
		advice: "Move those pods off the node: taint it or remove their toleration, and then restart them.",
		needs:  []input{nodes, allPods, wholeCluster}, find: strandedGPUs,
	},
	{
		name: "cpu-pod-on-gpu-node", severity: Warning, noun: "workload", summary: "on GPU nodes with no GPU request",
		advice: "They take CPU and memory from GPU pods, and keep a costly node from scaling down. Taint the nodes or remove " +
			"the toleration, and then restart them. Label a namespace gpuwitness.io/fence=exempt if its pods belong there.",
		needs: []input{nodes, pods}, find: cpuPodsOnGPUNodes,
	},
	{
		name: "toleration-without-gpu", severity: Warning, noun: "workload", summary: "with the GPU toleration and no GPU request",
		advice: "Such a pod can land on a GPU node and use no GPU, or on a CPU node and find none. Request a GPU, or remove " +
			"the toleration. The fence (deploy/fence.yaml) refuses new ones.",
		needs: []input{pods}, find: tolerationsWithoutGPU,
	},
	{
		name: "daemonset-lacks-pool-toleration", severity: Error, noun: "DaemonSet",
		summary: "that GPU nodes need, with no toleration for their taint",
		advice:  "Their pods cannot start on a tainted GPU node. Add the toleration, in the chart's values if there is a chart.",
		needs:   []input{nodes, daemonSets}, find: daemonSetsLackingPoolToleration,
	},
	{
		name: "daemonset-lacks-failure-toleration", severity: Warning, noun: "DaemonSet",
		summary: "that GPU nodes need, with no toleration for gpuwitness.io/gpu-failed",
		advice: "With --remedy=taint, their pods cannot be replaced on a node whose GPU failed, which is when the driver " +
			"and the device plugin restart. Add the toleration, in the chart's values if there is a chart.",
		needs: []input{nodes, daemonSets}, find: daemonSetsLackingFailureToleration,
	},
	{
		name: "no-agent", severity: Error, noun: "GPU node", summary: "with no running agent",
		advice: "Nothing reports their faults, and every probe there passes. Install the agent, or see why its DaemonSet leaves them out.",
		needs:  []input{nodes, allPods, wholeCluster}, find: nodesWithoutAgent,
	},
	{
		name: "dra-not-listed", severity: Warning, noun: "GPU node", summary: "with DRA pods and a kubelet older than 1.34",
		advice: "By default such a kubelet does not tell the agent which pods hold DRA devices, so a failed GPU may leave them ready. " +
			"Upgrade it, or turn on its feature gate KubeletPodResourcesDynamicResources and skip this check.",
		needs: []input{nodes, pods}, find: nodesThatHideClaims,
	},
	{
		name: "no-probe", severity: Warning, noun: "GPU workload", summary: "with no probe",
		advice: "After a GPU fault they stay Running. Pipe each manifest through `kubectl gpuwitness add-probe`, which keeps a probe that is there. " +
			"Where injection is installed, the namespace's label gpuwitness.io/inject=true covers new pods that have no livenessProbe.",
		needs: []input{pods}, find: eachGPUContainer(missingProbe),
	},
	{
		name: "probe-timeout", severity: Error, noun: "GPU workload", summary: "whose probe times out in under 5 s",
		advice: "The probe gives up on a slow agent and passes, unless the kubelet times it out first. Then a healthy container can restart.",
		needs:  []input{pods}, find: flawedProbes(wiring.TimesOutEarly),
	},
	{
		name: "probe-miswired", severity: Error, noun: "GPU workload", summary: "whose probe cannot work",
		advice: "Correct each as its line says. `gpuwitness-probe check`, run in the container, then proves the wiring.",
		needs:  []input{pods}, find: flawedProbes(wiring.AlwaysPasses, wiring.RestartLoop),
	},
	{
		name: "no-memory-request", severity: Warning, noun: "GPU workload", summary: "with no memory request",
		advice: "The scheduler sets no memory aside for them, and under memory pressure they are the first to be evicted or killed. " +
			"Set resources.requests.memory to what each uses at its peak.",
		needs: []input{pods}, find: eachGPUContainer(missingMemoryRequest),
	},
	{
		name: "budget-blocks-drain", severity: Warning, noun: "PodDisruptionBudget", summary: "that would block draining a GPU node",
		advice: "The node cannot be emptied for repair. Allow one disruption, let only one budget select a pod, and set " +
			"unhealthyPodEvictionPolicy: AlwaysAllow, since a pod on a failed GPU is unready.",
		needs: []input{nodes, pods, budgets}, find: blockingBudgets,
	},
	{
		name: "bare-pod", severity: Note, noun: "pod", summary: "on GPU nodes with no controller",
		advice: "`kubectl drain` stops at such a pod unless it is given --force, and then nothing makes the pod again. Run it as a Job or a Deployment.",
		needs:  []input{nodes, pods}, find: barePods,
	},
}

// CheckNames lists the checks.
func CheckNames() []string { return show.Each(checks, func(c check) string { return c.name }) }

// ParseChecks reads the names of checks, in any letter case.
func ParseChecks(typed []string) (names []string, err error) {
	for _, name := range typed {
		name = strings.ToLower(strings.TrimSpace(name))
		if !slices.Contains(CheckNames(), name) {
			return nil, fmt.Errorf("%q is not a check; they are %s", name, strings.Join(CheckNames(), ", "))
		}
		names = append(names, name)
	}
	return names, nil
}
