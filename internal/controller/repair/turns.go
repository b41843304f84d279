package repair

import (
	"cmp"
	"context"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

// hasTheNode reports whether a repair that is under way holds up the node's others. A new GPU may take days, so that wait does not.
func hasTheNode(i *v1alpha1.GPUIncident) bool {
	return i.Status.Repair.Step != v1alpha1.AwaitingReplacement || i.Status.Repair.IsPaused
}

// due returns the incidents whose repair may take a step: the one that has
// the node, or else those that await replacement and the one that is next.
func (n *nodeState) due() []*v1alpha1.GPUIncident {
	underWay := n.underWay(nil)
	// Of two that have the node, the one that returns is handing it over.
	for _, isIt := range []func(*v1alpha1.GPUIncident) bool{isAt(v1alpha1.Returning), hasTheNode} {
		if i := slices.IndexFunc(underWay, isIt); i >= 0 {
			return underWay[i : i+1]
		}
	}
	if next := n.next(underWay); next != nil {
		return append(underWay, next)
	}
	return underWay
}

// next returns the incident whose repair begins next, or nil. A GPU gets none while it has one under way.
func (n *nodeState) next(underWay []*v1alpha1.GPUIncident) *v1alpha1.GPUIncident {
	for _, i := range append(n.where(isAt(v1alpha1.Waiting)), n.failures()...) {
		hasRepair := slices.ContainsFunc(underWay, func(other *v1alpha1.GPUIncident) bool { return isSameSlot(i, other) })
		if step := i.Status.Repair.Step; !hasRepair && step != v1alpha1.Done && step != v1alpha1.Returning {
			return i
		}
	}
	return nil
}

// noteBoot lets the failures that wait their turn know later that this reboot was theirs too.
func (r *reconciler) noteBoot(ctx context.Context, n *nodeState, bootID string) error {
	for _, failure := range n.failures() {
		status := failure.Status
		status.Repair.BootID = cmp.Or(status.Repair.BootID, bootID)
		if err := r.setStatus(ctx, failure, status); err != nil {
			return err
		}
	}
	return nil
}

// handOver releases the node, unless another of its GPUs is under repair, or can take over the slot for one.
func (r *reconciler) handOver(ctx context.Context, n *nodeState, from *v1alpha1.GPUIncident) error {
	if err := r.beginNext(ctx, n, from); err != nil {
		return err
	}
	others := n.underWay(from)
	if len(others) == 0 {
		return r.release(ctx, n)
	}
	if !isolatesNode(from) || slices.ContainsFunc(others, isolatesNode) {
		return r.untaintDevices(ctx, n.name, n.isolatedGPUs())
	}
	if err := r.taintOnly(ctx, n.name, n.isolatedGPUs()); err != nil {
		return err
	}
	return r.patchNode(ctx, n.node, untaint)
}

// beginNext passes over those that have recovered while they waited.
func (r *reconciler) beginNext(ctx context.Context, n *nodeState, from *v1alpha1.GPUIncident) error {
	others := n.underWay(from)
	if slices.ContainsFunc(others, hasTheNode) {
		return nil
	}
	for next := n.next(others); next != nil; next = n.next(others) {
		if err := r.begin(ctx, n, r.situationOf(n, next, r.now())); err != nil || next.Status.Repair.Step != v1alpha1.Done {
			return err
		}
	}
	return nil
}
