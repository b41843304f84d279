package health

import (
	"maps"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A place is where a process runs.
type place int

const (
	undecided   place = iota // in a container that cannot be named
	onHost                   // in no pod
	inContainer              // in the container named beside it
)

func isSandbox(process model.Process) bool { return process.PodUID != "" && process.ContainerID == "" }

// locate names the container of a process on g. Without the pod's status it has
// only the pod's UID to go by, which is enough if one of its containers holds g.
func (t *Tracker) locate(process model.Process, g *gpu) (model.ContainerRef, place) {
	if process.PodUID == "" {
		return model.ContainerRef{}, onHost
	}
	if ref, _, ok := t.findRun(process); ok {
		return ref, inContainer
	}
	if known := t.pods[process.PodUID]; known != nil && !isSandbox(process) {
		// The run is too new for the status, or too old, and may be any container's.
		if len(known.runs) > 1 || t.works(model.Kubernetes) && known.hasContainerIDs() {
			return model.ContainerRef{}, undecided
		}
	}
	return g.onlyHolderIn(process.PodUID)
}

// locateByUID makes do with a pod of which only the UID is known. That is enough for
// a probe, which knows its own. A holder whose UID is unknown lends its name.
func (t *Tracker) locateByUID(process model.Process, g *gpu) (model.ContainerRef, place) {
	uid := process.PodUID
	if known := t.pods[uid]; known != nil {
		if containers := slices.Collect(maps.Keys(known.runs)); len(containers) == 1 && !t.works(model.Kubernetes) {
			return known.ref(containers[0]), inContainer
		}
		return model.ContainerRef{}, undecided
	}
	if !t.isTurnedOff(model.Kubernetes) || t.holdsDevices(model.ContainerRef{UID: uid}) {
		return model.ContainerRef{}, undecided
	}
	if len(g.holders) == 1 && g.holders[0].ref.UID == "" && g.isUsedOnlyBy(uid) {
		ref := g.holders[0].ref
		ref.UID = uid
		return ref, inContainer
	}
	return model.ContainerRef{UID: uid}, inContainer
}

func (g *gpu) onlyHolderIn(podUID string) (model.ContainerRef, place) {
	var holders []model.ContainerRef
	for _, held := range g.everyHolder() {
		if held.ref.UID == podUID && !slices.Contains(holders, held.ref) {
			holders = append(holders, held.ref)
		}
	}
	if len(holders) != 1 {
		return model.ContainerRef{}, undecided
	}
	return holders[0], inContainer
}

func (g *gpu) isUsedOnlyBy(podUID string) bool {
	for _, known := range g.users {
		if known.PodUID != podUID {
			return false
		}
	}
	return true
}

func (p *pod) hasContainerIDs() bool {
	for _, runs := range p.runs {
		if slices.ContainsFunc(runs, func(r run) bool { return r.ContainerID != "" }) {
			return true
		}
	}
	return false
}

// mayBelongTo reports whether nothing speaks against a process being a holder's.
func (t *Tracker) mayBelongTo(process model.Process, h *holder, g *gpu) bool {
	ref, where := t.locate(process, g)
	if where == inContainer {
		return sameContainer(ref, h.ref)
	}
	return where == undecided && h.ref.UID == "" && t.isTurnedOff(model.Kubernetes)
}

func (t *Tracker) memoryOf(h *holder, users []model.User, g *gpu) (bytes model.Optional[uint64]) {
	for _, running := range users {
		if running.Process == nil || running.Process.PodUID != h.ref.UID || !running.MemoryBytes.Known {
			continue
		}
		if ref, _ := t.locate(*running.Process, g); sameContainer(ref, h.ref) {
			bytes = model.Some(bytes.Value + running.MemoryBytes.Value)
		}
	}
	return bytes
}
