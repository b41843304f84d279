package remedy

import (
	"errors"
	"fmt"
	"time"

	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/api"
)

const (
	// refusalLag is how long a refusal must stand before it is told. Just after a failure,
	// the controller's taint or the plugin's withholding is about to end it.
	refusalLag = 5 * time.Second
	// renewPeriod keeps the Event of a lasting refusal from expiring.
	renewPeriod = 30 * time.Minute
)

type refusalKey struct{ uid, why string }

type standingRefusal struct{ since, recordedAt time.Time }

func (c *Controller) recordRefusals(refusals []refusal) {
	standing, now := map[refusalKey]standingRefusal{}, time.Now()
	for _, r := range refusals {
		key := refusalKey{r.pod.UID, r.why}
		s := c.refusals[key]
		s.since = kube.Sooner(s.since, now)
		if now.Sub(s.since) >= refusalLag && now.Sub(s.recordedAt) > renewPeriod {
			c.record(s.recordedAt.IsZero(), events.Event{
				Subject: r.pod.UID + r.why, Pod: r.pod, Reason: api.ReasonRemedyRefused,
				Message: fmt.Sprintf("Did not evict pod %s. %s", r.pod, r.why),
			})
			s.recordedAt = now
		}
		standing[key] = s
	}
	c.refusals = standing
}

func (c *Controller) recordDone(s step) {
	event := events.Event{Subject: fmt.Sprint(s.key(), time.Now().UnixNano()), Pod: s.pod}
	switch s.verb {
	case release, recount:
		return
	case taint:
		event.Reason = api.ReasonTainted
		event.Message = fmt.Sprintf("Tainted node %s with %s:NoSchedule, until it has %s. %s", c.agent.Node, c.taint().Key, c.trouble.absence, s.why)
	case untaint:
		event.Reason = api.ReasonUntainted
		event.Message = fmt.Sprintf("Lifted the taint %s from node %s, which has %s now.", c.taint().Key, c.agent.Node, c.trouble.absence)
	case evict, replace:
		event.Reason = api.ReasonEvicted
		event.Message = fmt.Sprintf("Evicted pod %s from node %s. %s", s.pod, c.agent.Node, s.why)
	}
	if c.config.DryRun {
		event.Reason, event.Message = api.ReasonRemedyDryRun, fmt.Sprintf("Would %s. %s", c.describe(s), s.why)
	}
	c.record(true, event)
}

func (c *Controller) recordFailed(s step, err error, isFirst bool) {
	why := err.Error()
	if cause, ok := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause); ok {
		why = "a PodDisruptionBudget forbids it (" + cause.Message + ")"
	}
	subject := s.key()
	if errors.Is(err, errNoTurn) {
		subject += "turn" // or it would take the place of a disruption budget's refusal
	}
	c.record(isFirst, events.Event{
		Subject: subject, Pod: s.pod, Reason: api.ReasonRemedyRefused,
		Message: fmt.Sprintf("Did not %s: %s. The agent keeps trying.", c.describe(s), why),
	})
}

func (c *Controller) describe(s step) string {
	switch s.verb {
	case taint:
		return "taint node " + c.agent.Node
	case untaint:
		return "lift the taint from node " + c.agent.Node
	case release:
		return "check that node " + c.agent.Node + " holds no slot of the budget"
	case recount:
		return "note in the budget whether node " + c.agent.Node + " awaits a new GPU"
	default:
		return "evict pod " + s.pod.String()
	}
}

func (c *Controller) record(isFirst bool, event events.Event) {
	event.Subject += c.trouble.name + c.began.String() // counts start again, so the Events must too
	if c.config.DryRun {
		event.Message = "Dry run: " + event.Message
	}
	if isFirst {
		c.agent.Log.Warn("remedy", "reason", event.Reason, "detail", event.Message)
	}
	c.agent.Record(event)
}
