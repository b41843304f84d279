package repair

import (
	"context"
	"slices"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/budget"
)

// A fleet is the budget's view of the cluster. It counts nodes in the cache, and reads all else afresh.
type fleet struct {
	client    client.Client
	reader    client.Reader
	namespace string
}

func (f fleet) Leases(ctx context.Context, label string) ([]coordinationv1.Lease, error) {
	var list coordinationv1.LeaseList
	err := f.reader.List(ctx, &list, client.InNamespace(f.namespace), client.HasLabels{label})
	return list.Items, err
}

func (f fleet) PutLease(ctx context.Context, lease coordinationv1.Lease) error {
	if lease.Namespace = f.namespace; lease.ResourceVersion == "" {
		return f.client.Create(ctx, &lease)
	}
	return f.client.Update(ctx, &lease)
}

func (f fleet) DeleteLease(ctx context.Context, lease coordinationv1.Lease) error {
	return f.client.Delete(ctx, &lease, client.Preconditions{ResourceVersion: &lease.ResourceVersion})
}

// GetNode believes the cache only of a node that it shows to be under remedy, which keeps a slot taken.
func (f fleet) GetNode(ctx context.Context, name string) (*corev1.Node, error) {
	node := &corev1.Node{}
	if err := f.client.Get(ctx, client.ObjectKey{Name: name}, node); err == nil && isMarked(node) {
		return node, nil
	}
	return node, f.reader.Get(ctx, client.ObjectKey{Name: name}, node)
}

// CountNodes counts those that an agent has written its condition on.
func (f fleet) CountNodes(ctx context.Context) (count int, err error) {
	var nodes corev1.NodeList
	err = f.client.List(ctx, &nodes, client.UnsafeDisableDeepCopy)
	for i := range nodes.Items {
		if slices.ContainsFunc(nodes.Items[i].Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == api.NodeGPUProblem }) {
			count++
		}
	}
	return count, err
}

// isLastNode reports whether no other node can take self's pods, or all that can are about to be isolated.
// It goes by the slots as the budget last read them.
func (r *reconciler) isLastNode(ctx context.Context, self *corev1.Node) (bool, error) {
	var nodes corev1.NodeList
	if err := r.client.List(ctx, &nodes, client.UnsafeDisableDeepCopy); err != nil {
		return false, err
	}
	if slices.ContainsFunc(nodes.Items, func(other corev1.Node) bool { return r.budget.IsSpare(&other, self) }) {
		return false, nil
	}
	// The repair of one GPU holds a slot and leaves its node open. Two such must not wait for each other.
	for i := range nodes.Items {
		if other := &nodes.Items[i]; isMarked(other) && budget.CanTakePods(other, self) {
			if isOpen, err := r.repairsLeaveOpen(ctx, other.Name); isOpen || err != nil {
				return false, err
			}
		}
	}
	return true, nil
}

// repairsLeaveOpen does not trust the cache, which may lack a step that was written a moment ago.
func (r *reconciler) repairsLeaveOpen(ctx context.Context, name string) (bool, error) {
	n, err := cachedState(ctx, r.client, name)
	if err == nil {
		err = n.refresh(ctx, r.reader)
	}
	if err != nil || n.node == nil {
		return false, err
	}
	repairs := n.underWay(nil)
	return len(repairs) > 0 && !isTainted(n.node) && !slices.ContainsFunc(repairs, isolatesNode), nil
}
