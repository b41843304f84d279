package health

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// A run is failed on one of four kinds of evidence, and on nothing else.
//
//	channel     A line gives a channel's number, and its pid is a process of the run.
//	whole-gpu   The fault took the whole GPU, which the run held or was seen using.
//	mps-server  The channel belongs to an MPS server that the run uses, or to a fellow client.
//	only-user   No process is named, but nobody else can have been using the GPU,
//	            and the agent was watching throughout.
//
// In each case the run must be known to have begun before the fault. The first is
// found here, and the others in wholegpu.go, mps.go and onlyuser.go.

const (
	// channelWait is how long a fault that names no process waits for a line that does.
	channelWait = 10 * time.Second
	// statusWait is how long a process whose container has no name waits for the API server or the kubelet.
	statusWait = time.Hour
	// chainLength is how long the driver may go on printing lines for one process's fault.
	chainLength = time.Minute
	mostCharges = 4096
)

// A charge is a fault that ended one process's work, on its way to a container.
type charge struct {
	strike
	instance instance
	read     model.Uptime // when the agent had it
	due      model.Uptime
	// began dates a late line by the fault that it belongs to, so that it cannot hit an
	// MPS client which started in between. It is zero if that fault was not seen.
	began model.Uptime

	owner *model.Process // of the channel that it names
	alive model.Uptime   // when the owner was last seen
	comm  string
	// namesake has the channel's pid, but may have had it only before or after the fault.
	namesake *model.Process
	// watched says that every user of the GPU was being listed around the fault.
	watched bool
	// isLate says that the process may have exited unseen while the fault lay unread.
	isLate bool
}

// An origin is the fault of one process, to which later lines may belong.
type origin struct {
	at    instant
	after model.Uptime // the runs that had begun by then were there for it
	named bool         // a line has said whose fault it was
}

// blame looks for the one process whose work a fault ended.
func (t *Tracker) blame(g *gpu, v verdict) {
	c := &charge{
		strike:   v.strike(g, model.Victim),
		instance: instance{v.fault.GPUInstance, v.fault.ComputeInstance},
		read:     v.bounds.By, due: t.now.Boot + channelWait, comm: v.fault.Comm,
	}
	c.isLate = t.wasReadLate(v)
	namesChannel := xid.NamesChannel(v.fault)
	if namesChannel {
		g.findOwner(c, v.fault) // of a harmless line too, since it shows who uses the GPU
	}
	if !t.works(model.KernelLog) && v.fault.Source != model.KernelLog {
		c.due = t.now.Boot + lookLag // no line will come
	}
	if bug, ok := t.bugBehind(v); ok {
		c.followUp(bug, v)
	} else if v.cause.Reach == model.ReachesCulprit || v.cause.Reach == model.ReachesProcess {
		c.originate(v, namesChannel)
	}
	if c.owner != nil && c.role == model.Culprit {
		g.markCulprit(*c.owner)
	}
	if c.owner != nil && c.cause.Reach != model.ReachesNobody || c.owner == nil && endsOneProcess(v, namesChannel) {
		t.addCharge(c)
	}
}

// endsOneProcess reports whether a fault proves that some process lost its work, if not which.
func endsOneProcess(v verdict, namesChannel bool) bool {
	if _, isRemoval := xid.CausedBy(v.fault); isRemoval {
		return false // the earlier Xid speaks for it
	}
	if xid.MayBeContained(v.fault) && v.fault.Source == model.KernelLog && !namesChannel {
		return false // perhaps no process will ever read that memory
	}
	return v.cause.Reach == model.ReachesCulprit || v.cause.Reach == model.ReachesProcess
}

// bugBehind returns the application's fault of which a line is only a consequence.
func (t *Tracker) bugBehind(v verdict) (model.Diagnosis, bool) {
	code, isConsequence := xid.CausedBy(v.fault)
	if v.followsException {
		code, isConsequence = xid.EngineException, true
	}
	if !isConsequence || t.config.Policy.Overrides(v.fault.Signal) {
		return model.Diagnosis{}, false
	}
	bug := t.config.Policy.Diagnose(model.Fault{Signal: model.Signal{Kind: model.Xid, Code: code}}, t.driverVersion)
	return bug, bug.Reach == model.ReachesCulprit
}

