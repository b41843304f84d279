package health

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

const (
	// pidWait is how long a fault without a usable pid waits for a line with one.
	pidWait = 10 * time.Second
	// callerWait is how long a pid that may be a mere caller's waits for a better one.
	callerWait = 2 * time.Second
	// justBefore is how long a run that ended, or a process that was seen, may
	// still be behind a fault.
	justBefore = 10 * time.Second
)

// A charge is a fault of one process, waiting to be laid on a container.
type charge struct {
	strike
	instance instance
	process  *model.Process
	comm     string
	certain  bool // that the fault is this process's
	// doubt is a process with the fault's pid that may or may not be old enough.
	doubt *model.Process
	due   model.Uptime
}

// seekProcess starts the search for the one process that a fault hit.
func (t *Tracker) seekProcess(g *gpu, v verdict, report novelty) {
	causedBy, isRemoval := xid.CausedBy(v.fault)
	hitsOne := v.cause.Reach == model.ReachesCulprit || v.cause.Reach == model.ReachesProcess
	if !hitsOne && !isRemoval {
		return // the pid is whoever happened to call, or was killed for its own reasons
	}
	c := t.newCharge(g, v)
	for _, earlier := range t.charges {
		isRelated := earlier.cause.Reach == c.cause.Reach
		if isRemoval {
			isRelated = earlier.cause.Code == causedBy
		}
		if isRelated && c.names(earlier) {
			earlier.process, earlier.comm, earlier.certain = c.process, c.comm, true
			earlier.after = min(earlier.after, c.after)
		}
	}
	standsWithoutPID := !isRemoval && report == firstReport
	if hitsOne && (c.process != nil || standsWithoutPID) {
		t.addCharge(c)
	}
}

// names reports whether c's process can be the one that an earlier charge lacks.
func (c *charge) names(earlier *charge) bool {
	return c.certain && !earlier.certain && earlier.gpu == c.gpu &&
		earlier.instance.overlaps(c.instance) && predates(*c.process, earlier.window)
}

func (t *Tracker) newCharge(g *gpu, v verdict) *charge {
	c := &charge{
		strike:   v.strike(g, model.Victim),
		instance: instance{v.fault.GPUInstance, v.fault.ComputeInstance},
		comm:     v.fault.Comm,
		due:      t.now.Boot + pidWait,
	}
	if v.cause.Reach == model.ReachesCulprit {
		c.role = model.Culprit
	}
	if known, ok := g.userNamedBy(v.fault); ok {
		// If it has exited, a run that began after it was last seen is its successor.
		c.process, c.after = &known.Process, min(c.after, known.seen)
	} else if live := v.fault.Process; live != nil && live.Started <= v.bounds.By {
		c.doubt = live
	}
	switch {
	case c.process == nil && !t.works(model.KernelLog):
		c.due = t.now.Boot + lookLag // no line will come
	case c.process == nil:
	case c.role == model.Victim, xid.NamesChannel(v.fault), len(g.holders) == 1 && t.mayBelongTo(*c.process, g.holders[0].holder, g):
		c.certain = true
	default:
		c.due = t.now.Boot + callerWait
	}
	return c
}

// addCharge folds a burst of lines into one charge a second.
func (t *Tracker) addCharge(c *charge) {
	for _, waiting := range t.charges {
		if waiting.incident == c.incident && waiting.cause.Signal == c.cause.Signal && waiting.certain == c.certain &&
			waiting.pid() == c.pid() && waiting.instance.overlaps(c.instance) &&
			c.window.After-waiting.window.After < time.Second {
			waiting.instance = cmp.Or(waiting.instance, c.instance)
			waiting.doubt = cmp.Or(waiting.doubt, c.doubt)
			return
		}
	}
	c.incident.leaveUnassigned("It is not yet known which container's process faulted.")
	t.charges = append(t.charges, c)
}

func (c *charge) pid() int {
	if c.process == nil {
		return 0
	}
	return c.process.PID
}

// narrowCharges takes from an echo the MIG instance, which NVML knows and the
// open kernel modules never print.
func (t *Tracker) narrowCharges(v verdict) {
	where := instance{v.fault.GPUInstance, v.fault.ComputeInstance}
	var elsewhere *charge
	for _, waiting := range t.charges {
		switch {
		case waiting.incident != v.incident || waiting.cause.Signal != v.fault.Signal:
		case waiting.instance.overlaps(where):
			waiting.instance = cmp.Or(waiting.instance, where)
			return
		case waiting.process == nil && waiting.window.By >= v.fault.Window.After-time.Second:
			elsewhere = waiting
		}
	}
	if elsewhere != nil { // two instances' lines were folded into one charge
		second := *elsewhere
		second.instance = where
		t.charges = append(t.charges, &second)
	}
}

func (t *Tracker) decideCharges() {
	waiting := len(t.charges)
	t.charges = slices.DeleteFunc(t.charges, t.decide)
	t.unsaved = t.unsaved || len(t.charges) != waiting
}

// decide reports false if a charge must wait.
func (t *Tracker) decide(c *charge) bool {
	isDue := t.now.Boot >= c.due
	if c.process != nil && (c.certain || isDue) && t.chargeProcess(c) {
		return true
	}
	// Without the API server, the kubelet's next answer is the last word on a process.
	hasAllItWillGet := c.certain && !t.works(model.Kubernetes) && t.lastAsked >= c.window.By
	if !isDue && !hasAllItWillGet {
		return false
	}
	if !t.chargeOnlyHolder(c) && c.process != nil {
		t.chargePod(c)
	}
	return true
}

// chargePod lays a fault on a pod of which only the UID is known. That is
// enough for a probe, which knows its own.
func (t *Tracker) chargePod(c *charge) {
	uid := c.process.PodUID
	if t.pods[uid] == nil && !slices.ContainsFunc(t.holders, func(h *holder) bool { return h.ref.UID == uid }) {
		t.land(c.on(model.ContainerRef{UID: uid}, c.role))
	}
}

// chargeProcess lays a fault on the container of the process that it names,
// whoever holds the GPU. It reports false if that container cannot be named.
func (t *Tracker) chargeProcess(c *charge) bool {
	ref, where := t.locate(*c.process, c.gpu)
	if where == undecided {
		return false
	}
	hit := c.strike
	hit.after = max(hit.after, min(c.process.Started, hit.after+time.Second)) // its run had begun by then
	if _, own, ok := t.findRun(*c.process); ok {
		hit.after = min(hit.after, own.end.After-1) // and its successor had not
	}

	neighbours, isServer := t.mpsNeighbours(c, ref)
	for _, neighbour := range neighbours {
		t.land(hit.on(neighbour, model.Victim))
	}
	switch {
	case isServer:
		t.nodeStrikes.add(hit)
	case where == onHost:
		c.incident.leaveUnassigned("It came from a process of the host, not from a pod.")
	default:
		t.land(hit.on(ref, c.role))
		t.nodeStrikes.add(hit)
	}
	return true
}
