package health

import (
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// rest lets time pass while NVML only says that the processes are the same.
func (n *node) rest(d time.Duration) {
	for end := n.now.Boot + d; n.now.Boot < end; {
		n.wait(2 * time.Second)
		n.tracker.Observe(n.now, model.SameUsers{Began: n.now.Boot})
	}
}

func newCalmNode(t *testing.T) (*node, *testPod) {
	t.Helper()
	n := newNode(t)
	p := n.start("trainer", whole(0, 0))
	n.use(&p.process)
	n.watch(calmAfter)
	if !n.tracker.IsCalm() {
		t.Fatal("a node on which nothing happens is not calm")
	}
	return n, p
}

func TestAnythingThatAVerdictMayNeedEndsTheCalm(t *testing.T) {
	for name, happen := range map[string]func(*node, *testPod){
		"a run starts":     func(n *node, p *testPod) { n.restart(p) },
		"a process leaves": func(n *node, _ *testPod) { n.use() },
		"a harmless Xid":   func(n *node, _ *testPod) { n.xid(1, 45, nil) },
		"only an event":    func(n *node, _ *testPod) { n.observe(n.event(1, 45)) },
		"lines are lost":   func(n *node, _ *testPod) { n.observe(model.LogGap{By: n.now.Boot}) },
		"a holder that the API server has not told of": func(n *node, _ *testPod) {
			n.unlisted("quiet", whole(1))
		},
	} {
		n, p := newCalmNode(t)
		if happen(n, p); n.tracker.IsCalm() {
			t.Errorf("%s, and the node stays calm", name)
		}
		if n.watch(2 * time.Minute); !n.tracker.IsCalm() {
			t.Errorf("%s, and the node is never calm again", name)
		}
	}
}

func TestANodeIsNeverCalmWhileNewsCouldBeMissedOrSomethingIsWrong(t *testing.T) {
	for name, happen := range map[string]func(*node){
		"the API server is away": func(n *node) { n.set(model.Kubernetes, model.SourceDown) },
		"there is no API server": func(n *node) { n.set(model.Kubernetes, model.SourceOff) },
		"there is no kernel log": func(n *node) { n.set(model.KernelLog, model.SourceOff) },
		"the kubelet is away":    func(n *node) { n.set(model.PodResources, model.SourceDown) },
		"a GPU has failed":       func(n *node) { n.xid(1, 79, nil, "GPU has fallen off the bus.") },
		"a GPU gives no reading": func(n *node) { n.devices[1].Unresponsive = true },
		"the disk is away":       func(n *node) { n.set(model.Journal, model.SourceDown) },
		"a check has yet to last long enough": func(n *node) {
			n.devices[1].Readings.Fabric = model.Some(model.FabricInProgress)
		},
	} {
		n, _ := newCalmNode(t)
		happen(n)
		if n.watch(2 * time.Minute); n.tracker.IsCalm() {
			t.Errorf("%s, and the node is calm", name)
		}
	}
}

func TestAnUpdateThatChangesNothingIsSavedAndIsNoNews(t *testing.T) {
	n, p := newCalmNode(t)
	for _, update := range []model.Observation{model.Node{}, p.Pod} {
		n.tracker.Save()
		if n.observe(update); !n.tracker.IsCalm() || !n.tracker.IsSaveDue() {
			t.Errorf("after the same %T, calm is %t and a save is due: %t", update, n.tracker.IsCalm(), n.tracker.IsSaveDue())
		}
	}
}

func TestWhatNoReadingWouldEndLetsTheNodeBeCalm(t *testing.T) {
	for name, happen := range map[string]func(*node, *testPod){
		"the journal once lost some history": func(n *node, _ *testPod) {
			n.observe(model.SourceStatus{Source: model.Journal, State: model.SourceOK, Detail: "it was replaced"})
		},
		"a pod's setting is mistyped": func(n *node, p *testPod) {
			mistyped := resultOf(model.Check{Code: "setting-invalid", Layer: model.LayerMonitoring}, true, "A setting is mistyped.")
			mistyped.Subject = model.Subject{Kind: model.SubjectPod, ID: p.UID}
			n.observe(model.Results{At: n.now.Boot, Results: []model.Result{mistyped}})
		},
		"the driver was loaded again, and there is no NVML to verify the GPUs": func(n *node, _ *testPod) {
			n.set(model.NVML, model.SourceDown)
			n.observe(model.DriverLoaded{At: n.now.Boot})
		},
	} {
		n, p := newCalmNode(t)
		happen(n, p)
		n.wait(calmAfter)
		if n.list(); !n.tracker.IsCalm() {
			t.Errorf("%s, and the node is never calm again", name)
		}
	}
}

func TestAStallIsNotFoundFromRareReadingsAlone(t *testing.T) {
	n, _ := newCalmNode(t)
	busy, spinning := gauges(100, 40, 620), gauges(100, 0, 110)
	if n.live(phase{time.Minute, busy, busy}, phase{time.Minute, spinning, spinning}); !n.tracker.IsCalm() {
		t.Error("a short wait ends the calm")
	}
	if _, wasRaised := n.live(phase{stallTime / 2, spinning, spinning}); wasRaised || n.tracker.IsCalm() {
		t.Errorf("halfway to a stall, it is raised: %t, and calm is %t", wasRaised, n.tracker.IsCalm())
	}
}

func TestTheOnlyUserOfACalmNodeIsChargedIfItWasWatched(t *testing.T) {
	for name, test := range map[string]struct{ listsPause, checkpointIsUnseen bool }{
		"watched throughout":               {},
		"the lists of processes paused":    {listsPause: true},
		"nothing says that no holder came": {checkpointIsUnseen: true},
	} {
		t.Run(name, func(t *testing.T) {
			n, p := newCalmNode(t)
			if test.listsPause {
				n.wait(4 * time.Second)
			}
			n.rest(8 * time.Second)
			n.xid(0, 31, nil)
			answer := model.Allocations{Asked: n.now.Boot, Claims: []model.Claim{{Container: p.ref(), Device: p.devices[0]}}}
			if !test.checkpointIsUnseen {
				answer.SameUntil = n.now.Boot
			}
			n.observe(answer)
			n.read()
			n.watch(channelWait)
			if test.listsPause || test.checkpointIsUnseen {
				n.wantDoubt(model.DoubtNotWatching)
			} else {
				n.wantFailed(p)
			}
		})
	}
}

func TestARunsStartIsSavedAgainOnceItHasSettled(t *testing.T) {
	n, p := newCalmNode(t)
	n.restart(p)
	n.tracker.Save()
	var saves []time.Duration
	for began := n.now.Boot; n.now.Boot-began < 6*time.Minute; n.watch(2 * time.Second) {
		if n.tracker.IsSaveDue() {
			saves = append(saves, n.now.Boot-began)
			n.tracker.Save()
		}
	}
	if len(saves) != 2 || saves[0] != calmAfter || saves[1] != calmAfter+5*time.Minute {
		t.Errorf("the journal was written after %v", saves)
	}
}
