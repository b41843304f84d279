package controller

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

// slim cuts an object down to what is read of it in the cache. Whole, the nodes of a
// large cluster would take hundreds of megabytes. Whatever is to be changed is read afresh.
func slim(object any) (any, error) {
	switch object := object.(type) {
	case *corev1.Node:
		return slimNode(object), nil
	case *v1alpha1.GPUIncident:
		object.Spec.Evidence, object.Spec.Message, object.Spec.Hit = "", "", nil
		object.ManagedFields = nil
	case metav1.Object:
		object.SetManagedFields(nil)
	}
	return object, nil
}

func slimNode(node *corev1.Node) *corev1.Node {
	kept := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: node.Name, UID: node.UID, ResourceVersion: node.ResourceVersion, DeletionTimestamp: node.DeletionTimestamp},
		Spec:       corev1.NodeSpec{Taints: node.Spec.Taints, Unschedulable: node.Spec.Unschedulable},
	}
	kept.Status.NodeInfo.BootID = node.Status.NodeInfo.BootID
	if step := node.Labels[v1alpha1.KeyRepair]; step != "" {
		kept.Labels = map[string]string{v1alpha1.KeyRepair: step}
	}
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady || condition.Type == api.NodeGPUProblem {
			kept.Status.Conditions = append(kept.Status.Conditions, corev1.NodeCondition{Type: condition.Type, Status: condition.Status})
		}
	}
	return kept
}
