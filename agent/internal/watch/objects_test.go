package watch

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestOwnerIsTheWorkloadThatPeopleKnow(t *testing.T) {
	for _, test := range []struct{ kind, name, hash, want string }{
		{"ReplicaSet", "chat-7d9f", "7d9f", "Deployment/chat"},
		{"ReplicaSet", "chat", "", "ReplicaSet/chat"},
		{"StatefulSet", "web", "", "StatefulSet/web"},
		{"Node", "n1", "", ""},
	} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
			Labels:          map[string]string{"pod-template-hash": test.hash},
			OwnerReferences: []metav1.OwnerReference{{Kind: "ConfigMap", Name: "x"}, {Kind: test.kind, Name: test.name, Controller: new(true)}},
		}}
		if got := podOf(pod).Owner.String(); got != test.want {
			t.Errorf("got %q, want %q", got, test.want)
		}
	}
}

func TestAPodKeepsItsAddressesUntilItFinishes(t *testing.T) {
	for phase, want := range map[corev1.PodPhase]string{
		corev1.PodPending:   "[192.0.2.7 2001:db8::7]",
		corev1.PodRunning:   "[192.0.2.7 2001:db8::7]",
		corev1.PodSucceeded: "[]",
		corev1.PodFailed:    "[]",
	} {
		pod := &corev1.Pod{Status: corev1.PodStatus{Phase: phase, PodIPs: []corev1.PodIP{{IP: "192.0.2.7"}, {IP: ""}, {IP: "2001:db8::7"}}}}
		if got := fmt.Sprint(podOf(pod).Addresses); got != want {
			t.Errorf("%s: got %s, want %s", phase, got, want)
		}
	}
}

const gpuA, gpuB = "GPU-aaaaaaaa-1111-2222-3333-444455556666", "GPU-bbbbbbbb-1111-2222-3333-444455556666"

func TestHAMiAnnotationIsMatchedWithItsContainers(t *testing.T) {
	spec := corev1.PodSpec{
		InitContainers: []corev1.Container{{Name: "fetch"}},
		Containers: []corev1.Container{
			{Name: "proxy"},
			{Name: "main", Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{"nvidia.com/gpu": {}}}},
		},
	}
	const devices = gpuA + ",NVIDIA,3000,30:" + gpuB + "[1-2],NVIDIA,3000,30:GPU-made-up,NVIDIA,1,1:"
	granted := map[string][]string{"main": {gpuA, gpuB}}
	for annotation, want := range map[string]map[string][]string{
		";" + devices + ";":  granted,
		";;" + devices + ";": granted,
		devices + ";":        granted,
		devices + ";" + devices + ";" + devices + ";" + devices: nil,
	} {
		pod := &corev1.Pod{Spec: spec, ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{"hami.io/vgpu-devices-allocated": annotation}}}
		if diff := cmp.Diff(want, podOf(pod).Granted); diff != "" {
			t.Errorf("%s: %s", annotation, diff)
		}
	}
}

// Volcano writes an entry for each container that asks, in vgpu/utils.go.
func TestVolcanosAnnotationIsMatchedWithItsContainers(t *testing.T) {
	asks := corev1.ResourceRequirements{Limits: corev1.ResourceList{"volcano.sh/vgpu-number": {}}}
	pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "proxy"}, {Name: "a", Resources: asks}, {Name: "b", Resources: asks}}}}
	pod.Annotations = map[string]string{
		"volcano.sh/vgpu-ids-new":        gpuA + ",NVIDIA,3000,0:;" + gpuB + ",NVIDIA,3000,0:",
		"hami.io/vgpu-devices-allocated": ";" + gpuB + ",NVIDIA,1,0:;" + gpuB + ",NVIDIA,1,0:;", // copied from another cluster
	}
	if diff := cmp.Diff(map[string][]string{"a": {gpuA}, "b": {gpuB}}, podOf(pod).Granted); diff != "" {
		t.Error(diff)
	}
}

func TestKAIsAnnotationsMakeAPodFractional(t *testing.T) {
	for key, want := range map[string]bool{"gpu-fraction": true, "gpu-memory": true, "gpu-fraction-num-devices": false, "example.com/gpu-memory": false} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{key: "1"}}}
		if podOf(pod).Fractional != want || summarize(pod, "").IsFractional != want {
			t.Errorf("%s: want fractional to be %v", key, want)
		}
	}
}

func TestOnlyTheOperatorsLabelsPause(t *testing.T) {
	for label, pauses := range map[string]bool{
		"nvidia.com/gpu.deploy.device-plugin=paused-for-driver-upgrade": true,
		"nvidia.com/gpu.deploy.client=paused-for-mig-change":            true,
		"nvidia.com/gpu.deploy.dcgm=custom_paused-for-driver-upgrade":   true,
		"nvidia.com/mig.config.state=pending":                           true,
		"nvidia.com/mig.config.state=failed":                            false,
		"nvidia.com/gpu.deploy.dcgm=false":                              false,
		"example.com/backup=paused-for-maintenance":                     false,
	} {
		key, value, _ := strings.Cut(label, "=")
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{key: value}}}
		if got := nodeOf(node).PausedBy; (got == label) != pauses {
			t.Errorf("%s: paused by %q", label, got)
		}
	}
}
