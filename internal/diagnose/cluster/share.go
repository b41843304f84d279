package cluster

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A sharer has the objects of a list share the maps and strings that they have in common, which are
// most of their size. A list is in order of name, so an object tends to follow its like.
type sharer struct {
	labels, annotations map[string]string // of the last object
	resources           []corev1.ResourceList
}

func (s *sharer) share(object metav1.Object) {
	s.labels, s.annotations = madeFrom(s.labels, object.GetLabels()), madeFrom(s.annotations, object.GetAnnotations())
	object.SetLabels(s.labels)
	object.SetAnnotations(s.annotations)
	switch object := object.(type) {
	case *corev1.Node:
		s.shareResources(&object.Status.Capacity, &object.Status.Allocatable)
	case *corev1.Pod:
		s.shareContainers(object.Spec.InitContainers, object.Status.InitContainerStatuses)
		s.shareContainers(object.Spec.Containers, object.Status.ContainerStatuses)
	}
}

// madeFrom returns a map that equals want, and has as much of its memory from like as it can.
func madeFrom(like, want map[string]string) map[string]string {
	if len(want) == 0 || len(like) != len(want) {
		return want
	}
	if maps.Equal(like, want) {
		return like
	}
	made := maps.Clone(like)
	for key, value := range want {
		if old, has := like[key]; !has {
			return want
		} else if old != value {
			made[key] = value
		}
	}
	return made
}

func (s *sharer) shareContainers(containers []corev1.Container, statuses []corev1.ContainerStatus) {
	for i := range containers {
		s.shareResources(&containers[i].Resources.Requests, &containers[i].Resources.Limits)
	}
	for i := range statuses {
		s.shareResources(&statuses[i].AllocatedResources)
		if resources := statuses[i].Resources; resources != nil {
			s.shareResources(&resources.Requests, &resources.Limits)
		}
	}
}

func (s *sharer) shareResources(lists ...*corev1.ResourceList) {
	const mostRemembered = 16
	for _, list := range lists {
		if len(*list) == 0 {
			continue
		}
		isEqual := func(seen corev1.ResourceList) bool { return maps.EqualFunc(seen, *list, resource.Quantity.Equal) }
		if i := slices.IndexFunc(s.resources, isEqual); i >= 0 {
			*list = s.resources[i]
		} else {
			s.resources = slices.Insert(s.resources[:min(len(s.resources), mostRemembered-1)], 0, *list)
		}
	}
}
