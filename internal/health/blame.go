package health

import (
	"cmp"
	"slices"
	"strings"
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
	due      model.Uptime
}

// seekProcess starts the search for the one process that a fault hit.
func (t *Tracker) seekProcess(g *gpu, v verdict, isEcho bool) {
	causedBy, isRemoval := xid.CausedBy(v.fault)
	hitsOne := v.cause.Reach == model.ReachesCulprit || v.cause.Reach == model.ReachesProcess
	if !hitsOne && !isRemoval {
		return // the pid is whoever happened to call, or was killed for its own reasons
	}
	c := t.newCharge(g, v)
	for _, earlier := range t.charges {
		related := earlier.cause.Reach == c.cause.Reach && !isRemoval || earlier.cause.Code == causedBy
		if c.certain && !earlier.certain && earlier.gpu == g && related &&
			earlier.instance.overlaps(c.instance) && predates(*c.process, earlier.window) {
			earlier.process, earlier.comm, earlier.certain = c.process, c.comm, true
		}
	}
	if hitsOne && (c.process != nil || !isRemoval && !isEcho) {
		t.addCharge(c)
	}
}

func (t *Tracker) newCharge(g *gpu, v verdict) *charge {
	c := &charge{
		strike:   strike{role: model.Victim, cause: v.cause, window: v.fault.Window, incident: v.incident, gpu: g},
		instance: instance{v.fault.GPUInstance, v.fault.ComputeInstance},
		process:  g.processOf(v.fault),
		comm:     v.fault.Comm,
		due:      t.now.Boot + pidWait,
	}
	if v.cause.Reach == model.ReachesCulprit {
		c.role = model.Culprit
	}
	switch {
	case c.process == nil && !t.works(model.KernelLog):
		c.due = t.now.Boot + lookLag // no line will come
	case c.process == nil:
	case c.role == model.Victim || xid.NamesChannel(v.fault) ||
		len(g.holders) == 1 && t.mayBelongTo(*c.process, g.holders[0].holder, g):
		c.certain = true
	default:
		c.due = t.now.Boot + callerWait
	}
	return c
}

