package health

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// strikesPerRole bounds the signals remembered for one container and role.
	// The latest decides the verdict; the others only explain it.
	strikesPerRole = 4
	// strayStrikeMemory is how long a strike outlives all word of its container.
	strayStrikeMemory = time.Hour
)

// A strike is a fault's effect on the runs that had started by window.After.
//
// It names a time and no run. A container's devices never change, so a run that
// holds the GPU and began before the fault was there for it, even if the agent
// learns of that run only later. The next run begins after, and passes.
type strike struct {
	// target is the container that was hit. If empty, every holder was.
	target   model.ContainerRef
	role     model.Role
	cause    model.Diagnosis
	window   model.Window
	incident *incident
	gpu      *gpu
}

func (s strike) on(target model.ContainerRef, role model.Role) strike {
	s.target, s.role = target, role
	return s
}

func (s strike) isAimed() bool { return s.target != model.ContainerRef{} }

type strikes []strike

func (list *strikes) add(added strike) {
	var peers []int
	for i, known := range *list {
		if known.target != added.target || known.role != added.role {
			continue
		}
		if known.cause.Signal == added.cause.Signal {
			if added.window.After >= known.window.After {
				(*list)[i] = added
			}
			return
		}
		peers = append(peers, i)
	}
	if len(peers) >= strikesPerRole {
		oldest := slices.MinFunc(peers, func(a, b int) int { return cmp.Compare((*list)[a].window.After, (*list)[b].window.After) })
		*list = slices.Delete(*list, oldest, oldest+1)
	}
	*list = append(*list, added)
}

// assignRoles names the containers that each strike reached in its incident.
// Holders and their runs may become known after the fault, so it is done anew.
func (t *Tracker) assignRoles() {
	for _, g := range t.gpus {
		g.strikes = slices.DeleteFunc(g.strikes, func(s strike) bool {
			return s.isAimed() && t.now.Boot-s.window.By > strayStrikeMemory && t.pods[s.target.UID] == nil && !g.isHeldBy(s.target)
		})
		holders := g.everyHolder()
		for _, s := range g.strikes {
			if s.isAimed() {
				s.incident.involve(s.target, t.ownerOf(s.target), s)
			}
			for _, held := range holders {
				if s.isAimed() && sameContainer(s.target, held.ref) || !s.isAimed() && t.wasRunning(held.holder, s.window) {
					s.incident.involve(held.ref, held.owner, s)
				}
			}
		}
	}
}
