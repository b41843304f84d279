package events

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// problemEvents gives a Warning to each problem whose check names a reason: on its pod if it is a pod's, and else on the node.
func problemEvents(problems []model.Problem) (events []desiredEvent) {
	for _, problem := range problems {
		if problem.Event == "" || hasNetworkEvents(problem) {
			continue
		}
		event := problemEvent(problem)
		if slices.ContainsFunc(events, func(other desiredEvent) bool { return other.key() == event.key() }) {
			event.subject += problem.Code // two checks with one reason failed at the same moment
		}
		events = append(events, event)
	}
	return events
}

func problemEvent(problem model.Problem) desiredEvent {
	id := problem.Subject.ID
	if problem.Subject.Kind == model.SubjectNode {
		id = "" // every Event's name depends on its node already
	}
	var on corev1.ObjectReference
	if problem.Pod.UID != "" {
		on = podTarget(problem.Pod)
	}
	return desiredEvent{
		subject: fmt.Sprint(id, problem.Since.UnixNano()), on: on, reason: problem.Event, renew: !problem.EventOnce,
		message: plain.Cut(strings.TrimSpace(problem.Headline+" "+problem.Explain()), kube.MaxMessage),
		count:   1, first: problem.Since, last: problem.Since,
	}
}

// gapEvents reports each time that the device plugin came back. It also keeps the Event of
// the problem that has ended, since the API server may have been away for all of it.
func gapEvents(node string, gaps []model.PluginGap) (events []desiredEvent) {
	for _, gap := range gaps {
		if gap.Cause != "" {
			events = append(events, problemEvent(model.Problem{
				Check: model.Check{Event: api.ReasonPluginDown, EventOnce: true}, Since: gap.Began,
				Headline: fmt.Sprintf("The GPU device plugin on node %s is down (%s).", node, gap.Cause), Message: gap.Alarm,
			}))
		}
		events = append(events, pluginBackEvent(node, gap))
	}
	return events
}

func pluginBackEvent(node string, gap model.PluginGap) desiredEvent {
	length := max(gap.Length.Round(time.Second), time.Second).String()
	if gap.AtMost {
		length = "at most " + length
	}
	how := "It healed before it became an alarm."
	switch {
	case gap.Drops > 1:
		how = fmt.Sprintf("It dropped out %d times in that time (%s), and has stayed since.", gap.Drops, gap.Cause)
	case gap.Cause != "":
		how = "The cause was " + gap.Cause + "."
	}
	return desiredEvent{
		subject: fmt.Sprint(gap.Began.UnixNano()), reason: api.ReasonPluginRecovered, count: 1, first: gap.Ended, last: gap.Ended,
		message: fmt.Sprintf("The GPU device plugin on node %s is back after a gap of %s, which began at %s. %s "+
			"A pod that was rejected meanwhile with UnexpectedAdmissionError stays Failed, and must be created again.",
			node, length, gap.Began.UTC().Format(time.RFC3339), how),
	}
}