// addCharge folds a burst of lines into one charge a second.
func (t *Tracker) addCharge(c *charge) {
	for _, waiting := range t.charges {
		if waiting.gpu == c.gpu && waiting.cause.Signal == c.cause.Signal && waiting.certain == c.certain &&
			waiting.pid() == c.pid() && waiting.instance.overlaps(c.instance) &&
			c.window.After-waiting.window.After < time.Second {
			waiting.instance = cmp.Or(waiting.instance, c.instance)
			return
		}
	}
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
func (t *Tracker) narrowCharges(echo verdict) {
	for _, waiting := range t.charges {
		if waiting.incident == echo.incident && waiting.cause.Signal == echo.fault.Signal && waiting.instance == (instance{}) {
			waiting.instance = instance{echo.fault.GPUInstance, echo.fault.ComputeInstance}
			return
		}
	}
}

func (t *Tracker) decideCharges() {
	t.charges = slices.DeleteFunc(t.charges, func(c *charge) bool {
		isDue := t.now.Boot >= c.due
		if c.process != nil && (c.certain || isDue) && t.chargeProcess(c) {
			return true
		}
		// Where no holder has a UID, waiting cannot help to place a process.
		if isDue || c.certain && !t.works(model.Kubernetes) && t.works(model.PodResources) && len(c.gpu.holders) > 0 {
			t.chargeOnlyHolder(c)
			return true
		}
		return false
	})
}

// chargeProcess lays a fault on the container of the process that it names,
// whoever holds the GPU. It reports false if that container cannot be named.
func (t *Tracker) chargeProcess(c *charge) bool {
	ref, where := t.locate(*c.process, c.gpu)
	if where == undecided {
		return false
	}
	hit := c.strike
	hit.window.After = max(hit.window.After, c.process.Started) // its run had begun by then
	if _, own, ok := t.findRun(c.process.ContainerID); ok {
		hit.window.After = min(hit.window.After, own.end.After-1) // and its successor had not
	}

	neighbours, isServer := t.mpsNeighbours(c, ref)
	for _, neighbour := range neighbours {
		c.gpu.strikes.add(c.on(neighbour, model.Victim))
	}
	switch {
	case isServer:
		t.nodeStrikes.add(hit)
	case where == onHost:
		c.incident.leaveUnassigned("It came from a process of the host, not from a pod.")
	default:
		c.gpu.strikes.add(hit.on(ref, c.role))
		t.nodeStrikes.add(hit)
	}
	return true
}

// mpsNeighbours returns the containers that go down with a faulting client of
// an MPS server, and whether the process named is that server itself.
func (t *Tracker) mpsNeighbours(c *charge, named model.ContainerRef) (neighbours []model.ContainerRef, isServer bool) {
	namedIsClient := false
	for _, held := range c.gpu.everyHolder() {
		switch {
		case !held.covers(c.instance) || !t.isMPSClient(held.holder, c.gpu):
		case sameContainer(held.ref, named):
			namedIsClient = true
		case t.wasRunning(held.holder, c.window):
			neighbours = append(neighbours, held.ref)
		}
	}
	// A name proves nothing, but here it can only spare: it rules out a process
	// that holds nothing and is plainly not the server.
	isServer = len(neighbours) > 0 && !c.gpu.isHeldBy(named) && strings.HasPrefix(c.comm, "nvidia-cuda-mps") &&
		!slices.ContainsFunc(c.gpu.holders, func(held grant) bool { return samePod(held.ref, named) })
	if !namedIsClient && !isServer {
		return nil, false
	}
	return neighbours, isServer
}

func (t *Tracker) isMPSClient(h *holder, g *gpu) bool {
	if t.mpsNode {
		return true
	}
	for _, known := range g.users {
		if ref, _ := t.locate(known.Process, g); known.mpsClient && sameContainer(ref, h.ref) {
			return true
		}
	}
	return false
}

// chargeOnlyHolder lays a fault whose process is unknown on the one container
// that can have caused it, if there is just one.
func (t *Tracker) chargeOnlyHolder(c *charge) {
	var suspects []*holder
	for _, held := range c.gpu.everyHolder() {
		if held.covers(c.instance) && t.wasAround(held.holder, c.window) {
			suspects = append(suspects, held.holder)
		}
	}
	switch {
	case slices.ContainsFunc(suspects, func(h *holder) bool { return t.endedJustBefore(h, c.window) }):
		c.incident.leaveUnassigned("No container is charged: the driver named no live process, and a run had just ended on this GPU.")
		return
	case len(suspects) == 0:
		c.incident.leaveUnassigned("No container was running on this GPU.")
	case len(suspects) > 1:
		c.incident.leaveUnassigned("No container is charged: several share this GPU, and the driver named no live process.")
	case t.hadOtherUser(c, suspects[0]):
		c.incident.leaveUnassigned("No container is charged: a process from outside its holder was using this GPU.")
		return
	default:
		c.gpu.strikes.add(c.on(suspects[0].ref, c.role))
	}
	t.nodeStrikes.add(c.strike)
}

func (t *Tracker) wasAround(h *holder, fault model.Window) bool {
	// A holder that was seen late, and has no status to go by, cannot be ruled out.
	_, listed := t.runsOf(h.ref)
	return t.wasRunning(h, fault) || t.endedJustBefore(h, fault) ||
		!listed && h.left == never && h.since.Boot <= fault.By+lookLag
}

func (t *Tracker) endedJustBefore(h *holder, fault model.Window) bool {
	isJustBefore := func(end model.Uptime) bool { return end < fault.After && fault.After-end <= justBefore }
	runs, _ := t.runsOf(h.ref)
	return isJustBefore(h.left) || slices.ContainsFunc(runs, func(r run) bool {
		// Of an end before the agent's start, only the estimate is of any use.
		return isJustBefore(min(r.end.By, r.end.After+time.Second)) && r.end.By != never
	})
}

func (t *Tracker) hadOtherUser(c *charge, h *holder) bool {
	if c.process != nil && !t.mayBelongTo(*c.process, h, c.gpu) {
		return true
	}
	for _, known := range c.gpu.users {
		if c.window.After-known.seen > justBefore || !predates(known.Process, c.window) || t.mayBelongTo(known.Process, h, c.gpu) {
			continue
		}
		// Under MIG, another instance's holder is no suspect.
		ref, _ := t.locate(known.Process, c.gpu)
		if !slices.ContainsFunc(c.gpu.holders, func(held grant) bool { return sameContainer(held.ref, ref) && !held.covers(c.instance) }) {
			return true
		}
	}
	return false
}
