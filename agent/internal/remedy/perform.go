package remedy

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/budget"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

var errNotNeeded = errors.New("no longer called for")

func (c *Controller) perform(ctx context.Context, s step, f facts) error {
	switch {
	case s.verb == release:
		err := c.budget.Release(ctx, c.agent.Node)
		c.mayHoldSlot = err != nil
		return err
	case s.verb == recount:
		err := c.budget.SetAwaitsReplacement(ctx, c.agent.Node, f.awaitsReplacement())
		if err == nil {
			c.slotAwaitsReplacement = f.awaitsReplacement()
		}
		return err
	case s.needsSlot():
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
	}
	taints := slices.DeleteFunc(slices.Clone(node.Spec.Taints), c.trouble.pool.IsTaint)
	if s.verb == taint {
		taints = append(taints, c.taint())
	}
	return c.cluster.SetTaints(ctx, node, taints)
}

// acquireSlot takes a slot of the budget, or makes sure that the node still has its own.
func (c *Controller) acquireSlot(ctx context.Context, s step, f facts) error {
	self := c.cluster.Node()
	if self == nil {
		return errNotNeeded
	}
	found, err := c.budget.Find(ctx, self)
	if err != nil {
		return err
	}
	hasEvicted := found.EvictsUntainted()
	if s.verb == taint {
		if err := c.requireSpareNode(ctx, self, found, hasEvicted); err != nil {
			return err
		}
	}
	if c.config.DryRun {
		return nil
	}
	c.mayHoldSlot = true // even if the answer is lost
	c.slotAwaitsReplacement = c.slotAwaitsReplacement && found.IsOwn
	isUntainted := !f.taintedFor.Known && (hasEvicted || s.verb == evict)
	if found, err = c.budget.Take(ctx, found, isUntainted); err != nil || s.verb != taint {
		return err
	}
	// Of two agents that each counted on the other's node, at least one now sees the other's slot.
	return c.requireSpareNode(ctx, self, found, hasEvicted)
}

// requireSpareNode fails unless another node can take pods, and is not about to be
// tainted itself. It then gives back a slot that was only for the taint.
func (c *Controller) requireSpareNode(ctx context.Context, self *corev1.Node, found budget.Slot, keepSlot bool) error {
	hasSpare, err := c.cluster.AnyNode(ctx, func(other *corev1.Node) bool { return c.budget.IsSpare(other, self) })
	switch {
	case err != nil:
		return fmt.Errorf("the other nodes cannot be listed (%w)", err)
	case hasSpare:
		return nil
	case found.IsOwn && !keepSlot && !c.config.DryRun:
		_ = c.budget.Release(ctx, c.agent.Node) // if that fails, the slot lapses by itself
	}
	return fmt.Errorf("it has %s, but is the last schedulable node. Add a node, or repair this one", c.trouble.name)
}
