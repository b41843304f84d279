package repair

import (
	"context"
	"errors"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

// noteNodeGone ends an incident and its repair.
func (r *reconciler) noteNodeGone(ctx context.Context, n *nodeState, incident *v1alpha1.GPUIncident) error {
	s := r.situationOf(n, incident, r.now())
	status := v1alpha1.Status{NodeGone: new(metav1.NewTime(s.now)), Repair: s.repair()}
	// A namesake starts with no taint or label, and the slot goes with the Node.
	if s.repair().Step.IsUnderWay() && r.mode == on {
		if err := errors.Join(r.cancelJob(ctx, incident), r.untaintDevices(ctx, n.name, nil)); err != nil {
			return err
		}
	}
	if s.repair().Step == v1alpha1.Returning {
		status.Repair = s.advance()
	} else if isOpen(s.repair().Step) {
		status.Repair = s.interrupt(v1alpha1.Done, "is over. Its node is gone.")
	}
	return r.setStatus(ctx, incident, status)
}

// noteNodeBack opens them again, once the agent has claimed the incident for a Node that registered anew.
func (r *reconciler) noteNodeBack(ctx context.Context, n *nodeState, incident *v1alpha1.GPUIncident) error {
	repair := incident.Status.Repair
	if repair.LeftAt != "" {
		repair = r.situationOf(n, incident, r.now()).interrupt(v1alpha1.Waiting, "goes on, since its node has registered again.")
	}
	// The agent claims its incidents one by one, so another of the same GPU may have begun afresh.
	for _, other := range n.incidents {
		hasJustBegun := isOpen(other.Status.Repair.Step) && other.Status.Repair.Tried == "" && other.Status.Repair.LeftAt == ""
		if mustResume(repair) && hasJustBegun && isSameSlot(other, incident) {
			if err := r.setStatus(ctx, other, v1alpha1.Status{}); err != nil {
				return err
			}
		}
	}
	return r.setStatus(ctx, incident, v1alpha1.Status{Repair: repair})
}
