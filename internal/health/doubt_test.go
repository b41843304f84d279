package health

import (
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// byName has the kubelet list the pods without UIDs, as with no checkpoint.
func (n *node) byName() {
	listed := model.Allocations{Asked: n.now.Boot}
	for _, p := range n.pods {
		ref := p.ref()
		ref.UID = ""
		for _, id := range p.devices {
			listed.Claims = append(listed.Claims, model.Claim{Container: ref, Device: id})
		}
	}
	n.observe(listed)
}

func (n *node) unlisted(name string, devices ...model.DeviceID) *testPod {
	p := &testPod{devices: devices, Pod: model.Pod{Namespace: "ml", Name: name, UID: "uid-" + name}}
	n.pods = append(n.pods, p)
	n.restart(p)
	return p
}

func TestFrozenAgentSparesTheNeighbourOfANewPod(t *testing.T) {
	n := newNode(t)
	n.start("old", whole(0, 0))
	frozenAt := n.now.Boot
	n.wait(5 * time.Second)
	young := n.startNow("young", whole(0, 1))
	n.wait(15 * time.Second)
	late := n.fault(xidLine(0, 31, &young.process), &young.process)
	late.Window.After = frozenAt
	n.observe(late)
	n.wait(time.Minute)
	n.want(model.OK, n.query(n.pods[0], model.Liveness))
}

func TestFrozenAgentDoesNotChargeTheHolderForAHostProcess(t *testing.T) {
	n := newNode(t)
	n.start("chat", whole(0))
	frozenAt := n.now.Boot
	n.wait(5 * time.Second)
	host := model.Process{PID: 77, Started: frozenAt + 2*time.Second}
	late := n.fault(xidLine(0, 31, &host), &host)
	late.Window.After = frozenAt
	n.observe(late)
	n.wait(time.Minute)
	n.wantFailed()
}

func TestDeadRunsXidSparesItsSuccessorWithoutAPI(t *testing.T) {
	for _, line := range []struct {
		code   int
		detail string
	}{{43, "Ch 00000008"}, {45, "Ch 00000008 caused by previous Xid 95"}} {
		t.Run(line.detail, func(t *testing.T) {
			n := newNodeWith(t, Config{}, false)
			chat := n.start("chat", whole(0))
			old := chat.process
			n.xid(0, 31, &old)
			n.wait(5 * time.Second)
			n.restart(chat)
			n.wait(3 * time.Second)
			n.observe(n.fault(xidLine(0, line.code, &old, line.detail), nil)) // its pid is gone
			n.wait(20 * time.Second)
			n.wantFailed()
		})
	}
}

func TestDeadRunsXidSparesItsMPSNeighboursSuccessor(t *testing.T) {
	n := newNode(t)
	n.observe(model.Node{MPS: true})
	a, b := n.start("a", whole(0, 0)), n.start("b", whole(0, 1))
	old := a.process
	n.xid(0, 31, &old)
	n.wait(5 * time.Second)
	n.restart(a)
	n.restart(b)
	n.wait(3 * time.Second)
	n.observe(n.fault(xidLine(0, 43, &old), nil))
	n.wait(20 * time.Second)
	n.wantFailed()
}

func TestChargeWaitsForTheKubeletsNextAnswer(t *testing.T) {
	t.Run("no UIDs", func(t *testing.T) {
		n := newNodeWith(t, Config{}, false)
		a := n.unlisted("a", whole(0, 0))
		n.byName()
		n.wait(time.Minute)
		b := n.unlisted("b", whole(0, 1))
		n.wait(1900 * time.Millisecond)
		n.xid(0, 31, &b.process)
		n.wait(5 * time.Millisecond)
		n.byName() // the nudged poll
		n.wait(time.Minute)
		n.want(model.OK, n.query(a, model.Liveness))
	})
	t.Run("UIDs", func(t *testing.T) {
		n := newNodeWith(t, Config{}, false)
		n.start("a", whole(0, 0))
		b := n.unlisted("b", whole(0, 1))
		n.wait(1900 * time.Millisecond)
		n.xid(0, 31, &b.process)
		n.wait(5 * time.Millisecond)
		n.list()
		n.wait(time.Minute)
		n.wantFailed(b)
	})
}

func TestNamelessHolderCannotBeTwoPods(t *testing.T) {
	n := newNodeWith(t, Config{}, false)
	holder, squatter := n.unlisted("holder", whole(0)), n.unlisted("squatter")
	n.byName()
	n.wait(time.Minute)
	n.devices[0].Users = []model.User{{PID: holder.process.PID, Process: &holder.process}, {PID: squatter.process.PID, Process: &squatter.process}}
	n.read()
	n.xid(0, 31, &squatter.process)
	n.wait(time.Minute)
	n.want(model.OK, n.query(holder, model.Liveness))
}

func TestPodKnownOnlyByItsUIDFailsItsOwnProbe(t *testing.T) {
	n := newNodeWith(t, Config{}, false)
	a := n.unlisted("a", whole(0, 0))
	n.unlisted("b", whole(0, 1))
	n.byName()
	n.wait(time.Minute)
	n.xid(0, 31, &a.process)
	n.byName()
	n.want(model.Fail, n.query(a, model.Liveness)) // gives uid, namespace and pod
}

func TestStaleUsersAreNotStruck(t *testing.T) {
	n := newNode(t)
	squatter := n.start("squatter")
	process := squatter.process
	n.devices[0].Users = []model.User{{PID: process.PID, Process: &process}}
	n.read()
	n.set(model.NVML, model.SourceDown)
	n.wait(time.Minute)
	n.restart(squatter)
	n.wait(5 * time.Hour)
	n.xid(0, 95, nil)
	n.wantFailed()
}

func TestReplicaIsNotChargedWhileTheKubeletIsUnheard(t *testing.T) {
	n := newNode(t)
	a := n.start("a", whole(0, 0))
	n.set(model.PodResources, model.SourceDown)
	n.unlisted("b", whole(0, 1))
	n.wait(time.Hour)
	n.xid(0, 31, nil)
	n.wait(time.Minute)
	if got := n.judge(n.query(a, model.Liveness)); got.Outcome == model.Fail {
		t.Fatal(got)
	}
}

func TestMIGDeviceThatCannotBePlacedIsHitOnlyWithItsWholeGPU(t *testing.T) {
	n := newNode(t)
	pod := n.start("pod", model.DeviceID{ID: "gpu-3-mig-19-4-1", Minor: model.Some(3), ProfileID: model.Some(19), Start: model.Some(4)})
	n.log("NVRM: Xid (PCI:0000:10:00 GPU-I:05): 31, Ch 00000008")
	n.wait(time.Minute)
	n.wantFailed()
	n.xid(0, 79, nil)
	n.wantFailed(pod)
}

func TestDCGMsBacklogIsNotCountedAgain(t *testing.T) {
	for _, historic := range []bool{true, false} {
		n := newNode(t)
		n.xid(0, 31, nil)
		late := n.event(0, 31)
		late.Source, late.Historic = model.DCGM, historic
		n.wait(2 * time.Minute)
		n.xid(0, 45, nil)
		n.observe(late)
		n.wantIncidents("Xid 31 x1", "Xid 45 x1")
	}
}

func TestHostProcessIsRememberedWhileTheDriverIsReleased(t *testing.T) {
	n := newNode(t)
	n.start("chat", whole(0))
	host := model.Process{PID: 77, Started: time.Minute}
	n.devices[0].Users = []model.User{{PID: host.PID, Process: &host}}
	n.read()
	n.observe(model.SourceStatus{Source: model.NVML, State: model.SourceOff, Released: true})
	n.wait(2 * time.Minute)
	n.observe(n.fault(xidLine(0, 31, &host), nil)) // it has exited by the time its line is read
	n.wait(time.Minute)
	n.wantFailed()
}

func TestTimeoutAfterAnExceptionInTheHistorySparesTheNeighbours(t *testing.T) {
	n := newNode(t)
	buggy := n.start("buggy", whole(0, 1))
	n.start("neighbour", whole(0, 2))
	old := n.fault(xidLine(0, 13, &buggy.process), nil)
	old.Historic, old.Window.After = true, 0
	n.observe(old)
	n.wait(4 * time.Second)
	n.xid(0, 109, &buggy.process)
	n.wait(time.Minute)
	n.wantFailed(buggy)
}

func TestPodDeletedByForceKeepsItsGPUFromItsNamesake(t *testing.T) {
	n := newNode(t)
	n.start("web-0", whole(0))
	namesake := &testPod{Pod: model.Pod{Namespace: "ml", Name: "web-0", UID: "new"}}
	n.restart(namesake)
	n.wait(5 * time.Second)
	n.list() // the kubelet still has the old one
	n.xid(0, 95, nil)
	n.want(model.Unknown, n.query(namesake, model.Liveness))
}
