package blackbox

import (
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestDCGMAloneDoesTheMainJob(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 3, DCGM: true, NoDriverFiles: true})
	n.addPod("buggy", n.GPUs[0].UUID)
	n.addPod("unlucky", n.GPUs[1].UUID)
	n.addPod("spared", n.GPUs[2].UUID)
	n.must(n.Raise(simnode.Xid{GPU: 2, Code: 31, Via: simnode.ViaDCGM})) // history
	n.startReady([]string{"dcgm"}, append(n.DCGMFlags(), "--kmsg=off", "--nvml-library=off")...)

	faults := n.raiseUnnamed("buggy", simnode.Xid{GPU: 0, Code: 31, Via: simnode.ViaDCGM})
	wantContains(t, n.awaitFailure("buggy"), "Xid 31", "GPU 0")
	n.want("ok", "live", "buggy", newRun)
	n.want("ok", "live", "unlucky", oldRun)

	n.must(n.StopEngine())
	wantContains(t, n.awaitSource("dcgm", "down").Detail, simnode.EngineAddress, "nv-hostengine")
	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 48, Via: simnode.ViaDCGM}))
	n.must(n.StartEngine())
	wantContains(t, n.awaitFailure("unlucky"), "Xid 48", "GPU 1")
	n.awaitSource("dcgm", "ok")

	n.want("ok", "live", "spared", oldRun)
	for index, want := range []struct {
		code, count int
		state       string
	}{{31, faults, "healthy"}, {48, 1, "failed"}, {31, 1, "healthy"}} {
		if gpu := n.gpu(index); gpu.State != want.state || gpu.Xids[want.code] != want.count {
			t.Errorf("GPU %d is %s with Xids %v, want %+v", index, gpu.State, gpu.Xids, want)
		}
	}
}

func TestRestartOfDCGMFailsNobodyForAnOldXid(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 2, DCGM: true, NoDriverFiles: true})
	n.addPod("chat", n.GPUs[0].UUID)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 120, Via: simnode.ViaAll}))
	n.must(n.ResetGPU(0))
	n.startReady([]string{"dcgm"}, append(n.DCGMFlags(), "--kmsg=off", "--nvml-library=off")...)

	n.must(n.RestartEngine(time.Microsecond))
	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 43, Via: simnode.ViaDCGM})) // which arrives after the replay
	n.awaitXids(1, 43, 1)
	n.awaitSource("dcgm", "ok")
	n.want("ok", "live", "chat", oldRun)
	if gpu := n.gpu(0); gpu.State == "failed" || gpu.Xids[120] != 1 {
		t.Errorf("the GPU is %s with Xids %v, want one 120 in its history", gpu.State, gpu.Xids)
	}
}

func TestAMalformedDCGMAddressIsRefused(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	args := append([]string{"agent", "--listen=127.0.0.1:0", "--dcgm=simnode.invalid"}, n.AgentFlags()...)
	_, stderr, exitCode := output(t, command(t.Context(), "gpuwitness", args...))
	wantContains(t, stderr, "--dcgm", "HOST:PORT")
	if exitCode == 0 {
		t.Error("the agent exited 0")
	}
}
