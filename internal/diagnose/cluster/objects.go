// Package cluster reads API objects, and asks agents. It changes nothing.
package cluster

import (
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourcev1 "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
)

// Objects is what is known of a cluster, from its API server or from a file.
type Objects struct {
	Pods   []corev1.Pod
	Nodes  []corev1.Node
	Events []corev1.Event

	Namespaces     []corev1.Namespace
	VolumeClaims   []corev1.PersistentVolumeClaim
	Volumes        []corev1.PersistentVolume
	StorageClasses []storagev1.StorageClass
	ResourceClaims []resourcev1.ResourceClaim
	Budgets        []policyv1.PodDisruptionBudget

	DaemonSets   []appsv1.DaemonSet
	Deployments  []appsv1.Deployment
	ReplicaSets  []appsv1.ReplicaSet
	StatefulSets []appsv1.StatefulSet
	Jobs         []batchv1.Job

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
