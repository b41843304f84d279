package repair

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// isolate makes the cluster show a repair that is under way. The GPU's taint comes before
// the node's label, since the agent takes that for leave to evict.
func (r *reconciler) isolate(ctx context.Context, n *nodeState, repair v1alpha1.Repair) error {
	if !repair.IsolatesNode {
		if err := r.taintOnly(ctx, n.name, n.isolatedGPUs()); err != nil {
			return err
		}
	}
	label := repair.Step
	if repair.IsPaused {
		label = v1alpha1.Paused
	}
	err := r.patchNode(ctx, n.node, func(node *corev1.Node) {
		metav1.SetMetaDataLabel(&node.ObjectMeta, v1alpha1.KeyRepair, string(label))
		if repair.IsolatesNode && !isTainted(node) {
			node.Spec.Taints = append(node.Spec.Taints, budget.Failed.Taint(r.statusTaint))
		}
	})
	if err != nil {
		return err
	}
	return errors.Join(
		r.askRepairer(ctx, n.node, n.underWay(nil)),
		r.budget.SetAwaitsReplacement(ctx, n.name, repair.Step == v1alpha1.AwaitingReplacement),
	)
}

// release undoes isolate. The slot goes last, so that it is never free while the node is out.
func (r *reconciler) release(ctx context.Context, n *nodeState) error {
	if err := r.untaintDevices(ctx, n.name, nil); err != nil {
		return err
	}
	if n.node != nil {
		if err := r.askRepairer(ctx, n.node, nil); err != nil {
			return err
		}
		err := r.patchNode(ctx, n.node, func(node *corev1.Node) {
			delete(node.Labels, v1alpha1.KeyRepair)
			untaint(node)
		})
		if err != nil {
			return err
		}
	}
	return r.budget.Release(ctx, n.name)
}

func untaint(node *corev1.Node) {
	node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, budget.Failed.IsTaint)
}

// patchNode fails with a conflict if node is out of date, since a patch replaces all its taints.
func (r *reconciler) patchNode(ctx context.Context, node *corev1.Node, change func(*corev1.Node)) error {
	before := node.DeepCopy()
	if change(node); equality.Semantic.DeepEqual(before, node) {
		return nil
	}
	return r.client.Patch(ctx, node, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{}))
}

// askRepairer sets the conditions that NodeHealthCheck and its like can watch. Each is True while a repair is at its step.
func (r *reconciler) askRepairer(ctx context.Context, node *corev1.Node, repairs []*v1alpha1.GPUIncident) error {
	before, now := node.DeepCopy(), metav1.NewTime(r.now())
	set := func(name corev1.NodeConditionType, step v1alpha1.Step) {
		asker := slices.IndexFunc(repairs, func(i *v1alpha1.GPUIncident) bool { return i.Status.Repair.Step == step && !i.Status.Repair.IsPaused })
		isWanted := asker >= 0
		next := corev1.NodeCondition{Type: name, Status: corev1.ConditionFalse, Reason: "NotRequired", LastHeartbeatTime: now, LastTransitionTime: now}
		if isWanted {
			next.Status, next.Reason, next.Message = corev1.ConditionTrue, api.ReasonRepair, repairs[asker].Status.Repair.Message
		}
		switch i := slices.IndexFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == name }); {
		case i < 0 && isWanted:
			node.Status.Conditions = append(node.Status.Conditions, next)
		case i >= 0 && node.Status.Conditions[i].Status != next.Status:
			node.Status.Conditions[i] = next
		}
	}
	set(api.NodeRebootRequired, v1alpha1.Rebooting)
	set(api.NodeReplacementRequired, v1alpha1.AwaitingReplacement)
	if equality.Semantic.DeepEqual(before, node) {
		return nil
	}
	return r.client.Status().Patch(ctx, node, client.StrategicMergeFrom(before))
}

// hasDevicePlugin reports whether a node's GPUs can also be had in a way that no DeviceTaintRule bars.
func hasDevicePlugin(node *corev1.Node) bool {
	for name, capacity := range node.Status.Capacity {
		if model.KindOfResource(name) == model.GPUResource && !capacity.IsZero() {
			return true
		}
	}
	return false
}
