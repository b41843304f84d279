package pending

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// A schedulingAttempt is the result of the scheduler's latest attempt to place the pod.
type schedulingAttempt struct {
	message
	text, reason string
	time         time.Time
}

// lastAttempt prefers the pod's condition: the Event expires, and is cut short.
func lastAttempt(pod *corev1.Pod, events []*corev1.Event) schedulingAttempt {
	var attempt schedulingAttempt
	if scheduled := capacity.PodCondition(pod, corev1.PodScheduled); scheduled.Status != corev1.ConditionTrue {
		attempt = schedulingAttempt{text: scheduled.Message, reason: scheduled.Reason, time: scheduled.LastTransitionTime.UTC()}
	}
	event := latest(events, func(event *corev1.Event) bool { return event.Reason == "FailedScheduling" && !isFromKarpenter(event) })
	if event != nil && (attempt.text == "" || attempt.text == event.Message) {
		// The condition's time is that of the first refusal, whatever it says now.
		attempt.text, attempt.time = event.Message, cluster.LastSeen(event)
	}
	attempt.message = parse(attempt.text)
	return attempt
}

func (r schedulingAttempt) evidence() finding.Evidence {
	text, _, _ := strings.Cut(r.text, " preemption: 0/")
	text = strings.TrimSuffix(strings.TrimSuffix(text, " no new claims to deallocate,"), " still not schedulable,")
	text = "The scheduler said: " + quotation(text)
	if r.isCut {
		text += " (The Event was cut short, so clauses are missing.)"
	}
	return finding.Evidence{Time: r.time, Text: text}
}

// count adds up the nodes of the clauses with this cause and resource.
func (m message) count(cause string, resource corev1.ResourceName) int {
	nodes := 0
	for _, clause := range m.clauses {
		if clause.Cause == cause && clause.Resource == string(resource) {
			nodes += clause.Nodes
		}
	}
	return nodes
}

func (m message) mentions(cause string) bool { return m.count(cause, "") > 0 }

// latest returns the last of the Events that matches, or nil.
func latest(events []*corev1.Event, matches func(*corev1.Event) bool) *corev1.Event {
	for _, event := range slices.Backward(events) {
		if matches(event) {
			return event
		}
	}
	return nil
}

func eventEvidence(event *corev1.Event) finding.Evidence {
	return finding.Evidence{Time: cluster.LastSeen(event), Text: event.Reason + ": " + quotation(event.Message)}
}

// quotation fits another program's text on one line of bounded length.
func quotation(text string) string {
	const longest = 1000
	return plain.Cut(strings.Join(strings.Fields(text), " "), longest)
}
