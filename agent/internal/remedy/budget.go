package remedy

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	slotLabel  = "gpuwitness.io/remedy-slot"
	slotPrefix = "gpuwitness-remedy-"
	// untaintedAnnotation is on the slot of a node that evicts without a taint.
	untaintedAnnotation = "gpuwitness.io/evicts-untainted"
	// slotGrace is how long a slot is safe with nothing on its node to show for it.
	// A holder writes its slot before each step, and stepTimeout is far shorter.
	slotGrace = time.Minute
)

// A budget is a number of slots, each a Lease with a fixed name. The API server
// lets only one agent create a name, or replace a version.
type budget struct {
	cluster Cluster
	node    string
	size    int
	// firstSeen dates each version of a slot by this node's clock, as no other's can be trusted.
	firstSeen map[string]time.Time
}

// A slotSearch is what findSlot learned of the budget.
type slotSearch struct {
	// slot is this node's own, or else one that it may take, or else nil.
	slot   *coordinationv1.Lease
	isOwn  bool
	others []string // the nodes that hold one
}

// A budgetError says why no slot can be had.
type budgetError struct{ error }

func (e budgetError) Unwrap() error { return e.error }

func holderOf(lease coordinationv1.Lease) string {
	return model.OptionalOf(lease.Spec.HolderIdentity).Value
}

func (b *budget) read(ctx context.Context) ([]coordinationv1.Lease, error) {
	leases, err := b.cluster.Leases(ctx, slotLabel)
	if err != nil {
		return nil, budgetUnusable(err)
	}
	now, firstSeen := time.Now(), map[string]time.Time{}
	for _, lease := range leases {
		firstSeen[lease.ResourceVersion] = kube.Sooner(b.firstSeen[lease.ResourceVersion], now)
	}
	b.firstSeen = firstSeen
	return leases, nil
}

func budgetUnusable(err error) error {
	return budgetError{fmt.Errorf("the fleet's budget cannot be used (%w). Check that deploy/remedies.yaml is applied", err)}
}

// findSlot returns an error unless it finds this node a slot.
func (b *budget) findSlot(ctx context.Context) (s slotSearch, err error) {
	leases, err := b.read(ctx)
	if err != nil {
		return s, err
	}
	byName := map[string]*coordinationv1.Lease{}
	for _, lease := range leases {
		byName[lease.Name] = &lease
		if holderOf(lease) == b.node {
			s.slot, s.isOwn = &lease, true
		}
	}
	var taken []string
	for _, lease := range leases {
		if holderOf(lease) == b.node {
			continue
		}
		if !s.isOwn {
			if isFree, err := b.isAbandoned(ctx, lease); err != nil {
				return s, budgetUnusable(err)
			} else if isFree {
				continue
			}
		}
		taken, s.others = append(taken, lease.Name), append(s.others, holderOf(lease))
	}
	switch {
	case s.isOwn:
		return s, nil
	case len(taken) >= b.size: // slots left from a larger budget count too
		return s, budgetError{fmt.Errorf("the fleet's budget of %d is used up%s. Repair a node that is under remedy, or raise --remedy-budget",
			b.size, heldBy(s.others))}
	}
	// All racers go for the same slot, so that the losers count again.
	for i := 0; s.slot == nil; i++ {
		if name := fmt.Sprint(slotPrefix, i); !slices.Contains(taken, name) {
			if s.slot = byName[name]; s.slot == nil {
				s.slot = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{slotLabel: "true"}}}
			}
		}
	}
	return s, nil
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

// isAbandoned goes by the holder's node, and not by its agent: a node whose
// agent is dead is still out of service.
func (b *budget) isAbandoned(ctx context.Context, lease coordinationv1.Lease) (bool, error) {
	if holderOf(lease) == "" {
		return true, nil
	}
	isOld := time.Since(b.firstSeen[lease.ResourceVersion]) > slotGrace // before the node is read
	node, err := b.cluster.GetNode(ctx, holderOf(lease))
	switch {
	case apierrors.IsNotFound(err):
		return true, nil
	case err != nil:
		return false, err
	}
	isUnderRemedy := hasTaint(node) || evictsUntainted(lease) && hasCondition(node, api.NodeGPUProblem)
	return isOld && !isUnderRemedy, nil
}

func evictsUntainted(lease coordinationv1.Lease) bool {
	return lease.Annotations[untaintedAnnotation] != ""
}

// take writes the slot that findSlot found. It fails if another agent was quicker.
func (b *budget) take(ctx context.Context, s slotSearch, isUntainted bool) error {
	lease, now := *s.slot.DeepCopy(), metav1.NowMicro()
	if !s.isOwn {
		lease.Spec = coordinationv1.LeaseSpec{HolderIdentity: &b.node, AcquireTime: &now}
	}
	lease.Spec.RenewTime = &now
	delete(lease.Annotations, untaintedAnnotation)
	if isUntainted {
		metav1.SetMetaDataAnnotation(&lease.ObjectMeta, untaintedAnnotation, "true")
	}
	err := b.cluster.PutLease(ctx, lease)
	if err != nil && !isRace(err) {
		return budgetUnusable(err)
	}
	return err
}

func isRace(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }

func (b *budget) release(ctx context.Context) error {
	leases, err := b.read(ctx)
	if err != nil {
		return err
	}
	for _, lease := range leases {
		if holderOf(lease) != b.node {
			continue
		}
		if err := b.cluster.DeleteLease(ctx, lease); err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	return nil
}
