package agent

import (
	"fmt"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// nodeWait is how long a new agent keeps off the driver until it has seen the Node's labels.
	nodeWait = 2 * time.Second
	// longestPause is when a label that says "paused" is taken to be stuck. The
	// upgrade may yet be tried again, so the driver is then polled, and not held.
	longestPause = time.Hour
	stuckPoll    = time.Minute
	// aftermath is how long a GPU is read on once its reset is due. The driver asks
	// for a recovery after the fault, and only one that was seen can be seen to end.
	aftermath = 3 * time.Second
	resetPoll = 10 * time.Second
)

// A grip is how firmly the children hold the driver. While they do, nobody can
// reset a GPU, change MIG mode or unload the module.
type grip int

const (
	undecided grip = iota
	holding
	polling // for a moment now and then
	released
)

// A plan is what the children are to do, and if that is to let go, why.
type plan struct {
	grip  grip
	why   string
	every time.Duration // between polls
	// overdue says that this has gone on for too long to be expected.
	overdue bool
}

// A situation is all that a plan depends on.
type situation struct {
	now          model.Uptime
	snapshot     *model.Snapshot
	pausedBy     string       // see model.Node
	releaseUntil model.Moment // by `gpuwitness release`
	lastReading  model.Uptime // when a child's latest began
	fragile      bool         // see model.Attachment
}

// A planner decides when to let go of the driver. It does no I/O.
type planner struct {
	began                 model.Uptime
	pausedSince, dueSince model.Optional[model.Uptime]
}

func (p *planner) step(s situation) plan {
	gpu, isDue := resetDue(s.snapshot)
	paused := lasted(&p.pausedSince, s.pausedBy != "", s.now)
	lasted(&p.dueSince, isDue, s.now)
	switch {
	case s.now < s.releaseUntil.Boot:
		return plan{grip: released, why: fmt.Sprintf("released until %s by `gpuwitness release`, which --resume ends",
			s.releaseUntil.Wall.UTC().Format(time.RFC3339))}
	case paused >= longestPause:
		return plan{grip: polling, every: stuckPoll, overdue: true, why: fmt.Sprintf(
			"the node has had the label %s for over an hour, so the driver is only read once a minute: finish the GPU Operator's work, or restore the label", s.pausedBy)}
	case s.pausedBy != "":
		return plan{grip: released, why: "released for the GPU Operator, until the node no longer has the label " + s.pausedBy}
	case s.snapshot.Sources[model.Kubernetes].Detail == starting && s.now-p.began < nodeWait:
		return plan{}
	case s.fragile: // to make room for one GPU's reset would take all the others down
		return plan{grip: holding}
	case isDue && (s.lastReading >= p.dueSince.Value+aftermath || !mayBeReading(s.snapshot)):
		return plan{grip: polling, every: resetPoll, why: fmt.Sprintf(
			"released until %s has been reset or cleared, but for a short reading every %s", gpu.Short(), resetPoll)}
	default:
		return plan{grip: holding}
	}
}

// lasted keeps track of since when something has been true, and says for how long.
func lasted(since *model.Optional[model.Uptime], isTrue bool, now model.Uptime) time.Duration {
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
		isIdle := len(gpu.Holders) == 0 && len(gpu.Users) == 0 // which can be weeks away
		if gpu.Action == model.ResetGPU || gpu.Action == model.ResetWhenIdle && isIdle {
			return gpu.Name(), true
		}
	}
	return model.GPUName{}, false
}

// mayBeReading reports whether a child's next reading is worth waiting for.
func mayBeReading(snapshot *model.Snapshot) bool {
	for _, name := range [...]model.SourceName{model.NVML, model.DCGM} {
		if status := snapshot.Sources[name]; status.State == model.SourceOK || status.Detail == starting {
			return true
		}
	}
	return false
}
