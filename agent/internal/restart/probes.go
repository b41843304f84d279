package restart

import (
	"cmp"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Judge answers a probe with the fail-on of its pod. It holds back a failure that
// would come too soon, and never waits. No question makes the agent act.
func (c *Controller) Judge(query model.Query) model.Verdict {
	snapshot, pods, now := c.agent.Snapshot(), c.pods.Load(), clock.Uptime()
	asked := query
	note, isNoted := pods.noteOf(query.Who)
	query.FailOn = cmp.Or(query.FailOn, note.FailOn)
	verdict := snapshot.Judge(query, now)
	// The answer about the whole node is everybody's, so no one pod may hold it back.
	if verdict.Outcome != model.Fail || query.Check != model.Liveness || query.WholeNode {
		return verdict
	}

	var why string
	switch {
	case isNoted:
		why = c.whyHeld(note, asked, now)
	case snapshot.Sources[model.Kubernetes].Starting && now < c.began+watch.ExpiryWait:
		why = "the agent has yet to read what its pod asks for"
	}
	if why == "" {
		return verdict
	}
	return model.Verdict{Outcome: model.Unknown, Reason: "a fault hit this run, but " + why}
}

// whyHeld says why a pod's probe must not fail yet, if this is the question of one.
func (c *Controller) whyHeld(pod podNote, query model.Query, now model.Uptime) (why string) {
	for _, r := range pod.Runs {
		q := r.Liveness
		if q == nil || q.Container != query.Who.Container || q.WholeNode || q.FailOn != query.FailOn {
			continue
		}
		c.update(r.ID, func(e *ending) {
			if r.EndsJob && e.hold == (hold{}) {
				e.hold.until = now + watch.ExpiryWait
			}
			switch {
			case e.phase == stopping:
				why = "the agent is already stopping it" // the kubelet would run its hook again
			case now < e.hold.until:
				why = "its pod is first being marked as failed, so that its Job cannot complete"
			}
		})
	}
	return why
}
