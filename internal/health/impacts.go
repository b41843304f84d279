package health

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// impactsPerRole bounds the signals remembered for one container and role.
	// The latest decides the verdict; the others only explain it.
	impactsPerRole = 4
	// departedMemory is how long an impact outlives all word of its container.
	departedMemory = time.Hour
)

// An impact is a fault's effect on every run that had started by a certain time.
//
// It holds that time, and not a list of runs. A container's devices never change, so a
// run that holds the GPU and is older than the fault was hit, even if the agent learns
// of that run only later. The container's next run is younger, and passes.
type impact struct {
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

func (s impact) on(target model.ContainerRef, role model.Role, evidence model.Evidence) impact {
	s.target, s.role, s.evidence = target, role, evidence
	return s
}

func (s impact) isTargeted() bool { return s.target != model.ContainerRef{} }

type impacts []impact

// add returns the impact that had to make room, if any.
func (list *impacts) add(added impact) (dropped impact) {
	isOlder := func(a, b impact) int {
		return cmp.Or(cmp.Compare(a.after, b.after), cmp.Compare(a.window.By, b.window.By))
	}
	peers, oldest := 0, 0
	for i, known := range *list {
		if known.target != added.target || known.role != added.role {
			continue
		}
		if known.cause.Signal == added.cause.Signal {
			peers, oldest = impactsPerRole, i
			break
		}
		if peers++; peers == 1 || isOlder(known, (*list)[oldest]) < 0 {
			oldest = i
		}
	}
	switch {
	case peers < impactsPerRole:
		*list = append(*list, added)
	case isOlder(added, (*list)[oldest]) < 0:
		dropped = added
	default:
		dropped, (*list)[oldest] = (*list)[oldest], added
	}
	return dropped
}

// apply records an impact on its GPU, from where it reaches probes and the incident.
func (t *Tracker) apply(s impact) {
	// A backlog holds many incidents, and each is owed its roles.
	if dropped := s.gpu.impacts.add(s); dropped.incident != nil && (dropped.incident != s.incident || dropped.cause.Signal != s.cause.Signal) {
		t.assignRolesOf(dropped, s.gpu.everyHolder())
	}
	if s.role == model.Culprit {
		t.noteCulprit(s)
	}
}

// assignRoles names the containers that each impact reached in its incident.
// Holders and their runs may become known after the fault, so it is done anew.
func (t *Tracker) assignRoles() {
	for _, g := range t.gpus {
		holders := g.everyHolder()
		for _, s := range g.impacts {
			t.assignRolesOf(s, holders)
		}
		g.impacts = slices.DeleteFunc(g.impacts, func(s impact) bool {
			isOld := s.isTargeted() && t.now.Boot-s.window.By > departedMemory
			return isOld && t.pods[s.target.UID] == nil && !g.isHeldBy(s.target)
		})
	}
}

func (t *Tracker) assignRolesOf(s impact, holders []grant) {
	if s.isTargeted() {
		s.incident.involve(s.target, t.ownerOf(s.target), s)
	}
	for _, held := range holders {
		isHit := sameContainer(s.target, held.ref)
		if !s.isTargeted() {
			isHit = t.wasRunning(held.holder, s.window)
		}
		if isHit {
			s.incident.involve(held.ref, held.owner, s)
		}
	}
}
