package pending

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A nodeAlert is a problem that the agent reports on a node: in a condition, and in the
// Events that begin and end it.
type nodeAlert struct {
	condition    corev1.NodeConditionType
	began, ended string
}

var (
	gpuAlert    = nodeAlert{api.NodeGPUProblem, api.ReasonFailed, api.ReasonRecovered}
	pluginAlert = nodeAlert{api.NodePluginProblem, api.ReasonPluginDown, api.ReasonPluginRecovered}
)

// activeEvent returns the Event that began the alert, unless a later one ended it.
func (a nodeAlert) activeEvent(events []*corev1.Event) *corev1.Event {
	if event := cluster.Newest(events, a.began, a.ended); event != nil && event.Reason == a.began {
		return event
	}
	return nil
}

// alertEvidence returns the agent's message while an alert is active. The condition decides,
// if the node has it.
func (a *analyzer) alertEvidence(alert nodeAlert, node *candidate) []finding.Evidence {
	condition := node.Condition(alert.condition)
	if condition.Status == corev1.ConditionTrue {
		return []finding.Evidence{conditionEvidence(node, condition)}
	}
	if event := alert.activeEvent(a.nodeEvents[node.Name]); event != nil && condition.Type == "" {
		return []finding.Evidence{eventEvidence(event)}
	}
	return nil
}

func conditionEvidence(node *candidate, condition corev1.NodeCondition) finding.Evidence {
	text := fmt.Sprintf("%s has %s=%s", node.Name, condition.Type, condition.Status)
	if condition.Reason != "" {
		text += " (" + condition.Reason + ")"
	}
	return finding.Evidence{Time: condition.LastTransitionTime.UTC(), Text: strings.TrimSpace(text + ". " + quotation(condition.Message))}
}

// failedGPUs counts those that the agent names. A plugin that restarts no longer
// finds a lost GPU, so it is gone from the node's capacity too.
func (a *analyzer) failedGPUs(node *candidate) int64 {
	for _, evidence := range a.alertEvidence(gpuAlert, node) {
		return int64(max(len(cluster.GPUsNamedIn(evidence.Text)), 1))
	}
	return 0
}

// checkPlugin says why a node offers fewer GPUs than it has.
func (a *analyzer) checkPlugin(node *candidate, name corev1.ResourceName) {
	_, wasOffered := node.Capacity[name]
	reason := node.Condition(api.NodePluginProblem).Reason
	plugin := pluginOn(node)
	failed := a.failedGPUs(node)
	// A dead plugin leaves its capacity behind for five minutes, which looks the same
	// as one whose devices are all unhealthy.
	podLooksWell := plugin != nil && pluginTrouble(plugin) == "" && a.alertEvidence(pluginAlert, node) == nil
	offersSome := node.Allocatable.GPUs() > 0
	isAlive := offersSome || reason == "AllDevicesUnhealthy" || node.Capacity[name] > 0 && podLooksWell
	if failed > 0 {
		node.reject(gpuFailed, "")
	}
	// A failed GPU does not explain why the others are not offered, whatever the agent knows of the plugin so far.
	node.withholdsGoodGPUs = !offersSome && failed > 0 && failed < cmp.Or(node.LabelledGPUs(), node.size(name))
	switch {
	case isAlive && failed > 0 && !node.withholdsGoodGPUs:
	case offersSome, reason == "AllDevicesUnhealthy", isAlive && failed == 0:
		node.reject(unhealthy, name)
	case reason == "NeverRegistered" || !wasOffered && a.alertEvidence(pluginAlert, node) == nil:
		node.reject(pluginAbsent, name)
	default:
		node.reject(pluginDown, name)
	}
}

// pluginOn returns the device plugin's pod. Anybody can give a pod such a name, and
// the fix may be to delete it, so it must be the node's own or the system's.
func pluginOn(node *candidate) *corev1.Pod {
	for _, pod := range node.Pods {
		if model.IsPluginPod(pod.Name) && (capacity.IsNodeService(pod.Pod) || pod.Namespace == metav1.NamespaceSystem) {
			return pod.Pod
		}
	}
	return nil
}

// pluginTrouble says why the plugin's pod is not working. It is empty if it is.
func pluginTrouble(pod *corev1.Pod) string {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		waiting, ended := status.State.Waiting, cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated)
		switch {
		case status.Ready || status.State.Terminated != nil && ended.ExitCode == 0:
		case waiting != nil && ended != nil:
			return fmt.Sprintf("is in %s, after exit code %d (%s)", waiting.Reason, ended.ExitCode, ended.Reason)
		case waiting != nil:
			return "is in " + waiting.Reason
		case status.State.Terminated != nil:
			return fmt.Sprintf("ended with exit code %d (%s)", ended.ExitCode, ended.Reason)
		default:
			return "waits for its container " + status.Name
		}
	}
	if pod.Status.Phase != corev1.PodRunning {
		return "is not running"
	}
	return ""
}

func pluginEvidence(node *candidate) []finding.Evidence {
	var evidence []finding.Evidence
	if pod := pluginOn(node); pod != nil {
		evidence = facts("The plugin's pod %s/%s %s.", pod.Namespace, pod.Name, cmp.Or(pluginTrouble(pod), "is running"))
	}
	for _, label := range []string{"nvidia.com/gpu.deploy.device-plugin", "nvidia.com/gpu.deploy.operands"} {
		if value := node.Labels[label]; value != "" && value != "true" {
			evidence = append(evidence,
				facts("%s has the label %s=%s, which keeps the GPU Operator's plugin off it.", node.Name, label, value)...)
		}
	}
	return evidence
}

