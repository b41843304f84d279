package remedy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	stepTimeout  = 20 * time.Second
	stepPause    = 200 * time.Millisecond
	longestRetry = time.Minute
	// quietRaces is how many conflicts in a row pass without an Event.
	quietRaces = 3
	// renewPeriod keeps the Event of a lasting refusal from expiring.
	renewPeriod = 30 * time.Minute
)

// A Cluster is the API server, as far as remedies use it.
type Cluster interface {
	Node() *corev1.Node
	Pods() map[string]watch.Pod
	GetNode(ctx context.Context, name string) (*corev1.Node, error)
	AnyNode(ctx context.Context, willDo func(*corev1.Node) bool) (bool, error)
	SetTaint(ctx context.Context, node *corev1.Node, isWanted bool) error
	Evict(ctx context.Context, pod watch.Pod) error
	Leases(ctx context.Context, label string) ([]coordinationv1.Lease, error)
	PutLease(ctx context.Context, lease coordinationv1.Lease) error
	DeleteLease(ctx context.Context, lease coordinationv1.Lease) error
}

// Agent is what a Controller needs of the rest of the agent.
type Agent struct {
	Node string
	// Latest returns the latest snapshot, and its verdicts.
	Latest func() (*model.Snapshot, func(model.Query) model.Verdict)
	Record func(events.Event)
	Log    *slog.Logger
}

// A Controller carries out the remedies of one node. What must outlive it is in
// the cluster: the taint, and the slot.
type Controller struct {
	config  Config
	cluster Cluster
	agent   Agent
	budget  budget
	began   time.Time

	mayHoldSlot bool
	budgetRetry kube.Retry
	retries     map[string]*kube.Retry // by step
	nextStep    time.Time

	taintedAt  time.Time
	withheldAt map[string]time.Time // by GPU
	replacedAt map[string]time.Time // by owner
	evicted    map[string]bool      // by UID, until the watch agrees
	recordedAt map[refusalKey]time.Time
	// dryRunTaint is, in a dry run, whether the node would have the taint by now.
	dryRunTaint model.Optional[bool]
}

type refusalKey struct{ uid, why string }

// NewController returns a Controller that has done nothing yet.
func NewController(config Config, cluster Cluster, agent Agent) *Controller {
	return &Controller{
		config: config, cluster: cluster, agent: agent, began: time.Now(),
		budget:      budget{cluster: cluster, node: agent.Node, size: config.Budget},
		mayHoldSlot: !config.DryRun, // an earlier agent may have left one
		retries:     map[string]*kube.Retry{}, replacedAt: map[string]time.Time{}, evicted: map[string]bool{},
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
	case len(p.steps)+len(p.refusals)+len(f.snapshot.FailedGPUs()) > 0:
		return time.Now().Add(time.Second) // time alone may change the plan; looking costs no request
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
		mayHoldSlot: c.mayHoldSlot, noBudget: !c.budgetRetry.IsDue(),
		withheldFor: map[string]time.Duration{}, replacedAgo: map[string]time.Duration{},
	}
	f.snapshot, f.judge = c.agent.Latest()
	now, node := time.Now(), c.cluster.Node()

	f.pods = c.cluster.Pods()
	maps.DeleteFunc(c.evicted, func(uid string, _ bool) bool { return f.pods[uid].UID == "" })
	maps.DeleteFunc(f.pods, func(uid string, _ watch.Pod) bool { return c.evicted[uid] })

	isTainted := node != nil && hasTaint(node)
	if c.dryRunTaint.Known {
		isTainted = c.dryRunTaint.Value
	}
	if isTainted {
		c.taintedAt = kube.Sooner(c.taintedAt, now)
		f.taintedFor = model.Some(now.Sub(c.taintedAt))
	} else {
		c.taintedAt = time.Time{}
	}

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

func (c *Controller) attempt(ctx context.Context, s step, f facts) {
	limited, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	err := c.perform(limited, s, f)
	isBudget := errors.As(err, &budgetError{}) && s.verb != release
	if !isBudget && (s.verb == taint || s.verb == evict) {
		c.budgetRetry = kube.Retry{}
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
	if !isRace(err) || retry.Failures > quietRaces {
		c.recordFailed(s, err, retry.Failures)
	}
}

func (c *Controller) recordRefusals(refusals []refusal) {
	recordedAt := map[refusalKey]time.Time{}
	for _, r := range refusals {
		key := refusalKey{r.pod.UID, r.why}
		last, wasRecorded := c.recordedAt[key]
		if recordedAt[key] = last; !wasRecorded || time.Since(last) > renewPeriod {
			recordedAt[key] = time.Now()
			c.record(!wasRecorded, events.Event{
				Subject: r.pod.UID + r.why, Pod: r.pod, Reason: api.ReasonRemedyRefused,
				Message: fmt.Sprintf("Did not evict pod %s. %s", r.pod, r.why),
			})
		}
	}
	c.recordedAt = recordedAt
}

func (c *Controller) recordDone(s step) {
	event := events.Event{Subject: fmt.Sprint(s.key(), time.Now().UnixNano()), Pod: s.pod}
	switch s.verb {
	case release:
		return
	case taint:
		event.Reason = api.ReasonTainted
		event.Message = fmt.Sprintf("Tainted node %s with %s:NoSchedule, until it has no failed GPU. %s", c.agent.Node, api.TaintGPUFailed, s.why)
	case untaint:
		event.Reason = api.ReasonUntainted
		event.Message = fmt.Sprintf("Lifted the taint %s from node %s, which has no failed GPU now.", api.TaintGPUFailed, c.agent.Node)
	case evict, replace:
		event.Reason = api.ReasonEvicted
		event.Message = fmt.Sprintf("Evicted pod %s from node %s. %s", s.pod, c.agent.Node, s.why)
	}
	if c.config.DryRun {
		event.Reason, event.Message = api.ReasonRemedyDryRun, fmt.Sprintf("Would %s. %s", c.describe(s), s.why)
	}
	c.record(true, event)
}

func (c *Controller) recordFailed(s step, err error, failures int) {
	why := err.Error()
	if cause, ok := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause); ok {
		why = "a PodDisruptionBudget forbids it (" + cause.Message + ")"
	}
	c.record(failures == 1, events.Event{
		Subject: s.key(), Pod: s.pod, Reason: api.ReasonRemedyRefused,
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
	default:
		return "evict pod " + s.pod.String()
	}
}

func (c *Controller) record(isFirst bool, event events.Event) {
	event.Subject += c.began.String() // counts start again, so the Events must too
	if c.config.DryRun {
		event.Message = "Dry run: " + event.Message
	}
	if isFirst {
		c.agent.Log.Warn("remedy", "reason", event.Reason, "detail", event.Message)
	}
	c.agent.Record(event)
}
