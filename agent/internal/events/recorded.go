package events

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// maxRecorded bounds what waits for an API server that takes no Events.
const maxRecorded = 1000

// An Event reports what no snapshot shows, such as something that the agent did or
// would not do. It goes on the node, and on Pod if there is one.
type Event struct {
	// Subject tells it from others of its reason. A repeat raises the count.
	Subject         string
	Pod             watch.Pod
	Reason, Message string
}

// NotExpired warns that a Job's pod is being ended although watch.Expire failed.
func NotExpired(pod watch.Pod, err error) Event {
	cure := "The API server did not answer in time."
	if kube.IsRefusal(err) {
		cure = "The agent needs the right to patch pods, which the chart grants only with confinement."
	}
	return Event{
		Subject: "expiry" + pod.UID, Pod: pod, Reason: api.ReasonRemedyRefused,
		Message: fmt.Sprintf("Could not mark pod %s as failed, so %s counts it as a success if it exits 0. %s (%v)", pod, pod.Owner, cure, err),
	}
}

// Record has an Event written, at the pace of all others. It does not block.
func (r *Reporter) Record(event Event) {
	now := time.Now()
	e := desiredEvent{
		subject: event.Subject, reason: event.Reason, message: plain.Cut(plain.Line(event.Message), kube.MaxMessage),
		count: 1, first: now, last: now,
	}
	r.recorded.add(e)
	if pod := event.Pod; pod.UID != "" {
		e.on = podTarget(model.ContainerRef{Namespace: pod.Namespace, Pod: pod.Name, UID: pod.UID})
		r.recorded.add(e)
	}
	pace.Nudge(r.recorded.added)
}

// recordedEvents holds what was recorded in the last hour, oldest first.
type recordedEvents struct {
	mu     sync.Mutex
	events []desiredEvent
	added  chan struct{}
}

func (r *recordedEvents) add(e desiredEvent) {
	r.mu.Lock()
	defer r.mu.Unlock()
	isSame := func(old desiredEvent) bool {
		return old.subject == e.subject && old.reason == e.reason && old.on == e.on
	}
	if i := slices.IndexFunc(r.events, isSame); i >= 0 {
		e.count, e.first = r.events[i].count+1, r.events[i].first
		r.events = slices.Delete(r.events, i, i+1)
	}
	r.events = append(r.events[max(len(r.events)+1-maxRecorded, 0):], e)
}

func (r *recordedEvents) current(now time.Time) []desiredEvent {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = slices.DeleteFunc(r.events, func(e desiredEvent) bool { return now.Sub(e.last) > eventTTL })
	return slices.Clone(r.events)
}
