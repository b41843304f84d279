// Package budget limits how many nodes of a fleet are out of service at once. Agents and
// the controller share it, so a node takes one slot whichever of them acts.
//
// Each slot is a Lease that names one node, and that no other node's agent writes. One that
// is abandoned is not counted, and goes with its Node.
package budget

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

const (
	// untaintedAnnotation is on the slot of a node that evicts without a taint.
	untaintedAnnotation = "gpuwitness.io/evicts-untainted"
	// replacementAnnotation is on the slot of a node that awaits a new GPU.
	replacementAnnotation = "gpuwitness.io/awaits-replacement"

	// slotGrace is how long a slot is safe with nothing on its node to show for it.
	// A holder writes its slot before each step, and no step takes nearly so long.
	slotGrace = time.Minute
	// mostSkew is how far another node's clock is taken to be from ours, at worst.
	mostSkew = 10 * time.Minute
)

// A Pool is a set of slots with a budget to itself.
type Pool struct {
	label, prefix string
	taints        []string
}

// Slow nodes have their own pool, so that they never use up the slots of dead ones.
var (
	Failed   = Pool{"gpuwitness.io/remedy-slot", "gpuwitness-remedy-", api.FailedTaints}
	Degraded = Pool{"gpuwitness.io/degraded-slot", "gpuwitness-remedy-degraded-", api.DegradedTaints}
)

// IsTaint reports whether a taint is the one for this pool's nodes, under either key.
func (p Pool) IsTaint(taint corev1.Taint) bool {
	return slices.Contains(p.taints, taint.Key) && taint.Effect == corev1.TaintEffectNoSchedule
}

// Taint returns that taint, with the key for the cluster autoscaler or the ordinary one.
func (p Pool) Taint(isStatusTaint bool) corev1.Taint {
	if isStatusTaint {
		return corev1.Taint{Key: p.taints[1], Effect: corev1.TaintEffectNoSchedule}
	}
	return corev1.Taint{Key: p.taints[0], Effect: corev1.TaintEffectNoSchedule}
}

// A Cluster is the API server, as far as the budget uses it.
type Cluster interface {
	// Leases never answers from a cache.
	Leases(ctx context.Context, label string) ([]coordinationv1.Lease, error)
	// PutLease creates a Lease, or if it has a resourceVersion, replaces that version.
	PutLease(ctx context.Context, lease coordinationv1.Lease) error
	DeleteLease(ctx context.Context, lease coordinationv1.Lease) error
	GetNode(ctx context.Context, name string) (*corev1.Node, error)
	// CountNodes returns how many nodes have GPUs.
	CountNodes(ctx context.Context) (int, error)
}

// A Budget hands out one pool's slots. It is not safe for concurrent use.
type Budget struct {
	Cluster Cluster
	Pool    Pool
	Size    Size
	// slots are as last read, and firstSeen dates each version of one by our own clock.
	slots     []coordinationv1.Lease
	firstSeen map[string]time.Time
}

var (
	// ErrFull is in the error of a search that finds every slot in use.
	ErrFull = errors.New("is used up")
	// ErrUnsettled says that a slot seems abandoned, and will stop counting within a minute if it is.
	ErrUnsettled = errors.New("the fleet's budget has a slot that may be abandoned")
)

// An Error says why no slot can be had.
type Error struct{ error }

func (e Error) Unwrap() error { return e.error }

func unusable(err error) error {
	return Error{fmt.Errorf("the fleet's budget cannot be used (%w). Check that deploy/remedies.yaml is applied", err)}
}

// IsRace reports whether another writer was quicker.
func IsRace(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }

// A Slot is a node's own, or one that it may take.
type Slot struct {
	lease coordinationv1.Lease
	node  *corev1.Node
	IsOwn bool
}

// EvictsUntainted reports whether the node took the slot to evict without a taint.
func (s Slot) EvictsUntainted() bool { return s.lease.Annotations[untaintedAnnotation] != "" }

// AwaitsReplacement reports whether the slot is counted apart.
func (s Slot) AwaitsReplacement() bool { return s.lease.Annotations[replacementAnnotation] != "" }

func holderOf(lease coordinationv1.Lease) string { return ptr.Deref(lease.Spec.HolderIdentity, "") }

