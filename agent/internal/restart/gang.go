package restart

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/conditions"
	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// gangWait is how long a rank is left running for the controller to mark its peers,
	// which may die as soon as it does. The controller then gives it its deadline.
	gangWait = 5 * time.Second
	gangPoll = 20 * time.Millisecond
	// rankMemory outlasts the wait for blame, so that a run which died of its fault is not missed.
	rankMemory = time.Minute
)

// A rank is a run in a gang.
type rank struct {
	user
	started model.Uptime
	// ended is when it was first seen to be over, or its pod to be on the way out.
	ended       model.Uptime
	isSignalled bool
}

// ranks holds the node's ranks by run, and the goroutines that signal for them.
type ranks struct {
	senders sync.WaitGroup
	mu      sync.Mutex
	byRun   map[string]*rank
}

// isRank leaves out a Job's sidecar. Whether the owner really has a gang is for the controller to find out.
func (u user) isRank() bool {
	hasGang := endsJob(u.pod, u.container) || u.pod.Owner.Kind == "PyTorchJob" || u.pod.Owner.Kind == "StatefulSet"
	return hasGang && u.pod.Policy.OnFault == api.OnFaultRestartGang && u.container.RunID != ""
}

// followRanks notes the ranks that run, and signals for those that a fault has ended before the agent could.
func (c *Controller) followRanks(ctx context.Context, v view, users []user) {
	c.ranks.mu.Lock()
	defer c.ranks.mu.Unlock()
	for _, u := range users {
		if id := u.container.RunID; u.isRank() && c.ranks.byRun[id] == nil {
			c.ranks.byRun[id] = &rank{user: u, started: c.oldestProcess(u, v.pods.seen(u.pod.UID, id))}
		}
	}
	for id, r := range c.ranks.byRun {
		pod, isListed := v.pods.listed[r.pod.UID]
		if r.ended == 0 && (pod.IsEnding || v.pods.seen(r.pod.UID, id) == 0) {
			r.ended = v.now
		}
		if r.pod = pod; !isListed {
			delete(c.ranks.byRun, id)
		} else if r.ended != 0 && !r.isSignalled && r.isRank() && !c.config.DryRun {
			query := v.ownQuery(r.user)
			query.Age = model.Some(v.now - r.started)
			if hit, isHit := v.snapshot.HitOf(query, v.now); isHit && hit.After < r.ended {
				c.signal(ctx, r, model.Some(hit))
			}
		}
	}
	maps.DeleteFunc(c.ranks.byRun, func(_ string, r *rank) bool { return r.ended != 0 && v.now-r.ended > rankMemory })
}

// yieldToGang signals for a run that is about to be stopped, and reports whether its pod then has its deadline.
func (c *Controller) yieldToGang(ctx context.Context, r run) (isExpired bool) {
	c.ranks.mu.Lock()
	known := c.ranks.byRun[r.id()]
	isDue := known != nil && !known.isSignalled && r.isRank() && !r.byProbe && r.reason != ""
	if isDue {
		c.signal(ctx, known, r.hit)
	}
	c.ranks.mu.Unlock()

	// A LeaderWorkerSet waits for the container's restart, and none of its failures count.
	waits := isDue && r.pod.Owner.Kind != "StatefulSet"
	for until := clock.Uptime() + gangWait; ; {
		pod := c.pods.Load().listed[r.pod.UID]
		if pod.IsExpired || !waits || clock.Uptime() >= until || sleep(ctx, gangPoll) != nil {
			return pod.IsExpired
		}
	}
}

// signal takes no hit for a drill. The caller holds the lock.
func (c *Controller) signal(ctx context.Context, r *rank, found model.Optional[health.Hit]) {
	r.isSignalled = true
	pod, hit := r.pod, found.Value
	hit.Container = r.container.Name
	cause, message := api.GangApplication, fmt.Sprintf("%s ended container %s. %s", hit.Signal, hit.Container, hit.HitFields)
	switch {
	case !found.Known:
		cause, message, hit.After = api.GangDrill, fmt.Sprintf("A drill ended container %s.", hit.Container), clock.Uptime()
	case hit.Role != model.Victim:
	case conditions.IsRepeat(&c.agent.Snapshot().Snapshot, c.cluster.Pods(), pod):
		cause = api.GangRepeated
	default:
		cause = api.GangHardware
	}
	if (pod.IsExpired || pod.IsPeer) && cause != api.GangHardware {
		return // a rank often faults as it is stopped or loses a peer, and is not to blame for that
	}
	c.ranks.senders.Go(func() {
		for retry := (kube.Retry{}); c.pods.Load().listed[pod.UID].UID != ""; {
			err := c.cluster.SignalGang(ctx, pod, cause, api.WithFaultAge(message, clock.Uptime()-hit.After))
			if err == nil || kube.IsPermanent(err) {
				return
			}
			if kube.IsRefusal(err) {
				c.agent.Record(events.Event{
					Subject: pod.UID + api.PodGangFault, Pod: pod, Reason: api.ReasonRemedyRefused,
					Message: fmt.Sprintf("The other pods of the job of %s will not be restarted, since the agent may not write its condition %s. "+
						"Apply the chart or the manifest of the agent's version. The API server says: %v", pod, api.PodGangFault, err),
				})
				return
			}
			if retry.Failed(err, 2*time.Second); sleep(ctx, time.Until(retry.NotBefore)) != nil {
				return
			}
		}
	})
}