func pluginFix(node *candidate) []string {
	pod := pluginOn(node)
	if pod == nil {
		return []string{
			"# Look for the device plugin's pod. If there is none, check its DaemonSet's selector and tolerations.",
			podsOn(node), kubectl("get", "daemonsets", "-A", "-o", "wide"),
		}
	}
	logs := kubectl("logs", "-n", pod.Namespace, pod.Name, "--all-containers", "--tail=50")
	if pluginTrouble(pod) != "" {
		return []string{"# Find out why the plugin does not run:", kubectl("gpuwitness", "why", "-n", pod.Namespace, pod.Name), logs}
	}
	return []string{
		logs, "# Once the GPUs answer nvidia-smi, restart the plugin. Running pods keep their GPUs.",
		kubectl("delete", "pod", "-n", pod.Namespace, pod.Name),
	}
}

// offerEvidence says what a node offers, and all that is known of why.
func (a *analyzer) offerEvidence(node *candidate) []finding.Evidence {
	name := cmp.Or(a.gpu, capacity.GPU)
	evidence := facts("%s has never listed %s.", node.Name, name)
	if _, isListed := node.Capacity[name]; isListed {
		evidence = facts("%s has a capacity of %s, of which it offers %d.", node.Name, amount(name, node.Capacity[name]),
			node.Allocatable[name])
	}
	return slices.Concat(evidence, a.alertEvidence(gpuAlert, node), a.alertEvidence(pluginAlert, node), pluginEvidence(node))
}

func (a *analyzer) explainPluginDown(g group) finding.Finding {
	first := g.nodes[0]
	found := newFinding(model.LayerDevicePlugin, causePluginDown, "The GPU device plugin is down on %s, so the scheduler sees no GPU there.",
		nodeNames(g.nodes))
	switch plugin := pluginOn(first); {
	case plugin != nil && pluginTrouble(plugin) != "":
		found.Summary = fmt.Sprintf("The GPU device plugin is down on %s: its pod %s/%s %s.", nodeNames(g.nodes), plugin.Namespace,
			plugin.Name, pluginTrouble(plugin))
	case first.Capacity[g.resource] > 0 && a.alertEvidence(pluginAlert, first) == nil:
		found.Summary = fmt.Sprintf("No GPU is offered on %s: the device plugin is down, or has marked every GPU there unhealthy.",
			nodeNames(g.nodes))
	}
	found.Evidence, found.Fix = perNode(g.nodes, a.offerEvidence), pluginFix(first)
	return found
}

func (a *analyzer) explainPluginAbsent(g group) finding.Finding {
	found := newFinding(model.LayerDevicePlugin, "device-plugin-not-registered",
		"The GPU device plugin has never registered on %s, so the scheduler sees no GPU there.", nodeNames(g.nodes))
	found.Evidence = perNode(g.nodes, a.offerEvidence)
	if joined := g.nodes[0].CreationTimestamp; !joined.IsZero() {
		found.Evidence = append(found.Evidence,
			finding.Evidence{Time: joined.UTC(), Text: g.nodes[0].Name + " joined. A new node takes some minutes to install its driver."})
	}
	found.Fix = pluginFix(g.nodes[0])
	return found
}

func (a *analyzer) explainUnhealthy(g group) finding.Finding {
	var withheld, total int64
	for _, node := range g.nodes {
		withheld += node.size(g.resource) - node.Allocatable[g.resource]
		total += node.size(g.resource)
	}
	found := newFinding(model.LayerDevicePlugin, "devices-unhealthy",
		"The device plugin has marked %d of %s on %s unhealthy, which leaves too few for the pod.", withheld, amount(g.resource,
			total), nodeNames(g.nodes))
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		evidence := a.offerEvidence(node)
		if event := cluster.Newest(a.nodeEvents[node.Name], api.ReasonWithheld); event != nil {
			evidence = append(evidence, eventEvidence(event))
		}
		return evidence
	})
	found.Fix = slices.Concat([]string{
		"# See what happened to them. The plugin takes a GPU back only when it restarts.", historyOf(g.nodes[0]),
	}, pluginFix(g.nodes[0]))
	return found
}

func (a *analyzer) explainFailedGPU(g group) finding.Finding {
	first := g.nodes[0]
	found := newFinding(model.LayerHardware, causeGPUFailed, "The pod cannot run on %s, because a GPU there has failed.", nodeNames(g.nodes))
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		evidence := a.offerEvidence(node)
		for _, taint := range node.untolerated {
			if slices.Contains(api.FailedTaints, taint.Key) || taint.Key == corev1.TaintNodeUnschedulable {
				evidence = append(evidence, taintEvidence(node, taint))
			}
		}
		return evidence
	})
	found.Fix = []string{
		"# Repair the GPU as the agent says. Do not tolerate its taint: the pod could be given the dead GPU.",
		historyOf(first), kubectl("gpuwitness", "status"),
	}
	return found
}

func historyOf(node *candidate) string { return kubectl("gpuwitness", "history", "--node", node.Name) }
