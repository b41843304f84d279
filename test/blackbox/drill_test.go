package blackbox

import (
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestDrillFailsTheNamedRunAndIsMarkedEverywhere(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("chat", n.GPUs[2].UUID+"::0")
	n.addPod("neighbour", n.GPUs[2].UUID+"::1")
	cluster := n.startAPIServer(nil, runningPod("chat", nil), runningPod("neighbour", nil))
	n.startReady(allSources, cluster.flags...)
	drill := func(args ...string) (string, int) {
		stdout, stderr, code := output(t, command(t.Context(), "gpuwitness", append([]string{"drill", "--state-dir", n.StateDir()}, args...)...))
		return stdout + stderr, code
	}
	for args, want := range map[string]string{"chat": "NAMESPACE/POD", "ml/other": "ml/chat/main", "ml/chat/sidecar": "holds no GPU", "ml/chat --for=2h": "--for"} {
		if said, code := drill(strings.Fields(args)...); code != 1 || !strings.Contains(said, want) {
			t.Errorf("drill %s: exit %d, %s", args, code, said)
		}
	}
	n.want("ok", "live", "chat", oldRun)

	if said, code := drill("ml/chat"); code != 0 || strings.Contains(said, "Warning") {
		t.Fatalf("exit %d, %s", code, said)
	}

	wantContains(t, n.awaitFailure("chat"), "Drill on GPU 2")
	n.want("ok", "live", "chat", newRun)
	n.want("ok", "ready", "neighbour", oldRun, "fail-on=any")
	for _, name := range []string{"chat", simnode.Name} {
		n.await("GPUDrill on "+name, func() bool { return len(cluster.eventsOn(name, "GPUDrill")) == 1 })
		if events := cluster.eventsOn(name, ""); len(events) != 1 {
			t.Errorf("%s has the Events %+v", name, events)
		}
	}
	if incidents, gpu := n.incidents(""), n.gpu(2); len(incidents) != 1 || !incidents[0].Drill || gpu.State != "healthy" || len(gpu.Xids) != 0 {
		t.Errorf("got %+v and %+v", incidents, gpu)
	}
	if report, _, _ := output(t, command(t.Context(), "gpuwitness", "report", "2", "--agent", n.url)); !strings.Contains(report, n.GPUs[2].UUID) || strings.Contains(report, "Drill") {
		t.Errorf("the GPU's report is:\n%s", report)
	}
}
