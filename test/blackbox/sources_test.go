package blackbox

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestMissingSourcesAreExplainedAndRetried(t *testing.T) {
	n := newNode(t, simnode.Options{LogFile: true})
	n.addPod("chat", n.GPUs[0].UUID)
	n.Kubelet.Stop()
	dir := t.TempDir()
	kmsg, library := filepath.Join(dir, "kmsg"), filepath.Join(dir, "libnvidia-ml.so.1")
	n.start("--kmsg="+kmsg, "--nvml-library="+library)

	wantContains(t, n.awaitSource("kmsg", "down").Detail, kmsg, "--kmsg")
	wantContains(t, n.awaitSource("nvml", "down").Detail, library, "--nvml-library")
	wantContains(t, n.awaitSource("podresources", "down").Detail, "kubelet.sock", "--pod-resources-dir")
	if ready, alive := n.get("/readyz"), n.get("/healthz"); ready.status != http.StatusServiceUnavailable || alive.status != http.StatusOK {
		t.Errorf("blind, /readyz = %+v and /healthz = %+v", ready, alive)
	}

	n.must(n.Kubelet.Start())
	n.awaitSource("podresources", "ok")
	n.want("unknown", "live", "chat", oldRun)
	if state := n.gpu(0).State; state != "unknown" {
		t.Errorf("blind, the GPU is %s", state)
	}

	n.must(os.Symlink(n.Kmsg(), kmsg))
	n.awaitSource("kmsg", "ok")
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 95}))
	n.awaitFailure("chat")
}

func TestCrashedChildIsReplaced(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("chat", n.GPUs[0].UUID)
	n.startReady([]string{"nvml"}, "--kmsg=off")

	n.must(n.Crash(simnode.EveryCall))
	n.awaitSource("nvml", "down")
	n.want("unknown", "live", "chat", oldRun)

	n.must(n.Heal())
	n.awaitSource("nvml", "ok")
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitFailure("chat")
}

func TestKubeletOutageChangesNoVerdict(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("chat", n.GPUs[0].UUID)
	n.addPod("neighbour", n.GPUs[1].UUID)
	n.startReady(bothSources)

	n.Kubelet.Stop()
	n.awaitSource("podresources", "down")
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitFailure("chat")
	n.want("ok", "live", "neighbour", oldRun)

	n.must(n.Kubelet.RemovePod(namespace, "neighbour"))
	n.must(n.Kubelet.Start())
	n.await("the deleted pod to go", func() bool { return len(n.gpu(1).Holders) == 0 })
	n.want("fail", "live", "chat", oldRun)
}

func TestFaultBeforeTheKubeletAnswersStillReachesItsRun(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("chat", n.GPUs[0].UUID)
	n.Kubelet.Stop()
	n.start()
	n.awaitSource("kmsg", "ok")
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitXids(0, 48, 1)

	n.must(n.Kubelet.Start())
	n.awaitFailure("chat")
}
