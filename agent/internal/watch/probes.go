package watch

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// probeWithin returns the time in which a container's exec probe should have run
// three times, or zero. An httpGet that does not arrive fails, which is loud enough.
func probeWithin(pod *corev1.Pod, status corev1.ContainerStatus) (within time.Duration) {
	isPastStartup := status.Started == nil || *status.Started
	if status.State.Running == nil || !isPastStartup || pod.DeletionTimestamp != nil {
		return 0
	}
	for _, containers := range [...][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		i := slices.IndexFunc(containers, func(c corev1.Container) bool { return c.Name == status.Name })
		if i < 0 {
			continue
		}
		for _, probe := range [...]*corev1.Probe{containers[i].LivenessProbe, containers[i].ReadinessProbe} {
			if probe != nil && probe.Exec != nil && api.RunsProbe(probe.Exec.Command) {
				seconds := int64(probe.InitialDelaySeconds) + 3*int64(max(probe.PeriodSeconds, probe.TimeoutSeconds, 1))
				within = max(within, time.Duration(seconds)*time.Second)
			}
		}
	}
	return within
}
