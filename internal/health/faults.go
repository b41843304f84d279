package health

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

const (
	// lineWait is how long a bare code waits for the kernel log to explain it.
	lineWait = 2 * time.Second
	// exceptionEcho is how long after an Xid 13 an Xid 109 still belongs to it.
	exceptionEcho = 30 * time.Second
)

type deferredFault struct {
	model.Fault
	due model.Uptime
}

func (t *Tracker) observeFault(fault model.Fault) {
	if fault.Source == model.KernelLog {
		t.advanceLog(fault.Record)
		t.inHistory = fault.Historic && !t.works(model.KernelLog)
	} else if t.isReplay(fault) {
		return
	}
	if fault.Source != model.KernelLog && xid.NeedsLine(fault.Signal) && t.works(model.KernelLog) {
		t.deferred = append(t.deferred, deferredFault{fault, t.now.Boot + lineWait})
		return
	}
	t.record(fault)
}

// isReplay reports whether a library's backlog repeats what the kernel log, NVML
// or the journal has told, too late to be matched with it.
func (t *Tracker) isReplay(fault model.Fault) bool {
	switch {
	case !fault.Historic:
		return t.works(model.KernelLog) && t.now.Boot-fault.Window.By > incidentQuiet
	case t.log.Known && t.sources[model.KernelLog].State != model.SourceOff:
		return true
	default:
		return t.resumed.Known && fault.Window.By <= t.resumed.Value || t.works(model.NVML) && fault.Window.By > t.began
	}
}

func (t *Tracker) releaseDeferred() {
	for len(t.deferred) > 0 && t.deferred[0].due <= t.now.Boot {
		t.record(t.deferred[0].Fault)
		t.deferred = t.deferred[1:]
	}
}

// A verdict is a fault, what it means where it happened, and the GPUs it harms.
type verdict struct {
	fault    model.Fault
	cause    model.Diagnosis
	incident *incident
	gpus     []*gpu
	bounds   model.Window // certain, where the fault's own window is only likely
}

func (v verdict) strike(g *gpu, role model.Role) strike {
	return strike{role: role, cause: v.cause, after: v.bounds.After, window: v.fault.Window, incident: v.incident, gpu: g}
}

// record counts a fault, and acts on what is new in it.
func (t *Tracker) record(fault model.Fault) {
	t.grantDevices()
	bounds := fault.Window
	fault.Window = cmp.Or(fault.Likely, fault.Window)
	v := t.place(fault)
	v.bounds = bounds
	added, leader := v.incident.count(fault)
	if fault.Kind == model.Xid && added > 0 {
		t.gpuAt(fault.PCI).xids[fault.Code] += added
	}
	if xid.Continues(fault) && v.incident.TallyOf(fault.Signal).Count > added {
		return
	}

	// A report that another source has already made is an echo. If that source
	// has died since, its count proves nothing about this report.
	isEcho := added == 0 && t.works(leader)
	switch {
	case !isEcho, fault.Source == model.KernelLog && xid.NeedsLine(fault.Signal):
		t.act(v, firstReport)
	case fault.Source == model.KernelLog:
		t.act(v, echo) // it may have a pid and words that the first report lacked
	default:
		t.narrowCharges(v)
	}
}

// novelty says whether a report is the first of its fault.
type novelty bool

const firstReport, echo novelty = true, false

func (t *Tracker) act(v verdict, report novelty) {
	if len(v.gpus) == 1 && !v.fault.Historic {
		if v.cause.Reach == model.ReachesHolders {
			t.cure(v.gpus[0], v.fault.Window.By) // a reset that it did not outlast counts all the same
		}
		v.cause = v.gpus[0].escalate(v.cause, t.now.Wall)
	}
	t.incidents.explain(v.incident, v.cause, v.fault, t.now.Boot)
	for _, g := range v.gpus {
		if xid.EndsRecovery(v.cause) {
			g.wasReset(v.fault.Window.By)
		}
		mayHit := !v.fault.Historic && !g.alreadyKnownLost(v.fault.Signal)
		g.problems.add(v.cause, v.fault)
		if mayHit && report == firstReport {
			t.strikeHolders(g, v)
		}
		if mayHit {
			t.seekProcess(g, v, report)
		}
	}
}

