package health

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

const (
	// firmwarePatience is how long the driver waits for the firmware before it logs a timeout.
	firmwarePatience = 6 * time.Second
	// clockTick is what Linux rounds a process's start down to.
	clockTick = 10 * time.Millisecond
)

// convictEveryUser fails the runs on a GPU that a fault took as a whole.
func (t *Tracker) convictEveryUser(g *gpu, v assessment) {
	hit := v.impact(g, model.Victim)
	hit.evidence = model.ByWholeGPU
	t.apply(hit)
	t.nodeImpacts.add(hit)

	g.lastHit = v.fault.Window.By

	// Some pods use a GPU without holding it.
	listAge := longestPause
	if xid.OutageOf(v.cause) == xid.FirmwareDead {
		listAge += firmwarePatience // NVML has hung for that long too
	}
	for _, known := range g.users {
		wasThere := known.seen >= g.answered.Value && v.fault.Window.By-known.seen <= listAge && known.Started+clockTick <= v.bounds.After
		if ref, where := t.locate(known.Process, g); wasThere && where == inContainer && !g.isHeldBy(ref) {
			guest := hit.on(ref, model.Victim, model.ByWholeGPU)
			guest.after = min(hit.after, known.seen)
			t.apply(guest)
		}
	}
}

// convictNewcomers fails, once, the pods that came to a failed GPU and were at work
// on it when its fault repeated.
func (t *Tracker) convictNewcomers(g *gpu, v assessment) {
	for _, known := range g.users {
		ref, _ := t.locate(known.Process, g)
		isNew := slices.ContainsFunc(g.holders, func(held grant) bool { return sameContainer(held.ref, ref) && held.since.Boot > g.lastHit })
		wasHit := slices.ContainsFunc(g.impacts, func(s impact) bool { return s.evidence == model.ByWholeGPU && sameContainer(s.target, ref) })
		wasAtWork := g.lastHit < known.Started && known.Started <= v.bounds.After
		if isNew && wasAtWork && !wasHit {
			hit := v.impact(g, model.Victim).on(ref, model.Victim, model.ByWholeGPU)
			hit.after = min(hit.after, known.seen)
			t.apply(hit)
		}
	}
}

// isRepeat reports whether a fault that takes the whole GPU only tells again of one
// whose holders have been failed. It must not restart their next runs too.
func (g *gpu) isRepeat(cause model.Diagnosis, at model.Window) bool {
	return slices.ContainsFunc(g.damage, func(known damage) bool {
		if !known.isOutage() {
			return false
		}
		was, is := xid.OutageOf(known.cause), xid.OutageOf(cause)
		isRecent := at.After-known.at <= incidentQuiet
		switch {
		case isRecent && known.cause.Signal == cause.Signal:
			return true
		case g.worked > g.lastHit:
			return false // there is new work to lose
		case isRecent:
			return was != xid.StillRuns || is != xid.OffTheBus
		default: // a dead GPU's lines can be minutes apart, since the driver prints one in thirty
			return was == xid.OffTheBus || was == xid.FirmwareDead && is == xid.FirmwareDead
		}
	})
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
	case wasLost && g.damage.has(lost.Signal):
	case g.damage.has(fellOffBus) && (lost.Historic || g.isRepeat(cause, lost.Window)):
		g.damage.add(cause, lost)
	default:
		t.actUncounted(g, lost, cause)
	}
}

// observeUnavailable acts on NVML's word that the driver has given a GPU up, unless
// a line has already said why.
func (t *Tracker) observeUnavailable(event model.Fault) {
	g := t.gpuAt(event.PCI)
	g.askedReset = model.Some(instantOf(event))
	t.settleEscalations()
	if cause := t.config.Policy.Diagnose(event, t.driverVersion); !g.isRepeat(cause, event.Window) {
		t.actUncounted(g, event, cause)
	}
}

func (t *Tracker) actUncounted(g *gpu, fault model.Fault, cause model.Diagnosis) {
	t.grantDevices()
	t.act(assessment{fault: fault, cause: cause, incident: t.incidents.on(g, fault, cause, t.now), gpus: []*gpu{g}, bounds: fault.Window})
}
