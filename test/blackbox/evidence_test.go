package blackbox

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestIncidentsSayWhatConvictedAndWhatSpared(t *testing.T) {
	n := newNode(t, simnode.Options{})
	owner := n.addPod("owner", n.GPUs[0].UUID+"::0")
	caller := n.addPod("caller", n.GPUs[0].UUID+"::1")
	n.startReady(bothSources)

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 13, PID: caller, Detail: "Graphics Exception: ESR 0x50c730=0x30009"}))
	n.await("the doubt", func() bool { found := n.incidents(""); return len(found) == 1 && found[0].Doubt == "shared" })
	n.want("ok", "live", "caller", oldRun)

	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 43, PID: owner}))
	n.awaitFailure("owner")
	n.want("ok", "live", "caller", oldRun)
	if incident := n.incidents("")[0]; !slices.Equal(incident.Evidence, []string{"channel"}) || incident.Doubt != "" {
		t.Errorf("got %+v", incident)
	}
}

func TestHostProcessThatFaultsDuringAnUpgradeFailsNobody(t *testing.T) {
	n := newNode(t, simnode.Options{LogFile: true})
	n.addPod("holder", n.GPUs[0].UUID)
	n.startReady(bothSources)
	n.stop()
	const exited = 77
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: exited, Via: simnode.ViaLog}))

	n.startReady(bothSources)

	n.await("the doubt", func() bool { found := n.incidents(""); return len(found) == 1 && found[0].Doubt == "not-watching" })
	n.want("ok", "live", "holder", oldRun)
}

func TestLogRestoresWhatALostJournalKnew(t *testing.T) {
	n := newNode(t, simnode.Options{LogFile: true})
	n.addPod("buggy", n.GPUs[0].UUID)
	// The log's clock is given room to drift from the boot on, so only a process
	// as old as that is surely older than its line, however long this machine has been up.
	pid, err := n.StartProcess(simnode.Process{PodUID: simnode.PodUID(namespace, "buggy"), Started: time.Second})
	n.must(err)
	n.addPod("trainer", n.GPUs[1].UUID)
	n.addPod("neighbour", n.GPUs[2].UUID)
	n.startReady([]string{"kmsg"}, "--nvml-library=off")
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: pid}))
	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 48}))
	n.awaitFailure("trainer")
	n.stop()
	n.must(os.Truncate(n.journalPath(), 100))
	n.must(os.Remove(n.journalPath() + ".spare"))

	n.startReady([]string{"kmsg"}, "--nvml-library=off")

	const sinceBeforeTheBoot = "age=100000000"
	n.await("the GPU to fail again", func() bool { return n.gpu(1).State == "failed" })
	n.want("fail", "live", "trainer", sinceBeforeTheBoot)
	n.want("ok", "live", "trainer", newRun)
	n.want("ok", "ready", "neighbour", sinceBeforeTheBoot)
	n.await("the culprit to fail again", func() bool {
		return n.get("/probe/live?namespace="+namespace+"&pod=buggy&"+sinceBeforeTheBoot).verdict == "fail"
	})
}

func TestLongBacklogLosesNoIncident(t *testing.T) {
	const faults = 3000
	n := newNode(t, simnode.Options{LogFile: true})
	n.startReady([]string{"kmsg"}, "--nvml-library=off")
	n.stop()
	// Each switch has an incident of its own.
	var lines []string
	for i := range faults {
		lines = append(lines, fmt.Sprintf("nvidia-nvswitch0: SXid (PCI:%04x:05:00.0): 12028, Non-fatal, Link 10 egress non-posted PRIV error", i))
	}
	n.must(n.Log(lines...))

	n.startReady([]string{"kmsg"}, "--nvml-library=off")

	for deadline := time.Now().Add(patience); len(n.incidents("limit=5000")) != faults; n.letPass(time.Second) {
		if time.Now().After(deadline) {
			t.Fatalf("%d of %d incidents are listed", len(n.incidents("limit=5000")), faults)
		}
	}
}
