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
	statusWait       = time.Hour
	mostAttributions = 4096
)

// An attribution is a fault that ended one process's work, on its way to a container.
type attribution struct {
	impact
	instance instance
	read     model.Uptime // when the agent had the fault
	due      model.Uptime // when it stops waiting for more

	// A late line is dated by the fault that it belongs to, so that it cannot hit a run
	// which started in between. These two are that origin's.
	began     model.Uptime
	isPartial bool

	owner *model.Process // of the channel that it names
	// samePID has the channel's pid, but may have had it only before or after the fault.
	samePID *model.Process
	alive   model.Uptime // when either was last seen
	comm    string

	// watched says that every user of the GPU was being listed around the fault.
	watched bool
	// isLate says that the process may have exited unseen while the fault lay unread.
	isLate bool
}

// blame looks for the one process whose work a fault ended.
func (t *Tracker) blame(g *gpu, v assessment) {
	a := &attribution{
		impact:   v.impact(g, model.Victim),
		instance: instance{v.fault.GPUInstance, v.fault.ComputeInstance},
		read:     v.bounds.By, due: t.now.Boot + channelWait, comm: v.fault.Comm,
		isLate: t.wasReadLate(v),
	}
	if !t.works(model.KernelLog) && v.fault.Source != model.KernelLog {
		a.due = t.now.Boot + lookLag // no line will come
	}
	namesChannel := xid.NamesChannel(v.fault)
	if namesChannel {
		g.findOwner(a, v.fault) // of a harmless line too, since it shows who uses the GPU
	}
	if bug, ok := t.bugBehind(v); ok {
		a.blameOnBug(bug, a.joinOrigin(v))
	} else if hitsOneProcess(v.cause) {
		a.blameOnItself(v, namesChannel)
	}
	switch {
	case a.owner != nil && a.cause.Reach != model.ReachesNobody:
		g.noteNamed(a)
		t.addAttribution(a)
	case a.owner == nil && endsOneProcess(v, namesChannel):
		t.addAttribution(a)
	}
}

func hitsOneProcess(cause model.Diagnosis) bool {
	return cause.Reach == model.ReachesCulprit || cause.Reach == model.ReachesProcess
}

// endsOneProcess reports whether a fault proves that some process lost its work, if not which.
func endsOneProcess(v assessment, namesChannel bool) bool {
	if _, isRemoval := xid.CausedBy(v.fault); isRemoval {
		return false // the earlier Xid speaks for it
	}
	if xid.MayBeContained(v.fault) && v.fault.Source == model.KernelLog && !namesChannel {
		return false // perhaps no process will ever read that memory
	}
	return hitsOneProcess(v.cause)
}

// addAttribution folds a burst of lines into one attribution for each process, or each second.
func (t *Tracker) addAttribution(a *attribution) {
	isSame := func(waiting *attribution) bool {
		return waiting.incident == a.incident && waiting.cause.Signal == a.cause.Signal && waiting.instance == a.instance &&
			sameProcess(waiting.owner, a.owner) && sameProcess(waiting.samePID, a.samePID) &&
			(a.owner != nil || a.window.After-waiting.window.After < time.Second)
	}
	if !slices.ContainsFunc(t.attributions, isSame) && !t.decide(a) && len(t.attributions) < mostAttributions {
		a.incident.doubt(model.DoubtPending)
		t.attributions = append(t.attributions, a)
	}
}

func sameProcess(a, b *model.Process) bool { return a == b || a != nil && b != nil && *a == *b }

func (t *Tracker) decideAttributions() {
	waiting := len(t.attributions)
	t.attributions = slices.DeleteFunc(t.attributions, t.decide)
	t.changed = t.changed || len(t.attributions) != waiting
}

// decide reports false if an attribution must wait.
func (t *Tracker) decide(a *attribution) bool {
	decide := t.convictOnlyUser
	if a.owner != nil {
		decide = t.convictOwner
	}
	isDecided := decide(a)
	if isDecided {
		t.incidents.keepUntilSaved(a.incident)
	}
	return isDecided
}

// convictOwner fails the container whose process owned the channel, whoever holds the GPU.
func (t *Tracker) convictOwner(a *attribution) bool {
	ref, where := t.locate(*a.owner, a.gpu)
	if where == undecided {
		if t.mayYetLocate(a) {
			return false
		}
		ref, where = t.locateByUID(*a.owner, a.gpu)
	}
	isServer := t.convictMPSClients(a, ref)
	switch {
	case isServer:
		t.nodeImpacts.add(a.impact)
	case where == onHost:
		a.incident.doubt(model.DoubtHostProcess)
	case where == undecided, t.mayBeMPSServer(a, ref):
		a.incident.doubt(model.DoubtUnplaced)
		t.nodeImpacts.add(a.impact)
	default:
		hit := a.on(ref, a.role, model.ByChannel)
		hit.after = t.ownersTime(a)
		t.apply(hit)
		t.nodeImpacts.add(hit)
		// That time is cautious without the pod's status, which a new agent is about to get.
		return !t.sources[model.Kubernetes].Starting || t.now.Boot >= a.due
	}
	return true
}

// mayYetLocate reports whether word of the owner's container may be on its way.
func (t *Tracker) mayYetLocate(a *attribution) bool {
	if t.works(model.Kubernetes) {
		return t.now.Boot < a.due
	}
	if !t.awaitsPods() && t.lastAsked >= a.read {
		// With no API server the kubelet has had the last word, but NVML may not have said where its devices are.
		return len(t.unresolved) > 0 && t.now.Boot < a.due
	}
	return t.now.Boot-a.read < statusWait
}

// ownersTime returns a time by which the owner's run had begun, and its successor had not.
func (t *Tracker) ownersTime(a *attribution) model.Uptime {
	if isSandbox(*a.owner) {
		return a.after // it outlives runs, so its life says nothing of theirs
	}
	// The run is older than its process, but an age is rounded down to the second.
	const rounding = 2 * time.Second
	began := min(a.owner.Started+rounding, a.alive)
	_, own, hasStatus := t.findRun(*a.owner)
	switch {
	case t.awaitsPods():
		return began // the process may be left over from a run that has ended unseen
	case hasStatus:
		began = max(began, min(own.start.By, a.alive), a.after)
		return min(began, own.end.After-1)
	default:
		return max(began, a.after)
	}
}
