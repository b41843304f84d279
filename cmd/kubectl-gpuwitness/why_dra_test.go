package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/why"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

func TestWhyReadsDeviceClassesWhereTheyCanStandBehindAGPU(t *testing.T) {
	class := &resourcev1.DeviceClass{ObjectMeta: metav1.ObjectMeta{Name: "gpu.nvidia.com"}, Spec: resourcev1.DeviceClassSpec{ExtendedResourceName: new("nvidia.com/gpu")}}
	for kubelet, findings := range map[string]int{"v1.36.1": 1, "v1.33.4": 2} {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n0", Labels: map[string]string{"nvidia.com/gpu.present": "true"}}}
		node.Spec.Unschedulable, node.Status.NodeInfo.KubeletVersion = true, kubelet
		pod := fleetPod("ml", "train", "", 1)
		pod.Status = corev1.PodStatus{Phase: corev1.PodPending, Conditions: []corev1.PodCondition{{
			Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Message: "0/1 nodes are available: 1 node(s) were unschedulable.",
		}}}
		answer := answerOf[why.Answer](t, fakecluster.Start(t, node, pod, class), "why", "-n", "ml", "train")
		if len(answer.Findings) != findings || len(answer.Unread) > 0 {
			t.Errorf("%s: want the cordon, and the missing plugin only before 1.34; got %+v", kubelet, answer)
		}
	}
}

func TestWhyReadsDeviceClassesFromFiles(t *testing.T) {
	const (
		class   = "{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: gpu}, spec: {extendedResourceName: nvidia.com/gpu}}"
		objects = `
{apiVersion: v1, kind: Node, metadata: {name: n0, labels: {nvidia.com/gpu.present: "true"}}, spec: {unschedulable: true}}
---
apiVersion: v1
kind: Pod
metadata: {name: train}
spec: {containers: [{name: main, resources: {limits: {nvidia.com/gpu: 1}}}]}
status:
  phase: Pending
  conditions: [{type: PodScheduled, status: "False", message: "0/1 nodes are available: 1 node(s) were unschedulable."}]
---
`
	)
	for text, blamesPlugin := range map[string]bool{objects: true, objects + class: false} {
		file := filepath.Join(t.TempDir(), "saved.yaml")
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		var output strings.Builder
		execute(t.Context(), []string{"why", "-f", file, "-o", "json"}, &output, &output)
		if got := output.String(); !strings.Contains(got, "node-cordoned") || strings.Contains(got, "device-plugin-not-registered") != blamesPlugin {
			t.Errorf("want the cordon, and the missing plugin only without the DeviceClass; got %s", got)
		}
	}
}
