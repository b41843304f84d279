package why

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
)

// A container is one of a pod's containers, and its status.
type container struct {
	*corev1.Container
	status corev1.ContainerStatus
	isInit bool // and no sidecar
	// isTrimmed says that a saved pod has its status, but not its spec.
	isTrimmed bool
}

func containersOf(pod *corev1.Pod) (containers []container) {
	add := func(specs []corev1.Container, statuses []corev1.ContainerStatus, isInit bool) {
		first := len(containers)
		for i := range specs {
			containers = append(containers, container{Container: &specs[i], isInit: isInit && !capacity.IsSidecar(&specs[i])})
		}
		for _, status := range statuses {
			if i := slices.IndexFunc(containers[first:], func(c container) bool { return c.Name == status.Name }); i >= 0 {
				containers[first+i].status = status
			} else {
				containers = append(containers, container{&corev1.Container{Name: status.Name, Image: status.Image}, status, isInit, true})
			}
		}
	}
	add(pod.Spec.InitContainers, pod.Status.InitContainerStatuses, true)
	add(pod.Spec.Containers, pod.Status.ContainerStatuses, false)
	return containers
}

// lastEnd returns the latest run that has ended, or nil.
func (c container) lastEnd() *corev1.ContainerStateTerminated {
	return cmp.Or(c.status.State.Terminated, c.status.LastTerminationState.Terminated)
}

func (c container) isRunning() bool { return c.status.State.Running != nil }

func (c container) waiting() corev1.ContainerStateWaiting {
	return ptr.Deref(c.status.State.Waiting, corev1.ContainerStateWaiting{})
}

func (c container) env(name string) (value string, isSet bool) {
	for _, variable := range slices.Backward(c.Env) {
		if variable.Name == name && variable.ValueFrom == nil {
			return variable.Value, true
		}
	}
	return "", false
}
