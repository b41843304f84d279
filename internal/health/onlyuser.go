package health

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// justBefore is how long a run that ended, or a process that was seen, may
	// still be behind a fault.
	justBefore = 10 * time.Second
	// promptly is how soon a fault must be read for the agent to have been watching.
	promptly = 2 * time.Second
	// tooLate is when the agent may have forgotten who else was there.
	tooLate = 45 * time.Second
)

// convictOnlyUser fails the one container that can have lost its work to a fault
// which names no process.
func (t *Tracker) convictOnlyUser(a *attribution) bool {
	if t.isExplained(a) {
		return true
	}
	suspects := t.suspectsOf(a)
	a.watched = a.watched || !a.isLate && t.watchedUsers(a, suspects)
	mayYetBeWatched := !a.watched && t.now.Boot < a.read+longestPause
	mayLackHolders := t.isKubeletStarting && mayBeShared(a, suspects) && t.now.Boot-a.read <= tooLate
	mayLearnMore := t.now.Boot < a.due || mayYetBeWatched || mayLackHolders || t.mayTakeWholeGPU(a.incident)
	if mayLearnMore && !a.isLate {
		return false
	}
	doubt := t.doubtAbout(a, suspects)
	if doubt != model.DoubtRunEnded && doubt != model.DoubtOtherUser {
		t.nodeImpacts.add(a.impact) // whoever it was, a pod that owns the node owns it
	}
	if doubt != "" {
		a.incident.doubt(doubt)
		return true
	}
	hit := a.on(suspects[0].ref, a.role, model.ByOnlyUser)
	hit.after = min(hit.after, a.began)
	if a.samePID != nil {
		hit.after = min(hit.after, a.alive) // a run that began since is its successor
	}
	t.apply(hit)
	return true
}

// isExplained reports whether another line has named the process, whose own attribution then stands for this one.
func (t *Tracker) isExplained(a *attribution) bool {
	for _, known := range a.gpu.users {
		if known.named != 0 && (known.named-a.read).Abs() <= channelWait && !t.isInOtherInstance(known.Process, a) {
			return true
		}
	}
	return false
}

// wasReadLate reports whether a fault, or the line that an event echoes, lay unread for a while.
func (t *Tracker) wasReadLate(v assessment) bool {
	if v.fault.Source != model.KernelLog {
		return t.now.Boot-v.bounds.By > promptly || t.lastLateLine > v.bounds.After
	}
	isLate := v.bounds.By-v.bounds.After > promptly || v.bounds.After < t.began
	if isLate {
		t.lastLateLine = v.bounds.By
	}
	return isLate
}

// doubtAbout returns the first reason not to convict, if there is any.
func (t *Tracker) doubtAbout(a *attribution, suspects []grant) model.Doubt {
	switch {
	case slices.ContainsFunc(suspects, func(held grant) bool { return t.endedJustBefore(held.holder, a.window) }):
		return model.DoubtRunEnded
	case len(suspects) == 0, len(suspects) == 1 && t.cameAfter(suspects[0].holder, a.window):
		if a.isLate || !t.works(model.PodResources) {
			return model.DoubtNotWatching // to know of no holder is not to know that there was none
		}
		return model.DoubtNoHolder
	case len(suspects) > 1, suspects[0].unplaced, a.gpu.contested:
		return model.DoubtShared
	case t.hadOtherUser(a, suspects[0].holder):
		return model.DoubtOtherUser
	case !a.watched, t.now.Boot-a.read > tooLate:
		return model.DoubtNotWatching
	case t.logGap.Known && t.logGap.Value.window.By >= a.after:
		return model.DoubtMissingLines
	default:
		return ""
	}
}

// watchedUsers reports whether the lists of the GPU's users run without a pause
// from before a fault until after it.
func (t *Tracker) watchedUsers(a *attribution, suspects []grant) bool {
	fault := model.Window{After: a.after, By: a.read}
	if mayBeShared(a, suspects) && !t.kubeletWatch.covers(fault) {
		return false
	}
	// To turn NVML off is to tell the agent to go by the kubelet's word alone.
	return t.isTurnedOff(model.NVML) || a.gpu.userWatch.covers(fault)
}

func mayBeShared(a *attribution, suspects []grant) bool {
	return slices.ContainsFunc(suspects, func(held grant) bool { return held.mayShare(a.instance) })
}

// suspectsOf returns the holders that may have been running where a fault came.
func (t *Tracker) suspectsOf(a *attribution) []grant {
	return slices.DeleteFunc(a.gpu.everyHolder(), func(held grant) bool {
		return !held.covers(a.instance) || !t.mayHaveRun(held.holder, a.window)
	})
}

func (t *Tracker) mayHaveRun(h *holder, fault model.Window) bool {
	if t.wasRunning(h, fault) || t.endedJustBefore(h, fault) {
		return true
	}
	if h.left < fault.After || h.since.Boot > max(fault.By+longestPause, t.kubeletSettled) {
		return false
	}
	// Its status may lag, so only a first run that is known to be later rules it out.
	runs, _ := t.runsOf(h.ref)
	return len(runs) != 1 || runs[0].start.After <= fault.By && runs[0].end.By >= fault.After
}

// cameAfter reports whether nothing shows a holder to be older than a fault. It may
// then be a reason to spare another, and is never charged itself.
func (t *Tracker) cameAfter(h *holder, fault model.Window) bool {
	return h.since.Boot > fault.By && !t.wasRunning(h, fault)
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
		return r.end.By != never && isJustBefore(min(r.end.By, r.end.After+time.Second))
	})
}

// hadOtherUser reports whether a process was on the GPU that may not be of the holder's run.
func (t *Tracker) hadOtherUser(a *attribution, h *holder) bool {
	var seen []model.Process
	if a.samePID != nil {
		seen = append(seen, *a.samePID)
	}
	for _, known := range a.gpu.users {
		if a.window.After-known.seen <= justBefore && known.Started <= a.read && !t.isInOtherInstance(known.Process, a) {
			seen = append(seen, known.Process)
		}
	}
	return slices.ContainsFunc(seen, func(process model.Process) bool {
		return !t.mayBelongTo(process, h, a.gpu) || process.ContainerID != seen[0].ContainerID
	})
}

func (t *Tracker) isInOtherInstance(process model.Process, a *attribution) bool {
	ref, _ := t.locate(process, a.gpu)
	return slices.ContainsFunc(a.gpu.holders, func(held grant) bool { return sameContainer(held.ref, ref) && !held.covers(a.instance) })
}
