package blackbox

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

var allSources = []string{"kmsg", "nvml", "kubernetes"}

func TestEventsReachTheCulpritAndTheNodeThroughAnOutage(t *testing.T) {
	n := newNode(t, simnode.Options{})
	pid := n.addPod("chat", n.GPUs[2].UUID+"::0")
	n.addPod("neighbour", n.GPUs[2].UUID+"::1")
	cluster := n.startAPIServer(nil, runningPod("chat", nil), runningPod("neighbour", nil))
	n.startReady(allSources, cluster.flags...)

	cluster.setAway(true)
	n.must(n.Raise(simnode.Xid{GPU: 2, Code: 31, PID: pid}))
	n.awaitFailure("chat")
	n.await("a write to fail", func() bool { return strings.Contains(n.logged(), "cannot write an Event") })
	cluster.setAway(false)

	for name, uid := range map[string]string{"chat": simnode.PodUID(namespace, "chat"), simnode.Name: "node-uid"} {
		n.await("an Event on "+name, func() bool { return len(cluster.eventsOn(name, "GPUXidError")) == 1 })
		event := cluster.eventsOn(name, "")[0]
		wantContains(t, event.Message, "[gpu-health] [USER] Xid 31", "gpu_uuid="+n.GPUs[2].UUID)
		if string(event.InvolvedObject.UID) != uid || event.ReportingInstance != simnode.Name || event.Type != "Warning" {
			t.Errorf("got %+v", event)
		}
		annotation := event.Annotations["gpuwitness.io/incident"]
		wantContains(t, annotation, `"codes":[31]`, `"pod":"chat"`, `"role":"culprit"`, `"lines":[]`)
		if strings.Contains(annotation, "neighbour") {
			t.Errorf("the Event on %s names the bystander: %s", name, annotation)
		}
	}
	if events := cluster.eventsOn("neighbour", ""); len(events) != 0 {
		t.Errorf("the bystander got %+v", events)
	}
	n.want("fail", "live", "chat") // by the pod's status, with no age
}

func TestAGPUThatIsFirstKnownByItsAddressGetsOneEvent(t *testing.T) {
	n := newNode(t, simnode.Options{LogFile: true, NoDriverFiles: true})
	gpu := n.GPUs[1]
	n.must(n.Log("NVRM: GPU " + gpu.BusID() + ": GPU has fallen off the bus."))
	cluster := n.startAPIServer(nil)
	awaitEventNaming := func(name string) {
		n.await("GPUDegraded for "+name, func() bool {
			namesIt := func(event corev1.Event) bool { return strings.Contains(event.Message, name) }
			return slices.ContainsFunc(cluster.eventsOn(simnode.Name, "GPUDegraded"), namesIt)
		})
	}
	n.startReady([]string{"kmsg", "kubernetes"}, append(cluster.flags, "--nvml-library=off")...)
	awaitEventNaming(gpu.BusID())
	// Events are written one at a time, so the next shows that the agent has heard the answer, and will remember it.
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, Via: simnode.ViaLog}))
	n.awaitOnlyNodeEvent(cluster, "GPUXidError")
	n.stop()
	n.startReady(allSources, cluster.flags...)
	awaitEventNaming(gpu.UUID)

	events := cluster.eventsOn(simnode.Name, "GPUDegraded")
	if len(events) != 1 {
		t.Fatalf("got %+v", events)
	}
	wantContains(t, events[0].Annotations["gpuwitness.io/gpu"], `"gpu":"`+gpu.UUID+`"`, `"state":"degraded"`)
}
