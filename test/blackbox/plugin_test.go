package blackbox

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func (n *node) startPlugin() *simnode.Plugin {
	n.t.Helper()
	plugin, err := n.ListenPlugin()
	n.must(err)
	n.t.Cleanup(plugin.Kill)
	n.must(plugin.Register())
	return plugin
}

func (n *node) awaitPlugin(state string) (plugin api.DevicePlugin) {
	n.t.Helper()
	n.await("the plugin to be "+state, func() bool {
		plugin = n.gpus().DevicePlugin
		return plugin.State == state
	})
	return plugin
}

// awaitOnlyNodeEvent waits for an Event on the node, of which there must be no second.
func (n *node) awaitOnlyNodeEvent(cluster *apiServer, reason string) corev1.Event {
	n.t.Helper()
	n.await(reason, func() bool { return len(cluster.eventsOn(simnode.Name, reason)) > 0 })
	events := cluster.eventsOn(simnode.Name, reason)
	if len(events) != 1 {
		n.t.Errorf("got %+v", events)
	}
	return events[0]
}

func TestKilledPluginIsToldOnceThroughAnOutageAndRestartsOfTheAgent(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2})
	plugin, pod := n.startPlugin(), runningPod("nvidia-device-plugin-x7k2p", nil)
	pod.OwnerReferences = []metav1.OwnerReference{{Kind: "DaemonSet"}}
	pod.Status.ContainerStatuses[0].LastTerminationState.Terminated = &corev1.ContainerStateTerminated{ExitCode: 137, Reason: "OOMKilled"}
	cluster := n.startAPIServer(nil, pod)
	n.startReady(allSources, cluster.flags...)
	n.awaitPlugin("registered")

	cluster.setAway(true)
	plugin.Kill()
	down := n.awaitPlugin("down")
	table, _, _ := output(t, command(t.Context(), "gpuwitness", "gpus", "--agent", n.url))
	wantContains(t, table, "Device plugin: down (Died) since", "nothing listens", "OOMKilled")

	n.stop()
	n.startReady(allSources, cluster.flags...)
	if again := n.gpus().DevicePlugin; again.State != "down" || !again.Since.Equal(down.Since) {
		t.Errorf("it was %+v, and after a restart is %+v", down, again)
	}
	n.startPlugin()
	if gap := n.awaitPlugin("registered").LastGap; gap == nil || !gap.Began.Equal(down.Since) || gap.Cause != "Died" {
		t.Errorf("the gap is %+v", gap)
	}
	n.stop()
	cluster.setAway(false)
	n.startReady(allSources, cluster.flags...)

	wantContains(t, n.awaitOnlyNodeEvent(cluster, "GPUDevicePluginDown").Message, "(Died)", "nvidia-gpu.sock", "code 137 (OOMKilled)")
	if back := n.awaitOnlyNodeEvent(cluster, "GPUDevicePluginRecovered"); back.Type != "Normal" {
		t.Errorf("got %+v", back)
	}
}

func TestKubeletRestartIsAWaitAndNoGap(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2})
	plugin := n.startPlugin()
	n.startReady(bothSources)
	n.awaitPlugin("registered")

	n.Kubelet.Stop()
	plugin.Kill()
	n.must(n.Kubelet.Start())
	n.await("the agent to wait for the plugin", func() bool {
		return n.gpus().DevicePlugin.Detail == "The kubelet has restarted. Waiting for the device plugin to register again."
	})
	n.startPlugin()
	if got := n.awaitPlugin("registered"); got.LastGap != nil {
		t.Errorf("got the gap %+v", got.LastGap)
	}
}

func TestSiliconAndSchedulerDisagreeBothWays(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 3})
	n.startPlugin()
	cluster := n.startAPIServer(nil)
	n.startReady(allSources, cluster.flags...)
	n.await("GPU 2 to be offered", func() bool { offered := n.gpu(2).Offered; return offered != nil && *offered })

	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 79}))
	n.must(n.Kubelet.Offer(simnode.GPUResource, n.GPUs[0].UUID, n.GPUs[1].UUID))
	wantContains(t, n.awaitOnlyNodeEvent(cluster, "GPUStillOffered").Message, n.GPUs[1].UUID, "kubectl cordon simnode")
	wantContains(t, n.awaitOnlyNodeEvent(cluster, "GPUWithheld").Message, n.GPUs[2].UUID, "delete its pod")
	table, _, _ := output(t, command(t.Context(), "gpuwitness", "gpus", "--agent", n.url))
	wantContains(t, table, "GPU 1 is still offered", "GPU 2 is healthy, but the device plugin withholds it")
}