// originate starts a chain, or adds a line of the same burst to it.
func (c *charge) originate(v verdict, namesChannel bool) {
	if c.cause.Reach == model.ReachesCulprit {
		c.role = model.Culprit
	}
	if _, isRemoval := xid.CausedBy(v.fault); isRemoval || v.fault.Code == xid.ContextSwitchTimeout {
		c.began = c.incident.originTime(v)
		return
	}
	if !endsOneProcess(v, namesChannel) {
		return
	}
	c.began = c.after
	first := &c.incident.origin
	if !first.Known || !first.Value.at.isNear(instantOf(v.fault), time.Second) {
		*first = model.Some(origin{at: instantOf(v.fault), after: c.after})
	}
	first.Value.named = first.Value.named || namesChannel
}

// followUp makes a charge part of an earlier fault. The channel that it names is
// that fault's own, unless another process is known to have caused it.
func (c *charge) followUp(bug model.Diagnosis, v verdict) {
	c.began = c.incident.originTime(v)
	first := &c.incident.origin.Value
	if c.owner != nil && first.named && !c.gpu.isCulprit(*c.owner) {
		c.cause = xid.Collateral(c.cause)
		return
	}
	c.role, c.cause = model.Culprit, bug
	first.named = first.named || c.owner != nil
}

func (i *incident) originTime(v verdict) model.Uptime {
	if !i.origin.Known || !i.origin.Value.at.isNear(instantOf(v.fault), chainLength) {
		return 0
	}
	return min(i.origin.Value.after, v.bounds.After)
}

// addCharge folds a burst of lines into one charge for each process, or each second.
func (t *Tracker) addCharge(c *charge) {
	isSame := func(waiting *charge) bool {
		return waiting.incident == c.incident && waiting.cause.Signal == c.cause.Signal && waiting.instance == c.instance &&
			sameProcess(waiting.owner, c.owner) && sameProcess(waiting.namesake, c.namesake) &&
			(c.owner != nil || c.window.After-waiting.window.After < time.Second)
	}
	if !slices.ContainsFunc(t.charges, isSame) && !t.decide(c) && len(t.charges) < mostCharges {
		c.incident.doubt(model.DoubtPending)
		t.charges = append(t.charges, c)
	}
}

func sameProcess(a, b *model.Process) bool { return a == b || a != nil && b != nil && *a == *b }

func (t *Tracker) decideCharges() {
	waiting := len(t.charges)
	t.charges = slices.DeleteFunc(t.charges, t.decide)
	t.unsaved = t.unsaved || len(t.charges) != waiting
}

// decide reports false if a charge must wait.
func (t *Tracker) decide(c *charge) bool {
	decide := t.convictOnlyUser
	if c.owner != nil {
		decide = t.convictOwner
	}
	isDecided := decide(c)
	if isDecided {
		t.incidents.keepUntilSaved(c.incident)
	}
	return isDecided
}

// convictOwner fails the container whose process owned the channel, whoever holds the GPU.
func (t *Tracker) convictOwner(c *charge) bool {
	ref, where := t.locate(*c.owner, c.gpu)
	if where == undecided {
		if t.mayYetLocate(c) {
			return false
		}
		ref, where = t.locateByUID(*c.owner, c.gpu)
	}
	isServer := t.convictMPSClients(c, ref)
	switch {
	case isServer:
		t.nodeStrikes.add(c.strike)
	case where == onHost:
		c.incident.doubt(model.DoubtHostProcess)
	case where == undecided, t.mayBeMPSServer(c):
		c.incident.doubt(model.DoubtUnplaced)
		t.nodeStrikes.add(c.strike)
	default:
		hit := c.on(ref, c.role, model.ByChannel)
		hit.after = t.ownersTime(c)
		t.land(hit)
		t.nodeStrikes.add(hit)
	}
	return true
}

// mayYetLocate reports whether word of the owner's container may be on its way.
func (t *Tracker) mayYetLocate(c *charge) bool {
	if t.works(model.Kubernetes) {
		return t.now.Boot < c.due
	}
	if !t.awaitsPods() && t.lastAsked >= c.read {
		return false // with no API server, the kubelet has had the last word
	}
	c.due = max(c.due, t.now.Boot+promptly)
	return t.now.Boot-c.read < statusWait
}

// ownersTime returns a time by which the owner's run had begun, and its successor had not.
func (t *Tracker) ownersTime(c *charge) model.Uptime {
	if isSandbox(*c.owner) {
		return c.after // it outlives runs, so its life says nothing of theirs
	}
	// The run is older than its process, but an age is rounded down to the second.
	const rounding = 2 * time.Second
	began := c.owner.Started + rounding
	_, own, hasStatus := t.findRun(*c.owner)
	if !hasStatus {
		return max(c.after, min(began, c.alive))
	}
	return min(max(c.after, min(max(began, own.start.By), c.alive)), own.end.After-1)
}
