package watch

import (
	"cmp"
	"path"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Container is what it takes to stop one as the kubelet would.
type Container struct {
	Name string
	// RunID is the runtime's ID of its current run, or empty if it is not running.
	RunID string
	// Restarts says when the kubelet starts it again. A sidecar has a policy of its own.
	Restarts corev1.RestartPolicy
	// Liveness is what its liveness probe asks the agent, if it is sure to.
	Liveness model.Optional[wiring.Question]
	// FailOn is that probe's own setting, even if its question is in doubt.
	FailOn model.FailOn
	// Patience is the least time for which that probe must fail before the kubelet acts.
	Patience time.Duration
	// IsProbed is false until its startup probe has passed.
	IsProbed bool
	// PreStop may be nil. A port in it is a number, if the container has one of that name.
	PreStop *corev1.LifecycleHandler
	// MessagePath is where it sees its termination message. It is empty if the pod
	// has a volume there, which is not the agent's to write in.
	MessagePath string
}

func containersOf(pod *corev1.Pod) (containers []Container) {
	statuses := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	for i, spec := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		c := Container{Name: spec.Name, PreStop: preStopOf(&spec), MessagePath: messagePathOf(&spec)}
		c.Restarts = cmp.Or(pod.Spec.RestartPolicy, corev1.RestartPolicyAlways)
		if isInit := i < len(pod.Spec.InitContainers); isInit && c.Restarts == corev1.RestartPolicyAlways {
			c.Restarts = corev1.RestartPolicyOnFailure
		}
		if spec.RestartPolicy != nil {
			c.Restarts = corev1.RestartPolicy(*spec.RestartPolicy)
		}
		if question, ok := wiring.QuestionOf(pod, &spec); ok {
			probe := spec.LivenessProbe
			c.Liveness = model.Some(question)
			c.Patience = time.Duration(min(int64(max(probe.FailureThreshold-1, 0))*int64(probe.PeriodSeconds), mostSeconds)) * time.Second
		}
		c.FailOn = wiring.Of(&spec).FailOn
		for _, status := range statuses {
			if status.Name == spec.Name && status.State.Running != nil {
				c.RunID, c.IsProbed = bareID(status.ContainerID), ptr.Deref(status.Started, true)
			}
		}
		containers = append(containers, c)
	}
	return containers
}

func preStopOf(spec *corev1.Container) *corev1.LifecycleHandler {
	if spec.Lifecycle == nil || spec.Lifecycle.PreStop == nil {
		return nil
	}
	hook := spec.Lifecycle.PreStop.DeepCopy()
	for _, port := range spec.Ports {
		if hook.HTTPGet != nil && hook.HTTPGet.Port == intstr.FromString(port.Name) {
			hook.HTTPGet.Port = intstr.FromInt32(port.ContainerPort)
		}
	}
	return hook
}

func messagePathOf(spec *corev1.Container) string {
	messagePath := cmp.Or(spec.TerminationMessagePath, corev1.TerminationMessagePathDefault)
	isThere := func(mount corev1.VolumeMount) bool {
		return path.Join("/", mount.MountPath) == path.Join("/", messagePath)
	}
	if slices.ContainsFunc(spec.VolumeMounts, isThere) {
		return ""
	}
	return messagePath
}
