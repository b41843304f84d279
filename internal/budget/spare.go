package budget

import (
	"slices"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// IsSpare reports whether other can take self's pods, and is neither under remedy nor about
// to be. It goes by the slots as Find or Take last read them.
func (b *Budget) IsSpare(other, self *corev1.Node) bool {
	return CanTakePods(other, self) && !slices.ContainsFunc(b.slots, func(lease coordinationv1.Lease) bool {
		return holderOf(lease) == other.Name && (b.Pool.isOut(other, lease) || !b.isOld(lease))
	})
}

// CanTakePods reports whether other is open to the pods that self is open to, as far as
// taints go. GPU nodes often share one, and a control plane has its own. No node is
// tainted unless there is such another.
func CanTakePods(other, self *corev1.Node) bool {
	barsMore := func(taint corev1.Taint) bool {
		isShared := slices.ContainsFunc(self.Spec.Taints, func(own corev1.Taint) bool { return own.MatchTaint(&taint) && own.Value == taint.Value })
		return taint.Effect != corev1.TaintEffectPreferNoSchedule && (!isShared || slices.Contains(api.Taints, taint.Key))
	}
	isReady := func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	}
	isInService := other.DeletionTimestamp == nil && !other.Spec.Unschedulable && slices.ContainsFunc(other.Status.Conditions, isReady)
	return other.Name != self.Name && isInService && !slices.ContainsFunc(other.Spec.Taints, barsMore)
}
