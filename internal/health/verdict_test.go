package health

import (
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

func TestEveryCodeReachesWhomItsDiagnosisSays(t *testing.T) {
	for code := 1; code <= xid.LastCode+1; code++ {
		n := newNode(t)
		named, sharer := n.start("named", whole(0, 0)), n.start("sharer", whole(0, 1))
		n.start("elsewhere", whole(1))
		fault := n.fault(xidLine(0, code, &named.process), &named.process)
		n.set(model.NVML, model.SourceOff) // or its readings would have a say
		n.observe(fault)
		n.wait(time.Minute)

		cause := xid.Policy{}.Diagnose(fault, "")
		n.wantFailed(map[model.Reach][]*testPod{
			model.ReachesCulprit: {named},
			model.ReachesProcess: {named},
			model.ReachesHolders: {named, sharer},
		}[cause.Reach]...)
		if state := n.gpu(0).State; state != cause.State {
			t.Errorf("Xid %d leaves the GPU %s, want %s", code, state, cause.State)
		}
	}
}

func TestOneFaultGivesOneRestart(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(2))
	n.xid(2, 31, &chat.process)

	const want = "Xid 31 on GPU 2: GPU memory page fault. The fault came from this container's own code. " +
		"Restart the application; this fault needs no GPU reset. xid=31 role=culprit action=restart-application gpu_uuid=GPU-2"
	if got := n.judge(n.query(chat, model.Liveness)); got != (model.Verdict{Outcome: model.Fail, Reason: want}) {
		t.Errorf("got %+v", got)
	}
	n.wait(48 * time.Hour)
	n.wantFailed(chat)

	n.restart(chat)
	n.wait(time.Minute)
	n.want(model.OK, n.query(chat, model.Readiness))

	n.xid(2, 31, &chat.process)
	n.wantFailed(chat)
}

func TestFindingAFailedGPULostIsNoNewFault(t *testing.T) {
	n := newNode(t)
	trainer := n.start("trainer", whole(0))
	n.xid(0, 79, nil, "GPU has fallen off the bus.")
	n.wantFailed(trainer)
	n.wait(10 * time.Second)
	n.restart(trainer)
	n.wait(2 * time.Minute)

	n.log("NVRM: GPU 0000:10:00.0: GPU has fallen off the bus.")
	n.xid(0, 79, nil, "GPU has fallen off the bus.")
	n.devices[0].Lost = true
	n.read()

	n.wantFailed()
	n.want(model.Fail, n.query(trainer, model.Readiness))
	if reasons := n.gpu(0).Reasons; len(reasons) != 1 {
		t.Errorf("one loss has the reasons %q", reasons)
	}
}

func TestNVMLAloneFindsALostGPU(t *testing.T) {
	n := newNode(t)
	trainer := n.start("trainer", whole(0))
	n.read()
	n.wait(2 * time.Second)
	n.devices[0].Lost = true
	n.read()
	n.read()
	n.wantFailed(trainer)
	n.wantGPU(0, model.Failed, model.RebootNode)
	n.wantIncidents("Lost GPU x1 trainer:victim")
}

func TestFailOn(t *testing.T) {
	const fatal, anyXid, hardware = model.FailOnFatal, model.FailOnAny, model.FailOnHardware
	for code, fails := range map[int]map[model.FailOn]bool{
		63: {anyXid: true},
		31: {anyXid: true, fatal: true},
		94: {anyXid: true, fatal: true, hardware: true},
		95: {anyXid: true, fatal: true, hardware: true},
	} {
		for _, failOn := range []model.FailOn{fatal, anyXid, hardware, model.FailOnNone} {
			n := newNodeWith(t, Config{FailOn: failOn}, true)
			chat := n.start("chat", whole(0))
			n.xid(0, code, &chat.process)
			for _, check := range []model.ProbeKind{model.Liveness, model.Readiness} {
				if got := n.judge(n.query(chat, check)); (got.Outcome == model.Fail) != fails[failOn] {
					t.Errorf("Xid %d, fail-on %s, %s: %+v", code, failOn, check, got)
				}
			}
		}
	}
}

func TestHistoryFailsAGPUOnlyIfNVMLConfirmsIt(t *testing.T) {
	n := newNode(t)
	n.start("trainer", whole(0))
	old := n.fault(xidLine(0, 95, nil), nil)
	old.Historic = true
	n.observe(old)
	n.wantGPU(0, model.Degraded, model.Inspect)

	n.devices[0].Readings.Recovery = model.Some(model.RecoveryReset)
	n.read()
	n.wantGPU(0, model.Failed, model.ResetGPU)
	n.wantFailed()
	n.wantIncidents("Xid 95 x1")
}

func TestRunThatMayHaveBegunAfterAFaultIsSpared(t *testing.T) {
	n := newNode(t)
	before := n.start("before", whole(0, 0))
	frozenAt := n.now.Boot
	n.start("during", whole(0, 1))
	late := n.fault(xidLine(0, 95, nil), nil)
	late.Window.After = frozenAt - time.Second
	n.observe(late)
	n.wantFailed(before)
	n.wantIncidents("Xid 95 x1 before:victim")
}

func TestWithoutAgeThePodsStatusDatesTheRun(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	byName := model.Query{Who: model.ContainerRef{Namespace: "ml", Pod: "chat"}}
	n.xid(0, 95, nil)
	n.wait(time.Hour)
	n.want(model.Fail, byName)

	n.set(model.Kubernetes, model.SourceDown) // it may have been restarted unseen
	n.want(model.OK, byName)

	n.set(model.Kubernetes, model.SourceOK)
	n.restart(chat)
	n.want(model.OK, byName)
}

