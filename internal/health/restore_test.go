package health

import (
	"encoding/json"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

// restartAgent passes the tracker's state through JSON to a new one. meanwhile
// is what happens while there is none.
func (n *node) restartAgent(meanwhile func()) model.LogPosition {
	n.t.Helper()
	n.snapshot()
	var saved record.Changes
	if text, err := json.Marshal(n.tracker.Save()); err != nil || json.Unmarshal(text, &saved) != nil {
		n.t.Fatalf("save: %v", err)
	}
	for _, incident := range saved.Incidents {
		n.journal[incident.Serial] = incident
	}
	config, sources := n.tracker.config, maps.Clone(n.tracker.sources)
	meanwhile()
	config.BootID = n.bootID
	n.tracker = NewTracker(config, n.now)
	position := n.tracker.Restore(saved.State, record.Each(slices.Sorted(maps.Keys(n.journal)), func(serial uint64) record.Incident { return n.journal[serial] }))
	for _, status := range sources {
		n.tracker.Observe(n.now, status)
	}
	return position
}

func (n *node) reboot() {
	n.restartAgent(func() {
		n.bootID, n.pods = n.bootID+"+", nil
		n.now = model.Moment{Boot: time.Minute, Wall: n.now.Wall.Add(5 * time.Minute)}
	})
}

// catchUp has the API server and the kubelet say how things stand.
func (n *node) catchUp() {
	listed := map[string]bool{}
	for _, p := range n.pods {
		listed[p.UID] = true
	}
	n.observe(model.PodList{UIDs: listed})
	for _, p := range n.pods {
		n.observe(p.Pod)
	}
	n.list()
}

func TestPropertyRestartChangesNothing(t *testing.T) {
	explore(t, func() func(*rapid.T, *world) {
		return func(t *rapid.T, w *world) {
			if rapid.IntRange(0, 7).Draw(t, "restart") != 7 {
				return
			}
			verdicts := func() (all []model.Verdict) {
				for _, p := range w.pods {
					all = append(all, w.judge(w.query(p, model.Readiness)), w.judge(model.Query{Who: p.ref(), FailOn: model.FailOnAny}))
				}
				return append(all, w.judge(model.Query{WholeNode: true}))
			}
			before, verdictsBefore := w.snapshot(), verdicts()
			w.restartAgent(func() {})
			after := w.snapshot()
			if diff := cmp.Diff(before.Incidents, after.Incidents, cmpopts.EquateEmpty()) + cmp.Diff(verdictsBefore, verdicts()) +
				cmp.Diff(before.GPUs, after.GPUs, cmpopts.EquateEmpty()); diff != "" {
				t.Fatal(diff)
			}
		}
	})
}

func TestChargeSurvivesARestart(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	n.xid(0, 31, nil)
	n.watch(2 * time.Second)
	n.restartAgent(func() { n.wait(time.Second) })
	n.wantFailed()
	n.wait(time.Minute)
	n.wantFailed(chat)
	n.wantIncidents("Xid 31 x1 chat:culprit")
}

func TestFaultWhileAwayIsLaidOnThePodThatHeldTheGPUThen(t *testing.T) {
	for _, test := range []struct {
		code     int
		faultsAt time.Duration
		want     string
	}{
		{95, time.Minute, "Xid 95 x1 first:victim"},
		{31, time.Minute, "Xid 31 x1 first:bystander"},
		{95, 3 * time.Minute, "Xid 95 x1 second:victim"},
	} {
		n := newNode(t)
		first := n.start("first", whole(0))
		left := n.now.Boot
		n.restartAgent(func() {
			n.wait(2 * time.Minute)
			n.remove(first)
			n.start("second", whole(0))
		})
		n.catchUp()
		missed := n.fault(xidLine(0, test.code, nil), nil)
		missed.Window.After, missed.Likely = left, model.Window{After: left + test.faultsAt, By: left + test.faultsAt}
		n.observe(missed)
		n.wait(time.Minute)

		n.wantIncidents(test.want)
		n.wantFailed() // the log's clock is not enough to kill by
	}
}

func TestEveryIncidentOfABacklogGetsItsRoles(t *testing.T) {
	n := newNode(t)
	trainer := n.start("trainer", whole(0))
	left := n.now.Boot
	n.restartAgent(func() { n.wait(time.Hour) })
	for _, at := range []model.Uptime{left + time.Minute, left + 10*time.Minute} {
		missed := n.fault(xidLine(0, 95, nil), nil)
		missed.Window.After, missed.Likely = left, model.Window{After: at, By: at}
		n.tracker.Observe(n.now, missed)
	}
	n.wantFailed(trainer)
	n.wantIncidents("Xid 95 x1 trainer:victim", "Xid 95 x1 trainer:victim")
}

func TestCursorIsSavedWithItsFaults(t *testing.T) {
	n := newNode(t)
	n.observe(model.LogPosition{Last: model.Some(model.LogRecord{Sequence: 7}), Empty: n.now.Boot})
	fault := n.fault(xidLine(0, 45, nil), nil)
	fault.Record.Sequence = 9
	n.observe(fault)
	n.observe(model.LogPosition{Last: model.Some(model.LogRecord{Sequence: 8}), Empty: n.now.Boot}) // read before that fault was queued
	if position := n.restartAgent(func() {}); position.Last.Value.Sequence != 9 || position.Empty != n.now.Boot {
		t.Errorf("got %+v", position)
	}
}

func TestIncidentIsNewsOnceItsVerdictIsSettled(t *testing.T) {
	n := newNode(t)
	n.start("chat", whole(0))
	n.xid(0, 45, nil)
	n.xid(0, 31, nil)
	n.wait(5 * time.Second)
	n.restartAgent(func() {})
	n.wait(20 * time.Second)
	n.xid(0, 43, nil)
	n.restartAgent(func() {})
	n.wait(time.Hour)
	if len(n.news) != 1 || n.news[0].Cause.Code != 31 || n.news[0].Containers[0].Role != model.Culprit {
		t.Errorf("the news is %+v", n.news)
	}
}

func TestRoutineReadingsLeaveNothingToSave(t *testing.T) {
	n := newNode(t)
	n.start("chat", whole(0))
	n.tracker.Save()
	n.readFor(time.Minute, model.Readings{TemperatureC: model.Some(60)})
	n.list()
	if n.tracker.Unsaved() {
		t.Error("an idle node would keep the disk busy")
	}
}

// missedAt dates a fault as one from the backlog of an agent that left at a time.
func missedAt(fault model.Fault, left, likely model.Uptime) model.Fault {
	fault.Earliest = likely
	fault.Window.After, fault.Likely = left, model.Window{After: likely, By: likely}
	return fault
}

func TestFaultWhileAwaySparesTheOtherMIGInstance(t *testing.T) {
	n := newNode(t)
	n.devices[0].Instances = []model.Instance{{UUID: "MIG-a", GPUInstance: 1}, {UUID: "MIG-b", GPUInstance: 2}}
	n.read()
	n.start("steady", model.DeviceID{ID: "MIG-a", InstanceUUID: "MIG-a"})
	left := n.now.Boot
	n.restartAgent(func() { n.remove(n.start("buggy", model.DeviceID{ID: "MIG-b", InstanceUUID: "MIG-b"})) })
	n.catchUp()
	n.observe(missedAt(n.fault(xidLine(0, 31, &model.Process{PID: 4242}), nil), left, left+time.Minute))
	n.wait(time.Minute)
	n.wantFailed()
}

func TestPidThatWasGivenOutAgainWhileAwayIsNotGuilty(t *testing.T) {
	n := newNode(t)
	n.start("neighbour", whole(0, 1))
	left := n.now.Boot
	var later *testPod
	n.restartAgent(func() {
		n.wait(time.Hour) // the fault came in the first minute
		later = n.start("later", whole(0, 2))
	})
	n.catchUp()
	n.observe(missedAt(n.fault(xidLine(0, 31, &later.process), &later.process), left, left+time.Minute))
	n.wait(time.Minute)
	n.wantFailed()
}

func TestHolderThatCameDuringAShortAbsenceIsSpared(t *testing.T) {
	n := newNodeWith(t, Config{}, false)
	first := n.start("first", whole(0))
	left := n.now.Boot
	var second *testPod
	n.restartAgent(func() {
		n.wait(300 * time.Millisecond)
		n.remove(first)
		second = n.startNow("second", whole(0))
	})
	n.list()
	n.observe(missedAt(n.fault(xidLine(0, 95, nil), nil), left, left+100*time.Millisecond))
	n.wait(time.Second)
	if got := n.judge(model.Query{Who: second.ref()}); got.Outcome == model.Fail {
		t.Errorf("got %+v", got)
	}
	n.wantIncidents("Xid 95 x1 first:victim")
}

func TestCursorFollowsALogThatNumbersAnew(t *testing.T) {
	n := newNode(t)
	n.observe(model.LogPosition{Last: model.Some(model.LogRecord{Sequence: 900, Stamp: time.Minute}), Empty: n.now.Boot})
	fault := n.fault(xidLine(0, 45, nil), nil)
	fault.Record = model.LogRecord{Sequence: 1, Stamp: time.Hour}
	n.observe(fault)
	if position := n.restartAgent(func() {}); position.Last.Value != fault.Record {
		t.Errorf("got %+v", position.Last)
	}
}

func TestALineReadBeforeThePodsAreListedHitsARunThatWasSlowToStartAndNoSuccessor(t *testing.T) {
	for _, isReplaced := range []bool{false, true} {
		n := newNode(t)
		p := n.start("trainer", whole(0))
		p.process.Started -= 5 * time.Second // the runtime dates the run by when its start was complete
		owner := p.process
		n.restartAgent(func() {
			if n.hasAPI = false; isReplaced {
				n.restart(p)
			}
			n.wait(5 * time.Second)
		})
		n.observe(model.SourceStatus{Source: model.Kubernetes, State: model.SourceDown, Starting: true})
		n.xid(0, 31, &owner)
		n.catchUp()
		n.set(model.Kubernetes, model.SourceOK)

		want := map[bool]model.Outcome{false: model.Fail, true: model.OK}[isReplaced]
		n.want(want, model.Query{Check: model.Liveness, Who: p.ref()})
		n.wantEvidence(model.ByChannel)
	}
}
