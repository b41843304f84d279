package remedy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	stepTimeout  = 20 * time.Second
	stepPause    = 200 * time.Millisecond
	longestRetry = time.Minute
	// quietRaces is how many conflicts in a row pass without an Event.
	quietRaces = 3
	// quietTurns is the same for an eviction that waits its turn. They take about half a minute.
	quietTurns = 5
)

// A Cluster is the API server, as far as remedies use it.
type Cluster interface {
	budget.Cluster
	Node() *corev1.Node
	Pods() map[string]watch.Pod
	AnyNode(ctx context.Context, willDo func(*corev1.Node) bool) (bool, error)
	SetTaints(ctx context.Context, node *corev1.Node, taints []corev1.Taint) error
	Evict(ctx context.Context, pod watch.Pod, isDryRun bool) error
	Expire(ctx context.Context, pod watch.Pod) error
}

// Agent is what a Controller needs of the rest of the agent.
type Agent struct {
	Node string
	// Latest returns the latest snapshot, and its verdicts.
	Latest func() (*model.Snapshot, func(model.Query) model.Verdict)
	Record func(events.Event)
	Report func(model.Observation)
	Log    *slog.Logger
}

// A Controller carries out one node's remedies for one trouble. What must outlive it is in
// the cluster: the taint, and the slot.
type Controller struct {
	config  Config
	trouble *trouble
	cluster Cluster
	agent   Agent
	budget  *budget.Budget
	began   time.Time

	mayHoldSlot           bool
	slotAwaitsReplacement bool
	budgetRetry           kube.Retry
	whyFull               string // while the budget was full when last asked
	reportedFull          model.Optional[string]
	retries               map[string]*kube.Retry // by step
	nextStep              time.Time

	repairAt      time.Time
	taintedAt     time.Time
	withheldAt    map[string]time.Time // by GPU
	replacedAt    map[string]time.Time // by owner
	evicted       map[string]bool      // by UID, until the watch agrees
	expiringSince map[string]time.Time // by UID
	refusals      map[refusalKey]standingRefusal
	// dryRunTaint is, in a dry run, whether the node would have the taint by now.
	dryRunTaint model.Optional[bool]
}

// NewControllers returns a Controller for each trouble that has a remedy on.
func NewControllers(config Config, cluster Cluster, agent Agent) (controllers []*Controller) {
	if config.Taint || config.Evict {
		controllers = append(controllers, newController(config, failedGPU, cluster, agent))
	}
	if config.TaintDegraded {
		config.Taint, config.Evict = true, false // its pods still make progress
		controllers = append(controllers, newController(config, degradedHardware, cluster, agent))
	}
	return controllers
}

func newController(config Config, trouble *trouble, cluster Cluster, agent Agent) *Controller {
	return &Controller{
		config: config, trouble: trouble, cluster: cluster, agent: agent, began: time.Now(),
		budget:      &budget.Budget{Cluster: cluster, Pool: trouble.pool, Size: config.Budget},
		mayHoldSlot: !config.DryRun, // an earlier agent may have left one
		retries:     map[string]*kube.Retry{}, replacedAt: map[string]time.Time{}, evicted: map[string]bool{},
		expiringSince: map[string]time.Time{},
	}
}

// Step takes the first step that is due, and returns when to look again.
func (c *Controller) Step(ctx context.Context) time.Time {
	node, f := c.observe()
	if node == nil {
		return time.Time{}
	}
	p := decide(c.config, f)
	c.recordRefusals(p.refusals)
	c.reportFullBudget(f)
	if !f.noBudget { // or else steps are missing that will be back
		maps.DeleteFunc(c.retries, func(key string, _ *kube.Retry) bool { return !p.has(key) })
	}
	i := slices.IndexFunc(p.steps, func(s step) bool { return c.retries[s.key()] == nil || c.retries[s.key()].IsDue() })
	switch {
	case i >= 0:
		if !time.Now().Before(c.nextStep) {
			c.attempt(ctx, p.steps[i], f)
			c.nextStep = time.Now().Add(stepPause)
		}
		return c.nextStep
	case len(p.steps)+len(p.refusals)+len(f.snapshot.FailedGPUs()) > 0, f.noBudget:
		// Time alone may change the plan, and looking costs no request. The jitter parts agents that keep meeting.
		return time.Now().Add(wait.Jitter(time.Second/2, 1))
	default:
		return time.Time{}
	}
}

func (p plan) has(key string) bool {
	return slices.ContainsFunc(p.steps, func(s step) bool { return s.key() == key })
}

