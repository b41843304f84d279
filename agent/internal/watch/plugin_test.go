package watch

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var gapBegan = time.Date(2026, 3, 1, 2, 0, 0, 0, time.UTC)

func TestPluginsLastExitIsToldAsPlainText(t *testing.T) {
	exit := func(code int32, reason, message string) corev1.ContainerState {
		return corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: code, Reason: reason, Message: message, FinishedAt: metav1.NewTime(gapBegan)}}
	}
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "gpu", Name: "nvidia-device-plugin-x", OwnerReferences: []metav1.OwnerReference{{Kind: "DaemonSet"}}},
		Status: corev1.PodStatus{
			InitContainerStatuses: []corev1.ContainerStatus{{Name: "init", Ready: true, State: exit(0, "Completed", "")}},
			ContainerStatuses: []corev1.ContainerStatus{
				{Name: "config", State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}, LastTerminationState: exit(1, "Error", "")},
				{
					Name: "plugin", State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}},
					LastTerminationState: exit(137, "OOMKilled", "out of\n\x1b[2Jmemory"),
				},
			},
		},
	}
	const want = `Container plugin of pod gpu/nvidia-device-plugin-x is waiting (CrashLoopBackOff) and last exited at 2026-03-01T02:00:00Z with code 137 (OOMKilled), saying "out of \x1b[2Jmemory".`
	if got := podOf(pod).PluginTrouble; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	pod.OwnerReferences = nil
	if got := podOf(pod).PluginTrouble; got != "" {
		t.Errorf("a bare pod is taken for the plugin: %s", got)
	}
}

func TestNodeSaysHowManyDevicesAreUnhealthyAndWhetherItIsClosed(t *testing.T) {
	node := &corev1.Node{Status: corev1.NodeStatus{
		Capacity:    corev1.ResourceList{"nvidia.com/gpu": resource.MustParse("8"), "cpu": resource.MustParse("64")},
		Allocatable: corev1.ResourceList{"nvidia.com/gpu": resource.MustParse("7"), "cpu": resource.MustParse("60")},
	}}
	if got := nodeOf(node).Scheduling; got != (model.Scheduling{Unhealthy: 1}) {
		t.Errorf("got %+v", got)
	}
	node.Spec.Unschedulable, node.Labels = true, map[string]string{"nvidia.com/gpu.deploy.device-plugin": "false"}
	if got := nodeOf(node).Scheduling; !got.Closed || !got.PluginOff {
		t.Errorf("got %+v", got)
	}
}
