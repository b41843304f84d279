package podresources

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// lookOnce returns what a new source's first poll shows of the plugin.
func lookOnce(t *testing.T, node *simnode.Node, dir string) (seen *model.Registration) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	err := NewKubelet(node.PodResourcesDir(), dir).Watch(ctx, func(observation model.Observation) {
		if answer, ok := observation.(model.Allocations); ok {
			seen = answer.Registration
			stop()
		}
	})
	if err != nil || seen == nil {
		t.Fatalf("got %+v, %v", seen, err)
	}
	return seen
}

func TestPluginIsSeenFromTheOutsideAndNeverSpokenTo(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	rdma, err := new(net.ListenConfig).Listen(t.Context(), "unix", filepath.Join(node.DevicePluginsDir(), "nvidia.com_hostdev.sock"))
	must(err)
	defer rdma.Close()
	plugin, err := node.ListenPlugin()
	must(err)
	defer plugin.Kill()
	must(node.Kubelet.Offer("nvidia.com/hostdev", "0000:3b:00.1"))
	want := func(offers, stale bool, healthy int) {
		t.Helper()
		seen := lookOnce(t, node, node.DevicePluginsDir())
		if seen.Offers != offers || len(seen.Sockets) != 1 || seen.Sockets[0].Stale != stale || seen.Checkpoint.Healthy != healthy ||
			seen.Checkpoint.Written.IsZero() != offers || seen.KubeletStarted.IsZero() {
			t.Errorf("got %+v", seen)
		}
	}
	want(true, false, 0)
	must(node.Kubelet.Offer(simnode.GPUResource))
	want(false, false, 0)
	must(plugin.Register())
	plugin.Kill()
	want(false, true, 2)
	if plugin.SpokenTo() {
		t.Error("the plugin was called")
	}

	if seen := lookOnce(t, node, filepath.Join(node.Dir, "missing")); !strings.Contains(seen.Unreadable, "--device-plugins-dir") {
		t.Errorf("without the directory, got %+v", seen)
	}
}

func TestPodsShowHowGPUsAreHandedOut(t *testing.T) {
	for _, c := range []struct {
		pod, container string
		plugin, dra    bool
	}{
		{"nvidia-device-plugin-daemonset-x7k2p", "nvidia-device-plugin", true, false},
		{"hami-device-plugin-x7k2p", "device-plugin", true, false},
		{"nvidia-device-plugin-mps-control-daemon-x7k2p", "main", false, false},
		{"nvidia-network-operator-sriov-device-plugin-x7k2p", "main", false, false},
		{"nvidia-dra-driver-gpu-kubelet-plugin-x7k2p", "gpus", false, true},
		{"nvidia-dra-driver-gpu-kubelet-plugin-x7k2p", "compute-domains", false, false},
	} {
		node := simnode.ForTest(t, simnode.Options{GPUs: 1})
		node.Kubelet.DropOffers()
		if err := node.Kubelet.AddPod(simnode.Pod{Namespace: "gpu", Name: c.pod, Containers: []simnode.Container{{Name: c.container}}}); err != nil {
			t.Fatal(err)
		}
		if seen := lookOnce(t, node, node.DevicePluginsDir()); seen.PluginPod != c.plugin || seen.DRA != c.dra {
			t.Errorf("%+v: got %+v", c, seen)
		}
	}
}

func TestKubeletIsNewAsSoonAsEitherOfItsSocketsIs(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	started := time.Now()
	for _, dir := range []string{node.PodResourcesDir(), node.DevicePluginsDir()} {
		started = started.Add(time.Minute).Truncate(time.Second)
		if err := os.Chtimes(filepath.Join(dir, "kubelet.sock"), started, started); err != nil {
			t.Fatal(err)
		}
		if got := lookOnce(t, node, node.DevicePluginsDir()).KubeletStarted; !got.Equal(started) {
			t.Errorf("with a new socket in %s, the kubelet started at %v, want %v", dir, got, started)
		}
	}
}
