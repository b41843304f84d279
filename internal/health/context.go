package health

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

const (
	// exceptionEcho is how long after an Xid 13 an Xid 109 still belongs to it.
	exceptionEcho = 30 * time.Second
	// fatalTimeouts is the number of Xids 119 at which the driver gives a GPU up.
	fatalTimeouts = 3
	// backToBack is how close they are when each call waits for the one before.
	backToBack = 15 * time.Second
)

// recentFaults is what a GPU's next lines take their meaning from. An incident
// passes it on to the next.
type recentFaults struct {
	origin      model.Optional[origin]
	exception   model.Optional[instant] // Xid 13, or an Xid 109 that belongs to it
	containment model.Optional[instant]
	timeout     model.Optional[instant] // Xid 119
	timeouts    int                     // in a row
	upset       model.Optional[upset]
	linkDown    model.Optional[instant]
}

// remember notes what the lines after a fault may need to know of it.
func (t *Tracker) remember(g *gpu, v assessment) {
	recent, at := &v.incident.recentFaults, instantOf(v.fault)
	if asked := xid.RecoveryAsked(v.fault); asked.Known {
		g.noteRecovery(asked.Value, at)
	}
	if xid.ShowsContainment(v.fault) {
		recent.containment = model.Some(at)
	}
	recent.rememberUpset(v.fault)
	switch v.fault.Signal {
	case xidOf(xid.UncontainedECC):
		g.askedReset = model.Some(at) // in its own words, on drivers that log no Xid 154
	case xidOf(xid.EngineException):
		recent.exception = model.Some(at)
	case xidOf(xid.ContextSwitchTimeout):
		if isNear(recent.exception, at, exceptionEcho) {
			recent.exception = model.Some(at) // it repeats while that kernel stays
		}
	case xidOf(xid.FirmwareTimeout):
		hasAnswered := g.readBy == model.NVML && g.answered.Value > recent.timeout.Value.window.By
		if !isNear(recent.timeout, at, backToBack) && (hasAnswered || !isNear(recent.timeout, at, incidentQuiet)) {
			recent.timeouts = 0
		}
		recent.timeout, recent.timeouts = model.Some(at), recent.timeouts+1+v.fault.Repeats
	}
}

func xidOf(code int) model.Signal { return model.Signal{Kind: model.Xid, Code: code} }

// inContext diagnoses a fault in the light of what was, and was not, read around it.
func (t *Tracker) inContext(v assessment) assessment {
	switch {
	case v.cause.Kind.IsIndirect():
		return t.indirectInContext(v)
	case t.config.Policy.Overrides(v.cause.Signal):
		return v
	case v.cause.Kind == model.Xid:
		return t.xidInContext(v).afterUpset()
	default:
		return v.afterUpset()
	}
}

func (t *Tracker) xidInContext(v assessment) assessment {
	catalog, at := v.cause, instantOf(v.fault)
	hasLine := v.fault.Source == model.KernelLog
	switch code := catalog.Code; {
	case code == xid.ContextSwitchTimeout && isNear(v.incident.exception, at, exceptionEcho):
		v.cause, v.followsException = xid.AfterException(catalog), true
	case code == xid.ContextSwitchTimeout && (!hasLine || t.lostLinesSince(at, exceptionEcho)):
		v.cause, v.worst = xid.Unexplained(catalog), model.Some(catalog)
	case code == xid.RecoveryChanged:
		if hasOwnFault := v.incident.Cause.Reach >= model.ReachesProcess; hasOwnFault && catalog.Action >= model.ResetGPU {
			v.cause.State = model.Failed
		}
	case xid.NeedsLine(catalog.Signal) && !hasLine:
		v.cause, v.worst = xid.Unexplained(catalog), model.Some(xid.MarkedForReset(catalog))
	case xid.MayBeContained(v.fault):
		v.cause, v.worst = xid.Contained(catalog), model.Some(catalog)
	case code == xid.ContainedECC && catalog.Reach < model.ReachesHolders:
		v.worst = model.Some(xid.MarkedForReset(catalog))
	case code == xid.FirmwareTimeout && !v.fault.Historic:
		v.cause, v.worst = xid.SlowFirmware(catalog), model.Some(catalog)
	}
	return v
}
