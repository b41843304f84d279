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

// A strike is a fault's effect on the runs that had started by a time.
//
// It names a time and no run. A container's devices never change, so a run that
// holds the GPU and began before the fault was there for it, even if the agent
// learns of that run only later. The next run begins after, and passes.
type strike struct {
	// target is the container that was hit. If empty, every holder was.
	target   model.ContainerRef
	role     model.Role
	evidence model.Evidence // none for a bystander
	cause    model.Diagnosis
	after    model.Uptime // that time
	window   model.Window // when the fault most likely came
	incident *incident
	gpu      *gpu
}

func (s strike) on(target model.ContainerRef, role model.Role, evidence model.Evidence) strike {
	s.target, s.role, s.evidence = target, role, evidence
	return s
}

func (s strike) isAimed() bool { return s.target != model.ContainerRef{} }

type strikes []strike

// add returns the strike that had to make room, if any.
func (list *strikes) add(added strike) (dropped strike) {
	isOlder := func(a, b strike) int {
		return cmp.Or(cmp.Compare(a.after, b.after), cmp.Compare(a.window.By, b.window.By))
	}
	peers, oldest := 0, 0
	for i, known := range *list {
		if known.target != added.target || known.role != added.role {
			continue
		}
		if known.cause.Signal == added.cause.Signal {
			peers, oldest = strikesPerRole, i
			break
		}
		if peers++; peers == 1 || isOlder(known, (*list)[oldest]) < 0 {
			oldest = i
		}
	}
	switch {
	case peers < strikesPerRole:
		*list = append(*list, added)
	case isOlder(added, (*list)[oldest]) < 0:
		dropped = added
	default:
		dropped, (*list)[oldest] = (*list)[oldest], added
	}
	return dropped
}

// land puts a strike on its GPU.
func (t *Tracker) land(s strike) {
	// A backlog holds many incidents, and each is owed its roles.
	if dropped := s.gpu.strikes.add(s); dropped.incident != nil && (dropped.incident != s.incident || dropped.cause.Signal != s.cause.Signal) {
		t.assignRolesOf(dropped, s.gpu.everyHolder())
	}
	if s.role == model.Culprit {
		t.noteCulprit(s)
	}
}

// assignRoles names the containers that each strike reached in its incident.
// Holders and their runs may become known after the fault, so it is done anew.
func (t *Tracker) assignRoles() {
	for _, g := range t.gpus {
		holders := g.everyHolder()
		for _, s := range g.strikes {
			t.assignRolesOf(s, holders)
		}
		g.strikes = slices.DeleteFunc(g.strikes, func(s strike) bool {
			return s.isAimed() && t.now.Boot-s.window.By > strayStrikeMemory && t.pods[s.target.UID] == nil && !g.isHeldBy(s.target)
		})
	}
}

func (t *Tracker) assignRolesOf(s strike, holders []grant) {
	if s.isAimed() {
		s.incident.involve(s.target, t.ownerOf(s.target), s)
	}
	for _, held := range holders {
		if s.isAimed() && sameContainer(s.target, held.ref) || !s.isAimed() && t.wasRunning(held.holder, s.window) {
			s.incident.involve(held.ref, held.owner, s)
		}
	}
}
