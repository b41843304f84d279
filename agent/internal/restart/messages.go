package restart

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func stopOf(r run, now model.Uptime) stop {
	s := stop{
		RunID: r.id(), Namespace: r.pod.Namespace, Pod: r.pod.Name, UID: r.pod.UID, Container: r.container.Name,
		At: now, IsCounted: !r.byProbe && !r.isDrill(), Reason: api.ReasonRestarted,
	}
	name := r.ref()
	switch {
	case r.byProbe:
		s.Reason = api.ReasonJobPodFailed
		s.Message = fmt.Sprintf("Container %s fails its probe. Giving the pod a deadline that has passed, so that %s cannot count it as a success.",
			name, r.pod.Owner)
	case endsJob(r.pod, r.container):
		s.Message = fmt.Sprintf("Stopping container %s, as on-fault asks. The pod gets a deadline that has passed, so that %s cannot count it as a success.",
			name, r.pod.Owner)
	case r.container.Restarts == corev1.RestartPolicyNever:
		s.Message = fmt.Sprintf("Stopping container %s, as on-fault asks. Its restartPolicy is Never, so it will not start again.", name)
	case r.container.Restarts == corev1.RestartPolicyOnFailure:
		s.Message = fmt.Sprintf("Stopping container %s, as on-fault asks. It starts again unless it exits 0.", name)
	default:
		s.Message = fmt.Sprintf("Restarting container %s, as on-fault asks.", name)
	}
	s.Message += " " + r.whyStopped()
	if _, hasFields := model.ParseHitFields(r.reason); hasFields {
		s.Message += " container=" + r.container.Name // they end the reason, and an Event is about the whole pod
	}
	return s
}

// whyStopped is the verdict's reason without the advice to restart, which is being followed.
func (r run) whyStopped() string {
	return strings.Replace(r.reason, model.RestartApplication.Advice()+" ", "", 1)
}

func (s stop) event() events.Event {
	return events.Event{Subject: s.RunID, Pod: watch.Pod{Namespace: s.Namespace, Name: s.Pod, UID: s.UID}, Reason: s.Reason, Message: s.Message}
}

// rehearse tells, once, of a run that would be stopped.
func (c *Controller) rehearse(r run) {
	if c.rehearsed[r.id()] || r.reason == "" {
		return
	}
	c.rehearsed[r.id()] = true
	message := fmt.Sprintf("Dry run: Would restart container %s, as on-fault asks. %s", r.ref(), r.reason)
	c.agent.Log.Warn("restart", "reason", api.ReasonRemedyDryRun, "detail", message)
	c.agent.Record(events.Event{Subject: r.id(), Pod: r.pod, Reason: api.ReasonRemedyDryRun, Message: message})
}
