package health

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// A GPU that fails again after this many recoveries, within this time, is worn out.
	recoveriesToReplace = 2
	recoveryMemory      = 30 * 24 * time.Hour

	// A GPU on which this many workloads fault, within this time, is suspect.
	workloadsToSuspect = 3
	workloadMemory     = 24 * time.Hour
	mostWorkloads      = 64

	// libraryWait is how long after the start NVML or DCGM may still speak up.
	libraryWait = 30 * time.Second
)

// wereReset notes a reset, a driver reload or a reboot. That ends nothing until
// the GPU answers.
func (p damages) wereReset(at model.Uptime) {
	for i := range p {
		if p[i].at <= at {
			p[i].curedIfAnswers = model.Some(at)
		}
	}
}

// noteReset takes the kernel log's word for a reset. NVML's recovery action will
// change too, which must not count as a second one.
func (t *Tracker) noteReset(g *gpu, at model.Uptime) {
	g.damage.wereReset(at)
	g.Readings.Recovery = model.Optional[model.Recovery]{}
	t.forgetEscalations(g)
}

func (t *Tracker) forgetEscalations(g *gpu) {
	g.askedReset, g.askedReboot = model.Optional[instant]{}, model.Optional[instant]{}
	if latest := t.incidents.latest[g.PCI]; latest != nil {
		latest.timeouts = 0 // the driver counts afresh
	}
	t.escalations = slices.DeleteFunc(t.escalations, func(e *escalation) bool { return e.gpu == g })
}

// cure ends the damage that was waiting for the GPU to answer. No reset mends
// worn silicon.
func (t *Tracker) cure(g *gpu, answered model.Uptime) {
	hadFailed := false
	g.damage = slices.DeleteFunc(g.damage, func(known damage) bool {
		isCured := known.curedIfAnswers.Known && answered > known.curedIfAnswers.Value && known.cause.Action != model.ReplaceGPU
		hadFailed = hadFailed || isCured && !known.historic && known.cause.Reach == model.ReachesHolders
		t.unsaved = t.unsaved || isCured
		return isCured
	})
	if hadFailed {
		g.recoveries = append(g.recoveries[max(len(g.recoveries)-recoveriesToReplace+1, 0):], t.now.Wall)
	}
}

// judgeWear asks for a new GPU when failures return after resets.
func (g *gpu) judgeWear(cause model.Diagnosis, now time.Time) model.Diagnosis {
	if cause.Reach == model.ReachesHolders && len(g.recoveries) >= recoveriesToReplace && now.Sub(g.recoveries[0]) <= recoveryMemory {
		cause.Action = model.ReplaceGPU
		cause.Meaning += fmt.Sprintf(" It has failed again after %d resets.", len(g.recoveries))
	}
	return cause
}

// noteCulprit suspects a GPU that application faults follow, whatever runs on
// it. A workload that faults on other GPUs too has a bug of its own.
func (t *Tracker) noteCulprit(s impact) {
	if len(t.gpus) < 2 {
		return // there is nothing to compare it with
	}
	g := s.gpu
	maps.DeleteFunc(g.faulted, func(_ string, at time.Time) bool { return t.now.Wall.Sub(at) > workloadMemory })
	if len(g.faulted) < mostWorkloads {
		g.faulted[t.workloadOf(s.target)] = t.now.Wall
	}
	onlyHere, elsewhere := maps.Clone(g.faulted), 0
	for _, other := range t.gpus {
		for workload, at := range other.faulted {
			if other != g && t.now.Wall.Sub(at) <= workloadMemory {
				delete(onlyHere, workload)
				elsewhere++
			}
		}
	}
	if len(onlyHere) >= workloadsToSuspect && len(onlyHere) > elsewhere {
		const message = "The GPU is suspect: %d different workloads had application faults on it within a day, and on no other GPU here."
		t.report(g.problems, resultOf(gpuSuspect, true, fmt.Sprintf(message, len(onlyHere))), t.now.Boot)
	}
}

// workloadOf counts a CronJob's Jobs, which differ by a number, as one.
func (t *Tracker) workloadOf(ref model.ContainerRef) string {
	owner := t.ownerOf(ref)
	if owner.Kind == "Job" {
		owner.Name = numbered.ReplaceAllString(owner.Name, "")
	}
	return ref.Namespace + "/" + cmp.Or(owner.String(), ref.Pod, ref.UID)
}

var numbered = regexp.MustCompile(`-\d{8,}$`)

// clear takes an operator's word. What the readings still show comes back.
func (t *Tracker) clear(id string) {
	t.removeGPUs(func(g *gpu) bool {
		// A holder's verdict needs its GPU.
		isGone := g.problems.has(gpuMissing) || g.problems[keyOf(gpuUnlisted)] != nil
		return isGone && g.Name().ID() == id && len(g.holders) == 0
	})
	if g := t.findGPU(func(g *gpu) bool { return g.Name().ID() == id }); g != nil {
		t.forgetEscalations(g)
		g.damage, g.recoveries = nil, nil
		g.widestLink = 0
		clear(g.problems)
		clear(g.faulted)
		maps.DeleteFunc(g.linksSeen, func(index int, _ model.NVLink) bool {
			return slices.ContainsFunc(g.Readings.NVLinks, func(link model.NVLink) bool { return link.Index == index && !link.Up })
		})
	}
}

// checkListed reports the GPUs that the node had and no longer has.
func (t *Tracker) checkListed(at model.Uptime, isListed func(*gpu) bool) {
	listed := 0
	for _, g := range t.gpus {
		if isListed(g) {
			listed++
		}
	}
	// One that is gone was swapped if another has its slot, or there are as many as before.
	isSwapped := func(g *gpu) bool { return g.unconfirmed && !isListed(g) && (g.PCI == "" || listed >= t.remembered) }
	if slices.ContainsFunc(t.gpus, isSwapped) {
		t.removeGPUs(isSwapped)
		t.unsaved = true
	}
	for _, g := range t.gpus {
		isGone := !g.placeholder && !isListed(g)
		t.report(g.problems, resultOf(gpuUnlisted, isGone && !g.unconfirmed,
			"The kernel knows this GPU, but the driver's library does not list it."), at)
		if !isGone || g.unconfirmed {
			t.report(g.problems, resultOf(gpuMissing, isGone,
				"The GPU is missing since the node rebooted. If it was removed on purpose, run `gpuwitness clear` on it."), at)
		}
		if !isGone {
			continue
		}
		// People have been told its index, so it keeps that unless the others have moved up.
		if g.Users = nil; t.findGPU(func(other *gpu) bool { return isListed(other) && other.Index == g.Index }) != nil {
			g.Index = model.Optional[int]{}
		}
	}
}

// confirmByFiles lets the driver's files stand in for the GPUs' answers after a
// reboot, on a node where no library gives any.
func (t *Tracker) confirmByFiles() {
	areOff := t.sources[model.NVML].State == model.SourceOff && t.sources[model.DCGM].State == model.SourceOff
	libraryMayTell := t.enumerated || t.isReleased() || !areOff && t.now.Boot-t.began < libraryWait
	if libraryMayTell || t.findGPU(func(g *gpu) bool { return g.unconfirmed }) == nil || t.findGPU(func(g *gpu) bool { return g.inFiles }) == nil {
		return
	}
	for _, g := range t.gpus {
		if g.unconfirmed && g.inFiles {
			g.unconfirmed, t.unsaved = false, true
			t.cure(g, t.now.Boot)
		}
	}
	t.checkListed(t.now.Boot, func(g *gpu) bool { return !g.unconfirmed && !g.placeholder })
}
