package why

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const causeDeadline = "deadline-exceeded"

const rejectionIsFinal = "# A rejected pod never runs. A controller makes a new one; a bare pod must be created again."

var pressures = []corev1.NodeConditionType{corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure}

var evicted = diagnosis{model.LayerKubelet, "evicted-node-pressure", "was evicted because node {node} ran short of {what}.", nil}

// failureSignatures match the reason and message of a pod that the kubelet refused or stopped.
var failureSignatures = []signature{
	{anyOf(`Allocate failed.*(` + lostGPU + `)`), diagnosis{
		model.LayerHardware, "gpu-lost", "was rejected by node {node}: one of its GPUs is lost, and that makes the device plugin fail every allocation there.",
		[]string{"kubectl cordon {node}", "# Then drain the node, and reboot it.", "kubectl drain {node} --ignore-daemonsets --delete-emptydir-data", rejectionIsFinal},
	}},
	{anyOf(`Allocate failed.*(` + silentGPU + `)`), diagnosis{notAnswering.layer, notAnswering.cause, notAnswering.says, append(slices.Clone(notAnswering.fix), rejectionIsFinal)}},
	{anyOf(`Allocate failed.*version mismatch`), driverMismatch},
	{anyOf(`no healthy devices present`, `no longer healthy`), diagnosis{
		model.LayerDevicePlugin, "no-healthy-gpu", "was rejected by node {node}: the device plugin offered no healthy GPU for it, because the plugin was down or had marked them unhealthy.",
		[]string{seePlugin, "# Read the plugin's log. It takes a GPU back only when it restarts.", rejectionIsFinal},
	}},
	{anyOf(`cannot allocate unregistered device`, `unknown Device Plugin`), diagnosis{pluginDown.layer, pluginDown.cause, "was rejected by node {node}: its device plugin was down, or had not registered.", append(slices.Clone(pluginDown.fix), rejectionIsFinal)}},
	{anyOf(`requested number of devices unavailable`, `^OutOf[\w.-]+/`), diagnosis{
		model.LayerDevicePlugin, "no-free-gpu", "was rejected by node {node}, which had too few free devices for it.",
		[]string{"# If the pod sets nodeName, it goes round the scheduler: select the node by a label instead.", "kubectl describe node {node}", rejectionIsFinal},
	}},
	{anyOf(`TopologyAffinityError`, `Topology locality`, `SMTAlignmentError`), diagnosis{
		model.LayerKubelet, "topology-affinity", "was rejected by node {node}: its CPUs, memory and GPUs cannot be aligned as the kubelet's policy demands, which the scheduler does not check.",
		[]string{"# Ask for no more than one NUMA node has, in whole cores, or relax the kubelet's topologyManagerPolicy.", rejectionIsFinal},
	}},
	{anyOf(`Allocate failed due to.*(device|rpc|nvml|nvidia|gpu)`), diagnosis{
		model.LayerDevicePlugin, "allocation-failed", "was rejected by node {node}: the device plugin failed to allocate its GPU.",
		[]string{seePlugin, "# Read the plugin's log.", rejectionIsFinal},
	}},
	{anyOf(`exceeds the (total )?limit`, `exceeded its local ephemeral storage limit`), diagnosis{
		model.LayerKubelet, "evicted-storage-limit", "was evicted for writing more to local disk than its own limit allows.",
		[]string{"# Raise its ephemeral-storage limit or the emptyDir's sizeLimit, or put models and caches on a volume."},
	}},
	{anyOf(`^Evicted`, `node was low on resource`, `node had condition`), evicted},
	{anyOf(`^Preempt(ing|ed)`), preempted},
	{anyOf(`^DeadlineExceeded`), diagnosis{model.LayerKubelet, causeDeadline, "was stopped because it ran for longer than its activeDeadlineSeconds.", []string{
		"# Raise activeDeadlineSeconds, or find where it hung.", "{logs}",
	}}},
	{anyOf(`^(Node)?Shutdown`, `node shutdown`, `node is shutting down`), diagnosis{model.LayerKubelet, "node-shutdown", "was stopped because node {node} shut down, as when a spot instance is taken back.", []string{
		"kubectl events -n default --for node/{node}",
	}}},
	{anyOf(`^NodeLost`), unreachable},
	{anyOf(`^OutOf`, `^NodeAffinity`, `^UnexpectedAdmissionError`, `Pod was rejected`), diagnosis{model.LayerKubelet, "rejected", "was rejected by the kubelet of node {node}.", []string{
		"# If the pod sets nodeName, it goes round the scheduler: select the node by a label instead.", rejectionIsFinal,
	}}},
}

var (
	preempted = diagnosis{model.LayerScheduler, "preempted", "was preempted, to make room for a pod of higher priority.", []string{
		"kubectl get priorityclasses", "# Give it a higher priorityClassName, or add capacity.",
	}}
	unreachable = diagnosis{model.LayerKubelet, "node-unreachable", "is on node {node}, which has stopped reporting, so its status is stale and it cannot be stopped.", []string{
		"kubectl describe node {node}",
		"# Bring the node back. Only if it is certainly powered off, release its pods and volumes:",
		"kubectl taint node {node} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute",
	}}
	readmission = diagnosis{model.LayerKubelet, "rejected-after-restart", "was already running, and was rejected when node {node} or its kubelet restarted and checked its GPUs before the device plugin was back.", []string{
		rejectionIsFinal, "# Drain GPU nodes before restarting their kubelets.",
	}}

	// disruptions go by the reason of the condition DisruptionTarget.
	disruptions = map[string]diagnosis{
		corev1.PodReasonPreemptionByScheduler: preempted,
		"EvictionByEvictionAPI": {model.LayerKubelet, "evicted-by-request", "was evicted on request, as by a drain, an autoscaler or a descheduler.", []string{
			"kubectl events -n default --for node/{node}", "# A PodDisruptionBudget can hold such evictions back.",
		}},
		"DeletionByTaintManager": {model.LayerKubelet, "evicted-by-taint", "was deleted because node {node} has a NoExecute taint that it does not tolerate.", []string{
			"kubectl get node {node} -o jsonpath='{.spec.taints}'",
		}},
		"DeletionByPodGC": {model.LayerKubelet, "node-gone", "was deleted because its node, {node}, is gone or out of service.", []string{"kubectl get node {node}"}},
	}

	shortOf = regexp.MustCompile(`low on resource: \[?([\w-]+)|had condition: \[?(\w+)Pressure`)
)

