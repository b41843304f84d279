package health

import (
	"fmt"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	inFramebuffer = "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer at partition 1, subpartition 0."
	rowRemapped   = "Row Remapper: New row marked for remapping, reset gpu to activate."
	rpcTimeout    = "Timeout after 6s of waiting for RPC response from GPU0 GSP!"
	asksDrain     = "GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)"
	asksReset     = "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
)

func newSharedGPU(t *testing.T) (n *node, a, b *testPod) {
	t.Helper()
	n = newNode(t)
	return n, n.start("a", whole(0, 0)), n.start("b", whole(0, 1))
}

func TestContainedMemoryErrorFailsOnlyItsReader(t *testing.T) {
	n, reader, _ := newSharedGPU(t)
	n.xid(0, 48, nil, inFramebuffer)
	n.wait(time.Second)
	n.xid(0, 63, nil, rowRemapped)
	n.xid(0, 94, nil, containedInSM)
	n.xid(0, 94, &reader.process)
	n.xid(0, 154, nil, asksDrain)
	n.watch(time.Minute)
	n.wantFailed(reader)
	n.wantGPU(0, model.Draining, model.ResetWhenIdle)
	n.wantIncidents("Xid 48 x5 a:victim b:bystander")
}

func TestBadMemoryThatNobodyReadsFailsNobody(t *testing.T) {
	for code, detail := range map[int]string{63: rowRemapped, 154: asksDrain} {
		n := newNode(t)
		n.start("alone", whole(0))
		n.xid(0, 48, nil, inFramebuffer)
		n.restartAgent(func() { n.wait(time.Second) })
		n.xid(0, code, nil, detail)
		n.watch(time.Minute)
		n.wantFailed()
		n.wantGPU(0, model.Draining, model.ResetWhenIdle)
	}
}

func TestUncontainedMemoryErrorTakesTheWholeGPU(t *testing.T) {
	for name, log := range map[string]func(n *node){
		"alone": func(n *node) { n.xid(0, 48, nil, inFramebuffer); n.wantFailed(); n.wait(burst) },
		"with an Xid 95": func(n *node) {
			n.xid(0, 48, nil, inFramebuffer)
			n.xid(0, 63, nil, rowRemapped)
			n.xid(0, 95, nil, "Uncontained: FBHUB.")
		},
		"in the cache": func(n *node) {
			n.xid(0, 48, nil, "An uncorrectable double bit error (DBE) has been detected on GPU in the L2 cache at cache 0.")
		},
	} {
		t.Run(name, func(t *testing.T) {
			n, a, b := newSharedGPU(t)
			log(n)
			n.wantFailed(a, b)
			n.wantGPU(0, model.Failed, model.ResetGPU)
			if cause := n.newestIncident().Cause; cause.Code != 48 || cause.Reach != model.ReachesHolders {
				t.Errorf("the cause is %+v", cause)
			}
		})
	}
}

func TestMemoryErrorIsNotAloneUntilTheLogShowsIt(t *testing.T) {
	n, _, _ := newSharedGPU(t)
	n.logIsBehind = true
	n.xid(0, 48, nil, inFramebuffer)
	stamp := n.now.Boot
	n.watch(time.Minute)
	n.wantFailed()

	n.observe(model.LogGap{Before: stamp + time.Second, By: n.now.Boot})
	n.logIsBehind = false
	n.watch(time.Minute)
	n.wantFailed()
	n.wantGPU(0, model.Draining, model.ResetWhenIdle)
}

func TestOneFirmwareTimeoutOnlyDegrades(t *testing.T) {
	n, _, _ := newSharedGPU(t)
	for range 5 {
		n.xid(0, 119, nil, rpcTimeout)
		n.watch(10 * time.Minute)
	}
	n.wantFailed()
	n.wantGPU(0, model.Degraded, model.Watch)
}

func TestEvidenceMakesAFirmwareTimeoutFatal(t *testing.T) {
	for name, then := range map[string]func(n *node){
		"a third": func(n *node) {
			n.xid(0, 119, nil, rpcTimeout)
			n.wantFailed()
			n.xid(0, 119, nil, rpcTimeout)
		},
		"an Xid 154":           func(n *node) { n.watch(10 * time.Second); n.xid(0, 154, nil, asksReset) },
		"NVML's reading":       func(n *node) { n.devices[0].Readings.Recovery = model.Some(model.RecoveryReset); n.read() },
		"a call that hangs":    func(n *node) { n.observe(model.NoAnswer{PCI: pci(0)}) },
		"calls that fail":      func(n *node) { n.devices[0].Unresponsive = true; n.read() },
		"no way to ask at all": func(n *node) { n.set(model.NVML, model.SourceOff) },
	} {
		t.Run(name, func(t *testing.T) {
			n, a, b := newSharedGPU(t)
			n.xid(0, 119, nil, rpcTimeout)
			n.restartAgent(func() { n.wait(time.Second) })
			n.wantFailed()
			then(n)
			n.wantFailed(a, b)
			n.wantGPU(0, model.Failed, model.ResetGPU)
		})
	}
}

