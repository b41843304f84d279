package blackbox

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestAGPUThatComesBackWithFewerLanesAndLinksStaysFailedAndSaysWhy(t *testing.T) {
	n := newNode(t, simnode.Options{})
	cluster := n.startAPIServer(nil)
	n.startReady(allSources, cluster.flags...)
	n.await("a reading", func() bool { return n.gpu(0).NVLinks.Up == simnode.Links })
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 79}))
	failure := n.awaitObject(cluster, "for the fault", func(s v1alpha1.Spec) bool { return s.ID != "" })
	n.stop()

	n.must(n.Reboot())
	readings := simnode.Readings{simnode.PCIeWidth: 4}
	for link := range 4 {
		readings[simnode.LinkUp(link)] = 0
	}
	n.must(n.SetReadings(0, readings))
	n.startReady(allSources, cluster.flags...)
	const why = "falls short: 4 of its 18 NVLinks are down; its PCIe link has 4 lanes instead of 16."
	n.awaitObject(cluster, "that says why it lasts", func(s v1alpha1.Spec) bool {
		return s.ID == failure.ID && s.Until == nil && strings.Contains(s.Progress.Shortfall, why)
	})
	n.await("an Event that says why", func() bool {
		return slices.ContainsFunc(cluster.eventsOn(simnode.Name, "GPUFailed"), func(e corev1.Event) bool { return strings.Contains(e.Message, why) })
	})
	wantContains(t, strings.Join(n.gpu(0).Reasons, " "), why)
	if events := cluster.eventsOn(simnode.Name, "GPURecovered"); len(events) > 0 || n.gpu(0).State != "failed" || n.gpu(1).State != "healthy" {
		t.Fatalf("GPU 0 is %s and GPU 1 is %s, after %+v", n.gpu(0).State, n.gpu(1).State, events)
	}

	readings = simnode.Readings{simnode.PCIeWidth: 16}
	for link := range 4 {
		readings[simnode.LinkUp(link)] = 1
	}
	n.must(n.SetReadings(0, readings))
	n.awaitObject(cluster, "that has ended", func(s v1alpha1.Spec) bool { return s.ID == failure.ID && s.Until != nil && s.Progress.Shortfall == "" })
}
