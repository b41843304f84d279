package watch

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// SignalGang asks the controller to end the other pods of this very pod's job.
func (w *Watcher) SignalGang(ctx context.Context, pod Pod, cause api.GangCause, message string) error {
	const timeout = 3 * time.Second // the fault's age in the message is wrong by as long as this takes
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	signal := corev1.PodCondition{
		Type: api.PodGangFault, Status: corev1.ConditionTrue, Reason: string(cause), Message: message, LastTransitionTime: metav1.Now(),
	}
	conditions := []corev1.PodCondition{signal}
	if cause != api.GangHardware {
		culprit := signal
		culprit.Type = api.PodGangCulprit
		conditions = append(conditions, culprit)
	}
	return w.SetPodConditions(ctx, pod, api.GangSignalManager, conditions...)
}
