package kube

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var gapBegan = time.Date(2026, 3, 1, 2, 0, 0, 0, time.UTC)

func TestEndedGapKeepsItsAlarmsEventAndAddsANormalOne(t *testing.T) {
	down := pluginNotices("n1", &model.Snapshot{Plugin: model.Plugin{State: model.PluginDown, Since: gapBegan, Cause: "Died", Detail: "It died.", Pod: "OOM."}})
	back := pluginNotices("n1", &model.Snapshot{Plugin: model.Plugin{State: model.PluginRegistered, Gaps: []model.PluginGap{
		{Began: gapBegan, Length: 92300 * time.Millisecond, Cause: "Died", Alarm: "It died. OOM.", Drops: 1},
		{Began: gapBegan.Add(time.Hour), Length: 2 * time.Second, AtMost: true, Drops: 1},
	}}})
	if len(down) != 1 || !down[0].standing || down[0].message != "The GPU device plugin on node n1 is down (Died). It died. OOM." {
		t.Fatalf("while it is down: %+v", down)
	}
	if len(back) != 3 || back[0].standing || back[0].key() != down[0].key() || back[0].message != down[0].message {
		t.Fatalf("once it is back: %+v", back)
	}
	for i, words := range []string{"gap of 1m32s, which began at 2026-03-01T02:00:00Z. The cause was Died.", "gap of at most 2s"} {
		if got := back[i+1]; got.eventType() != corev1.EventTypeNormal || !strings.Contains(got.message, words) {
			t.Errorf("got %+v, want %q", got, words)
		}
	}
}

func TestMismatchesNameTheirShareAndTheirFix(t *testing.T) {
	for _, c := range []struct {
		mismatch    model.Mismatch
		reason      string
		share, cure string
	}{
		{model.Mismatch{Kind: model.StillOffered, Offered: 1, Devices: 1}, "GPUStillOffered", "still offers it,", "kubectl cordon n1"},
		{model.Mismatch{Kind: model.Withheld, Offered: 5, Devices: 7}, "GPUWithheld", "withholds 2 of its 7 devices", "delete its pod"},
	} {
		got := pluginNotices("n1", &model.Snapshot{GPUs: []model.GPU{{}, {Mismatch: c.mismatch}}})
		if len(got) != 1 || got[0].reason != c.reason || !got[0].standing || !strings.Contains(got[0].message, c.share) || !strings.Contains(got[0].message, c.cure) {
			t.Errorf("got %+v, want %+v", got, c)
		}
	}
}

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