// podFailure explains a pod that was refused or stopped as a whole.
func (p *podAnalyzer) podFailure() []rankedFinding {
	status := &p.pod.Status
	text := strings.TrimPrefix(status.Reason+": "+status.Message, ": ")
	said := evidencef(time.Time{}, "The pod's status says: %s", strings.TrimSuffix(quote(text), ":"))
	if event := cluster.Newest(p.podEvents, status.Reason); event != nil && status.Reason != "" {
		text, said = cmp.Or(status.Reason, event.Reason)+": "+cmp.Or(status.Message, event.Message), eventEvidence(event)
	}
	d, ok := recognise(failureSignatures, text)
	switch {
	case !ok, d.cause == causeDeadline && p.isFailedByAgent():
		return p.disruption()
	case d.cause == evicted.cause:
		return []rankedFinding{p.about(underPressure(text), append(p.nodeTrouble(pressures...), said)...)}
	case d.layer != model.LayerDevicePlugin:
		return []rankedFinding{p.about(d, said)}
	}
	plugin := p.about(d, append(p.nodeTrouble(api.NodePluginProblem, api.NodeGPUProblem), said)...)
	if rf, ok := p.readmission(said); ok && p.nodeTrouble(api.NodePluginProblem) == nil {
		return []rankedFinding{rf, plugin}
	}
	if p.nodeTrouble(api.NodePluginProblem) != nil {
		plugin.Cause, plugin.Summary = pluginDown.cause, p.about(pluginDown).Summary
	}
	return []rankedFinding{plugin}
}

// readmission knows a pod that the kubelet had run before it refused it.
func (p *podAnalyzer) readmission(said finding.Evidence) (rankedFinding, bool) {
	d, evidence := readmission, []finding.Evidence{said}
	if started := cluster.Newest(p.podEvents, "Started"); started != nil {
		evidence = append(evidence, eventEvidence(started))
	}
	for _, c := range p.containers {
		ended := c.status.LastTerminationState.Terminated
		if hadRun := ended != nil && ended.StartedAt.Unix() > 0 || c.status.RestartCount > 0; hadRun || c.isRunning() {
			evidence = append(evidence, evidencef(time.Time{}, "Container %s had run, and had %s.", c.Name, show.Count(c.status.RestartCount, "restart")))
		}
		if c.status.RestartCount > 0 {
			d.fix = append(slices.Clone(readmission.fix), "# The kubelet of Kubernetes 1.34 can do this to any GPU pod whose container was ever restarted: it takes the exited run for the current one.")
		}
	}
	if len(evidence) == 1 {
		return rankedFinding{}, false
	}
	restart := cluster.Newest(p.nodeEvents(), "Starting", "Rebooted")
	if restart != nil && cluster.LastSeen(restart).After(p.pod.CreationTimestamp.Time) {
		evidence = append(evidence, eventEvidence(restart))
	}
	return p.about(d, evidence...), true
}

func underPressure(text string) diagnosis {
	d, what := evicted, "a resource"
	if match := shortOf.FindStringSubmatch(text); match != nil {
		what = strings.ToLower(match[1] + match[2])
	}
	switch what {
	case "memory":
		d.fix = []string{"# Set the memory request to what it really uses: pods that use more than they request are evicted first."}
	case "ephemeral-storage", "disk", "inodes":
		d.fix = []string{"# Put models, caches and checkpoints on a volume: /tmp, the home directory and emptyDirs are on the node's disk.", "# Request ephemeral-storage for the rest."}
	}
	d.says, d.fix = strings.Replace(d.says, "{what}", what, 1), append(d.fix, "kubectl describe node {node}")
	return d
}

func (p *podAnalyzer) disruption() []rankedFinding {
	condition := capacity.PodCondition(p.pod, corev1.DisruptionTarget)
	if condition.Status != corev1.ConditionTrue {
		return nil
	}
	said := evidencef(condition.LastTransitionTime.Time, "The pod has the condition DisruptionTarget (%s): %s", condition.Reason, quote(condition.Message))
	if remedy := cluster.Newest(p.podEvents, api.ReasonEvicted); remedy != nil {
		rf := p.about(diagnosis{model.LayerKubelet, "evicted-by-remedy", "was evicted by gpuwitness, because of a GPU fault.", []string{seeHistory}}, eventEvidence(remedy), said)
		rf.relevance = past // the fault is the cause
		return []rankedFinding{rf}
	}
	d, ok := disruptions[condition.Reason]
	if !ok {
		d, ok = recognise(failureSignatures, condition.Message)
	}
	switch {
	case !ok:
		return nil
	case d.cause == evicted.cause:
		d = underPressure(condition.Message)
	}
	return []rankedFinding{p.about(d, said)}
}