// observe gathers the facts, and notes since when each has held.
func (c *Controller) observe() (*corev1.Node, facts) {
	f := facts{
		trouble: c.trouble, mayHoldSlot: c.mayHoldSlot, slotAwaitsReplacement: c.slotAwaitsReplacement, noBudget: !c.budgetRetry.IsDue(),
		withheldFor: map[string]time.Duration{}, replacedAgo: map[string]time.Duration{},
	}
	f.snapshot, f.judge = c.agent.Latest()
	now, node := time.Now(), c.cluster.Node()

	f.pods = c.cluster.Pods()
	maps.DeleteFunc(c.evicted, func(uid string, _ bool) bool { return f.pods[uid].UID == "" })
	maps.DeleteFunc(f.pods, func(uid string, _ watch.Pod) bool { return c.evicted[uid] })
	maps.DeleteFunc(c.expiringSince, func(uid string, _ time.Time) bool { return f.pods[uid].UID == "" })

	isTainted := node != nil && slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.MatchTaint(new(c.taint())) })
	if c.dryRunTaint.Known {
		isTainted = c.dryRunTaint.Value
	} else {
		f.hasOtherKey = !isTainted && node != nil && slices.ContainsFunc(node.Spec.Taints, c.trouble.pool.IsTaint)
	}
	if isTainted {
		c.taintedAt = kube.Sooner(c.taintedAt, now)
		f.taintedFor = model.Some(now.Sub(c.taintedAt))
	} else {
		c.taintedAt = time.Time{}
	}

	if node != nil && c.trouble == failedGPU {
		f.repair = v1alpha1.Step(node.Labels[v1alpha1.KeyRepair])
	}
	if c.repairAt = kube.Sooner(c.repairAt, now); f.repair == "" {
		c.repairAt = now
	}
	f.repairFor = now.Sub(c.repairAt)

	withheldAt := map[string]time.Time{}
	for _, gpu := range f.snapshot.FailedGPUs() {
		if id := gpu.Name().ID(); isWithheld(f.snapshot, gpu) {
			withheldAt[id] = kube.Sooner(c.withheldAt[id], now)
			f.withheldFor[id] = now.Sub(withheldAt[id])
		}
	}
	c.withheldAt = withheldAt

	maps.DeleteFunc(c.replacedAt, func(_ string, at time.Time) bool { return now.Sub(at) > ownerPeriod })
	for owner, at := range c.replacedAt {
		f.replacedAgo[owner] = now.Sub(at)
	}
	return node, f
}

func (c *Controller) taint() corev1.Taint { return c.trouble.pool.Taint(c.config.StatusTaint) }

// reportFullBudget keeps a problem on the node for as long as a step waits for a slot.
func (c *Controller) reportFullBudget(f facts) {
	f.noBudget = false
	if c.whyFull != "" && !slices.ContainsFunc(decide(c.config, f).steps, step.needsSlot) {
		c.whyFull = ""
	}
	if c.reportedFull == model.Some(c.whyFull) {
		return
	}
	c.reportedFull = model.Some(c.whyFull)
	problem := model.Problem{
		Check: c.trouble.full, Subject: model.Subject{Kind: model.SubjectNode, ID: c.agent.Node},
		Message: fmt.Sprintf("Node %s has %s and gets no remedy, since %s.", c.agent.Node, c.trouble.name, c.whyFull),
	}
	c.agent.Report(model.Results{At: clock.Uptime(), Results: []model.Result{{Problem: problem, Failing: c.whyFull != ""}}})
}

func (c *Controller) attempt(ctx context.Context, s step, f facts) {
	limited, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	err := c.perform(limited, s, f)
	isBudget := errors.As(err, &budget.Error{}) && s.needsSlot()
	if errors.Is(err, budget.ErrFull) {
		c.whyFull = err.Error()
	} else if !isBudget && s.needsSlot() {
		c.budgetRetry, c.whyFull = kube.Retry{}, ""
	}
	if err == nil || errors.Is(err, errNotNeeded) || ctx.Err() != nil {
		delete(c.retries, s.key())
		if err == nil {
			c.recordDone(s)
		}
		return
	}
	retry := &c.budgetRetry
	if !isBudget {
		if c.retries[s.key()] == nil {
			c.retries[s.key()] = &kube.Retry{}
		}
		retry = c.retries[s.key()]
	}
	retry.Failed(err, longestRetry)
	if quiet := quietFailures(err); retry.Failures > quiet {
		c.recordFailed(s, err, retry.Failures == quiet+1)
	}
}

// quietFailures returns how often in a row a step may fail so without an Event.
func quietFailures(err error) int {
	switch {
	case errors.Is(err, budget.ErrUnsettled):
		return math.MaxInt // it becomes another error, or none
	case errors.Is(err, errNoTurn):
		return quietTurns
	case budget.IsRace(err):
		return quietRaces
	default:
		return 0
	}
}
