package gang

import (
	"context"
	"slices"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	typedv1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// pageSize bounds how many whole pods are in memory at once.
const pageSize = 250

func isAnnotated(pod *corev1.Pod) bool {
	return api.PolicyOf(pod.Annotations, nil, api.Policy{}).OnFault == api.OnFaultRestartGang
}

// newInformer keeps a little of each annotated pod, and nothing of any other.
// The API server cannot select by annotation, so they all pass through.
func newInformer(pods typedv1.PodInterface) cache.SharedIndexInformer {
	source := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
			return listAnnotated(ctx, pods)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			all, err := pods.Watch(ctx, options)
			if err != nil {
				return nil, err
			}
			return watch.Filter(all, filter), nil
		},
	}
	return cache.NewSharedIndexInformer(cache.ToListWatcherWithWatchListSemantics(source, pods), &corev1.Pod{}, 0,
		cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc})
}

// listAnnotated pages by itself: an informer's own first list may come whole.
func listAnnotated(ctx context.Context, pods typedv1.PodInterface) (*corev1.PodList, error) {
	kept := &corev1.PodList{}
	for options := (metav1.ListOptions{Limit: pageSize}); ; {
		page, err := pods.List(ctx, options)
		if err != nil {
			return nil, err
		}
		for i := range page.Items {
			if pod := &page.Items[i]; isAnnotated(pod) {
				kept.Items = append(kept.Items, *slim(pod))
			}
		}
		if options.Continue = page.Continue; page.Continue == "" {
			kept.ResourceVersion = page.ResourceVersion
			return kept, nil
		}
	}
}

// filter makes a pod that has no annotation look deleted, since it may have had one.
func filter(event watch.Event) (_ watch.Event, isKept bool) {
	pod, isPod := event.Object.(*corev1.Pod)
	if !isPod || event.Type == watch.Bookmark {
		return event, true
	}
	if event.Object = slim(pod); isAnnotated(pod) {
		return event, true
	}
	isNew := event.Type == watch.Added
	event.Type = watch.Deleted
	return event, !isNew
}

func podsIn(informer cache.SharedIndexInformer, namespace string) (pods []*corev1.Pod) {
	objects, _ := informer.GetIndexer().ByIndex(cache.NamespaceIndex, namespace) // the index exists
	for _, object := range objects {
		if pod, ok := object.(*corev1.Pod); ok {
			pods = append(pods, pod)
		}
	}
	return pods
}

// slim returns what this package reads of a pod.
func slim(pod *corev1.Pod) *corev1.Pod {
	kept := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, ResourceVersion: pod.ResourceVersion,
			CreationTimestamp: pod.CreationTimestamp, DeletionTimestamp: pod.DeletionTimestamp,
		},
		Spec: corev1.PodSpec{
			NodeName: pod.Spec.NodeName, ActiveDeadlineSeconds: pod.Spec.ActiveDeadlineSeconds,
			TerminationGracePeriodSeconds: pod.Spec.TerminationGracePeriodSeconds,
		},
		Status: corev1.PodStatus{Phase: pod.Status.Phase},
	}
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		kept.OwnerReferences = []metav1.OwnerReference{*owner}
	}
	if index, ok := pod.Annotations[batchv1.JobCompletionIndexAnnotation]; ok {
		kept.Annotations = map[string]string{batchv1.JobCompletionIndexAnnotation: index}
	}
	if slices.Contains(pod.Finalizers, batchv1.JobTrackingFinalizer) {
		kept.Finalizers = []string{batchv1.JobTrackingFinalizer}
	}
	for _, entry := range pod.ManagedFields {
		if entry.Manager == api.GangSignalManager && entry.Subresource == "status" {
			kept.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: entry.Manager, Subresource: entry.Subresource, Time: entry.Time}}
		}
	}
	for _, condition := range pod.Status.Conditions {
		if strings.HasPrefix(string(condition.Type), "gpuwitness.io/") {
			kept.Status.Conditions = append(kept.Status.Conditions, condition)
		}
	}
	for _, status := range pod.Status.ContainerStatuses {
		status = corev1.ContainerStatus{RestartCount: status.RestartCount, State: corev1.ContainerState{Running: status.State.Running}}
		if status.RestartCount > 0 {
			kept.Status.ContainerStatuses = append(kept.Status.ContainerStatuses, status)
		}
	}
	return kept
}

func conditionOf(pod *corev1.Pod, kind corev1.PodConditionType) (corev1.PodCondition, bool) {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == kind && condition.Status == corev1.ConditionTrue {
			return condition, true
		}
	}
	return corev1.PodCondition{}, false
}

func has(pod *corev1.Pod, kind corev1.PodConditionType) bool {
	_, ok := conditionOf(pod, kind)
	return ok
}

// ownerOf returns the zero reference for an object that has no controller.
func ownerOf(object metav1.Object) metav1.OwnerReference {
	if owner := metav1.GetControllerOfNoCopy(object); owner != nil {
		return *owner
	}
	return metav1.OwnerReference{}
}

func isFinished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodFailed || pod.Status.Phase == corev1.PodSucceeded
}
