package repair

import (
	"context"
	"fmt"
	"strings"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

func orderOf(incident *v1alpha1.GPUIncident) v1alpha1.Order {
	return v1alpha1.Order(strings.ToLower(strings.TrimSpace(incident.Annotations[v1alpha1.KeyRepair])))
}

// obey carries out an operator's order, or the end of a pause.
func (r *reconciler) obey(ctx context.Context, n *nodeState, s situation, order v1alpha1.Order) error {
	next := s.repair()
	if !isOpen(next.Step) {
		next = s.enter(v1alpha1.Waiting, "")
		next.Message = "The repair of " + s.name() + " has not begun."
	}
	switch {
	case order == "":
		next.IsPaused, next.Deadline, next.Next = false, s.deadlineOf(next.Step), s.upcoming(next.Step)
		return r.move(ctx, n, s.incident, next)
	case order == v1alpha1.Return:
		return r.takeOver(ctx, n, s)
	case order == v1alpha1.Retest && next.Step.IsUnderWay():
		return r.jump(ctx, n, s, s.enter(v1alpha1.Verifying, "An operator has asked for that."))
	case order == v1alpha1.Retest:
		return r.jump(ctx, n, s, s.repair()) // there is nothing to test yet
	}

	// A mistyped order pauses too: whatever was meant, it was not to carry on.
	next.IsPaused, next.IsStuck = true, order != v1alpha1.Pause
	next.Next = fmt.Sprintf("It is paused. To go on, run: kubectl annotate gpuincident %s %s-", s.ordered.Name, v1alpha1.KeyRepair)
	if next.IsStuck {
		const longest = 40
		next.Next = fmt.Sprintf("%q is not one of pause, retest, return. %s", plain.Cut(string(order), longest), next.Next)
	}
	if err := r.move(ctx, n, s.incident, next); err != nil || !next.Step.IsUnderWay() {
		return err
	}
	return r.isolate(ctx, n, next)
}

// takeOver leaves the GPU to the operator. None of its present failures starts another repair.
func (r *reconciler) takeOver(ctx context.Context, n *nodeState, s situation) error {
	const why = "An operator has taken over."
	for _, other := range n.failures() {
		if other != s.incident && isSameSlot(other, s.incident) {
			if err := r.setStatus(ctx, other, v1alpha1.Status{Repair: r.situationOf(n, other, s.now).enter(v1alpha1.Done, why)}); err != nil {
				return err
			}
		}
	}
	next := s.enter(v1alpha1.Done, why)
	if s.repair().Step.IsUnderWay() {
		next = s.enter(v1alpha1.Returning, why)
	}
	next.Tried = "" // it was cut short, so a later fault is no relapse
	return r.jump(ctx, n, s, next)
}

// jump moves to a step out of turn, and uses up the order. A crash in between only repeats the move.
func (r *reconciler) jump(ctx context.Context, n *nodeState, s situation, next v1alpha1.Repair) error {
	if err := r.cancelJob(ctx, s.incident); err != nil {
		return err
	}
	if err := r.move(ctx, n, s.incident, next); err != nil {
		return err
	}
	before := s.ordered.DeepCopy()
	delete(s.ordered.Annotations, v1alpha1.KeyRepair)
	return r.client.Patch(ctx, s.ordered, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{})) // a newer order stays
}
