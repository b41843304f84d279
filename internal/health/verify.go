package health

import (
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// nvmlWait is how long a GPU that is back waits for NVML, where that is down.
	nvmlWait = 2 * time.Minute
	// driverWait is how long after a boot it waits where NVML has worked before. The driver may have to be built.
	driverWait = 20 * time.Minute
)

// A comeback is a GPU's return from a failure, a reset or a reboot, until it has been found to be all that it was.
// After a failure, the GPU stays failed for that long.
type comeback struct {
	// failedAt is when the failure began. It is zero if there was none.
	failedAt time.Time
	// lanes is the GPU's PCIe width before, or zero if that was never read.
	lanes int

	// back is since when nothing else has been wrong with it, and answered when NVML first read it after that.
	back, answered model.Optional[model.Uptime]
	// isRead says that the GPU's readings are NVML's, and of the GPU as it is now.
	isRead bool
	// doubt says why it has not been verified yet, while that may still come right.
	doubt string
}

func (c *comeback) followsFailure() bool { return c != nil && !c.failedAt.IsZero() }

// expectComeback has a GPU verified at its next reading.
func (g *gpu) expectComeback() {
	if g.comeback == nil {
		g.comeback = &comeback{lanes: g.widestLink}
	}
	*g.comeback = comeback{failedAt: g.comeback.failedAt, lanes: g.comeback.lanes}
}

// inherit holds a new GPU to what the one before it in the slot had.
func (g *gpu) inherit(from *gpu) {
	g.health, g.since, g.replaces = from.health, from.since, from.UUID
	if from.comeback != nil {
		g.comeback = &comeback{failedAt: from.comeback.failedAt, lanes: from.comeback.lanes}
	}
}

// verify compares a GPU that is back with what it was, before its state is settled.
func (t *Tracker) verify(g *gpu) {
	if t.isTurnedOff(model.NVML) {
		t.endComeback(g)
		return
	}
	if g.isBroken(!t.inHistory) {
		if g.expectComeback(); !g.comeback.followsFailure() {
			g.comeback.failedAt, t.changed = t.now.Wall, true
		}
		return
	}
	c := g.comeback
	if c == nil {
		return
	}
	if !c.back.Known {
		c.back = model.Some(t.now.Boot)
	}
	if !c.isRead {
		t.awaitReading(g)
		return
	}
	if !c.answered.Known {
		c.answered = g.answered
	}
	t.judgeComeback(g, t.lacksOf(g))
}

func (t *Tracker) awaitReading(g *gpu) {
	c := g.comeback
	awaitsDriver := c.lanes > 0 && t.now.Boot < driverWait
	switch {
	case !c.followsFailure() || g.problems.has(failedVerification):
	case !t.works(model.NVML) && !t.isReleased() && !awaitsDriver && t.now.Boot-c.back.Value >= nvmlWait:
		// There is no reading to be had. If one comes later, it can still find the GPU degraded.
		c.failedAt, c.doubt, t.changed = time.Time{}, "", true
	default:
		c.doubt = "It is back, but is not yet verified: NVML has not read it."
	}
}

func (t *Tracker) judgeComeback(g *gpu, lacks []lack) {
	c := g.comeback
	if len(lacks) == 0 {
		t.endComeback(g)
		return
	}
	check, other := cameBackShort, failedVerification
	if c.followsFailure() {
		check, other = other, check
	}
	isFinal := g.problems.has(check)
	var clauses []string
	for _, missing := range lacks {
		clauses = append(clauses, missing.clause)
		isFinal = isFinal || g.answered.Value-c.answered.Value >= missing.patience
	}
	what := strings.Join(clauses, "; ")
	if !isFinal {
		c.doubt = "It is back, but is not yet verified: " + what + "."
		return
	}
	c.doubt = ""
	t.report(g.problems, resultOf(other, false, ""), t.now.Boot)
	t.report(g.problems, resultOf(check, true, "It is back, but falls short: "+what+". If this is intended, run `kubectl gpuwitness clear NODE GPU`."), t.now.Boot)
}

func (t *Tracker) endComeback(g *gpu) {
	t.changed = t.changed || g.comeback != nil
	g.comeback = nil
	t.expire(g.problems, failedVerification, cameBackShort)
}

// isBroken reports whether anything but its verification keeps a GPU failed.
func (g *gpu) isBroken(withHistory bool) bool {
	for _, found := range g.findings(withHistory) {
		if found.state == model.Failed && !found.isShortfall {
			return true
		}
	}
	return false
}

// shortfall says why a GPU that is back does not count as well.
func (g *gpu) shortfall() string {
	switch {
	case g.comeback == nil || !g.comeback.back.Known:
		return ""
	case g.problems.has(failedVerification):
		return g.problems[keyOf(failedVerification)].Message
	default:
		return g.comeback.doubt
	}
}

// acceptShortfall takes an operator's word for what has been seen. A GPU that is cleared before
// it is back is still compared with what it was, as if it had never failed.
func (g *gpu) acceptShortfall() {
	switch c := g.comeback; {
	case c != nil && c.isRead, g.problems.has(failedVerification), g.problems.has(cameBackShort), g.problems.has(nvlinkDown):
		g.mostLinks, g.isAccepted, g.comeback = g.linksUp(), true, nil
	case c != nil:
		*c = comeback{lanes: c.lanes}
	}
}
