package health

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A probeTarget is all that a probe's verdict on one container needs.
type probeTarget struct {
	ref       model.ContainerRef
	addresses []netip.Addr // of its pod
	// needsUID marks one whose name may be another pod's by now.
	needsUID        bool
	isOnlyContainer bool            // of its pod
	processes       []model.Process // those seen on its GPUs, oldest first
	// When its current run began, and when the newest run of its pod did.
	start, podStart start
	// newestRun is, for the whole node, when its newest GPU run is known to have begun.
	newestRun model.Uptime

	impacts []probeImpact
	drill   drill // its latest
	gpus    []model.GPUName
	failed  string // why one of them is failed
	doubt   string // why a fault might not have reached it
}

// A start is the latest time at which a run can have begun.
type start struct {
	at model.Uptime
	// unwatched says that the run may have been replaced since, unseen.
	unwatched bool
}

func (s start) orLater(other start) start {
	return start{max(s.at, other.at), s.unwatched || other.unwatched}
}

// A probeImpact is a copy of an impact that points to nothing of the Tracker's, so that a Snapshot can hold it.
type probeImpact struct {
	role   model.Role
	cause  model.Diagnosis
	after  model.Uptime
	gpu    model.GPUName
	podUID string // of its target, if it has one
}

func (s impact) probeImpact() probeImpact {
	return probeImpact{s.role, s.cause, s.after, s.gpu.Name(), s.target.UID}
}

func (t *Tracker) describeTargets() []*probeTarget {
	var targets []*probeTarget
	byRef := map[model.ContainerRef]*probeTarget{}
	add := func(ref model.ContainerRef, seen model.Uptime) *probeTarget {
		if byRef[ref] == nil {
			byRef[ref] = t.newTarget(ref, seen)
			t.describeIdentity(byRef[ref])
			targets = append(targets, byRef[ref])
		}
		return byRef[ref]
	}
	for _, g := range t.gpus {
		for _, held := range g.holders {
			t.addGrant(add(held.ref, held.since.Boot), g)
		}
		for _, s := range g.impacts {
			isForHolder := slices.ContainsFunc(g.holders, func(held grant) bool { return sameContainer(held.ref, s.target) })
			if s.isTargeted() && !isForHolder && s.target.UID != "" {
				nonHolder := add(s.target, s.after)
				nonHolder.impacts = append(nonHolder.impacts, s.probeImpact())
				// Its name is its own only while the API server or the kubelet still has it.
				nonHolder.needsUID = t.pods[s.target.UID] == nil && !t.holdsDevices(s.target)
			}
		}
	}
	for _, d := range t.drills {
		for _, candidate := range targets {
			if sameContainer(candidate.ref, d.target) {
				candidate.drill = d
			}
		}
	}
	for _, claim := range t.unresolved {
		add(claim.Container, t.now.Boot).doubt = fmt.Sprintf("its device %q matches no GPU that the agent knows", claim.Device.ID)
	}
	t.addProcesses(targets)
	return targets
}

// describeIdentity says who may ask about a target by its name.
func (t *Tracker) describeIdentity(s *probeTarget) {
	if known := t.pods[s.ref.UID]; known != nil {
		s.addresses, s.isOnlyContainer = known.Addresses, len(known.runs) == 1
		return
	}
	isNameReused := t.byName[podName{s.ref.Namespace, s.ref.Pod}] != nil
	s.needsUID = s.ref.UID != "" && isNameReused
}

// addProcesses gives the targets that were hit, and have no status to date their
// run by, the processes that can.
func (t *Tracker) addProcesses(targets []*probeTarget) {
	byPod := map[string][]*probeTarget{}
	for _, s := range targets {
		if s.start.unwatched && (len(s.impacts) > 0 || s.drill.until > t.now.Boot) {
			byPod[s.ref.UID] = append(byPod[s.ref.UID], s)
		}
	}
	for _, g := range t.gpus {
		for _, known := range g.users {
			if known.ContainerID == "" {
				continue
			}
			for _, s := range byPod[known.PodUID] {
				if ref, _ := t.locate(known.Process, g); sameContainer(ref, s.ref) {
					s.processes = append(s.processes, known.Process)
					slices.SortFunc(s.processes, func(a, b model.Process) int { return cmp.Compare(a.Started, b.Started) })
				}
			}
		}
	}
}

func (t *Tracker) addGrant(holder *probeTarget, g *gpu) {
	holder.gpus = append(holder.gpus, g.Name())
	for _, s := range g.impacts {
		if !s.isTargeted() || sameContainer(s.target, holder.ref) {
			holder.impacts = append(holder.impacts, s.probeImpact())
		}
	}
	if g.health == model.Failed && holder.failed == "" {
		holder.failed = g.failure()
	}
	if g.placeholder && t.whyUnseen(g) != "" {
		holder.doubt = "the PCI address of its GPU is unknown"
	}
}

func (g *gpu) failure() string {
	return fmt.Sprintf("%s has failed. %s %s", g.Name(), g.reasons[0], g.action.Advice())
}

// newTarget dates a container's run by its pod's status, or else by when the
// container was first seen.
func (t *Tracker) newTarget(ref model.ContainerRef, seen model.Uptime) *probeTarget {
	runs, listed := t.runsOf(ref)
	if !listed {
		guess := start{seen - lookLag, true}
		return &probeTarget{ref: ref, start: guess, podStart: guess}
	}
	stale := !t.works(model.Kubernetes)
	s := &probeTarget{ref: ref, start: start{never, stale}, podStart: start{unwatched: stale}}
	if len(runs) > 0 && runs[len(runs)-1].end.By == never {
		s.start.at = runs[len(runs)-1].start.By
	}
	for _, siblings := range t.pods[ref.UID].runs {
		s.podStart.at = max(s.podStart.at, lastChange(siblings))
	}
	return s
}

// lastChange returns when a container last started or stopped. A probe that
// comes after a stop is from a run that the status does not show yet.
func lastChange(runs []run) model.Uptime {
	if len(runs) == 0 {
		return 0
	}
	last := runs[len(runs)-1]
	if last.end.By != never {
		return last.end.By
	}
	return last.start.By
}

func (t *Tracker) noteNewestRun() {
	for _, h := range t.holders {
		runs, _ := t.runsOf(h.ref)
		t.newestRun = max(t.newestRun, lastChange(runs))
	}
}

// describeWholeNode returns the node as one target, which began with its
// newest GPU run.
func (t *Tracker) describeWholeNode() *probeTarget {
	node := &probeTarget{start: start{unwatched: len(t.holders) == 0 || !t.works(model.Kubernetes)}}
	for _, h := range t.holders {
		if _, listed := t.runsOf(h.ref); !listed {
			node.start = node.start.orLater(start{h.since.Boot - lookLag, true})
		}
	}
	node.start.at, node.newestRun = max(node.start.at, t.newestRun), t.newestRun
	for _, s := range t.nodeImpacts {
		node.impacts = append(node.impacts, s.probeImpact())
	}
	if g := t.findGPU(func(g *gpu) bool { return g.health == model.Failed }); g != nil {
		node.failed = g.failure()
	}
	return node
}
