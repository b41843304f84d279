package v1alpha1

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Resource is how the API server names incidents.
var Resource = schema.GroupVersionResource{Group: "gpuwitness.io", Version: "v1alpha1", Resource: "gpuincidents"}

// AddToScheme registers the group's kinds.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(Resource.GroupVersion(), &GPUIncident{}, &GPUIncidentList{})
	metav1.AddToGroupVersion(scheme, Resource.GroupVersion())
	return nil
}

// Name returns the name of the object that key stands for on a node: "gpu-17-4f2a9c01be".
// Confinement holds an agent to this shape, so that it cannot take the names of another.
func Name(node, key string) string {
	const longestPrefix = 200
	return strings.TrimRight(node[:min(len(node), longestPrefix)], "-.") + "-" + Hash(node, key)
}

// Hash returns ten hex digits that stand for parts.
func Hash(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return hex.EncodeToString(sum[:5])
}

// DeepCopy returns a copy that shares nothing.
func (i *GPUIncident) DeepCopy() *GPUIncident {
	copied := *i
	i.DeepCopyInto(&copied.ObjectMeta)
	copied.Spec.Until, copied.Spec.Hit = i.Spec.Until.DeepCopy(), slices.Clone(i.Spec.Hit)
	if i.Spec.Device.Index != nil {
		copied.Spec.Device.Index = new(*i.Spec.Device.Index)
	}
	copied.Status.NodeGone = i.Status.NodeGone.DeepCopy()
	return &copied
}

// DeepCopyObject implements runtime.Object.
func (i *GPUIncident) DeepCopyObject() runtime.Object { return i.DeepCopy() }

// DeepCopyObject implements runtime.Object.
func (l *GPUIncidentList) DeepCopyObject() runtime.Object {
	copied := GPUIncidentList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy(), Items: make([]GPUIncident, len(l.Items))}
	for i := range l.Items {
		copied.Items[i] = *l.Items[i].DeepCopy()
	}
	return &copied
}
