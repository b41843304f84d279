package repair

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
)

// budgetPeriod is how often a repair that waits asks for a slot.
const budgetPeriod = 10 * time.Second

// begin starts a repair if the node can have a slot of the budget, and otherwise has it wait.
func (r *reconciler) begin(ctx context.Context, n *nodeState, s situation) error {
	if s.incident.Ended() != nil && !mustResume(s.repair()) {
		return r.move(ctx, n, s.incident, s.enter(v1alpha1.Done, "It recovered before its turn."))
	}
	wait := func(message, cure string) error {
		next := s.repair()
		if next.Step != v1alpha1.Waiting {
			next = s.enter(v1alpha1.Waiting, "")
		}
		next.IsStuck = false
		next.Message, next.Next = "The repair of "+s.name()+" waits, since "+message, cure
		return r.move(ctx, n, s.incident, next)
	}
	waitForBudget := func() error {
		return wait("the fleet's budget is used up.", "It begins when another node returns to service, or when you raise remedy.budget.")
	}
	if s.now.Before(r.fullUntil) && !isMarked(n.node) { // a node that its agent has tainted has a slot already
		return waitForBudget()
	}
	slot, err := r.findSlot(ctx, n)
	if isNoSlot(err) {
		r.fullUntil = s.now.Add(budgetPeriod / 2)
		return waitForBudget()
	} else if err != nil {
		return err
	}
	first, err := r.firstStep(ctx, n, s)
	if err != nil {
		return err
	}
	if first.IsolatesNode && !isTainted(n.node) {
		if isLast, err := r.isLastNode(ctx, n.node); err != nil {
			return err
		} else if isLast {
			return wait("its node is the last that can take pods.", "Add a node, or repair this one by hand.")
		}
	}
	if _, err := r.budget.Take(ctx, slot, slot.EvictsUntainted()); err != nil {
		return err
	}
	return r.move(ctx, n, s.incident, first)
}

// findSlot does not let a second repair live on a slot that is counted apart.
func (r *reconciler) findSlot(ctx context.Context, n *nodeState) (budget.Slot, error) {
	slot, err := r.budget.Find(ctx, n.node)
	if err == nil && slot.AwaitsReplacement() {
		err = r.budget.RequireRoom(ctx, n.name)
	}
	return slot, err
}

func isNoSlot(err error) bool {
	return errors.Is(err, budget.ErrFull) || errors.Is(err, budget.ErrUnsettled)
}

// renewSlot sends a repair back to wait if its slot has gone to another. One lapses while its node shows nothing.
func (r *reconciler) renewSlot(ctx context.Context, n *nodeState, s situation) (hasSlot bool, err error) {
	slot, err := r.findSlot(ctx, n)
	if err == nil {
		_, err = r.budget.Take(ctx, slot, slot.EvictsUntainted())
	}
	if !isNoSlot(err) {
		return err == nil, err
	}
	if !isMarked(n.node) {
		if err := errors.Join(r.cancelJob(ctx, s.incident), r.release(ctx, n)); err != nil {
			return false, err
		}
	}
	return false, r.move(ctx, n, s.incident, s.interrupt(v1alpha1.Waiting, "has lost its slot of the budget."))
}

// firstStep chooses between a taint on the node and rules for the one GPU, unless the repair has done so before.
func (r *reconciler) firstStep(ctx context.Context, n *nodeState, s situation) (v1alpha1.Repair, error) {
	if mustResume(s.repair()) {
		return s.resume(), nil
	}
	needsNode := s.drainStep() == v1alpha1.DrainingNode || hasDevicePlugin(n.node)
	if !needsNode {
		canTaintDevice, err := r.canTaintDevice(ctx, n.name, s.incident.Spec.Device.UUID)
		if err != nil {
			return v1alpha1.Repair{}, err
		}
		needsNode = !canTaintDevice
	}
	first := s.enter(v1alpha1.Isolating, "")
	first.IsolatesNode = needsNode
	first.Message = s.describe(first, "The cause is "+s.incident.Spec.Cause+".")
	return first, nil
}

// dryRun tells of each step in an Event, and changes nothing but the incident's status.
// It takes no slot, so each node reports as if it were the first.
func (r *reconciler) dryRun(ctx context.Context, n *nodeState, s situation) error {
	if s.repair().Step != "" {
		return nil
	}
	first, err := r.firstStep(ctx, n, s)
	if err != nil {
		return err
	}
	var steps []string
	for _, would := range s.rehearse(first) {
		steps = append(steps, string(would.Step))
		r.record(ctx, n, s.incident, api.ReasonRepairDryRun, "Dry run: "+would.Message)
	}
	done := s.enter(v1alpha1.DryRun, "")
	done.Message = "Dry run: the steps would be " + strings.Join(steps, ", ") + "."
	return r.setStatus(ctx, s.incident, v1alpha1.Status{Repair: done})
}