func TestWithoutAgeOrStatusAFaultCountsForAMinute(t *testing.T) {
	n := newNodeWith(t, Config{}, false)
	chat := n.start("chat", whole(0, 0))
	n.xid(0, 95, nil)
	n.wait(5 * time.Second)
	later := n.startNow("later", whole(0, 1))

	n.want(model.Fail, model.Query{Who: chat.ref()})
	n.want(model.OK, model.Query{Who: later.ref()})
	n.wait(time.Minute)
	n.want(model.OK, model.Query{Who: chat.ref()})
}

func TestWallClockStepCannotBackdateARun(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	n.xid(0, 95, nil)
	n.wait(10 * time.Second)
	n.hasAPI = false
	n.restart(chat)
	n.now.Wall = n.now.Wall.Add(time.Minute)
	n.observe(chat.Pod) // its start now seems to be before the fault
	n.want(model.OK, model.Query{Who: chat.ref()})
}

func TestSiblingsFaultDoesNotRestartTheAskerForEver(t *testing.T) {
	n := newNode(t)
	pod := n.start("pod", whole(0))
	n.xid(0, 31, &pod.process)
	wholePod := model.Query{Who: model.ContainerRef{UID: pod.UID}}
	n.want(model.Fail, wholePod)

	n.wait(10 * time.Second)
	pod.Containers = append(pod.Containers, model.Container{Name: "asker", Runs: []model.Run{{ContainerID: "new", Started: n.now.Wall}}})
	n.observe(pod.Pod)
	n.want(model.OK, wholePod)
	n.wantFailed(pod)
}

func TestWholeNodeAsksAboutFaultsSinceItsNewestRun(t *testing.T) {
	n := newNode(t)
	owner := n.start("owner", whole(0))
	wholeNode := model.Query{Check: model.Liveness, WholeNode: true}
	n.xid(1, 31, &model.Process{PID: 7})
	n.xid(1, 63, nil)
	n.want(model.OK, wholeNode) // a host process's bug, and a harmless code

	n.xid(0, 31, &owner.process)
	n.wait(time.Hour)
	n.want(model.Fail, wholeNode)
	n.restart(owner)
	n.want(model.OK, wholeNode)
	n.remove(owner)
	n.want(model.OK, wholeNode)
}

func TestBlindAgentKeepsWhatItKnewAndClaimsNoMore(t *testing.T) {
	n := newNode(t)
	hit, other := n.start("hit", whole(0)), n.start("other", whole(1))
	n.xid(0, 95, nil)
	n.set(model.KernelLog, model.SourceDown)
	n.set(model.NVML, model.SourceDown)

	n.wantFailed(hit)
	n.want(model.Unknown, n.query(other, model.Liveness))
	n.wantGPU(0, model.Failed, model.ResetGPU)
	n.wantGPU(1, model.Unseen, model.FixAccess)
}

func TestSnapshotNeverChanges(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	n.xid(0, 45, nil)
	before := n.snapshot()
	n.xid(0, 45, nil)
	n.xid(0, 95, nil)

	if before.GPUs[0].Xids[45] != 1 || before.Incidents[0].Count() != 1 || before.Incidents[0].Containers[0].Role != model.Bystander ||
		before.Judge(n.query(chat, model.Readiness), n.now.Boot).Outcome != model.OK {
		t.Errorf("an old snapshot became %+v", before.Incidents[0])
	}
}

func TestHistoryDoesNotHideALiveLoss(t *testing.T) {
	for _, code := range []int{95, 79} {
		t.Run(xidLine(0, code, nil), func(t *testing.T) {
			n := newNode(t)
			old := n.fault(xidLine(0, code, nil), nil)
			old.Historic = true
			n.observe(old)
			trainer := n.start("trainer", whole(0))
			n.read()
			n.wantGPU(0, model.Degraded, model.Inspect)
			n.wait(2 * time.Second)
			n.devices[0].Lost = true
			n.read()
			if code == 79 {
				n.xid(0, 79, nil, "GPU has fallen off the bus.")
			}
			n.wantFailed(trainer)
		})
	}
}

func TestLossHitsTheHoldersOfAGPUThatHadFailedNobody(t *testing.T) {
	n := newNode(t)
	trainer := n.start("trainer", whole(0))
	n.devices[0].Readings.Repairs.Failed = model.Some(true)
	n.read()
	n.wantFailed()
	n.wait(time.Hour)
	n.read()
	n.devices[0].Lost = true
	n.read()
	n.log("NVRM: GPU 0000:10:00.0: GPU has fallen off the bus.")
	n.wantFailed(trainer)
}

func TestLossAfterAReloadIsANewFault(t *testing.T) {
	n := newNode(t)
	n.set(model.NVML, model.SourceOff)
	n.xid(0, 79, nil)
	n.wait(time.Hour)
	n.observe(model.DriverLoaded{Version: "570.1", At: n.now.Boot})
	trainer := n.start("trainer", whole(0))
	n.xid(0, 79, nil)
	n.wantFailed(trainer)
}

func TestLineAfterNVMLFoundTheLossIsNoNewFault(t *testing.T) {
	n := newNode(t)
	trainer := n.start("trainer", whole(0))
	n.read()
	n.devices[0].Lost = true
	n.read()
	n.wantFailed(trainer)
	n.wait(5 * time.Second)
	n.restart(trainer)
	n.wait(5 * time.Second)
	n.xid(0, 79, nil, "GPU has fallen off the bus.")
	n.wantFailed()
}

func TestFailOnAnyCountsAPeersLinkError(t *testing.T) {
	n := newNodeWith(t, Config{FailOn: model.FailOnAny}, true)
	peer := n.start("peer", whole(1))
	n.xid(0, 79, nil)
	n.xid(1, 74, nil, "NVLink: fatal error detected on link 1")
	n.wantFailed(peer)
}
