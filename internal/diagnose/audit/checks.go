package audit

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/api"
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

// checks has taints first, then agents, protection and probes, then what stops a drain.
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
		summary: "that GPU nodes need, with no toleration for a remedy's taint",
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
		name: "hit-still-running", severity: Error, noun: "pod", summary: "that a fault hit, and that nothing has restarted",
		advice: "The process that was hit cannot use its GPU any more. Delete the pod, unless it has replaced that process itself. " +
			"With the label gpuwitness.io/on-fault=restart on its namespace, the agent restarts the container.",
		needs: []input{pods}, find: hitPodsThatRun,
	},
	{
		name: "ready-on-failed-gpu", severity: Error, noun: "pod", summary: "Ready on a failed GPU",
		advice: "It gets requests that it cannot serve, and a restart keeps the same GPU. Cordon the node and delete the pod. " +
			"The remedies taint and evict do that by themselves, and `kubectl gpuwitness add-probe --readiness` keeps such a pod unready.",
		needs: []input{nodes, pods}, find: readyPodsOnFailedGPUs,
	},
	{
		name: "no-probe", severity: Warning, noun: "GPU workload", summary: "with no protection",
		advice: "After a GPU fault they stay Running. Label the namespace, and the agent restarts a container that is hit, also in pods " +
			"that run now. Or pipe each manifest through `kubectl gpuwitness add-probe`.",
		needs: []input{pods, namespaces}, find: unprotectedPods,
	},
	{
		name: api.ProblemSettingInvalid, severity: Error, noun: "GPU workload", summary: "with a setting that the agent cannot follow",
		advice: "The agent leaves them alone, since the value may have been meant to exempt them. Correct the annotation or the label.",
		needs:  []input{pods, namespaces}, find: invalidSettings,
	},
	{
		name: "protection-idle", severity: Warning, noun: "GPU workload", summary: "whose protection no agent carries out",
		advice: "A fault restarts none of them. To end a dry run, set the chart's remedy.dryRun=false. " +
			"For a node with no agent, `kubectl gpuwitness audit -A` gives the fix.",
		needs: []input{pods, namespaces}, find: idleProtection,
	},
	{
		name: api.ProblemRuntimeUnreachable, severity: Error, noun: "node", summary: "whose agent cannot reach the container runtime",
		advice: "Their pods ask for restarts, and get none. Set the chart's cri.enabled=true, and cri.socket if the runtime's socket " +
			"is in an unusual place. Or use the probe, which needs no socket.",
		needs: []input{pods, namespaces}, find: unreachableRuntimes,
	},
	{
		name: api.ProblemRestartStuck, severity: Error, noun: "pod", summary: "with a container that the agent could not stop",
		advice: "A process that is stuck in the driver outlives SIGKILL. If it stays, drain the node and reboot it.",
		needs:  []input{pods}, find: restartTrouble(api.ProblemRestartStuck),
	},
	{
		name: api.ProblemRestartLimited, severity: Warning, noun: "pod", summary: "that the agent has restarted too often to do so again yet",
		advice: "Each run is hit anew. Find out whether the workload or its GPU is the cause.",
		needs:  []input{pods}, find: restartTrouble(api.ProblemRestartLimited),
	},
	{
		name: "job-can-complete", severity: Warning, noun: "Job", summary: "that a fault can turn Complete",
		advice: "A process that exits 0 on SIGTERM counts as a success, unless the agent first patches its pod to fail. The chart grants that " +
			"right where confinement is on, from Kubernetes 1.30. Without it, have the process exit with another status.",
		needs: []input{pods, namespaces}, find: jobsThatAFaultCanComplete,
	},
	{
		name: "taint-stops-autoscaler", severity: Warning, noun: "DaemonSet", summary: "whose taint can stop the cluster autoscaler",
		advice: "The autoscaler expects a new node to have an old one's taints, so it may add none for the pods that left a tainted node. " +
			"Set the chart's remedy.statusTaint=true (--remedy-status-taint), and let the needed DaemonSets tolerate the new key.",
		needs: []input{allPods, wholeCluster}, find: taintsThatStopTheAutoscaler,
	},
	{
		name: "probe-timeout", severity: Error, noun: "GPU workload", summary: "whose probe times out in under 5 s",
		advice: "The probe gives up on a slow agent and passes, unless the kubelet times it out first. Then a healthy container can restart.",
		needs:  []input{pods}, find: flawedProbes(wiring.TimesOutEarly),
	},
	{
		name: "probe-impatient", severity: Note, noun: "GPU workload", summary: "that a stalled container runtime can restart",
		advice: "The kubelet counts a probe that starts late, as on a busy disk, as failed. Set timeoutSeconds to 600, which delays no verdict. " +
			"If the probe also runs your own check, give that its time limit with --also-timeout.",
		needs: []input{pods}, find: eachGPUContainer(impatientProbe),
	},
	{
		name: "probe-blocks-start", severity: Error, noun: "GPU workload", summary: "that the probe's init container keeps from starting",
		advice: "For a private image, the pod needs a pull secret of its own, even where the node has the image. " +
			"The label gpuwitness.io/on-fault=restart needs no init container.",
		needs: []input{pods}, find: stuckInstallers,
	},
	{
		name: "probe-blocks-driver-upgrade", severity: Warning, noun: "GPU workload", summary: "whose probe would fail the GPU Operator's driver upgrade",
		advice: "By default the Operator deletes no pod with an emptyDir, and the probe is in one. Set driver.upgradePolicy.gpuPodDeletion.deleteEmptyDir=true " +
			"in the Operator's values, or use the label gpuwitness.io/on-fault=restart in place of the probe.",
		needs: []input{nodes, pods}, find: probesThatBlockDriverUpgrades,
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
