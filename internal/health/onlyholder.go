package health

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// chargeOnlyHolder lays a fault whose container is unknown on the one that can
// have caused it. It reports false if there is not exactly one.
func (t *Tracker) chargeOnlyHolder(c *charge) bool {
	var suspects []grant
	for _, held := range c.gpu.everyHolder() {
		if held.covers(c.instance) && t.wasAround(held.holder, c.window) {
			suspects = append(suspects, held)
		}
	}
	spare := func(because string) bool {
		unknown := "the driver named no live process"
		if c.process != nil {
			unknown = "the process that faulted is in no container that the agent knows (check --kube and --device-plugins-dir)"
		}
		c.incident.leaveUnassigned("No container is charged: " + unknown + ", and " + because + ".")
		return false
	}
	switch {
	case slices.ContainsFunc(suspects, func(held grant) bool { return t.endedJustBefore(held.holder, c.window) }):
		return spare("a run had just ended on this GPU")
	case len(suspects) == 1 && t.hadOtherUser(c, suspects[0].holder):
		return spare("a process from outside its holder was using this GPU")
	}
	t.nodeStrikes.add(c.strike) // whoever it was, a pod that owns the node owns it
	switch {
	case len(suspects) == 0:
		return spare("none was running on this GPU")
	case len(suspects) > 1:
		return spare("more than one container had this GPU around then")
	case suspects[0].unplaced, suspects[0].mayShare(c.instance) && t.mayHaveMissedHolders(c):
		return spare("others may have been sharing this GPU")
	}
	t.land(c.on(suspects[0].ref, c.role))
	return true
}

func (t *Tracker) mayHaveMissedHolders(c *charge) bool {
	return !t.works(model.PodResources) || c.window.By-c.after > callerWait
}

func (t *Tracker) wasAround(h *holder, fault model.Window) bool {
	runs, listed := t.runsOf(h.ref)
	// Neither a run that began within the window can be ruled out, nor a holder
	// that was seen late and has no status to go by.
	return t.wasRunning(h, fault) || t.endedJustBefore(h, fault) ||
		slices.ContainsFunc(runs, func(r run) bool { return h.left == never && r.start.By <= fault.By && r.end.By >= fault.After }) ||
		!listed && h.left == never && h.since.Boot <= fault.By+lookLag
}

// mayShare reports whether the kubelet could have given another container the
// same part of the GPU, as far as a fault says which part that is.
func (g grant) mayShare(where instance) bool {
	return slices.ContainsFunc(g.devices, func(id model.DeviceID) bool { return id.Replica }) ||
		len(g.instances) > 0 && !where.gpuInstance.Known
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
	var seen []model.Process
	for _, named := range [...]*model.Process{c.process, c.doubt} {
		if named != nil {
			seen = append(seen, *named)
		}
	}
	for _, known := range c.gpu.users {
		// One that the last reading showed is there until another reading says not.
		mayRemain := known.seen == c.gpu.answered.Value && (known.PodUID == "" || t.pods[known.PodUID] != nil)
		if (mayRemain || c.after-known.seen <= justBefore) && known.Started <= c.window.By && !t.isInOtherInstance(known.Process, c) {
			seen = append(seen, known.Process)
		}
	}
	// A holder without a UID may be any pod, but not two.
	return slices.ContainsFunc(seen, func(process model.Process) bool {
		return !t.mayBelongTo(process, h, c.gpu) || process.PodUID != seen[0].PodUID
	})
}

func (t *Tracker) isInOtherInstance(process model.Process, c *charge) bool {
	ref, _ := t.locate(process, c.gpu)
	return slices.ContainsFunc(c.gpu.holders, func(held grant) bool { return sameContainer(held.ref, ref) && !held.covers(c.instance) })
}
