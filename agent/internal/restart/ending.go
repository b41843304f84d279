package restart

import (
	"context"
	"errors"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

const (
	// journalWait lets the journal record a fault while the process that it names still
	// lives. A disk that is slower than this does not hold up the restart.
	journalWait = 500 * time.Millisecond
	// markWait is as long as one attempt at a pod's condition may take.
	markWait = 3 * time.Second
	// shortestGrace is what the kubelet leaves a process, however long its hook took.
	shortestGrace = 2 * time.Second
	longestRetry  = 30 * time.Second
)

// An ending is how far the end of one run has got. The Controller's mutex guards it.
type ending struct {
	phase phase
	retry kube.Retry
	// stuck says why the run has outlived its grace period.
	stuck error
	hold  hold
}

type phase int

const (
	idle     phase = iota
	active         // a goroutine is at it
	stopping       // and has the runtime, so that its probe need not act
	expired        // its pod has been seen to, and its probe does the rest
	ended
)

// A stuckError is the runtime's answer to a stop that has left the container running for too long.
type stuckError struct{ error }

var errChanged = errors.New("the pod has changed")

// update changes a run's ending under the lock.
func (c *Controller) update(runID string, change func(*ending)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.endings[runID] == nil {
		c.endings[runID] = &ending{}
	}
	change(c.endings[runID])
}

// begin claims a run for one goroutine. If it cannot, it may say when to try again.
func (c *Controller) begin(r run) (notBefore time.Time, isBegun bool) {
	c.update(r.id(), func(e *ending) {
		switch {
		case e.phase != idle && (e.phase != expired || r.byProbe):
		case e.retry.IsDue():
			e.phase, isBegun = active, true
		default:
			notBefore = e.retry.NotBefore
		}
	})
	return notBefore, isBegun
}

func (c *Controller) finish(ctx context.Context, r run, err error) {
	c.update(r.id(), func(e *ending) {
		switch {
		case err != nil:
			e.phase = idle
		case r.byProbe:
			e.phase = expired
		default:
			e.phase = ended
		}
		if err == nil || errors.As(err, new(stuckError)) {
			e.stuck = err
		}
		if err != nil && ctx.Err() == nil {
			if e.retry.Failures == 0 {
				c.agent.Log.Warn("cannot stop a container", "namespace", r.pod.Namespace, "pod", r.pod.Name, "container", r.container.Name, "error", err)
			}
			e.retry.Failed(err, longestRetry)
		}
	})
	pace.Nudge(c.wake)
}

// forgetEnded drops what is kept of the runs that no pod's status shows any more.
func (c *Controller) forgetEnded(pods *podIndex) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.endings, func(id string, e *ending) bool { return e.phase != active && e.phase != stopping && !pods.hasRun(id) })
	maps.DeleteFunc(c.oldest, func(id string, _ model.Uptime) bool { return !pods.hasRun(id) })
	maps.DeleteFunc(c.rehearsed, func(id string, _ bool) bool { return !pods.hasRun(id) })
}

// end returns nil once the run needs nothing more from the agent.
func (c *Controller) end(ctx context.Context, r run) error {
	found, unreachable := c.runtime.find(ctx, r.user)
	defer found.close()
	isJob := endsJob(r.pod, r.container)
	// The kubelet can end a Job's pod without our runtime. But once its probe has been let
	// go, only the runtime can rule out that a deadline would hit a successor.
	if found == nil && (!isJob || c.holdOf(r).isSettled) {
		return unreachable
	}
	if !c.isRunning(r, found) {
		return nil
	}
	c.update(r.id(), func(e *ending) {
		if found != nil && !r.byProbe && e.stuck == nil {
			e.phase = stopping
		}
	})
	c.announce(ctx, r, found)
	var isExpired bool
	if r.isRank() {
		isExpired = c.yieldToGang(ctx, r)
		r.pod.IsExpired = isExpired
	}
	if isJob {
		var err error
		if isExpired, err = c.expire(ctx, r, found); err != nil || r.byProbe {
			return err
		}
	}
	hook := r.container.PreStop
	if isExpired {
		hook = nil
		if err := awaitKubelet(ctx, r); err != nil {
			return err
		}
	}
	if found == nil {
		return unreachable
	}
	return c.stop(ctx, r, found, hook)
}

// isRunning is the last word before anything is done, since a pod's status lags.
// Without the runtime, a run has ended if its pod has processes and it has none.
func (c *Controller) isRunning(r run, found *container) bool {
	if found != nil {
		return found.isRunning()
	}
	starts := c.agent.RunStarts(r.pod.NodeUID)
	_, isSeen := starts[r.id()]
	return isSeen || len(starts) == 0
}

// announce leaves the reason wherever it will be looked for, before the run is gone.
func (c *Controller) announce(ctx context.Context, r run, found *container) {
	if _, isBegun := c.ledger.find(r.id()); isBegun {
		return
	}
	limited, cancel := context.WithTimeout(ctx, journalWait)
	defer cancel()
	c.agent.Save(limited)
	if r.container.Restarts != corev1.RestartPolicyAlways {
		limited, cancel := context.WithTimeout(ctx, markWait)
		defer cancel()
		c.agent.MarkVictims(limited) // a Job reads the condition as its pod ends
	}
	begun := stopOf(r, clock.Uptime())
	c.ledger.put(begun)
	c.agent.Record(begun.event())
	c.agent.Log.Warn("restart", "reason", begun.Reason, "run", r.id(), "detail", begun.Message)
	if err := leaveReason(found, r); err != nil {
		c.agent.Log.Warn("the reason will be in the Event, but not in the container's Last State", "pod", r.pod.String(), "error", err)
	}
}

// stop does what the kubelet does: the hook, and then SIGTERM for the rest of the grace period.
// A stop that was cut off is asked for again, for which containerd and CRI-O send no second signal.
func (c *Controller) stop(ctx context.Context, r run, found *container, hook *corev1.LifecycleHandler) error {
	if err := found.refresh(ctx); err != nil || !found.isRunning() {
		return err
	}
	begun, _ := c.ledger.find(r.id())
	if begun.GraceEnds == 0 {
		graceEnds := clock.Uptime() + r.pod.Grace
		if hook != nil && r.pod.Grace > 0 {
			if err := runHook(ctx, hook, r.pod.Address, found, r.pod.Grace); ctx.Err() != nil {
				return ctx.Err()
			} else if err != nil {
				c.agent.Log.Warn("a preStop hook failed", "pod", r.pod.String(), "container", r.container.Name, "error", err)
			}
		}
		begun.GraceEnds = graceEnds
		c.ledger.put(begun)
	}
	err := found.stop(ctx, max(begun.GraceEnds-clock.Uptime(), shortestGrace))
	switch {
	case err == nil, found.refresh(ctx) == nil && !found.isRunning():
		return nil
	case clock.Uptime() < begun.GraceEnds:
		return err
	default:
		return stuckError{err}
	}
}

func sleep(ctx context.Context, length time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(length):
		return nil
	}
}