// strikeHolders deals with all of a fault that needs no pid.
func (t *Tracker) strikeHolders(g *gpu, v verdict) {
	hit := v.strike(g, model.Bystander)
	if v.cause.Reach >= model.ReachesHolders {
		hit.role = model.Victim
		t.strikeOtherUsers(g, hit)
	}
	t.land(hit)
	t.nodeStrikes.add(hit)
}

// strikeOtherUsers reaches the pods that were using a GPU without holding it.
func (t *Tracker) strikeOtherUsers(g *gpu, hit strike) {
	if !t.works(g.readBy) || hit.after-g.answered.Value > justBefore {
		return // the list is stale
	}
	hit.after = min(hit.after, g.answered.Value)
	for _, running := range g.Users {
		if running.Process == nil {
			continue
		}
		if ref, where := t.locate(*running.Process, g); where == inContainer && !g.isHeldBy(ref) {
			t.land(hit.on(ref, model.Victim))
		}
	}
}

// observeLoss acts on the driver's word that a GPU is lost, which no line counts.
func (t *Tracker) observeLoss(g *gpu, source model.SourceName, wasLost bool) {
	lost := model.Fault{
		Signal: model.Signal{Kind: model.OffBus},
		Source: source,
		PCI:    g.PCI,
		Window: model.Window{After: g.answered.Value, By: t.now.Boot},
		// A GPU that never answered was lost at a time that nobody knows.
		Historic: !g.answered.Known,
	}
	cause := t.config.Policy.Diagnose(lost, t.driverVersion)
	switch {
	case wasLost && g.problems.has(lost.Signal):
	case g.alreadyKnownLost(lost.Signal), lost.Historic && g.problems.has(fellOffBus):
		g.problems.add(cause, lost)
	default:
		t.grantDevices()
		t.act(verdict{lost, cause, t.incidents.on(g, lost, t.now), []*gpu{g}, lost.Window}, firstReport)
	}
}

// place diagnoses a fault in the light of what came before it, and finds its incident.
func (t *Tracker) place(fault model.Fault) verdict {
	v := verdict{fault: fault, cause: t.config.Policy.Diagnose(fault, t.driverVersion)}
	if xid.MayFollowPeer(fault.Signal) {
		// An echo goes where the first report went, whatever has happened since.
		peer := cmp.Or(t.incidents.awaiting(fault), t.incidents.lossBefore(fault))
		if peer != nil && peer.GPU.PCI != fault.PCI {
			v.cause, v.incident = xid.FromPeer(v.cause), peer
			if fault.Kind == model.Xid {
				v.gpus = []*gpu{t.gpuAt(fault.PCI)} // harmless, but new on this GPU
			}
			return v
		}
	}
	switch {
	case fault.Kind == model.SXid:
		return t.placeSwitchFault(v)
	case fault.PCI == "":
		v.incident = t.incidents.on(nil, fault, t.now)
	default:
		v.gpus = []*gpu{t.gpuAt(fault.PCI)}
		v.incident = t.incidents.on(v.gpus[0], fault, t.now)
		v.cause = t.inContext(v)
	}
	return v
}

func (t *Tracker) inContext(v verdict) model.Diagnosis {
	cause := v.cause
	if cause.Kind != model.Xid || t.config.Policy.Overrides(cause.Signal) {
		return cause
	}
	switch cause.Code {
	case xid.ContextSwitchTimeout:
		exception, ok := v.incident.lastException.Value, v.incident.lastException.Known
		if ok && v.fault.Window.After-exception <= exceptionEcho {
			v.incident.lastException = model.Some(v.fault.Window.By) // it repeats while that kernel stays
			return xid.AfterException(cause)
		}
	case xid.RecoveryChanged:
		hasOwnFault := v.incident.Cause.Reach >= model.ReachesProcess
		if hasOwnFault && cause.Action >= model.ResetGPU {
			cause.State = model.Failed
		}
	}
	return cause
}

// placeSwitchFault lets an NVSwitch's fault reach only the GPUs that it harms.
func (t *Tracker) placeSwitchFault(v verdict) verdict {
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
	v.incident = t.incidents.on(onLink, fault, t.now)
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
