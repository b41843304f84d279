package capacity

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/klog/v2"
)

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
