package health

import (
	"maps"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// userMemory is how long a pid is remembered after it was last seen on a GPU. A
// process that faults has often exited by the time its line is read.
const userMemory = time.Minute

// A user is a process that was seen on a GPU, by NVML or in a fault.
type user struct {
	model.Process
	seen      model.Uptime
	mpsClient bool
}

func (g *gpu) forgetUsers(now model.Uptime) {
	maps.DeleteFunc(g.users, func(_ int, known user) bool { return now-known.seen > userMemory })
}

// userNamedBy returns the process that a fault names, if its pid is of any use.
func (g *gpu) userNamedBy(fault model.Fault) (user, bool) {
	known, wasSeen := g.users[fault.PID]
	if live := fault.Process; live != nil && predates(*live, fault.Window) {
		if !wasSeen {
			g.forgetUsers(fault.Window.By)
		}
		known.Process, known.seen = *live, fault.Window.By
		g.users[fault.PID] = known
		return known, true
	}
	return known, wasSeen && fault.Window.After-known.seen <= userMemory && predates(known.Process, fault.Window)
}

// predates reports whether a process can be the one that a fault meant, and not
// a later one with the same pid. No pid comes round again within a second.
func predates(process model.Process, fault model.Window) bool {
	return process.Started <= min(fault.By, fault.After+time.Second)
}

// A place is where a process runs.
type place int

const (
	undecided   place = iota // in a container that cannot be named
	onHost                   // in no pod
	inContainer              // in the container named beside it
)

// locate names the container of a process on g. Without the pod's status it has
// only the pod's UID to go by, which is enough if one of its containers holds g.
func (t *Tracker) locate(process model.Process, g *gpu) (model.ContainerRef, place) {
	if process.PodUID == "" {
		return model.ContainerRef{}, onHost
	}
	if ref, _, ok := t.findRun(process); ok {
		return ref, inContainer
	}
	if t.works(model.Kubernetes) && t.pods[process.PodUID].hasContainerIDs() {
		return model.ContainerRef{}, undecided // a run too new for the status, or too old
	}
	var holders []model.ContainerRef
	for _, held := range g.everyHolder() {
		if held.ref.UID == process.PodUID && !slices.Contains(holders, held.ref) {
			holders = append(holders, held.ref)
		}
	}
	if len(holders) == 1 {
		return holders[0], inContainer
	}
	return model.ContainerRef{}, undecided
}

func (p *pod) hasContainerIDs() bool {
	if p == nil {
		return false
	}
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
	return where == undecided && h.ref.UID == ""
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
