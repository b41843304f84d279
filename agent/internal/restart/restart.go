// Package restart ends the runs that a fault has hit, where a pod asks for that with
// on-fault: restart. It also sees to it that a Job's pod which is ended, by the agent
// or by its own probe, counts as failed, and tells the controller of a rank that is.
//
// Everything goes by the runtime's ID of one run, which a successor never shares.
package restart

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Config holds the agent's settings that bear on restarts.
type Config struct {
	// Socket is the runtime's. It is searched for if empty.
	Socket string
	// NoRuntime keeps the agent from any socket.
	NoRuntime bool
	DryRun    bool
	// Evicts says that a remedy serves the pods with on-fault: evict.
	Evicts           bool
	StateDir, BootID string
}

// A Cluster is the API server, as far as restarts use it.
type Cluster interface {
	Pods() map[string]watch.Pod
	HasListedPods() bool
	PodsChanged() <-chan struct{}
	Expire(ctx context.Context, pod watch.Pod) error
	SignalGang(ctx context.Context, pod watch.Pod, cause api.GangCause, message string) error
}

// Agent is what a Controller needs of the rest of the agent.
type Agent struct {
	Node     string
	Snapshot func() *health.Snapshot
	// Save returns when the journal has the latest snapshot, or ctx ends.
	Save func(context.Context) bool
	// MarkVictims returns when the pods' conditions have been written, or tried.
	MarkVictims func(context.Context)
	// RunStarts is podresources.RunStarts for this node.
	RunStarts func(podUID string) map[string]model.Uptime
	Report    func(model.Observation)
	Record    func(events.Event)
	Log       *slog.Logger
}

// A Controller ends the runs of one node, and stands between its probes and their verdicts.
type Controller struct {
	config  Config
	cluster Cluster
	agent   Agent
	runtime *runtime
	ledger  *ledger
	began   model.Uptime
	wake    chan struct{}
	ranks   ranks

	pods atomic.Pointer[podIndex]
	// Only step uses these.
	oldest       map[string]model.Uptime // by run, when its oldest process began
	failingSince map[string]model.Uptime // by run, for a probe that asks about another
	rehearsed    map[string]bool         // by run
	reported     []model.Problem
	hasReported  bool

	mu      sync.Mutex
	endings map[string]*ending // by run
}

// NewController returns a Controller that knows what the last one of this boot did.
func NewController(config Config, cluster Cluster, agent Agent) *Controller {
	c := &Controller{
		config: config, cluster: cluster, agent: agent,
		runtime: newRuntime(config), ledger: openLedger(config.StateDir, config.BootID, agent.Log),
		began: clock.Uptime(), wake: make(chan struct{}, 1), ranks: ranks{byRun: map[string]*rank{}},
		oldest: map[string]model.Uptime{}, rehearsed: map[string]bool{}, endings: map[string]*ending{},
	}
	c.pods.Store(&podIndex{notes: c.ledger.pods()})
	return c
}

// Run acts on each new snapshot, and each change to a pod, until ctx ends.
func (c *Controller) Run(ctx context.Context, snapshots <-chan struct{}) {
	var wg sync.WaitGroup
	defer c.ranks.senders.Wait()
	defer wg.Wait()
	for _, stop := range c.ledger.recent() {
		c.agent.Record(stop.event()) // in case the last agent did not live to write it
	}
	wg.Go(func() { c.ledger.run(ctx) })
	wg.Go(func() { kube.Reconcile(ctx, c.cluster.PodsChanged(), c.indexPods) })
	kube.ReconcileEither(ctx, snapshots, c.wake, func(ctx context.Context) time.Time { return c.step(ctx, &wg) })
}

// step gives each run that is due a goroutine, since one may take its whole grace period.
func (c *Controller) step(ctx context.Context, wg *sync.WaitGroup) time.Time {
	v := c.view()
	users := v.pods.usersIn(v.snapshot)
	c.forgetEnded(v.pods)
	c.followRanks(ctx, v, users)
	byProbe, next := c.dueByProbe(v)
	var limited []run
	// Those by label come first, since the end of a run by label includes all that a probe needs.
	for _, r := range append(c.dueByLabel(v, users), byProbe...) {
		if c.config.DryRun && !r.byProbe {
			c.rehearse(r)
		} else if until, isLimited := c.limitedUntil(r); isLimited {
			limited, next = append(limited, r), kube.Sooner(next, time.Now().Add(until-clock.Uptime()))
		} else if notBefore, isBegun := c.begin(r); isBegun {
			wg.Go(func() { c.finish(ctx, r, c.end(ctx, r)) })
		} else {
			next = kube.Sooner(next, notBefore)
		}
	}
	// A socket that cannot be reached is better found out before a fault.
	if i := slices.IndexFunc(users, user.needsRuntime); i >= 0 {
		next = kube.Sooner(next, c.runtime.checkIfDue(ctx, wg, users[i], c.wake))
	}
	if c.cluster.HasListedPods() {
		c.reportProblems(v.snapshot, c.problems(users, limited))
	}
	return next
}
