package health

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// upsetEcho is how long after trouble on the way to a GPU its Xids are put down to that.
const upsetEcho = 30 * time.Second

// An upset is trouble on the way to a GPU, which may bring Xids.
type upset struct {
	kind model.FaultKind
	at   instant
}

// observeIndirect finds the devices that a fault without an Xid concerns. What it does to
// them is a problem and no damage: the driver, and not the kernel, says when a GPU is lost.
func (t *Tracker) observeIndirect(fault model.Fault) {
	isEffect := fault.Kind == model.LossReported || fault.Kind == model.ResetRequired || fault.Kind == model.NVLinkDiscovery
	switch {
	case fault.Address != "" && fault.PCI == "":
		t.observeOnBus(fault)
	case isEffect && fault.PCI == "" && t.hasGPUToRecover():
		// The driver says the same of every call to that GPU.
	default:
		t.countAndAct(fault)
	}
}

func (t *Tracker) observeOnBus(fault model.Fault) {
	devices := xid.Concerned(fault, t.behind)
	if len(devices) > 0 && !fault.Historic {
		t.noteOnBus(devices[0], fault)
	}
	for _, device := range devices {
		fault.Part, fault.PCI = device.Kind, device.Address.Device()
		switch {
		case fault.Kind == model.AERCorrected, device.Kind == model.PCINIC:
			// Their problems say all that there is to say.
		case device.Kind == model.PCIGPU && fault.Driver != xid.GPUDriver && !t.isDriversGPU(fault.PCI):
			// It may be a virtual machine's, whose resets take the link down.
		default:
			t.countAndAct(fault)
		}
	}
}

// noteOnBus raises the problem that the device's counters would, so that an error which
// shows in both is reported once.
func (t *Tracker) noteOnBus(device model.PCIDevice, fault model.Fault) {
	where := device.Address
	if slices.Contains(device.Ports, fault.Address) {
		where = fault.Address // which stands for all the devices below it
	}
	if severity, ok := xid.SeverityOf(fault.Kind); ok {
		t.notePCIeError(where, severity, 1+fault.Repeats, fault.Window.By)
	} else if clause, isFatal := xid.NICTrouble(fault); device.Kind == model.PCINIC && clause != "" {
		t.noteNICError(device.Address, isFatal, clause, fault.Window.By)
	}
}

func (t *Tracker) isDriversGPU(pci model.PCI) bool {
	return t.findGPU(func(g *gpu) bool { return g.PCI == pci && !g.problems.has(gpuUnlisted) }) != nil
}

// hasGPUToRecover reports whether some GPU is already known to be lost, or to need a reset.
func (t *Tracker) hasGPUToRecover() bool {
	return t.findGPU(func(g *gpu) bool {
		return g.needsRecovery() || slices.ContainsFunc(g.damage, func(known damage) bool {
			return known.cause.State >= model.Draining && !known.curedIfAnswers.Known
		})
	}) != nil
}

// leavesDamage reports whether a fault's effect on a GPU lasts until there is evidence against it.
func leavesDamage(cause model.Diagnosis) bool {
	return !cause.Kind.IsIndirect() || cause.Kind == model.ProbeFailed
}

// rememberUpset keeps the gravest of a burst.
func (r *recentFaults) rememberUpset(fault model.Fault) {
	rank, at := xid.UpsetRank(fault.Kind), instantOf(fault)
	if rank == 0 || fault.Reason == xid.CameBack {
		return
	}
	if known, ok := r.upsetBefore(at); !ok || rank >= xid.UpsetRank(known.kind) {
		r.upset = model.Some(upset{fault.Kind, at})
	}
	if fault.Kind == model.LinkDown {
		r.linkDown = model.Some(at)
	}
}

func (r *recentFaults) upsetBefore(at instant) (upset, bool) {
	return r.upset.Value, r.upset.Known && r.upset.Value.at.isNear(at, upsetEcho)
}

// indirectInContext diagnoses an indirect fault in the light of the lines before it.
func (t *Tracker) indirectInContext(v assessment) assessment {
	switch kind := v.cause.Kind; {
	case xid.CutsLink(kind) && !v.fault.Historic:
		v.cause = xid.Unconfirmed(v.cause)
	case kind == model.AERCorrected && v.incident.TallyOf(v.cause.Signal).Count >= manyCorrected:
		v.cause = xid.PoorLink(v.cause)
	case kind == model.RemovedInUse && isNear(v.incident.linkDown, instantOf(v.fault), burst):
		// The kernel is taking away a GPU that has gone, from under its users.
		lost := t.config.Policy.Diagnose(model.Fault{Signal: model.Signal{Kind: model.OffBus}}, t.driverVersion)
		v.cause = xid.AfterUpset(lost, model.LinkDown)
	}
	return v
}

// afterUpset puts a fault down to the trouble that came just before it, if there was any.
func (v assessment) afterUpset() assessment {
	before, ok := v.incident.upsetBefore(instantOf(v.fault))
	if !ok {
		return v
	}
	if v.cause.Reach >= model.ReachesHolders || v.cause.Kind == model.InitFailed {
		v.cause = xid.AfterUpset(v.cause, before.kind)
	}
	if v.worst.Known {
		v.worst.Value = xid.AfterUpset(v.worst.Value, before.kind)
	}
	// A GPU that runs an application at all has got its link back, as after a reset on purpose.
	if before.kind != model.LinkDown {
		v.upset = before.kind
	}
	if v.upset != "" && v.cause.Reach == model.ReachesCulprit {
		symptom, root := xid.NotTheApplication(v.cause, v.upset, !v.fault.Historic)
		v.cause, v.root = symptom, model.Some(root)
	}
	return v
}

// rootCause is what a fault offers as its incident's root cause.
func (v assessment) rootCause() model.Diagnosis { return cmp.Or(v.root.Value, v.cause) }