func TestNewDriversLogAloneShowsThatATimeoutDidNoHarm(t *testing.T) {
	n, _, _ := newSharedGPU(t)
	n.observe(model.DriverLoaded{Version: "580.65.06"})
	n.set(model.NVML, model.SourceOff)
	n.xid(0, 119, nil, rpcTimeout)
	n.wait(time.Hour)
	n.wantFailed()
}

func TestDeadFirmwareTakesTheWholeGPUUnderAnyCode(t *testing.T) {
	for name, report := range map[string]func(n *node){
		"Xid 175":              func(n *node) { n.xid(0, 175, nil, rpcTimeout) },
		"Xid 94 of the GSP":    func(n *node) { n.xid(0, 94, nil, "GSP-RISCV instance 0 DCLS fatal error (mask: 0x4)") },
		"Xid 94, then a reset": func(n *node) { n.xid(0, 94, nil, "words of a later driver"); n.xid(0, 154, nil, asksReset) },
		"NVML's event alone": func(n *node) {
			n.set(model.KernelLog, model.SourceOff)
			event := n.event(0, 0)
			event.Kind = model.Unavailable
			n.observe(event)
		},
	} {
		t.Run(name, func(t *testing.T) {
			n, a, b := newSharedGPU(t)
			report(n)
			n.wantFailed(a, b)
			n.wantGPU(0, model.Failed, model.ResetGPU)
		})
	}
}

func TestDeadGPURestartsItsHolderOnceHoweverItsLinesAreSpaced(t *testing.T) {
	for _, spacing := range []time.Duration{6 * time.Second, 3 * time.Minute} {
		n := newNode(t)
		holder := n.start("holder", whole(0))
		for range fatalTimeouts {
			n.xid(0, 119, nil, rpcTimeout)
		}
		n.wantFailed(holder)
		n.wait(time.Second)
		n.restart(holder)
		n.devices[0].Unresponsive = true
		for range 30 {
			n.watch(spacing)
			n.xid(0, 119, nil, rpcTimeout)
		}
		n.watch(time.Minute)
		n.wantFailed()
		n.want(model.Fail, n.query(holder, model.Readiness))
	}
}

func TestLossOfAFailedGPUHitsThoseWhoCameSince(t *testing.T) {
	for _, code := range []int{48, 109, 120} {
		n := newNode(t)
		first := n.start("first", whole(0))
		n.xid(0, code, nil, "words")
		n.wait(5 * time.Second)
		n.remove(first)
		next := n.startNow("next", whole(0))
		n.wait(time.Minute)
		n.xid(0, 79, nil, "GPU has fallen off the bus.")
		n.wantFailed(next)
	}
}

func TestEventsForEachChannelCountAsOneFault(t *testing.T) {
	for _, log := range []model.SourceState{model.SourceOK, model.SourceOff} {
		n, _, _ := newSharedGPU(t)
		n.set(model.KernelLog, log)
		for range 12 {
			n.observe(n.event(0, 79))
		}
		if log == model.SourceOK {
			n.xid(0, 79, nil, "GPU has fallen off the bus.")
		}
		n.wait(time.Minute)
		n.wantIncidents("Xid 79 x1 a:victim b:victim")
	}
}

func TestWhatDCGMReadsFromTheLogIsLeftToTheLog(t *testing.T) {
	n, _, _ := newSharedGPU(t)
	for _, code := range []int{79, 119, 120} {
		replayed := n.event(0, code)
		replayed.Source = model.DCGM
		n.observe(replayed)
	}
	n.watch(time.Minute)
	n.wantFailed()
	n.wantIncidents()
}

