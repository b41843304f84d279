package blackbox

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// These tests spell out each name, since users' queries and alerts depend on it.

// awaitHolderAndNodeEvent waits for one reason on both, and checks its type and words.
func (n *node) awaitHolderAndNodeEvent(cluster *apiServer, reason, kind string, words ...string) {
	n.t.Helper()
	for _, name := range []string{"holder", simnode.Name} {
		n.await(reason+" on "+name, func() bool { return len(cluster.eventsOn(name, reason)) > 0 })
		event := cluster.eventsOn(name, reason)[0]
		wantContains(n.t, event.Message, words...)
		if event.Type != kind {
			n.t.Errorf("%s on %s is %s, want %s", reason, name, event.Type, kind)
		}
	}
}

func TestEventsFollowAGPUFromDegradedThroughFailedToRecovered(t *testing.T) {
	n := newNode(t, simnode.Options{})
	uuid := n.GPUs[3].UUID
	n.addPod("holder", uuid)
	n.addPod("neighbour", n.GPUs[4].UUID)
	cluster := n.startAPIServer(nil, runningPod("holder", nil), runningPod("neighbour", nil))
	n.startReady(allSources, cluster.flags...)

	n.must(n.Raise(simnode.Xid{GPU: 3, Code: 63, Via: simnode.ViaLog}))
	n.awaitHolderAndNodeEvent(cluster, "GPUDegraded", corev1.EventTypeWarning, uuid, "Xid 63")

	n.must(n.RaiseSXid(simnode.SXid{Port: simnode.PortOf(3, 5), Code: 20034, Fatal: true}))
	n.awaitHolderAndNodeEvent(cluster, "GPUSXidError", corev1.EventTypeWarning, uuid, "SXid 20034")
	n.awaitHolderAndNodeEvent(cluster, "GPUFailed", corev1.EventTypeWarning, uuid)

	for query, want := range map[string]bool{"namespace=" + namespace: true, "namespace=other": false, "pod=neighbour": false} {
		if got := n.incidents(query); (len(got) > 0) != want {
			t.Errorf("/incidents?%s has %+v", query, got)
		}
	}

	n.order(0, "clear", uuid)
	n.awaitHolderAndNodeEvent(cluster, "GPURecovered", corev1.EventTypeNormal, uuid)
	if events := cluster.eventsOn("neighbour", ""); len(events) != 0 {
		t.Errorf("the neighbour got %+v", events)
	}
}

func TestBlindAgentSaysSoOnItsNode(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	cluster := n.startAPIServer(nil)
	missing := n.Dir + "/missing"
	n.startReady([]string{"kubernetes"}, append(cluster.flags, "--kmsg="+missing, "--nvml-library=off")...)

	n.awaitSample(1, "blind")
	wantContains(t, n.awaitOnlyNodeEvent(cluster, "GPUMonitoringBlind").Message, missing)
}

func TestMetricFollowsTheDevicePlugin(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	plugin := n.startPlugin()
	n.startReady(bothSources)
	n.awaitSample(1, "device_plugin_registered")
	plugin.Kill()
	n.awaitSample(0, "device_plugin_registered")
}
