package repair

import (
	"context"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
)

// pass takes every step that can be taken now.
func (r *reconciler) pass(ctx context.Context, n *nodeState) error {
	for _, incident := range n.misdated() {
		note := r.noteNodeGone
		if n.isHere(incident) {
			note = r.noteNodeBack
		}
		if err := note(ctx, n, incident); err != nil {
			return err
		}
	}
	for hasMoved := r.mode != off; hasMoved; {
		var err error
		if hasMoved, err = r.moveOne(ctx, n); err != nil {
			return err
		}
	}
	if r.mode == on && n.isStranded() {
		return r.release(ctx, n)
	}
	return nil
}

// moveOne stops at the first repair that moves, since that may change whose turn it is.
func (r *reconciler) moveOne(ctx context.Context, n *nodeState) (hasMoved bool, err error) {
	for _, incident := range n.due() {
		before := incident.Status.Repair
		if err := r.step(ctx, n, r.situationOf(n, incident, r.now())); err != nil {
			return false, err
		}
		if after := incident.Status.Repair; after.Step != before.Step || after.IsPaused != before.IsPaused {
			return true, nil
		}
	}
	return false, nil
}

// step carries out a repair's present step, and then moves it on if it can.
func (r *reconciler) step(ctx context.Context, n *nodeState, s situation) error {
	repair := s.repair()
	switch order := orderOf(s.ordered); {
	case r.mode == dryRun:
		return r.dryRun(ctx, n, s)
	case mustResume(repair) && order != v1alpha1.Return: // the other orders are for a GPU that is isolated
		return r.noteFailure(ctx, n, s, r.begin(ctx, n, s))
	case order != "" || repair.IsPaused:
		return r.obey(ctx, n, s, order)
	case !repair.Step.IsUnderWay():
		return r.noteFailure(ctx, n, s, r.begin(ctx, n, s))
	case repair.Step == v1alpha1.Isolating, repair.Step != v1alpha1.Returning && !isMarked(n.node):
		if hasSlot, err := r.renewSlot(ctx, n, s); !hasSlot || err != nil {
			return r.noteFailure(ctx, n, s, err)
		}
	}
	// A node that was mended while the repair stood still must not be drained, rebooted or replaced first.
	if next := s.advance(); next.Step == v1alpha1.Verifying && repair.Step != next.Step {
		if err := r.cancelJob(ctx, s.incident); err != nil {
			return err
		}
		return r.move(ctx, n, s.incident, next)
	}

	if repair.Step == v1alpha1.Rebooting {
		if err := r.noteBoot(ctx, n, s.bootID); err != nil {
			return err
		}
	}
	var err error
	if repair.Step == v1alpha1.Returning {
		err = r.handOver(ctx, n, s.incident)
	} else if err = r.isolate(ctx, n, repair); err == nil {
		repair.Job, s.job, err = r.runJob(ctx, s)
	}
	if err != nil {
		return r.noteFailure(ctx, n, s, err)
	}
	if err := r.move(ctx, n, s.incident, repair); err != nil { // which notes the Job
		return err
	}
	if widens := s.advance().IsolatesNode && !repair.IsolatesNode && !isTainted(n.node); widens {
		if _, err = r.budget.Find(ctx, n.node); err == nil {
			s.isLastNode, err = r.isLastNode(ctx, n.node)
		}
		if err != nil {
			return r.noteFailure(ctx, n, s, err)
		}
	}
	next := s.advance()
	if next.Step != repair.Step && s.job.verdict == pending {
		if err := r.cancelJob(ctx, s.incident); err != nil {
			return err
		}
	}
	return r.move(ctx, n, s.incident, next)
}

// noteFailure returns err, and calls for a person if trying again will not mend it.
func (r *reconciler) noteFailure(ctx context.Context, n *nodeState, s situation, err error) error {
	next := s.repair()
	isLate := err != nil && next.Step.IsUnderWay() && s.now.After(next.Deadline.Time) && !budget.IsRace(err)
	if !isLate && !apierrors.IsForbidden(err) && !apierrors.IsInvalid(err) {
		return err
	}
	if !isOpen(next.Step) {
		next = s.enter(v1alpha1.Waiting, "")
		next.Message = "The repair of " + s.name() + " cannot begin."
	}
	next.IsStuck, next.Next = true, fmt.Sprintf("The controller keeps trying, but: %v", err)
	return errors.Join(err, r.move(ctx, n, s.incident, next))
}
