package blackbox

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestApplicationFaultFailsItsRunAndNoOther(t *testing.T) {
	n := newNode(t, simnode.Options{})
	pid := n.addPod("chat", n.GPUs[2].UUID)
	n.addPod("neighbour", n.GPUs[3].UUID)
	n.startReady(bothSources)
	n.want("ok", "live", "chat", oldRun)

	n.must(n.Raise(simnode.Xid{GPU: 2, Code: 31, PID: pid}))

	wantContains(t, n.awaitFailure("chat"), "Xid 31 on GPU 2: ", n.GPUs[2].UUID, "Restart the application")
	n.want("fail", "ready", "chat", oldRun)
	n.want("ok", "live", "chat", newRun)
	n.want("ok", "ready", "chat", newRun)
	n.want("ok", "live", "chat", oldRun, "fail-on=hardware")
	n.want("ok", "live", "neighbour", oldRun, "fail-on=any")
	n.want("unknown", "live", "stranger", oldRun)
	if got := n.get("/probe/live?age=3600&container=main&uid=" + simnode.PodUID(namespace, "chat")); got.verdict != "fail" {
		t.Errorf("by UID: %+v, want fail", got)
	}
	if state := n.gpu(2).State; state != "healthy" {
		t.Errorf("the GPU is %s, want healthy", state)
	}
}

func TestFailOnSetsTheProbesDefault(t *testing.T) {
	failed := map[string][]string{"none": nil, "hardware": {"victim"}, "fatal": {"victim", "culprit"}, "any": {"victim", "culprit", "unharmed"}}
	for flag := range failed {
		t.Run(flag, func(t *testing.T) {
			n := newNode(t, simnode.Options{})
			codes := map[string]int{"victim": 95, "culprit": 31, "unharmed": 63}
			pods, pids := failed["any"], map[string]int{}
			for gpu, pod := range pods {
				pids[pod] = n.addPod(pod, n.GPUs[gpu].UUID)
			}
			n.startReady(bothSources, "--fail-on="+flag)
			for gpu, pod := range pods {
				n.must(n.Raise(simnode.Xid{GPU: gpu, Code: codes[pod], PID: pids[pod], Via: simnode.ViaLog}))
				n.awaitXids(gpu, codes[pod], 1)
			}

			verdicts := map[bool]string{true: "fail", false: "ok"}
			for _, pod := range pods {
				n.want(verdicts[slices.Contains(failed[flag], pod)], "live", pod, oldRun)
				for query := range failed {
					n.want(verdicts[slices.Contains(failed[query], pod)], "live", pod, oldRun, "fail-on="+query)
				}
			}
		})
	}
}

func TestLostGPURestartsOnceAndStaysUnready(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("trainer", n.GPUs[4].UUID, n.GPUs[5].UUID)
	n.startReady(bothSources)

	n.must(n.Raise(simnode.Xid{GPU: 5, Code: 79}))

	wantContains(t, n.awaitFailure("trainer"), "Xid 79 on GPU 5")
	n.await("NVML to find the GPU lost", func() bool { return n.gpu(5).Lost })
	n.want("ok", "live", "trainer", newRun)
	n.want("fail", "ready", "trainer", newRun)
	if gpu := n.gpu(5); gpu.State != "failed" || gpu.Action != "reboot-node" || gpu.Xids[79] != 1 || gpu.Serial != n.GPUs[5].Serial {
		t.Errorf("/gpus says %+v", gpu)
	}
	if incidents := n.incidents(""); len(incidents) != 1 || len(incidents[0].Containers) != 1 || incidents[0].Containers[0].Role != "victim" {
		t.Errorf("/incidents says %+v, want one, with one victim", incidents)
	}
}

func TestLostGPUKeepsItsIndexAcrossARestart(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 4})
	n.startReady(bothSources)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 79}))
	n.await("NVML to find the GPU lost", func() bool { return n.gpu(0).Lost })

	n.stop()
	n.startReady(bothSources)

	if gpu := n.gpu(0); gpu.Index == nil || *gpu.Index != 0 || gpu.State != "failed" {
		t.Fatalf("/gpus says %+v", gpu)
	}
	n.awaitSample(1, "gpu_state", "gpu=0", "UUID="+n.GPUs[0].UUID, "state=failed")
	wantContains(t, n.order(0, "report", "0", "--agent", n.url), n.GPUs[0].UUID)
	wantContains(t, n.order(0, "clear", "0"), n.GPUs[0].UUID)
}

func TestAnIncidentDatesEachOfItsFaults(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 1})
	n.startReady([]string{"kmsg"}, "--nvml-library=off")
	for count := 1; count <= 2; count++ {
		n.must(n.Raise(simnode.Xid{Code: 63}))
		n.awaitXids(0, 63, count)
	}
	n.must(n.Raise(simnode.Xid{Code: 48}))
	n.awaitXids(0, 48, 1)

	faults := n.incidents("")[0].Faults
	if len(faults) != 2 || faults[0].Kind != "xid" || faults[0].Code != 63 || faults[0].Count != 2 || faults[1].Code != 48 {
		t.Fatalf("the faults are %+v", faults)
	}
	if faults[0].FirstSeen.IsZero() || faults[1].FirstSeen.Before(faults[0].LastSeen) {
		t.Errorf("the Xid 48 came last, but the faults are %+v", faults)
	}
}

