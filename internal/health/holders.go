package health

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// lookLag is how soon after a fault the agent has asked the kubelet again. A
// holder first seen by then had been given its device before the fault.
const lookLag = 500 * time.Millisecond

// A holder is a container that the kubelet has given devices to.
type holder struct {
	ref     model.ContainerRef
	owner   model.Owner
	devices []model.DeviceID
	since   model.Moment
	left    model.Uptime // never, while it holds them
	seenOn  []string     // the UUIDs of the GPUs on which NVML has shown it
}

// fractionResource stands for the share of a GPU that the kubelet knows nothing of.
const fractionResource = "gpu-fraction"

// noteUse takes NVML's word for whose GPU this is, where the kubelet's is unsure or missing.
func (t *Tracker) noteUse(g *gpu, process model.Process) {
	ref, _, ok := t.findRun(process)
	if !ok || g.UUID == "" {
		return
	}
	i := slices.IndexFunc(t.holders, func(h *holder) bool { return sameContainer(h.ref, ref) })
	if known := t.pods[ref.UID]; i < 0 && known.Fractional && !known.Finished {
		i, t.holders = len(t.holders), append(t.holders, &holder{ref: ref, since: t.now, left: never})
	}
	if i < 0 || slices.Contains(t.holders[i].seenOn, g.UUID) {
		return
	}
	h := t.holders[i]
	if len(h.devices) == 0 || h.devices[0].Resource == fractionResource {
		h.devices = append(h.devices, model.DeviceID{Resource: fractionResource, ID: g.UUID, UUID: g.UUID, Replica: true})
	}
	h.seenOn, t.grantsStale, t.changed = append(h.seenOn, g.UUID), true, true
}

func (t *Tracker) holdsDevices(ref model.ContainerRef) bool {
	return slices.ContainsFunc(t.holders, func(h *holder) bool { return h.ref.UID == ref.UID })
}

func (t *Tracker) observeAllocations(allocations model.Allocations) {
	listed, places := t.holdersIn(allocations)
	kept := 0
	for _, before := range t.holders {
		i, isUnchanged := places[before.ref]
		if !isUnchanged { // it is gone, or only one of the two has its UID
			i = slices.IndexFunc(listed, func(h *holder) bool { return sameContainer(h.ref, before.ref) })
		}
		// A pod keeps its devices for life, so one with others is a namesake.
		isSame := i >= 0 && slices.ContainsFunc(before.devices, func(id model.DeviceID) bool { return slices.Contains(listed[i].devices, id) })
		switch {
		case isSame:
			uid := cmp.Or(listed[i].ref.UID, before.ref.UID)
			if uid == before.ref.UID && slices.Equal(before.devices, listed[i].devices) {
				kept++
			}
			before.ref, before.devices = listed[i].ref, listed[i].devices
			before.ref.UID = uid
			listed[i] = before
		case i < 0 && t.mustStillHold(before, listed):
			listed = append(listed, before)
			kept++
		default:
			before.left = t.now.Boot
		}
	}
	t.changed = t.changed || kept != len(listed) || kept != len(t.holders)
	t.holders, t.lastAsked = listed, allocations.Asked
	t.kubeletWatch.to = max(t.kubeletWatch.to, allocations.SameUntil)
	t.kubeletWatch.extend(allocations.Asked, true)
	if allocations.MayBeShort || t.isKubeletStarting {
		t.isKubeletStarting, t.kubeletSettled = allocations.MayBeShort, t.now.Boot
	}
	if allocations.Offered != nil {
		t.offeredIDs = allocations.Offered
	}
	t.grantsStale = true
}

// holdersIn returns the holders in the kubelet's answer, and each one's index.
func (t *Tracker) holdersIn(allocations model.Allocations) (holders []*holder, places map[model.ContainerRef]int) {
	places = map[model.ContainerRef]int{}
	for _, claim := range allocations.Claims {
		ref := claim.Container
		ref.UID = t.uidOf(ref, allocations.Asked)
		if known := t.pods[ref.UID]; known != nil && known.Finished {
			continue // kubelets before 1.34 go on listing it
		}
		if _, isListed := places[ref]; !isListed {
			added := &holder{ref: ref, since: t.now, left: never}
			if t.resumed.Known && t.lastAsked == 0 {
				added.since.Boot += lookLag // it came while nobody was asking
			}
			places[ref], holders = len(holders), append(holders, added)
		}
		h := holders[places[ref]]
		h.devices = append(h.devices, claim.Device)
	}
	return holders, places
}

// uidOf returns the UID of the pod that the kubelet meant by a name. Its checkpoint
// knows best, since the API server may have an older or a newer pod of that name.
func (t *Tracker) uidOf(named model.ContainerRef, asked model.Uptime) string {
	hasUID := strings.Contains(named.UID, "-") // a static pod has only a hash on its node, and another UID in the API
	known := t.byName[podName{named.Namespace, named.Pod}]
	if known == nil || known.firstSeen > asked || hasUID {
		return named.UID
	}
	return known.UID
}

// mustStillHold reports whether the kubelet cannot be right to leave a holder
// out, as one that has just restarted does. A pod keeps its devices for life.
func (t *Tracker) mustStillHold(unlisted *holder, listed []*holder) bool {
	known := t.pods[unlisted.ref.UID]
	if known == nil || known.Finished {
		return false
	}
	return !slices.ContainsFunc(listed, unlisted.competesWith)
}

// competesWith reports whether two pods hold the same ID, which they cannot at one
// time unless it is a claim's or a fraction.
func (h *holder) competesWith(other *holder) bool {
	return !samePod(h.ref, other.ref) &&
		slices.ContainsFunc(other.devices, func(id model.DeviceID) bool {
			return !id.IsDRA() && id.Resource != fractionResource && slices.Contains(h.devices, id)
		})
}

// wasReplaced reports whether a holder's successor was already running at a
// time. Of a holder that left while the agent was away, nothing else tells when.
func (t *Tracker) wasReplaced(h *holder, at model.Uptime) bool {
	return h.left != never && slices.ContainsFunc(t.holders, func(other *holder) bool {
		runs, _ := t.runsOf(other.ref)
		return len(runs) > 0 && runs[0].start.By <= at && h.competesWith(other)
	})
}

// wasRunning reports whether a holder had a run at the time of a fault. It names
// containers in incidents; a probe's verdict goes by the asking run's own start.
func (t *Tracker) wasRunning(h *holder, fault model.Window) bool {
	if t.wasReplaced(h, fault.After) {
		return false
	}
	heldThen := h.since.Boot <= fault.After+lookLag
	runs, listed := t.runsOf(h.ref)
	if !listed {
		return heldThen && h.left >= fault.After
	}
	return slices.ContainsFunc(runs, func(r run) bool {
		started := r.start.By <= fault.After || heldThen && r.start.After <= fault.By
		return started && r.end.By >= fault.After
	})
}
