package remedy

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
)

func (c *Controller) evict(ctx context.Context, s step) error {
	if !c.config.DryRun {
		err := c.expire(ctx, s.pod)
		if err == nil {
			err = c.cluster.Evict(ctx, s.pod, false)
		}
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
		if s.pod.IsJob() {
			c.endTurn(ctx, s.pod)
		}
		if err != nil {
			c.evicted[s.pod.UID] = true
			return errNotNeeded
		}
	}
	c.evicted[s.pod.UID] = true
	if s.verb == replace {
		c.replacedAt[ownerKey(s.pod)] = time.Now()
	}
	return nil
}

// expire keeps a Job from counting an evicted pod that exits 0 as a success. The deadline
// alone ends the pod, so a dry run must first show that its disruption budget allows that.
func (c *Controller) expire(ctx context.Context, pod watch.Pod) error {
	if !pod.IsJob() || pod.IsExpired {
		return nil
	}
	// An agent that may not use Leases goes by the dry run alone.
	if err := c.takeTurn(ctx, pod); err != nil && !kube.IsRefusal(err) {
		return err
	}
	if err := c.cluster.Evict(ctx, pod, true); err != nil {
		// This can go on for hours, which must neither hold up other pods nor count as trying the patch.
		delete(c.expiringSince, pod.UID)
		c.endTurn(ctx, pod)
		return err
	}
	c.expiringSince[pod.UID] = kube.Sooner(c.expiringSince[pod.UID], time.Now())
	err := c.cluster.Expire(ctx, pod)
	mayWait := !kube.IsRefusal(err) && time.Since(c.expiringSince[pod.UID]) < watch.ExpiryWait
	if err == nil || apierrors.IsNotFound(err) || mayWait {
		return err
	}
	c.record(true, events.NotExpired(pod, err))
	c.endTurn(ctx, pod) // with no deadline, an eviction that keeps failing must hold up no other
	return nil
}
