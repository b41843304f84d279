// Package cluster reads API objects, and asks agents. Only Exec changes anything.
package cluster

import (
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourcev1 "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// Objects is what is known of a cluster, from its API server or from a file. Objects may share their maps, so change none.
type Objects struct {
	Pods   []corev1.Pod
	Nodes  []corev1.Node
	Events []corev1.Event

	Namespaces     []corev1.Namespace
	VolumeClaims   []corev1.PersistentVolumeClaim
	Volumes        []corev1.PersistentVolume
	StorageClasses []storagev1.StorageClass
	ResourceClaims []resourcev1.ResourceClaim
	DeviceClasses  []resourcev1.DeviceClass
	Budgets        []policyv1.PodDisruptionBudget

	DaemonSets   []appsv1.DaemonSet
	Deployments  []appsv1.Deployment
	ReplicaSets  []appsv1.ReplicaSet
	StatefulSets []appsv1.StatefulSet
	Jobs         []batchv1.Job
	Groups       []Group
	// Others are the objects of kinds that have no list here, such as a JobSet.
	Others []metav1.PartialObjectMetadata

	Kept Kept

	// HasAllPods says that Pods has every unfinished pod of every namespace, so
	// that what none of them holds is free.
	HasAllPods bool
	// Unread names what could not be read, and why: "nodes: forbidden".
	Unread []string
	// whyUnread has the first such note about each resource.
	whyUnread map[string]string
}

// WhyUnread says why Read got none or only some of a kind. It is empty if nothing is missing.
func (o *Objects) WhyUnread(kind Query) string { return o.whyUnread[kind.resource.Resource] }

// CouldNotRead reports whether Read got none or only some of a kind.
func (o *Objects) CouldNotRead(kind Query) bool { return o.WhyUnread(kind) != "" }

// An Object is a pointer to one of the API's types.
type Object[Item any] interface {
	*Item
	metav1.Object
	runtime.Object
}

// Find returns the object with that namespace and name, or nil.
func Find[Item any, Pointer Object[Item]](items []Item, namespace, name string) Pointer {
	for i := range items {
		if item := Pointer(&items[i]); item.GetName() == name && item.GetNamespace() == namespace {
			return item
		}
	}
	return nil
}

// A Workload is an object of one of the built-in kinds that make pods.
type Workload struct {
	Kind string
	*metav1.ObjectMeta
	Selector *metav1.LabelSelector
}

// Workloads lists those of every kind.
func (o *Objects) Workloads() (all []Workload) {
	for i := range o.Jobs {
		all = append(all, Workload{"Job", &o.Jobs[i].ObjectMeta, o.Jobs[i].Spec.Selector})
	}
	for i := range o.Deployments {
		all = append(all, Workload{"Deployment", &o.Deployments[i].ObjectMeta, o.Deployments[i].Spec.Selector})
	}
	for i := range o.StatefulSets {
		all = append(all, Workload{"StatefulSet", &o.StatefulSets[i].ObjectMeta, o.StatefulSets[i].Spec.Selector})
	}
	for i := range o.DaemonSets {
		all = append(all, Workload{"DaemonSet", &o.DaemonSets[i].ObjectMeta, o.DaemonSets[i].Spec.Selector})
	}
	for i := range o.ReplicaSets {
		all = append(all, Workload{"ReplicaSet", &o.ReplicaSets[i].ObjectMeta, o.ReplicaSets[i].Spec.Selector})
	}
	return all
}