func (b *Budget) read(ctx context.Context) ([]coordinationv1.Lease, error) {
	leases, err := b.Cluster.Leases(ctx, b.Pool.label)
	if err != nil {
		return nil, unusable(err)
	}
	firstSeen := map[string]time.Time{}
	for _, lease := range leases {
		if firstSeen[lease.ResourceVersion] = b.firstSeen[lease.ResourceVersion]; firstSeen[lease.ResourceVersion].IsZero() {
			firstSeen[lease.ResourceVersion] = time.Now()
		}
	}
	b.slots, b.firstSeen = leases, firstSeen
	return leases, nil
}

// Find returns an Error unless it finds the node a slot.
func (b *Budget) Find(ctx context.Context, node *corev1.Node) (Slot, error) {
	leases, err := b.read(ctx)
	if err != nil {
		return Slot{}, err
	}
	s := Slot{node: node}
	if i := slices.IndexFunc(leases, func(lease coordinationv1.Lease) bool { return holderOf(lease) == node.Name }); i >= 0 {
		s.lease, s.IsOwn = leases[i], true
	} else {
		s.lease.ObjectMeta = metav1.ObjectMeta{Name: b.Pool.freeName(leases), Labels: map[string]string{b.Pool.label: "true"}}
	}
	if b.isSafe(s) {
		return s, nil
	}
	return s, b.findRoom(ctx, leases, node.Name)
}

// isSafe reports whether the others are sure to have counted a slot all along.
func (b *Budget) isSafe(s Slot) bool { return s.IsOwn && b.Pool.isOut(s.node, s.lease) }

// freeName is the same for all racers. The API server lets one create it, and the losers count again.
func (p Pool) freeName(leases []coordinationv1.Lease) string {
	for i := 0; ; i++ {
		name := fmt.Sprint(p.prefix, i)
		if !slices.ContainsFunc(leases, func(lease coordinationv1.Lease) bool { return lease.Name == name }) {
			return name
		}
	}
}

// Take writes the slot that Find found, and returns it as it then stands. It fails if another was quicker.
func (b *Budget) Take(ctx context.Context, s Slot, evictsUntainted bool) (Slot, error) {
	wasSafe, now := b.isSafe(s), metav1.NowMicro()
	s.lease = *s.lease.DeepCopy()
	if !s.IsOwn {
		s.lease.Spec = coordinationv1.LeaseSpec{HolderIdentity: &s.node.Name, AcquireTime: &now}
	}
	s.lease.Spec.RenewTime = &now
	s.lease.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: s.node.Name, UID: s.node.UID}}
	annotate(&s.lease, untaintedAnnotation, evictsUntainted)
	err := b.Cluster.PutLease(ctx, s.lease)
	s.IsOwn = true
	switch {
	case IsRace(err):
		return Slot{}, err
	case err != nil:
		return Slot{}, unusable(err)
	case wasSafe:
		return s, nil
	}
	// Racers that saw different Leases have written different ones. The last to write sees them all.
	if err := b.RequireRoom(ctx, s.node.Name); err != nil {
		return Slot{}, errors.Join(err, b.Release(ctx, s.node.Name))
	}
	return s, nil
}

func annotate(lease *coordinationv1.Lease, key string, isSet bool) {
	delete(lease.Annotations, key)
	if isSet {
		metav1.SetMetaDataAnnotation(&lease.ObjectMeta, key, "true")
	}
}

// SetAwaitsReplacement says in a node's slot, if it has one, whether it is counted apart.
func (b *Budget) SetAwaitsReplacement(ctx context.Context, node string, awaits bool) error {
	return b.withSlotOf(ctx, node, func(lease coordinationv1.Lease) error {
		if awaits == (lease.Annotations[replacementAnnotation] != "") {
			return nil
		}
		lease = *lease.DeepCopy()
		annotate(&lease, replacementAnnotation, awaits)
		return b.Cluster.PutLease(ctx, lease)
	})
}

// Release gives back a node's slot, if it has one.
func (b *Budget) Release(ctx context.Context, node string) error {
	return b.withSlotOf(ctx, node, func(lease coordinationv1.Lease) error { return b.Cluster.DeleteLease(ctx, lease) })
}

func (b *Budget) withSlotOf(ctx context.Context, node string, do func(coordinationv1.Lease) error) error {
	leases, err := b.read(ctx)
	if err != nil {
		return err
	}
	for _, lease := range leases {
		if holderOf(lease) != node {
			continue
		}
		if err := do(lease); err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	return nil
}
