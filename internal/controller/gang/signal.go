package gang

import (
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// A signal is an agent's word that a fault has ended a run.
type signal struct {
	cause   api.GangCause
	message string
	// Both times are by the API server's clock, which also dates each pod's creation.
	// fault is zero if the signal was not written as an agent writes it.
	written, fault time.Time
}

var causes = []api.GangCause{api.GangHardware, api.GangApplication, api.GangRepeated, api.GangDrill}

// signalOf returns a pod's signal, if it has one with no answer.
func signalOf(pod *corev1.Pod) (s signal, isOpen bool) {
	condition, ok := conditionOf(pod, api.PodGangFault)
	if !ok {
		return s, false
	}
	s = signal{cause: api.GangCause(condition.Reason), message: condition.Message, written: writtenBy(pod, api.GangSignalManager)}
	if age, ok := api.ParseFaultAge(s.message); ok && !s.written.IsZero() && slices.Contains(causes, s.cause) {
		s.fault = s.written.Add(-age)
	}
	// A pod that restarts in place can signal again, so an answer says which signal it is to.
	answer, isAnswered := conditionOf(pod, api.PodGangRestart)
	return s, !isAnswered || !s.written.IsZero() && !answer.LastProbeTime.Time.Equal(s.written)
}

// writtenBy returns when a field manager last changed a pod, or zero.
func writtenBy(pod *corev1.Pod, manager string) time.Time {
	for _, entry := range pod.ManagedFields {
		if entry.Manager == manager && entry.Time != nil {
			return entry.Time.UTC()
		}
	}
	return time.Time{}
}

func isSignalling(pod *corev1.Pod) bool {
	_, isOpen := signalOf(pod)
	return isOpen
}

// reached returns the pods of a gang that were at work with the hit pod, and that one.
// No replacement is among them, and none that has succeeded or been counted.
func (s signal) reached(g gang, hit *corev1.Pod, pods []*corev1.Pod, peersMessage string) (reached []*corev1.Pod) {
	pods = slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !g.has(pod) })
	// API servers' clocks can differ too. No pod replaces one that this fault has ended and is of its time.
	ended := map[string]*corev1.Pod{g.rankOf(hit): hit}
	for _, pod := range pods {
		if mark, _ := conditionOf(pod, api.PodGangPeer); mark.Message == peersMessage && pod.UID != hit.UID {
			ended[g.rankOf(pod)] = pod
		}
	}
	for _, pod := range pods {
		forerunner := ended[g.rankOf(pod)]
		isReplacement := forerunner != nil && forerunner.UID != pod.UID
		isOldEnough := pod.CreationTimestamp.Time.Before(s.fault) || !pod.CreationTimestamp.After(hit.CreationTimestamp.Time)
		hasJoined := pod.Spec.NodeName != "" && isOldEnough && !isReplacement && !s.hasRestarted(pod)
		isUncounted := pod.Status.Phase == corev1.PodFailed && slices.Contains(pod.Finalizers, batchv1.JobTrackingFinalizer)
		if hasJoined && (!isFinished(pod) || isUncounted) {
			reached = append(reached, pod)
		}
	}
	return reached
}

// hasRestarted reports whether a pod has begun anew in place since the fault. Only its node's clock can say.
func (s signal) hasRestarted(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.ContainerStatuses, func(status corev1.ContainerStatus) bool {
		return status.RestartCount > 0 && status.State.Running != nil && status.State.Running.StartedAt.After(s.fault)
	})
}
