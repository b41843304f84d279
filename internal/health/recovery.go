package health

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// A GPU that fails again after this many recoveries, within this time, is worn out.
	recoveriesToReplace = 2
	recoveryMemory      = 30 * 24 * time.Hour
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

// wasReset also has the GPU verified, unless the reset is older than the agent's first sight of it.
func (g *gpu) wasReset(at model.Uptime) {
	g.damage.wereReset(at)
	if g.answered.Known {
		g.expectComeback()
	}
}

// noteReset takes the kernel log's word for a reset. NVML's recovery action will
// change too, which must not count as a second one.
func (t *Tracker) noteReset(g *gpu, at model.Uptime) {
	g.wasReset(at)
	g.Readings.Recovery = model.Optional[model.Recovery]{}
	t.forgetEscalations(g)
}

func (t *Tracker) forgetEscalations(g *gpu) {
	g.askedReset, g.askedReboot = model.Optional[instant]{}, model.Optional[instant]{}
	if latest := t.incidents.latest[g.PCI]; latest != nil {
		latest.timeouts = 0 // the driver counts afresh
		latest.upset = model.Optional[upset]{}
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
		t.changed = t.changed || isCured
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
		g.acceptShortfall()
		clear(g.problems)
		clear(g.faulted)
		t.endDriverProblems(never)
		maps.DeleteFunc(g.linksSeen, func(index int, _ model.NVLink) bool {
			return slices.ContainsFunc(g.Readings.NVLinks, func(link model.NVLink) bool { return link.Index == index && !link.Up })
		})
	}
}
