package health

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// chainLength is how long the driver may go on printing lines for one process's fault.
const chainLength = time.Minute

// An origin is the fault of one process, to which later lines may belong.
type origin struct {
	last      instant      // of its latest line
	after     model.Uptime // the runs that had begun by then were there for it
	named     bool         // a line has said whose fault it was
	isPartial bool         // its first line was not seen, so it is older than after
}

// bugBehind returns the application's fault of which a line is only a consequence.
func (t *Tracker) bugBehind(v assessment) (model.Diagnosis, bool) {
	code, isConsequence := xid.CausedBy(v.fault)
	if v.followsException {
		code, isConsequence = xid.EngineException, true
	}
	if !isConsequence || t.config.Policy.Overrides(v.fault.Signal) {
		return model.Diagnosis{}, false
	}
	bug := t.config.Policy.Diagnose(model.Fault{Signal: xidOf(code)}, t.driverVersion)
	isBug := bug.Reach == model.ReachesCulprit
	if isBug && v.upset != "" {
		bug, _ = xid.NotTheApplication(bug, v.upset, !v.fault.Historic)
	}
	return bug, isBug
}

// blameOnItself gives the role and date of a fault that is not put down to an application's earlier one.
func (a *attribution) blameOnItself(v assessment, namesChannel bool) {
	if a.cause.Reach == model.ReachesCulprit {
		a.role = model.Culprit
	}
	_, isRemoval := xid.CausedBy(v.fault)
	isUnexplainedTimeout := v.fault.Code == xid.ContextSwitchTimeout && v.worst.Known
	switch first := &a.incident.origin; {
	case isRemoval, isUnexplainedTimeout:
		a.joinOrigin(v)
	case !endsOneProcess(v, namesChannel):
	case first.Known && first.Value.last.isNear(instantOf(v.fault), time.Second) && a.after-first.Value.after <= time.Second:
		a.began, first.Value.named = a.after, first.Value.named || namesChannel
	default:
		a.began, *first = a.after, model.Some(origin{last: instantOf(v.fault), after: a.after, named: namesChannel})
	}
}

// blameOnBug makes the channel's owner the culprit of an earlier fault, unless another process is known to be.
func (a *attribution) blameOnBug(bug model.Diagnosis, first *origin) {
	if bug.Reach != model.ReachesCulprit { // it only looked like one
		a.cause = bug
		return
	}
	if a.owner != nil && first.named && !a.gpu.isCulprit(*a.owner) {
		a.cause = xid.Collateral(a.cause)
		return
	}
	a.role, a.cause = model.Culprit, bug
	first.named = first.named || a.owner != nil
}

// joinOrigin dates a late line by the fault that it belongs to, and returns that.
func (a *attribution) joinOrigin(v assessment) *origin {
	first, at := &a.incident.origin, instantOf(v.fault)
	if !first.Known || !first.Value.last.isNear(at, chainLength) {
		*first = model.Some(origin{after: a.after, isPartial: true})
	}
	first.Value.last = at
	a.began, a.isPartial = min(first.Value.after, a.after), first.Value.isPartial
	return &first.Value
}
