package health

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestRecoveryNeedsEvidence(t *testing.T) {
	n := newNode(t)
	n.xid(0, 120, nil)
	n.xid(1, 64, nil)
	n.wait(30 * 24 * time.Hour)
	n.read()
	n.observe(model.DriverLoaded{At: n.now.Boot})
	n.wantGPU(0, model.Failed, model.ResetGPU)

	n.wait(time.Second)
	n.read()
	n.wantGPU(0, model.Healthy, model.NoAction)
	n.wantGPU(1, model.Failed, model.ReplaceGPU)

	n.devices[1].UUID = "GPU-new"
	n.read()
	n.wantGPU(1, model.Healthy, model.NoAction)
}

func TestFailedInitialisationEndsWhenTheGPUAnswers(t *testing.T) {
	n := newNode(t)
	n.log("NVRM: GPU 0000:10:00.0: RmInitAdapter failed! (0x22:0x40:762)")
	n.wantGPU(0, model.Failed, model.RebootNode)
	n.wait(time.Second)
	n.read()
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestRecoveryActionChangingToNoneIsEvidence(t *testing.T) {
	n := newNode(t)
	n.xid(0, 95, nil)
	n.xid(0, 154, nil, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")
	n.devices[0].Readings.Recovery = model.Some(model.RecoveryReset)
	n.read()
	n.wait(time.Hour)
	n.xid(0, 154, nil, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)")
	n.devices[0].Readings.Recovery = model.Some(model.RecoveryNone)
	n.wait(time.Second)
	n.read()
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestMendedHistoryIsNoNews(t *testing.T) {
	n := newNode(t)
	n.set(model.KernelLog, model.SourceDown) // until it has read the history
	old := n.fault(xidLine(0, 95, nil), nil)
	old.Historic = true
	n.observe(old)
	n.observe(model.DriverLoaded{Version: "570.1", At: time.Minute})
	n.set(model.KernelLog, model.SourceOK)
	n.read()
	if g := n.gpu(0); g.Was != model.Healthy {
		t.Fatalf("%s, was %s", g.State, g.Was)
	}
}

func TestNVMLsRecoveryActionMustChangeToBeEvidence(t *testing.T) {
	n := newNode(t)
	n.xid(0, 95, nil)
	none := model.Readings{Recovery: model.Some(model.RecoveryNone)}
	n.readFor(time.Minute, none)
	n.wantGPU(0, model.Failed, model.ResetGPU)

	n.readFor(time.Minute, model.Readings{Recovery: model.Some(model.RecoveryReset)})
	n.readFor(time.Minute, model.Readings{})
	n.readFor(2*time.Second, none)
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestRebootEndsAFailureOnceTheGPUAnswers(t *testing.T) {
	n := newNode(t)
	n.start("trainer", whole(0))
	n.xid(0, 79, nil)
	n.reboot()
	n.wantGPU(0, model.Failed, model.RebootNode)
	n.wantGPU(1, model.Unseen, model.FixAccess)

	n.read()
	if gpu := n.gpu(0); gpu.State != model.Healthy || gpu.Was != model.Failed || len(gpu.Xids) != 0 || len(gpu.Holders) != 0 {
		t.Errorf("got %+v", gpu.Reasons)
	}
	n.wantIncidents("Xid 79 x1 trainer:victim")
}

func TestDriverFilesAreEvidenceWhereNoLibraryAnswers(t *testing.T) {
	n := newNode(t)
	n.xid(0, 79, nil)
	n.set(model.NVML, model.SourceDown)
	n.reboot()
	n.observe(model.Inventory{Source: model.DriverFiles, Devices: n.devices[:3]})
	n.wantGPU(0, model.Failed, model.RebootNode)
	n.wait(time.Minute)
	n.wantGPU(0, model.Failed, model.Watch)
	n.wait(nvmlWait)
	n.wantGPU(0, model.Healthy, model.NoAction)
	n.wantGPU(3, model.Failed, model.Inspect)
}

func TestGPUMissingAfterARebootIsReportedUntilCleared(t *testing.T) {
	n := newNode(t)
	n.devices = n.devices[:3]
	for range 2 {
		n.reboot()
		n.read()
		n.wantGPU(3, model.Failed, model.Inspect)
	}
	n.observe(model.Clear{GPU: uuid(3)})
	n.read()
	if gpus := n.snapshot().GPUs; len(gpus) != 3 {
		t.Errorf("%d GPUs are left", len(gpus))
	}
}

func TestMissingGPUThatTheNextRebootBringsBackIsHealthy(t *testing.T) {
	n := newNode(t)
	all := n.devices
	n.devices = all[:3]
	n.reboot()
	n.wait(24 * time.Hour)
	n.read()
	n.wantGPU(3, model.Failed, model.Inspect)

	n.devices = all
	n.reboot()
	n.read()
	n.wantGPU(3, model.Healthy, model.NoAction)
}

func TestWhatIsRememberedFollowsTheUUID(t *testing.T) {
	n := newNode(t)
	n.xid(0, 64, nil)
	n.xid(2, 64, nil)
	n.reboot()
	n.devices[0].UUID, n.devices[1].UUID, n.devices[2].UUID = uuid(1), uuid(0), "GPU-new"
	n.read()

	n.wantGPU(0, model.Healthy, model.NoAction)
	n.wantGPU(1, model.Failed, model.ReplaceGPU)
	if gpu := n.gpu(2); gpu.State != model.Healthy || gpu.Replaces != uuid(2) || len(n.snapshot().GPUs) != 4 {
		t.Errorf("the new GPU is %s, replaces %q, and is one of %d", gpu.State, gpu.Replaces, len(n.snapshot().GPUs))
	}
}

func TestFailuresThatReturnAfterResetsAskForANewGPU(t *testing.T) {
	for pause, want := range map[time.Duration]model.Action{time.Hour: model.ReplaceGPU, 20 * 24 * time.Hour: model.ResetGPU} {
		n := newNode(t)
		for range 2 {
			n.xid(0, 120, nil)
			n.wantGPU(0, model.Failed, model.ResetGPU)
			n.reboot()
			n.read()
			n.wait(pause)
		}
		n.xid(0, 120, nil)
		n.wantGPU(0, model.Failed, want)
	}
}

func TestOnlyClearEndsAReplace(t *testing.T) {
	n := newNode(t)
	trainer := n.start("trainer", whole(0))
	n.xid(0, 64, nil)
	n.observe(model.Clear{GPU: uuid(0)})
	n.wantGPU(0, model.Healthy, model.NoAction)
	n.wantFailed(trainer) // its work is lost all the same
}

func TestFaultsThatFollowOneGPUMakeItSuspect(t *testing.T) {
	n := newNode(t)
	fault := func(workload string, gpu int) {
		p := n.start(workload, whole(gpu))
		n.xid(gpu, 31, &p.process)
		n.remove(p)
	}
	for range 5 {
		fault("buggy", 0)
		fault("buggy", 1)
	}
	fault("a", 0)
	fault("b", 0)
	n.wantGPU(0, model.Healthy, model.NoAction)
	fault("c", 0)
	n.wantGPU(0, model.Degraded, model.Inspect)
	n.wantGPU(1, model.Healthy, model.NoAction)
}

func TestGPUThatOnlyGivesErrorsHasNotAnswered(t *testing.T) {
	n := newNode(t)
	n.xid(0, 120, nil)
	n.reboot()
	n.devices[0].Unresponsive = true
	n.readFor(time.Minute, model.Readings{})
	n.wantGPU(0, model.Failed, model.ResetGPU)
}

func TestReleasedLibraryIsWaitedFor(t *testing.T) {
	n := newNode(t)
	n.xid(0, 79, nil)
	n.reboot()
	n.observe(model.SourceStatus{Source: model.NVML, State: model.SourceOff, Released: true})
	n.observe(model.Inventory{Source: model.DriverFiles, Devices: n.devices})
	n.wait(time.Hour)
	n.wantGPU(0, model.Failed, model.RebootNode)
	n.wantGPU(1, model.Unseen, model.NoAction)
}

func TestLossAfterARebootHitsTheHoldersOfAGPUThatIsToBeReplaced(t *testing.T) {
	n := newNode(t)
	n.xid(0, 64, nil)
	n.reboot()
	n.read()
	trainer := n.start("trainer", whole(0))
	n.xid(0, 79, nil)
	n.wantFailed(trainer)
}

func TestOneResetDoesNotEndAFailureThatCameAfterIt(t *testing.T) {
	n := newNode(t)
	n.xid(0, 95, nil)
	n.readFor(time.Minute, model.Readings{Recovery: model.Some(model.RecoveryReset)})
	n.observe(model.DriverLoaded{At: n.now.Boot})
	n.wait(2 * time.Second)
	n.xid(0, 120, nil)
	n.readFor(2*time.Second, model.Readings{Recovery: model.Some(model.RecoveryNone)})
	n.wantGPU(0, model.Failed, model.ResetGPU)
}

func TestBannerFromBeforeAFailureDoesNotEndIt(t *testing.T) {
	n := newNode(t)
	n.set(model.KernelLog, model.SourceDown)
	n.observe(n.event(0, 120))
	n.wait(time.Minute)
	n.observe(model.DriverLoaded{At: 10 * time.Second}) // the log can be read at last
	n.read()
	n.wantGPU(0, model.Failed, model.ResetGPU)
}

func TestFailureThatReturnsBeforeTheNextReadingCountsTowardsReplace(t *testing.T) {
	n := newNode(t)
	for range 3 {
		n.xid(0, 120, nil)
		n.wait(time.Second)
		n.read()
		n.wait(time.Hour)
		n.observe(model.DriverLoaded{At: n.now.Boot})
		n.wait(time.Second)
	}
	n.xid(0, 120, nil)
	n.wantGPU(0, model.Failed, model.ReplaceGPU)
}

func TestRunStaysFailedWhenItsUnlistedGPUIsCleared(t *testing.T) {
	n := newNode(t)
	trainer := n.start("trainer", whole(3))
	n.xid(3, 79, nil)
	n.devices = n.devices[:3]
	n.read()
	n.observe(model.Clear{GPU: uuid(3)})
	n.wantFailed(trainer)
}

func (n *node) wantNoGPU(id string) {
	n.t.Helper()
	gpus := n.snapshot().GPUs
	if i := slices.IndexFunc(gpus, func(g model.GPU) bool { return g.UUID == id }); i >= 0 {
		n.t.Fatalf("%s is still there: %s, %q", id, gpus[i].State, gpus[i].Reasons)
	}
}

func TestReplacedGPUIsNotMissingAfterARestartOfTheAgent(t *testing.T) {
	n := newNode(t)
	n.reboot()
	n.devices[2].UUID = "GPU-new"
	n.observe(model.Inventory{Source: model.DriverFiles, Devices: n.devices})
	n.restartAgent(func() {})
	n.read()
	n.wantNoGPU(uuid(2))
}

func TestReplacedGPUIsNotMissingBecauseAnotherIs(t *testing.T) {
	n := newNode(t)
	n.reboot()
	n.devices[2].UUID = "GPU-new"
	n.devices = n.devices[:3]
	n.read()
	n.wantGPU(3, model.Failed, model.Inspect)
	n.wantNoGPU(uuid(2))
}

func TestOneCronJobDoesNotMakeAGPUSuspect(t *testing.T) {
	n := newNode(t)
	for i := range 3 {
		job := fmt.Sprint("hourly-", 29540160+60*i)
		p := n.start(job+"-x7k2p", whole(0))
		p.Owner = model.Owner{APIVersion: "batch/v1", Kind: "Job", Name: job, UID: job}
		n.observe(p.Pod)
		n.xid(0, 31, &p.process)
		n.remove(p)
	}
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestUnlistedGPUKeepsItsIndexUntilAnotherTakesIt(t *testing.T) {
	n := newNode(t)
	n.xid(0, 79, nil)
	n.restartAgent(func() { n.devices = n.devices[1:] })
	n.read()
	if index := n.gpu(0).Index; index != model.Some(0) {
		t.Errorf("its index is %+v", index)
	}
	n.devices[0].Index = model.Some(0)
	n.read()
	if index := n.gpu(0).Index; index.Known {
		t.Errorf("two GPUs have the index %d", index.Value)
	}
}
