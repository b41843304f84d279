package remedy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var (
	errNotNeeded = errors.New("no longer called for")
	errLastNode  = errors.New("it has a failed GPU, but is the last schedulable node. Add a node, or repair this one")
)

func (c *Controller) perform(ctx context.Context, s step, f facts) error {
	if s.verb == release {
		err := c.budget.release(ctx)
		c.mayHoldSlot = err != nil
		return err
	}
	if s.verb == taint || s.verb == evict {
		if err := c.acquireSlot(ctx, s, f); err != nil {
			return err
		}
	}
	// That took time, in which a GPU may have recovered or a pod opted out.
	node, f := c.observe()
	if node == nil || !decide(c.config, f).has(s.key()) {
		return errNotNeeded
	}
	switch {
	case s.verb == evict, s.verb == replace:
		return c.evict(ctx, s)
	case c.config.DryRun:
		c.dryRunTaint = model.Some(s.verb == taint)
		return nil
	default:
		return c.cluster.SetTaint(ctx, node, s.verb == taint)
	}
}

// acquireSlot takes a slot of the budget, or makes sure that the node still has its own.
func (c *Controller) acquireSlot(ctx context.Context, s step, f facts) error {
	found, err := c.budget.findSlot(ctx)
	if err != nil {
		return err
	}
	hasEvicted := found.isOwn && evictsUntainted(*found.slot)
	if s.verb == taint {
		if err := c.requireSpareNode(ctx, found, hasEvicted); err != nil {
			return err
		}
	}
	if c.config.DryRun {
		return nil
	}
	c.mayHoldSlot = true // even if the answer is lost
	isUntainted := !f.taintedFor.Known && (hasEvicted || s.verb == evict)
	if err := c.budget.take(ctx, found, isUntainted); err != nil || s.verb != taint {
		return err
	}
	// Of two agents that each counted on the other's node, at least one now sees the other's slot.
	if found, err = c.budget.findSlot(ctx); err != nil {
		return err
	}
	return c.requireSpareNode(ctx, found, hasEvicted)
}

// requireSpareNode fails unless another node can take pods, and is not about to be
// tainted itself. It then gives back a slot that was only for the taint.
func (c *Controller) requireSpareNode(ctx context.Context, found slotSearch, keepSlot bool) error {
	self := c.cluster.Node()
	if self == nil {
		return errNotNeeded
	}
	hasSpare, err := c.cluster.AnyNode(ctx, func(other *corev1.Node) bool {
		return !slices.Contains(found.others, other.Name) && canTakePods(other, self)
	})
	switch {
	case err != nil:
		return fmt.Errorf("the other nodes cannot be listed (%w)", err)
	case hasSpare:
		return nil
	case found.isOwn && !keepSlot && !c.config.DryRun:
		_ = c.budget.release(ctx) // if that fails, the slot lapses by itself
	}
	return errLastNode
}

// canTakePods reports whether other is open to the pods that self is open to, as
// far as taints go. GPU nodes often share one, and a control plane has its own.
func canTakePods(other, self *corev1.Node) bool {
	barsMore := func(taint corev1.Taint) bool {
		return taint.Effect != corev1.TaintEffectPreferNoSchedule &&
			!slices.ContainsFunc(self.Spec.Taints, func(own corev1.Taint) bool { return own.MatchTaint(&taint) && own.Value == taint.Value })
	}
	isInService := other.DeletionTimestamp == nil && !other.Spec.Unschedulable && hasCondition(other, corev1.NodeReady)
	hasOtherTaint := hasTaint(other) || slices.ContainsFunc(other.Spec.Taints, barsMore)
	return other.Name != self.Name && isInService && !hasOtherTaint
}

func (c *Controller) evict(ctx context.Context, s step) error {
	if !c.config.DryRun {
		if err := c.cluster.Evict(ctx, s.pod); apierrors.IsNotFound(err) {
			c.evicted[s.pod.UID] = true
			return errNotNeeded
		} else if err != nil {
			return err
		}
	}
	c.evicted[s.pod.UID] = true
	if s.verb == replace {
		c.replacedAt[ownerKey(s.pod)] = time.Now()
	}
	return nil
}
