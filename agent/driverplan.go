package agent

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// nodeWait is how long a new agent keeps off the driver until it has seen the Node's labels.
	nodeWait = 2 * time.Second
	// longestPause is when a label that says "paused" is taken to be stuck. The
	// upgrade may yet be tried again, so the driver is then polled, and not held.
	longestPause = time.Hour
	overduePoll  = time.Minute
	// readAfterFault is how long NVML is still read once a reset is due. The driver sets its
	// recovery action after the fault, and the agent must see that set to notice it being cleared.
	readAfterFault = 3 * time.Second
	resetPoll      = 10 * time.Second
)

// A mode says whether the agent holds the driver open. While it does, nobody can
// reset a GPU, change MIG mode or unload the module.
type mode int

const (
	undecided mode = iota
	holding
	polling // for a moment now and then
	released
)

// A plan is a mode and, unless that is holding, the reason for it.
type plan struct {
	mode  mode
	why   string
	every time.Duration // between polls
	// overdue says that this has gone on for too long to be expected.
	overdue bool
}

// A planInput is all that a plan depends on.
type planInput struct {
	now          model.Uptime
	snapshot     *model.Snapshot
	pausedBy     string       // see model.Node
	releaseUntil model.Moment // by `gpuwitness release`
	lastReading  model.Uptime // when a child's latest began
	fragile      bool         // see model.Attachment
}

// A planner decides when to let go of the driver. It does no I/O.
type planner struct {
	sources               []model.SourceName // those that hold the driver
	began                 model.Uptime
	pausedSince, dueSince model.Optional[model.Uptime]
}

func (p *planner) step(s planInput) plan {
	gpu, isDue := resetDue(s.snapshot)
	paused := trueFor(&p.pausedSince, s.pausedBy != "", s.now)
	trueFor(&p.dueSince, isDue, s.now)
	hasReadEnough := s.lastReading >= p.dueSince.Value+readAfterFault || !p.mayBeReading(s.snapshot)
	switch {
	case s.now < s.releaseUntil.Boot:
		return plan{mode: released, why: fmt.Sprintf("released until %s by `gpuwitness release`, which --resume ends",
			s.releaseUntil.Wall.UTC().Format(time.RFC3339))}
	case paused >= longestPause:
		return plan{mode: polling, every: overduePoll, overdue: true, why: fmt.Sprintf(
			"the node has had the label %s for over an hour, so the driver is only read once a minute: "+
				"finish the work that set it, or restore the label", s.pausedBy)}
	case s.pausedBy != "":
		return plan{mode: released, why: "released until the node no longer has the label " + s.pausedBy}
	case s.snapshot.Sources[model.Kubernetes].Starting && s.now-p.began < nodeWait:
		return plan{}
	case s.fragile: // to make room for one GPU's reset would take all the others down
		return plan{mode: holding}
	case isDue && hasReadEnough:
		return plan{mode: polling, every: resetPoll, why: fmt.Sprintf(
			"released until %s has been reset or cleared, but for a short reading every %s", gpu.Short(), resetPoll)}
	default:
		return plan{mode: holding}
	}
}

// trueFor keeps track of since when something has been true, and says for how long.
func trueFor(since *model.Optional[model.Uptime], isTrue bool, now model.Uptime) time.Duration {
	if !isTrue || !since.Known {
		*since = model.Optional[model.Uptime]{Value: now, Known: isTrue}
	}
	return now - since.Value
}

// resetDue names a GPU that somebody may be about to reset.
func resetDue(snapshot *model.Snapshot) (model.GPUName, bool) {
	if snapshot.Sources[model.KernelLog].State != model.SourceOK {
		return model.GPUName{}, false // the other GPUs would go unwatched
	}
	for _, gpu := range snapshot.GPUs {
		isIdle := len(gpu.Holders) == 0 && len(gpu.Users) == 0
		if gpu.Action == model.ResetGPU || gpu.Action == model.ResetWhenIdle && isIdle {
			return gpu.Name(), true
		}
	}
	return model.GPUName{}, false
}

// mayBeReading reports whether a child's next reading is worth waiting for.
func (p *planner) mayBeReading(snapshot *model.Snapshot) bool {
	return slices.ContainsFunc(p.sources, func(name model.SourceName) bool {
		return snapshot.Sources[name].State == model.SourceOK || snapshot.Sources[name].Starting
	})
}
