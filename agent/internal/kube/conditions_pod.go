package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// markTimeout is short, since Events wait for the first attempt.
const markTimeout = 3 * time.Second

// PodConditions marks each pod that lost its work through no fault of its own,
// so that a Job can retry it for free. It is safe for concurrent use.
type PodConditions struct {
	client  *Client
	log     *slog.Logger
	limiter *rate.Limiter

	mu    sync.Mutex
	marks map[string]*mark // by pod UID
}

type mark struct {
	Retry
	isDone bool
}

// NewPodConditions returns a writer of the pods' condition.
func NewPodConditions(client *Client, log *slog.Logger) *PodConditions {
	return &PodConditions{client: client, log: log, limiter: rate.NewLimiter(writesASecond, writeBurst), marks: map[string]*mark{}}
}

// Write marks the victims that are not marked yet, all at once, since it races
// with their end. It returns when to look again.
func (w *PodConditions) Write(ctx context.Context, snapshot *model.Snapshot) (next time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	pods := w.client.Pods()
	maps.DeleteFunc(w.marks, func(uid string, _ *mark) bool { return pods[uid].UID == "" })

	var wg sync.WaitGroup
	var open []*mark
	for uid, message := range victims(snapshot, pods) {
		if w.marks[uid] == nil {
			w.marks[uid] = &mark{}
		}
		m := w.marks[uid]
		switch {
		case m.isDone:
			continue
		case !m.IsDue():
		case !w.limiter.Allow():
			m.NotBefore = time.Now().Add(time.Second / writesASecond)
		default:
			wg.Go(func() { w.attempt(ctx, pods[uid], message, m) })
		}
		open = append(open, m)
	}
	wg.Wait()
	for _, m := range open {
		if !m.isDone {
			next = Sooner(next, m.NotBefore)
		}
	}
	return next
}

// victims says, by UID, what happened to each unmarked pod whose last loss was
// not its own fault.
func victims(snapshot *model.Snapshot, pods map[string]Pod) map[string]string {
	messages := map[string]string{}
	for _, incident := range snapshot.Incidents {
		if incident.Historic || incident.Drill {
			continue
		}
		for _, hit := range incident.Containers {
			if hit.Role != model.Victim {
				continue
			}
			if pod, isHere := pods[hit.UID]; isHere && !pod.IsMarked {
				messages[hit.UID] = fmt.Sprintf("%s on %s hit container %s. %s", hit.Cause.Title(), incident.GPU, hit.Container, hit.Role.Explain(hit.Cause))
			}
		}
		for _, hit := range incident.Containers {
			if hit.Role == model.Culprit {
				delete(messages, hit.UID)
			}
		}
	}
	return messages
}

func (w *PodConditions) attempt(ctx context.Context, pod Pod, message string, m *mark) {
	err := w.client.markPod(ctx, pod, message)
	if m.isDone = err == nil || isHopeless(err) || apierrors.IsConflict(err); m.isDone {
		return // or the pod is gone
	}
	if m.Failures == 0 && ctx.Err() == nil {
		w.log.Warn("cannot write a pod's condition; the agent needs patch on pods/status", "namespace", pod.Namespace, "pod", pod.Name, "error", err)
	}
	m.Failed(err, longestHold)
}

func (c *Client) markPod(ctx context.Context, pod Pod, message string) error {
	ctx, cancel := context.WithTimeout(ctx, markTimeout)
	defer cancel()
	var patch conditionPatch[corev1.PodCondition]
	patch.Metadata.UID = types.UID(pod.UID)
	patch.Status.Conditions = []corev1.PodCondition{{
		Type: api.PodGPUFault, Status: corev1.ConditionTrue, Reason: "GPUFault",
		Message: plain.Cut(message, longestMessage), LastTransitionTime: metav1.Now(),
	}}
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return c.rest.Patch(types.StrategicMergePatchType).Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("status").
		Body(body).MaxRetries(0).Do(ctx).Error()
}
