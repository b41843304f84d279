package health

import (
	"cmp"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

func (t *Tracker) observeFault(fault model.Fault) {
	if fault.Source != model.KernelLog {
		t.observeEvent(fault)
		return
	}
	t.advanceLog(fault.Record)
	t.inHistory = fault.Historic && !t.works(model.KernelLog)
	t.settleEscalations() // a line from well after a fault shows that no more belong to it
	if fault.Kind.IsIndirect() {
		t.observeIndirect(fault)
	} else {
		t.countAndAct(fault)
	}
}

// An assessment is a fault, what it means where it happened, and the GPUs it harms.
type assessment struct {
	fault    model.Fault
	cause    model.Diagnosis
	incident *incident
	gpus     []*gpu
	bounds   model.Window // certain, where the fault's own window is only likely

	// worst is what the fault means if evidence shows that it took the whole GPU.
	worst            model.Optional[model.Diagnosis]
	followsException bool
	// upset is the trouble on the way to the GPU that came just before, and root that
	// trouble as the cause of what would otherwise be an application's bug.
	upset  model.FaultKind
	root   model.Optional[model.Diagnosis]
	isEcho bool // another source has told of it
}

func (v assessment) impact(g *gpu, role model.Role) impact {
	return impact{role: role, cause: v.cause, after: v.bounds.After, window: v.fault.Window, incident: v.incident, gpu: g}
}

// countAndAct counts a fault, and acts on what is new in it.
func (t *Tracker) countAndAct(fault model.Fault) {
	t.grantDevices()
	bounds := fault.Window
	fault.Window = cmp.Or(fault.Likely, fault.Window)
	v, isOwn := t.place(fault)
	v.bounds = bounds
	added, leader := v.incident.count(fault, t.isSurplus(v))
	if fault.Kind == model.Xid && added > 0 {
		t.gpuAt(fault.PCI).xids[fault.Code] += added
	}
	if xid.Continues(fault) && v.incident.TallyOf(fault.Signal).Count > added {
		return
	}
	// If the source that made the first report has died since, its count proves nothing about this one.
	v.isEcho = added == 0 && t.works(leader)
	isNews := !v.isEcho || fault.Source == model.KernelLog // a line has a pid and words that an event lacks
	if isOwn && isNews {
		t.remember(v.gpus[0], v)
	}
	if isOwn {
		v = t.inContext(v)
	}
	meansTheSameWithoutWords := !xid.NeedsLine(fault.Signal) && fault.Code != xid.ContextSwitchTimeout
	switch {
	case isNews:
		t.act(v)
	case isOwn && !fault.Historic && meansTheSameWithoutWords:
		t.blame(v.gpus[0], v) // NVML knows the MIG instance, which the open kernel modules never print
	}
}

// isSurplus reports whether a library's report must not raise a count. The driver
// sends an event for each channel that it ends, so the log's count is the better one.
func (t *Tracker) isSurplus(v assessment) bool {
	seen := v.incident.reports[reportKey{v.fault.PCI, v.fault.Signal}]
	if v.fault.Source == model.KernelLog || seen == nil {
		return false
	}
	logHasAll := seen.bySource[model.KernelLog] > 0 && t.works(model.KernelLog) && !t.lostLinesSince(instantOf(v.fault), burst)
	endsEveryChannel := v.fault.Signal == fellOffBus || v.fault.Signal == xidOf(xid.FirmwareCrash)
	return logHasAll || endsEveryChannel && seen.highest > 0
}

func (t *Tracker) act(v assessment) {
	if len(v.gpus) == 1 && !v.fault.Historic {
		if v.cause.Reach == model.ReachesHolders {
			t.cure(v.gpus[0], v.fault.Window.By) // a reset that it did not outlast counts all the same
		}
		v.cause = v.gpus[0].judgeWear(v.cause, t.now.Wall)
	}
	t.incidents.explain(v.incident, v.rootCause(), v.fault, t.now.Boot)
	if v.cause.Kind.IsIndirect() {
		t.raiseFromLog(v)
	}
	for _, g := range v.gpus {
		if xid.RecoveryAsked(v.fault) == model.Some(model.RecoveryNone) {
			t.noteReset(g, v.fault.Window.By)
		}
		if !v.fault.Historic && !v.cause.Kind.IsIndirect() { // which not even fail-on=any counts
			t.convictHolders(g, v)
			t.blame(g, v)
		}
		if v.worst.Known {
			t.mayEscalate(g, v)
		}
		if isWithheld := v.worst.Known && v.cause.Code == xid.DoubleBitECC; !isWithheld && leavesDamage(v.cause) {
			g.damage.add(v.cause, v.fault)
		}
	}
}

// convictHolders deals with all of a fault that needs no process.
func (t *Tracker) convictHolders(g *gpu, v assessment) {
	if v.cause.Reach >= model.ReachesHolders {
		if !g.isRepeat(v.cause, v.fault.Window) {
			t.convictEveryUser(g, v)
			return
		}
		t.convictNewcomers(g, v)
	}
	if !v.isEcho && xid.OutageOf(v.cause) != xid.OffTheBus {
		unharmed := v.impact(g, model.Bystander) // only fail-on=any counts it
		t.apply(unharmed)
		t.nodeImpacts.add(unharmed)
	}
}

// place diagnoses a fault by its own line, and finds its incident. isOwn says that
// it is one GPU's own trouble, and not that of a peer or a switch.
func (t *Tracker) place(fault model.Fault) (v assessment, isOwn bool) {
	v = assessment{fault: fault, cause: t.config.Policy.Diagnose(fault, t.driverVersion)}
	if xid.MayFollowPeer(fault.Signal) {
		// An echo goes where the first report went, whatever has happened since.
		peer := cmp.Or(t.incidents.awaiting(fault), t.incidents.lossBefore(fault))
		if peer != nil && peer.GPU.PCI != fault.PCI {
			v.cause, v.incident = xid.FromPeer(v.cause), peer
			if fault.Kind == model.Xid {
				v.gpus = []*gpu{t.gpuAt(fault.PCI)} // harmless, but new on this GPU
			}
			return v, false
		}
	}
	switch {
	case fault.Kind == model.SXid:
		return t.placeSwitchFault(v), false
	case fault.PCI == "", fault.Part == model.PCISwitch:
		v.incident = t.incidents.on(nil, fault, v.cause, t.now)
		return v, false
	default:
		v.gpus = []*gpu{t.gpuAt(fault.PCI)}
		v.incident = t.incidents.on(v.gpus[0], fault, v.cause, t.now)
		return v, true
	}
}

// placeSwitchFault lets an NVSwitch's fault reach only the GPUs that it harms.
func (t *Tracker) placeSwitchFault(v assessment) assessment {
	fault := v.fault
	if begun := t.incidents.bySwitch[fault.PCI]; xid.Continues(fault) && begun.accepts(fault) && begun.TallyOf(fault.Signal).Count > 0 {
		v.incident = begun
		return v
	}
	onLink := t.gpuOnLink(fault.PCI, xid.SwitchPort(fault))
	switch {
	case v.cause.Reach == model.ReachesFabric:
		onLink, v.gpus = nil, slices.Clone(t.gpus)
	case onLink != nil:
		v.gpus = []*gpu{onLink}
	case v.cause.Reach != model.ReachesNobody:
		v.cause = xid.Unplaced(v.cause)
	}
	v.incident = t.incidents.on(onLink, fault, v.cause, t.now)
	t.incidents.bySwitch[fault.PCI] = v.incident
	return v
}

func (t *Tracker) gpuOnLink(nvswitch model.PCI, port model.Optional[int]) *gpu {
	return t.findGPU(func(g *gpu) bool {
		for _, link := range g.linksSeen {
			if port.Known && link.RemotePCI == nvswitch && link.RemotePort == port {
				return true
			}
		}
		return false
	})
}