func TestEventWaitsForALogThatIsStillStarting(t *testing.T) {
	n, _, _ := newSharedGPU(t)
	n.observe(model.SourceStatus{Source: model.KernelLog, State: model.SourceDown, Starting: true})
	n.observe(n.event(0, 74))
	n.wait(3 * time.Second)
	n.xid(0, 74, nil, "NVLink: fatal error detected on link 2(0x1, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)")
	n.set(model.KernelLog, model.SourceOK)
	n.watch(time.Minute)
	n.wantFailed()
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestMIGPodKeepsItsVerdictWhenTheLayoutCannotBeRead(t *testing.T) {
	n := newNode(t)
	n.devices[0].Instances = []model.Instance{{UUID: "MIG-a", GPUInstance: 5}}
	pod := n.start("pod", model.DeviceID{ID: "MIG-a", InstanceUUID: "MIG-a"})
	n.xid(0, 95, nil)
	n.devices[0].Instances, n.devices[0].InstancesUnknown = nil, true
	n.watch(time.Minute)
	n.wantFailed(pod)
}

func TestIDsAloneMakeUpOnlyAFewGPUs(t *testing.T) {
	tracker := NewTracker(Config{}, model.Moment{Boot: time.Hour})
	var listed model.Allocations
	for i := range 56_000 {
		listed.Offered = append(listed.Offered, model.DeviceID{ID: fmt.Sprint("GPU-", i), UUID: fmt.Sprint("GPU-", i)})
	}
	tracker.Observe(model.Moment{Boot: time.Hour}, listed)
	tracker.Advance(model.Moment{Boot: time.Hour})
	if got := len(tracker.Snapshot().GPUs); got > mostGPUs {
		t.Errorf("got %d GPUs", got)
	}
}

func TestOnlyGPUOfANodeIsNeverSuspect(t *testing.T) {
	n := newNode(t)
	n.devices = n.devices[:1]
	n.tracker.removeGPUs(func(g *gpu) bool { return g.PCI != pci(0) })
	for i := range 5 {
		buggy := n.start(fmt.Sprint("buggy-", i), whole(0))
		n.xid(0, 31, &buggy.process)
		n.remove(buggy)
	}
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestTimeoutsBetweenAnswersAreNotConsecutive(t *testing.T) {
	n, _, _ := newSharedGPU(t)
	n.observe(model.DriverLoaded{Version: "580.65.06"})
	n.devices[0].Readings.Recovery = model.Some(model.RecoveryNone)
	for range 3 {
		n.xid(0, 119, nil, rpcTimeout)
		n.watch(50 * time.Second)
	}
	n.wantFailed()
}

func TestSecondFirmwareDeathHitsThePodThatCameSince(t *testing.T) {
	n := newNode(t)
	first := n.start("first", whole(0))
	for range 3 {
		n.xid(0, 119, nil, rpcTimeout)
	}
	n.wantFailed(first)
	n.remove(first)
	n.wait(24 * time.Hour)
	next := n.start("next", whole(0))
	n.use(&next.process)
	n.watch(10 * time.Second)
	n.devices[0].Unresponsive = true
	for range 3 {
		n.xid(0, 119, nil, rpcTimeout)
		n.watch(6 * time.Second)
	}
	n.wantFailed(next)
}

func TestOldFirmwareDeathHidesNoOtherFault(t *testing.T) {
	n := newNode(t)
	n.set(model.NVML, model.SourceOff)
	first := n.start("first", whole(0))
	n.xid(0, 120, nil, "GSP task exception")
	n.remove(first)
	n.wait(24 * time.Hour)
	next := n.start("next", whole(0))
	n.xid(0, 95, nil, "Uncontained: FBHUB.")
	n.wantFailed(next)
}

func TestRepeatingFaultHitsANewPodAtWork(t *testing.T) {
	n := newNode(t)
	first := n.start("first", whole(0))
	n.xid(0, 140, nil, "An uncorrectable ECC error detected")
	n.remove(first)
	n.watch(10 * time.Second)
	next := n.startNow("next", whole(0))
	n.use(&next.process)
	for range 20 {
		n.watch(45 * time.Second)
		n.xid(0, 140, nil, "An uncorrectable ECC error detected")
	}
	n.wantFailed(next)
}

func TestContainmentIsSeenAcrossTheEndOfAnIncident(t *testing.T) {
	n := newNode(t)
	n.start("a", whole(0, 0))
	n.start("b", whole(0, 1))
	for range 120 {
		n.xid(0, 92, nil, "High single-bit ECC error rate")
		n.wait(30 * time.Second)
	}
	n.xid(0, 48, nil, "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer at partition 1, subpartition 0.")
	n.wait(100 * time.Millisecond)
	n.xid(0, 63, nil, "Row Remapper: New row marked for remapping, reset gpu to activate.")
	n.watch(20 * time.Second)
	n.wantFailed()
}

func TestHistoricMemoryErrorStopsPolling(t *testing.T) {
	n := newNode(t)
	n.set(model.KernelLog, model.SourceDown)
	fault := n.fault(xidLine(0, 48, nil, inFramebuffer), nil)
	fault.Historic = true
	n.observe(fault)
	n.watch(2 * time.Minute)
	if due, ok := n.tracker.NextDue(); ok {
		t.Fatalf("still due in %s; GPU is %s", due-n.now.Boot, n.gpu(0).State)
	}
}

func TestGuestIsHitWhenTheFirmwareHangs(t *testing.T) {
	n := newNode(t)
	guest := n.start("guest")
	n.use(&guest.process)
	n.wait(7 * time.Second) // NVML's call is the one that times out
	n.xid(0, 175, nil, rpcTimeout)
	n.xid(0, 120, nil, "GSP task exception")
	n.wantFailed(guest)
}

func TestOneHardwareIncidentUnderTwoCodesRestartsOnce(t *testing.T) {
	n := newNode(t)
	p := n.start("p", whole(0))
	n.xid(0, 62, nil, "0000 0001")
	n.wantFailed(p)
	n.wait(12 * time.Second)
	n.restart(p)
	for range 3 {
		n.wait(6 * time.Second)
		n.xid(0, 119, nil, rpcTimeout)
	}
	n.wantFailed()
}
