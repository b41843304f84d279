package capacity

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/klog/v2"
)

// NodeCondition returns the zero condition if the node is nil, or has none of that type.
func NodeCondition(node *corev1.Node, kind corev1.NodeConditionType) corev1.NodeCondition {
	for i := 0; node != nil && i < len(node.Status.Conditions); i++ {
		if node.Status.Conditions[i].Type == kind {
			return node.Status.Conditions[i]
		}
	}
	return corev1.NodeCondition{}
}

// Condition returns the node's condition of that type, or the zero one.
func (n *Node) Condition(kind corev1.NodeConditionType) corev1.NodeCondition {
	return NodeCondition(n.Node, kind)
}

// Is says that one of the node's conditions is True.
func (n *Node) Is(kind corev1.NodeConditionType) bool {
	return n.Condition(kind).Status == corev1.ConditionTrue
}

// PodCondition returns the pod's condition of that type, or the zero one.
func PodCondition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return corev1.PodCondition{}
}

// IsReady says that a pod's condition Ready is True.
func IsReady(pod *corev1.Pod) bool {
	return PodCondition(pod, corev1.PodReady).Status == corev1.ConditionTrue
}

// Tolerates says whether any of the tolerations covers the taint.
func Tolerates(tolerations []corev1.Toleration, taint corev1.Taint) bool {
	const withLtAndGt = true // an API server that does not know them stores none
	return schedulinghelpers.TolerationsTolerateTaint(klog.Logger{}, tolerations, &taint, withLtAndGt)
}

// Untolerated lists the taints that keep a pod off a node. PreferNoSchedule keeps
// nothing off.
func Untolerated(tolerations []corev1.Toleration, taints []corev1.Taint) []corev1.Taint {
	return slices.DeleteFunc(slices.Clone(taints), func(taint corev1.Taint) bool {
		return taint.Effect == corev1.TaintEffectPreferNoSchedule || Tolerates(tolerations, taint)
	})
}
