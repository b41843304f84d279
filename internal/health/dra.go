package health

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A standing says whether a container really gets a device that the kubelet lists for it.
type standing int

const (
	surelyHeld standing = iota
	perhapsHeld
	notHeld
)

func (t *Tracker) observeDRAGrants(grants model.DRAGrants) {
	if known := t.pods[grants.PodUID]; known != nil {
		known.claimed, t.grantsStale = grants.Devices, true
	}
}

// standingOf goes by the pod's claims, and without them by what NVML has shown. The
// kubelet lists all of a claim's devices for each container that gets any of them,
// and a monitor's with the rest. g is nil if the ID matches no GPU.
func (t *Tracker) standingOf(h *holder, id model.DeviceID, g *gpu) standing {
	if !id.IsDRA() {
		return surelyHeld
	}
	known := t.pods[h.ref.UID]
	awaitsPod := known == nil && (t.awaitsPods() || t.byName[podName{h.ref.Namespace, h.ref.Pod}] != nil)
	if known != nil {
		if names, isRead := known.claimed[h.ref.Container]; isRead && slices.Contains(names, id.ID) {
			return surelyHeld
		} else if isRead {
			return notHeld
		}
	}
	isSiblingsToo := func(other *holder) bool {
		return other != h && samePod(other.ref, h.ref) && slices.Contains(other.devices, id)
	}
	switch {
	case g != nil && slices.Contains(h.seenOn, g.UUID):
		return surelyHeld
	case h.owner.Kind == "DaemonSet":
		return notHeld
	case slices.ContainsFunc(t.holders, isSiblingsToo), awaitsPod:
		return perhapsHeld
	default:
		return surelyHeld
	}
}
