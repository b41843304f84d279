package cluster

import (
	"fmt"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

func TestAnotherWritersEventsAreReadByTheirFieldsAlone(t *testing.T) {
	at := time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	event := func(kind, name, hit string) corev1.Event {
		return corev1.Event{
			InvolvedObject: corev1.ObjectReference{Kind: kind, Namespace: "ml", Name: name}, Reason: api.ReasonXid, Count: 3, FirstTimestamp: metav1.NewTime(at),
			Message: "[gpu-health] [USER] Xid 31 (GPU memory page fault) on GPU 2 GPU-76dd. It hit " + hit +
				". xid=31 severity=user gpu_uuid=GPU-76dd gpu_index=2 pci=0000:43:00.0 node=gpu-17 pid=41001 process=python3",
		}
	}
	got := IncidentsOf([]corev1.Event{
		event("Pod", "train-0", "container main"), event("Job", "train", "container main of pod train-0, on node gpu-17"),
		event("Node", "gpu-17", "ml/train-0/main (culprit)"),
		{Reason: api.ReasonXid, Message: "Xid?"},
		{Reason: "BackOff"},
	})
	want := []Incident{{"gpu-17", api.Incident{
		ID: "GPU-76dd/31/2026-01-02T03:04:05Z", FirstSeen: at, LastSeen: at, GPU: "GPU-76dd", GPUIndex: new(2), PCI: "0000:43:00",
		Codes: []int{31}, Count: 3, Cause: "Xid 31 (GPU memory page fault)", Reach: "culprit", Lines: []string{},
		Containers: []api.Involved{{Container: api.Container{Namespace: "ml", Pod: "train-0"}, Role: "culprit"}},
	}}}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestTheNodesEventGivesTheRootCause(t *testing.T) {
	event := func(kind, incident string) corev1.Event {
		return corev1.Event{
			ObjectMeta:     metav1.ObjectMeta{Annotations: map[string]string{api.AnnotationIncident: incident}},
			InvolvedObject: corev1.ObjectReference{Kind: kind}, Reason: api.ReasonXid,
		}
	}
	// Each Event's count is raised in its own time.
	pod := event("Pod", `{"id": "1", "count": 9, "cause": "Xid 31", "containers": [{"pod": "a"}]}`)
	before := event("Node", `{"id": "1", "count": 1, "cause": "Xid 31"}`)
	node := event("Node", `{"id": "1", "count": 2, "cause": "Xid 79", "containers": [{"pod": "b"}]}`)
	for _, events := range [][]corev1.Event{{pod, before, node}, {node, before, pod}, {before, pod, node}} {
		if got := IncidentsOf(events); len(got) != 1 || got[0].Cause != "Xid 79" || got[0].Count != 9 || len(got[0].Containers) != 2 {
			t.Errorf("got %+v", got)
		}
	}
}

func TestEachGPUInAMessageIsNamedOnce(t *testing.T) {
	var got []string
	for _, gpu := range GPUsNamedIn("GPU 2 GPU-0000000a broke: GPU 2 is hot. GPU GPU-0000000b, GPU 4 and GPU at PCI 0000:43:00.0 too. A GPU.") {
		got = append(got, fmt.Sprint(gpu.Index.Value, " ", gpu.ID()))
	}
	if diff := cmp.Diff([]string{"2 GPU-0000000a", "0 GPU-0000000b", "4 ", "0 0000:43:00"}, got); diff != "" {
		t.Error(diff)
	}
}
