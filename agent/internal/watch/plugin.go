package watch

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

func schedulingOf(node *corev1.Node) model.Scheduling {
	isTainted := slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return slices.Contains(api.FailedTaints, taint.Key) })
	scheduling := model.Scheduling{
		Closed:    node.Spec.Unschedulable || isTainted,
		PluginOff: node.Labels["nvidia.com/gpu.deploy.device-plugin"] == "false" || node.Labels["nvidia.com/gpu.deploy.operands"] == "false",
	}
	for name, capacity := range node.Status.Capacity {
		if model.KindOfResource(name) == model.GPUResource {
			allocatable := node.Status.Allocatable[name]
			scheduling.Unhealthy += int(capacity.Value() - allocatable.Value())
		}
	}
	return scheduling
}

// pluginTrouble says why a device plugin's pod is not running, or last ended.
// It is empty for any other pod.
func pluginTrouble(pod *corev1.Pod) string {
	// Only a DaemonSet's or a static pod: anybody can give a bare pod such a name.
	runsPerNode := func(owner metav1.OwnerReference) bool { return owner.Kind == "DaemonSet" || owner.Kind == "Node" }
	if !slices.ContainsFunc(pod.OwnerReferences, runsPerNode) || !model.IsPluginPod(pod.Name) {
		return ""
	}
	isReady := func(status corev1.ContainerStatus) bool { return status.Ready }
	unfinished := slices.DeleteFunc(slices.Clone(pod.Status.InitContainerStatuses), isReady)
	statuses := slices.Concat(unfinished, pod.Status.ContainerStatuses)
	// A sidecar's old exit must not hide why the plugin is not running now.
	isRunning := func(status corev1.ContainerStatus) bool { return status.State.Running != nil }
	for _, status := range slices.Concat(slices.DeleteFunc(slices.Clone(statuses), isRunning), statuses) {
		if trouble := containerTrouble(status); trouble != "" {
			return plain.Line(fmt.Sprintf("Container %s of pod %s/%s %s.", status.Name, pod.Namespace, pod.Name, trouble))
		}
	}
	return ""
}

func containerTrouble(status corev1.ContainerStatus) string {
	const longestQuote = 160
	var parts []string
	if waiting := status.State.Waiting; waiting != nil && waiting.Reason != "" {
		parts = append(parts, "is waiting ("+waiting.Reason+")")
	}
	if ended := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated); ended != nil {
		exit := fmt.Sprintf("last exited at %s with code %d (%s)", ended.FinishedAt.UTC().Format(time.RFC3339), ended.ExitCode, ended.Reason)
		if message := strings.Join(strings.Fields(ended.Message), " "); message != "" {
			exit += fmt.Sprintf(", saying %q", plain.Cut(message, longestQuote))
		}
		parts = append(parts, exit)
	}
	return strings.Join(parts, " and ")
}
