package restart

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// kubeletLag is how long the kubelet gets to hear that a pod has expired. A process
	// that exited 0 before then would still count as a success.
	kubeletLag = 10 * time.Second
	// lateWait is how long the patch is tried for a run that has outlasted its hold.
	lateWait = 2 * time.Second
)

// A hold keeps the probe of a Job's run from failing before the kubelet knows that its pod has expired.
type hold struct {
	until model.Uptime // zero until the run is first found to be hit
	// isSettled says that Expire has worked or has had its time, so that nothing waits for it again.
	isSettled bool
}

func (c *Controller) holdOf(r run) (held hold) {
	c.update(r.id(), func(e *ending) { held = e.hold })
	return held
}

// awaitKubelet leaves the end of an expired pod to the kubelet. Only if that does not come must the agent act.
func awaitKubelet(ctx context.Context, r run) error {
	if r.container.PreStop != nil {
		return sleep(ctx, kubeletLag+r.pod.Grace)
	}
	return sleep(ctx, kubeletLag)
}

// expire has a Job's pod fail, whatever its processes return. It keeps trying for as
// long as the run's end may be held back. An error asks for another call, and no stop yet.
func (c *Controller) expire(ctx context.Context, r run, found *container) (isExpired bool, err error) {
	var held hold
	c.update(r.id(), func(e *ending) {
		if !e.hold.isSettled && e.hold.until <= clock.Uptime() {
			e.hold.until = clock.Uptime() + watch.ExpiryWait
		}
		held = e.hold
	})
	if begun, _ := c.ledger.find(r.id()); held.isSettled && r.pod.IsExpired || begun.GraceEnds != 0 {
		return r.pod.IsExpired, nil
	}
	limited, cancel := context.WithTimeout(ctx, max(held.until-clock.Uptime(), lateWait))
	defer cancel()
	for retry := (kube.Retry{}); !r.pod.IsExpired; {
		if !c.isStillDue(limited, r, found) {
			return false, errChanged
		}
		if err = c.cluster.Expire(limited, r.pod); err == nil || kube.IsRefusal(err) {
			break
		}
		if retry.Failed(err, 2*time.Second); sleep(limited, time.Until(retry.NotBefore)) != nil {
			break
		}
	}
	switch {
	case ctx.Err() != nil:
		return false, ctx.Err()
	case apierrors.IsNotFound(err):
		return false, errChanged
	case err != nil && !held.isSettled:
		c.agent.Record(events.NotExpired(r.pod, err))
	}
	c.update(r.id(), func(e *ending) {
		if e.hold = (hold{isSettled: true}); err == nil {
			e.hold.until = clock.Uptime() + kubeletLag
		}
	})
	if r.byProbe && !kube.IsRefusal(err) {
		return err == nil, err // the API server may be back before the probe's threshold
	}
	return err == nil, nil
}

// isStillDue looks again before each attempt, since the patch hits whichever run is there.
func (c *Controller) isStillDue(ctx context.Context, r run, found *container) bool {
	pods := c.pods.Load()
	if pod := pods.listed[r.pod.UID]; pod.IsEnding || pod.Policy != r.pod.Policy || pods.seen(r.pod.UID, r.id()) == 0 {
		return false
	}
	if found != nil && found.refresh(ctx) != nil {
		found = nil
	}
	return c.isRunning(r, found)
}
