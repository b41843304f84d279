package budget

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

// RequireRoom returns an Error if the other nodes leave no slot for this one.
func (b *Budget) RequireRoom(ctx context.Context, node string) error {
	leases, err := b.read(ctx)
	if err != nil {
		return err
	}
	return b.findRoom(ctx, leases, node)
}

func (b *Budget) findRoom(ctx context.Context, leases []coordinationv1.Lease, node string) error {
	var others []string
	var count tally
	for _, lease := range leases {
		// Confinement cannot keep an agent to one slot, so a node counts once.
		if holderOf(lease) == node || slices.Contains(others, holderOf(lease)) {
			continue
		}
		use, err := b.useOf(ctx, lease)
		if err != nil {
			return unusable(err)
		}
		if use != abandoned {
			count[use]++
			others = append(others, holderOf(lease))
		}
	}
	return b.checkTally(ctx, count, others)
}

// A use is what a slot's holder is doing with it.
type use int

const (
	inUse use = iota
	awaitsReplacement
	unsettled // its node shows no remedy, but one may be about to begin
	abandoned
)

type tally [abandoned]int

// useOf goes by the holder's node, and not by its agent: a node whose agent is dead is still out of service.
func (b *Budget) useOf(ctx context.Context, lease coordinationv1.Lease) (use, error) {
	if holderOf(lease) == "" {
		return abandoned, nil
	}
	isOld := b.isOld(lease) // before the node is read
	node, err := b.Cluster.GetNode(ctx, holderOf(lease))
	switch {
	case apierrors.IsNotFound(err):
		return abandoned, nil
	case err != nil:
		return inUse, err
	}
	isOut := b.Pool.isOut(node, lease)
	switch {
	case isOut && lease.Annotations[replacementAnnotation] != "":
		return awaitsReplacement, nil
	case isOut:
		return inUse, nil
	case isOld:
		return abandoned, nil
	default:
		return unsettled, nil
	}
}

func (b *Budget) isOld(lease coordinationv1.Lease) bool {
	return time.Since(b.firstSeen[lease.ResourceVersion]) > slotGrace ||
		lease.Spec.RenewTime != nil && time.Since(lease.Spec.RenewTime.Time) > slotGrace+mostSkew
}

// isOut reports whether a node shows the remedy that it holds a slot for.
func (p Pool) isOut(node *corev1.Node, lease coordinationv1.Lease) bool {
	hasProblem := func(c corev1.NodeCondition) bool {
		return c.Type == api.NodeGPUProblem && c.Status == corev1.ConditionTrue
	}
	return slices.ContainsFunc(node.Spec.Taints, p.IsTaint) ||
		p.label == Failed.label && node.Labels[v1alpha1.KeyRepair] != "" ||
		lease.Annotations[untaintedAnnotation] != "" && slices.ContainsFunc(node.Status.Conditions, hasProblem)
}

// checkTally leaves out the nodes that await replacement, since that takes days. A bad
// policy could put every node among them, so that has a bound too.
func (b *Budget) checkTally(ctx context.Context, count tally, holders []string) error {
	var fleet int
	if b.Size.isPercent || count[awaitsReplacement] > b.Size.number {
		var err error
		if fleet, err = b.Cluster.CountNodes(ctx); err != nil {
			return unusable(err)
		}
	}
	size := b.Size.of(fleet)
	const replacementShare = 10 // a tenth of the fleet
	// Slots left from a larger budget count too.
	used := count[inUse] + max(count[awaitsReplacement]-max(size, fleet/replacementShare), 0)
	switch {
	case used >= size:
		return Error{fmt.Errorf("the fleet's budget of %d %w%s. Repair a node that is under remedy, or raise --remedy-budget", size, ErrFull, heldBy(holders))}
	case used+count[unsettled] >= size:
		return Error{ErrUnsettled}
	default:
		return nil
	}
}

func heldBy(nodes []string) string {
	const mostNamed = 3
	switch {
	case len(nodes) == 0:
		return ""
	case len(nodes) > mostNamed:
		return fmt.Sprintf(" by %s and %d more", strings.Join(nodes[:mostNamed], ", "), len(nodes)-mostNamed)
	default:
		return " by " + strings.Join(nodes, ", ")
	}
}