func TestEitherSourceAloneDoesTheJob(t *testing.T) {
	for name, test := range map[string]struct {
		options      simnode.Options
		source, flag string
	}{
		"kernel log":           {simnode.Options{}, "kmsg", "--nvml-library=/no/such/library"},
		"kernel log, no /proc": {simnode.Options{NoDriverFiles: true, LogFile: true}, "kmsg", "--nvml-library=off"},
		"NVML":                 {simnode.Options{NoDriverFiles: true}, "nvml", "--kmsg=off"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, test.options)
			pid := n.addPod("chat", n.GPUs[1].UUID)
			n.addPod("trainer", n.GPUs[6].UUID)
			n.startReady([]string{test.source}, test.flag)
			if got := n.get("/readyz"); got.status != http.StatusOK {
				t.Errorf("/readyz = %+v", got)
			}

			n.raiseUnnamed("chat", simnode.Xid{GPU: 1, Code: 31, PID: pid}) // NVML's event has no pid
			n.want("ok", "live", "trainer", oldRun)

			n.must(n.Raise(simnode.Xid{GPU: 6, Code: 48}))
			n.awaitFailure("trainer")
		})
	}
}

func TestTwoSourcesCountAFaultOnce(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.startReady(bothSources)
	for range 3 {
		n.must(n.Raise(simnode.Xid{GPU: 0, Code: 43}))
	}
	// Each source keeps its order, so these two arrive after all of its 43s.
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 63, Via: simnode.ViaLog}))
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 92, Via: simnode.ViaNVML}))
	n.awaitXids(0, 63, 1)
	n.awaitXids(0, 92, 1)

	if incidents := n.incidents("gpu=0"); n.gpu(0).Xids[43] != 3 || len(incidents) != 1 || incidents[0].Count != 5 {
		t.Errorf("counts = %v and %+v, want three 43s in one incident of five", n.gpu(0).Xids, incidents)
	}
}

func TestHistoryAndHarmlessCodesRestartNothing(t *testing.T) {
	n := newNode(t, simnode.Options{LogFile: true})
	pid := n.addPod("chat", n.GPUs[0].UUID)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: pid}))
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.startReady(bothSources)
	n.want("ok", "ready", "chat", oldRun, "fail-on=any")
	if gpu := n.gpu(0); gpu.State != "degraded" || gpu.Xids[48] != 1 {
		t.Errorf("after a 48 in the history, /gpus says %+v", gpu)
	}

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 45, PID: pid}))
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 63}))
	n.awaitXids(0, 63, 1)
	n.want("ok", "ready", "chat", oldRun)
	n.want("fail", "live", "chat", oldRun, "fail-on=any")
}

func TestFrozenAgentSparesTheRunThatBeganMeanwhile(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("trainer", n.GPUs[0].UUID)
	n.startReady(bothSources)

	n.must(n.agent.Process.Signal(syscall.SIGSTOP))
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	successorBegan := time.Now()
	n.await("the next run to be older than any rounding", func() bool { return time.Since(successorBegan) > 2*time.Second })
	n.must(n.agent.Process.Signal(syscall.SIGCONT))

	n.awaitFailure("trainer")
	n.want("ok", "live", "trainer", fmt.Sprint("age=", int(time.Since(successorBegan).Seconds())))
}

func TestWholeNodeScope(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("trainer", n.GPUs[0].UUID)
	n.startReady(bothSources)
	if got := n.get("/probe/live?scope=node"); got.verdict != "ok" {
		t.Errorf("before any fault: %+v", got)
	}
	n.must(n.Raise(simnode.Xid{GPU: 7, Code: 120}))
	n.await("the node to fail", func() bool { return n.get("/probe/live?scope=node&"+oldRun).verdict == "fail" })
	if got := n.get("/probe/live"); got.verdict != "unknown" || got.status != http.StatusOK {
		t.Errorf("with neither pod nor scope: %+v", got)
	}
}

func TestATenantsTextChangesNoOtherVerdict(t *testing.T) {
	n := newNode(t, simnode.Options{})
	pid := n.addPod("tenant", n.GPUs[0].UUID+"::0")
	neighbour := n.addPod("neighbour", n.GPUs[0].UUID+"::1")
	n.addPod("elsewhere", n.GPUs[1].UUID)
	n.startReady([]string{"kmsg"}, "--nvml-library=off")
	fatal := fmt.Sprintf("NVRM: Xid (PCI:%s): 79, GPU has fallen off the bus.", n.GPUs[1].PCI)

	n.must(n.LogRaw("12,0,1,-;" + fatal + "\n")) // written to /dev/kmsg from user space
	n.must(n.Log(
		"audit: type=1400 name=\""+fatal+"\"",
		fmt.Sprintf("NVRM: Xid (PCI:%s): 45, pid=%d, name=x, %s %s", n.GPUs[0].PCI, pid, strings.Repeat("A", 8<<10), fatal),
	))
	for _, comm := range []string{fmt.Sprint("x, pid=", neighbour), "): 79, ", "\x1b[2J\nNVRM: Xid"} {
		n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: pid, Comm: comm}))
	}

	n.awaitXids(0, 31, 3)
	n.awaitFailure("tenant")
	n.want("ok", "ready", "neighbour", oldRun)
	n.want("ok", "ready", "elsewhere", oldRun, "fail-on=any")
	for _, line := range n.incidents("")[0].Lines {
		if len(line) > 512 || strings.ContainsAny(line, "\x1b\n") {
			t.Errorf("an incident keeps the line %q", line)
		}
	}
}
