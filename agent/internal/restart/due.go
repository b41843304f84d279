package restart

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// One container is stopped at most mostStops times in any stopWindow. The kubelet's own
	// back-off would let a policy gone wrong restart it every five minutes for ever.
	mostStops  = 5
	stopWindow = time.Hour

	// patchLead is how long before a probe's threshold its pod is expired, if that must wait.
	patchLead = 2 * time.Second
)

// A run is one whose liveness verdict has failed, and that somebody is going to stop.
type run struct {
	user
	// byProbe says that its own probe will do that, and the agent only expires its pod.
	byProbe bool
	hit     model.Optional[health.Hit] // none for a drill
	reason  string                     // the verdict's; a stop that is only being seen through has none
}

func (r run) isDrill() bool { return r.reason != "" && !r.hit.Known }

func (r run) id() string { return r.container.RunID }

// A view is what one step goes by: each pod's own spec, annotations and namespace,
// and nothing that anybody has asked the agent.
type view struct {
	snapshot *health.Snapshot
	pods     *podIndex
	now      model.Uptime
}

// dueByLabel finds the runs that on-fault has the agent stop.
func (c *Controller) dueByLabel(v view, users []user) (due []run) {
	for _, u := range users {
		if begun, _ := c.ledger.find(u.container.RunID); begun.GraceEnds != 0 {
			due = append(due, run{user: u}) // whatever has changed since
		} else if u.isTouched && u.needsRuntime() {
			if hit, isHit := c.judge(v, u, v.ownQuery(u)); isHit {
				due = append(due, hit)
			}
		}
	}
	return due
}

// dueByProbe finds the runs of Jobs that their probes are about to stop, and says when to look again.
func (c *Controller) dueByProbe(v view) (due []run, next time.Time) {
	failingSince := map[string]model.Uptime{}
	for _, pod := range v.pods.listed {
		for _, container := range pod.Containers {
			isProbed := container.Liveness.Known && container.IsProbed && endsJob(pod, container)
			if !isProbed || pod.IsEnding || pod.Policy.OnFault == "" {
				continue
			}
			u := user{pod: pod, container: container}
			asked := v.probeQuery(u)
			if !container.Liveness.Value.SendsAge && v.snapshot.Judge(asked, v.now).Outcome != model.Fail {
				continue
			}
			hit, isHit := c.judge(v, u, v.ownQuery(u))
			if !isHit && asked.Who.Container != container.Name {
				// Another container's verdict passes again once that one has restarted, which the
				// probe's threshold may outlast.
				if hit, isHit = c.judge(v, u, asked); isHit {
					failingSince[hit.id()] = cmp.Or(c.failingSince[hit.id()], v.now)
					if wait := failingSince[hit.id()] + container.Patience - patchLead - v.now; wait > 0 {
						isHit, next = false, kube.Sooner(next, time.Now().Add(wait))
					}
				}
			}
			if hit.byProbe = true; isHit {
				due = append(due, hit)
			}
		}
	}
	c.failingSince = failingSince
	return due, next
}

// ownQuery asks about a container itself, with the fail-on that a probe of its own would get.
func (v view) ownQuery(u user) model.Query {
	return model.Query{Check: model.Liveness, Who: u.ref(), FailOn: cmp.Or(u.container.FailOn, v.pods.notes[u.pod.UID].FailOn)}
}

// probeQuery is what a container's liveness probe asks, but for its age.
func (v view) probeQuery(u user) model.Query {
	question := u.container.Liveness.Value
	if question.WholeNode {
		return model.Query{Check: model.Liveness, WholeNode: true, FailOn: question.FailOn}
	}
	query := v.ownQuery(u)
	query.Who.Container = question.Container
	return query
}

// judge puts a query with the age of a container's current run.
func (c *Controller) judge(v view, u user, query model.Query) (hit run, isHit bool) {
	verdictFor := func(started model.Uptime) model.Verdict {
		query := query
		query.Age = model.Some(v.now - started)
		return v.snapshot.Judge(query, v.now)
	}
	started := cmp.Or(v.pods.seen(u.pod.UID, u.container.RunID), v.now)
	// Processes are looked at only if the verdict hangs on when exactly the run began.
	if verdictFor(started).Outcome != model.Fail && verdictFor(0).Outcome == model.Fail {
		started = min(started, c.oldestProcess(u, started))
	}
	verdict := verdictFor(started)
	if verdict.Outcome != model.Fail {
		return run{}, false
	}
	query.Age = model.Some(v.now - started)
	fault, isReal := v.snapshot.HitOf(query, v.now)
	return run{user: u, reason: verdict.Reason, hit: model.Optional[health.Hit]{Value: fault, Known: isReal}}, true
}

// oldestProcess returns when a run's first process began, or otherwise if none is to be seen.
func (c *Controller) oldestProcess(u user, otherwise model.Uptime) model.Uptime {
	id := u.container.RunID
	if _, ok := c.oldest[id]; !ok {
		c.oldest[id] = cmp.Or(c.agent.RunStarts(u.pod.NodeUID)[id], otherwise)
	}
	return c.oldest[id]
}

// limitedUntil says whether a run must wait because its container has been stopped too often.
func (c *Controller) limitedUntil(r run) (until model.Uptime, isLimited bool) {
	if _, isBegun := c.ledger.find(r.id()); isBegun || r.byProbe || r.isDrill() {
		return 0, false
	}
	counted := slices.DeleteFunc(c.ledger.recent(), func(s stop) bool {
		return !s.IsCounted || s.UID != r.pod.UID || s.Container != r.container.Name
	})
	if len(counted) < mostStops {
		return 0, false
	}
	return counted[len(counted)-mostStops].At + stopWindow, true
}

func (c *Controller) view() view { return view{c.agent.Snapshot(), c.pods.Load(), clock.Uptime()} }
