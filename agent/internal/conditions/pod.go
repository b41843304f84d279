package conditions

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// markTimeout is short, since Events wait for the first attempt.
const markTimeout = 3 * time.Second

// A PodWriter marks each pod that lost its work through no fault of its own,
// so that a Job can retry it for free.
type PodWriter struct {
	pods    func() map[string]watch.Pod
	patch   func(ctx context.Context, pod watch.Pod, message string) error
	log     *slog.Logger
	limiter *rate.Limiter

	// Only Run uses these.
	marks     map[string]*mark // by pod UID
	incidents []*model.Incident
	losses    map[string]loss // in those incidents

	flush chan struct{}
	// nextPass is closed at the end of the first pass that has not begun yet.
	nextPass atomic.Pointer[chan struct{}]
}

type mark struct {
	kube.Retry
	isDone bool
}

// NewPodWriter returns a writer of the pods' condition.
func NewPodWriter(cluster *watch.Watcher, log *slog.Logger) *PodWriter {
	w := &PodWriter{
		pods: cluster.Pods, log: log, limiter: kube.NewWriteLimiter(), marks: map[string]*mark{}, flush: make(chan struct{}, 1),
		patch: func(ctx context.Context, pod watch.Pod, message string) error {
			return markPod(ctx, cluster, pod, message)
		},
	}
	w.nextPass.Store(new(make(chan struct{})))
	return w
}

// Run marks the victims of the latest snapshot after each change, until ctx ends.
func (w *PodWriter) Run(ctx context.Context, latest func() *model.Snapshot, changed <-chan struct{}) {
	kube.ReconcileEither(ctx, changed, w.flush, func(ctx context.Context) time.Time {
		done := w.nextPass.Swap(new(make(chan struct{})))
		defer close(*done)
		return w.write(ctx, latest())
	})
}

// Flush waits until Run has been through a snapshot at least as new as the latest one now.
// A Job reads the condition as its pod ends, so Events and evictions let it go first.
func (w *PodWriter) Flush(ctx context.Context) {
	done := w.nextPass.Load()
	pace.Nudge(w.flush)
	select {
	case <-*done:
	case <-ctx.Done():
	}
}

// write marks the victims that are not marked yet, all at once, since they may be
// about to end. It returns when to run again.
func (w *PodWriter) write(ctx context.Context, snapshot *model.Snapshot) (next time.Time) {
	pods := w.pods()
	maps.DeleteFunc(w.marks, func(uid string, _ *mark) bool { return pods[uid].UID == "" })

	var wg sync.WaitGroup
	messages := w.victims(snapshot, pods)
	for uid, message := range messages {
		if w.marks[uid] == nil {
			w.marks[uid] = &mark{}
		}
		m := w.marks[uid]
		switch {
		case m.isDone, !m.IsDue():
		case !w.limiter.Allow():
			m.NotBefore = time.Now().Add(kube.WritePeriod)
		default:
			wg.Go(func() { w.attempt(ctx, pods[uid], message, m) })
		}
	}
	wg.Wait()
	for uid := range messages {
		if m := w.marks[uid]; !m.isDone {
			next = kube.Sooner(next, m.NotBefore)
		}
	}
	return next
}

// A loss is a container's part as a victim.
type loss struct {
	incident *model.Incident
	hit      *model.Involvement
}

// lastLosses returns, by UID, each pod's last loss, unless that was its own fault.
func lastLosses(incidents []*model.Incident) map[string]loss {
	losses := map[string]loss{}
	for _, incident := range incidents {
		if incident.Historic || incident.Drill {
			continue
		}
		for i, hit := range incident.Containers {
			if hit.Role == model.Victim {
				losses[hit.UID] = loss{incident, &incident.Containers[i]}
			}
		}
		for _, hit := range incident.Containers {
			if hit.Role == model.Culprit {
				delete(losses, hit.UID)
			}
		}
	}
	return losses
}

// victims says, by UID, what happened to each unmarked pod whose last loss was
// not its own fault, nor its gang's return to a bad GPU.
func (w *PodWriter) victims(snapshot *model.Snapshot, pods map[string]watch.Pod) map[string]string {
	if !slices.Equal(w.incidents, snapshot.Incidents) { // most snapshots bring only readings
		w.incidents, w.losses = snapshot.Incidents, lastLosses(snapshot.Incidents)
	}
	messages := map[string]string{}
	for uid, last := range w.losses {
		if pod, isHere := pods[uid]; isHere && !pod.IsMarked && !IsRepeat(snapshot, pods, pod) {
			messages[uid] = victimMessage(last.incident, *last.hit)
		}
	}
	return messages
}

// victimMessage is one short line, since the pod's Event explains the fault.
func victimMessage(incident *model.Incident, hit model.Involvement) string {
	fields := " " + model.HitFields{
		Signal: hit.Cause.Signal, Role: hit.Role, Action: incident.Action, GPUUUID: incident.GPU.UUID, Container: hit.Container,
	}.String()
	words := fmt.Sprintf("%s on %s hit container %s.", hit.Cause.Title(), incident.GPU.Short(), hit.Container)
	return plain.Cut(words, kube.MaxMessage-len(fields)) + fields
}

func (w *PodWriter) attempt(ctx context.Context, pod watch.Pod, message string, m *mark) {
	err := w.patch(ctx, pod, message)
	if m.isDone = err == nil || kube.IsPermanent(err) || apierrors.IsConflict(err); m.isDone {
		return // it is marked, or gone
	}
	if m.Failures == 0 && ctx.Err() == nil {
		w.log.Warn("cannot write a pod's condition; the agent needs patch on pods/status", "namespace", pod.Namespace, "pod", pod.Name, "error", err)
	}
	m.Failed(err, kube.MaxBackoff)
}

func markPod(ctx context.Context, cluster *watch.Watcher, pod watch.Pod, message string) error {
	ctx, cancel := context.WithTimeout(ctx, markTimeout)
	defer cancel()
	return cluster.SetPodConditions(ctx, pod, "", corev1.PodCondition{
		Type: api.PodGPUFault, Status: corev1.ConditionTrue, Reason: "GPUFault", Message: message, LastTransitionTime: metav1.Now(),
	})
}
