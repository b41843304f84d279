// Package events makes the cluster's Events match the latest snapshot: its incidents,
// its problems and the state of each GPU.
package events

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

const (
	// An Event's count is raised at most this often. A new message goes out sooner,
	// since it means a new verdict.
	countPeriod  = time.Minute
	rewordPeriod = time.Second
	// eventTTL is how long the API server keeps an Event by default. A write is
	// remembered for that long after its Event was last desired.
	eventTTL = time.Hour
	// renewPeriod is how often the Event of something that is still true is written again.
	renewPeriod = 5 * time.Minute
	maxBackoff  = 16 * time.Second
)

// A Ledger keeps what was written, for the next start of the agent. It must not block.
type Ledger interface {
	Remember(key string, report record.Report)
	Forget(key string)
}

// A Reporter writes Events. Each has a name that follows from its subject, and an absolute
// count, so writing it again does no harm. client-go's recorders would drop and merge messages.
type Reporter struct {
	node        string
	write       func(ctx context.Context, e desiredEvent, exists bool) error
	ledger      Ledger
	log         *slog.Logger
	limiter     *rate.Limiter
	pausedUntil time.Time // by the limiter, or by the API server's Retry-After
	failing     bool

	events    map[string]*eventState // by key
	incidents map[*model.Incident]incidentState
	recorded  recordedEvents

	written, failed atomic.Uint64
}

// An eventState is how far the writing of one Event has got.
type eventState struct {
	sent      record.Report
	retry     kube.Retry
	desiredAt time.Time
	// expiredBeforeStart says that an earlier agent wrote it, too long ago for it to exist now.
	expiredBeforeStart bool
}

// An incidentState is when an incident's Events were last synced, and when a write is next
// due, if ever. Their messages are not kept: they would take more memory than the incident.
type incidentState struct{ syncedAt, due time.Time }

// NewReporter returns a Reporter that does not repeat the reports already made.
func NewReporter(cluster *watch.Watcher, made map[string]record.Report, ledger Ledger, log *slog.Logger) *Reporter {
	r := &Reporter{
		node: cluster.NodeName, write: eventClient{cluster}.writeEvent, ledger: ledger, log: log,
		limiter:   kube.NewWriteLimiter(),
		events:    map[string]*eventState{},
		incidents: map[*model.Incident]incidentState{},
		recorded:  recordedEvents{added: make(chan struct{}, 1)},
	}
	now := time.Now()
	for key, report := range made {
		age := max(now.Sub(report.At), 0)
		report.At = now.Add(-age) // onto the monotonic clock
		r.events[key] = &eventState{sent: report, desiredAt: now, expiredBeforeStart: age > eventTTL}
	}
	return r
}

// Run reconciles after each change, and whenever something that had to wait is
// due, until ctx ends.
func (r *Reporter) Run(ctx context.Context, snapshot func() *model.Snapshot, changed <-chan struct{}) {
	kube.ReconcileEither(ctx, changed, r.recorded.added, func(ctx context.Context) time.Time { return r.reconcile(ctx, snapshot()) })
}

// Writes returns how many attempts to write an Event have worked, and have not.
func (r *Reporter) Writes() (written, failed uint64) { return r.written.Load(), r.failed.Load() }

// reconcile writes what is due, and returns when to run again. Writes are rate-limited,
// so the node's state and the newest incident go before a GPU's many holders or a backlog.
func (r *Reporter) reconcile(ctx context.Context, snapshot *model.Snapshot) time.Time {
	now := time.Now()
	onNode, onHolders := networkEvents(r.node, snapshot.Episodes, now)
	for _, gpu := range snapshot.GPUs {
		if events := stateEvents(r.node, gpu, snapshot.Problems); len(events) > 0 {
			onNode, onHolders = append(onNode, events[0]), append(onHolders, events[1:]...)
		}
	}
	due := r.sync(ctx, slices.Concat(onNode, problemEvents(snapshot.Problems), gapEvents(r.node, snapshot.Plugin.Gaps)), now)
	for _, incident := range slices.Backward(snapshot.Incidents) {
		if !isSilent(incident) {
			r.incidents[incident] = r.syncIncident(ctx, incident, now)
			break
		}
	}
	due = kube.Sooner(due, r.sync(ctx, append(onHolders, r.recorded.current(now)...), now))

	incidents := make(map[*model.Incident]incidentState, len(snapshot.Incidents))
	for _, incident := range slices.Backward(snapshot.Incidents) {
		incidents[incident] = r.syncIncident(ctx, incident, now)
		due = kube.Sooner(due, incidents[incident].due)
	}
	r.incidents = incidents

	for key, state := range r.events {
		if now.Sub(state.desiredAt) > eventTTL {
			delete(r.events, key)
			r.ledger.Forget(key)
		}
	}
	if !due.IsZero() {
		due = later(due, r.pausedUntil)
	}
	return kube.Sooner(due, now.Add(renewPeriod))
}

// syncIncident syncs an incident's Events if it is new, has a write due, or its writes
// would soon be forgotten. An incident that has changed is a new pointer.
func (r *Reporter) syncIncident(ctx context.Context, incident *model.Incident, now time.Time) incidentState {
	state, isKnown := r.incidents[incident]
	isDue := !state.due.IsZero() && !now.Before(later(state.due, r.pausedUntil))
	if isKnown && !isDue && now.Sub(state.syncedAt) <= eventTTL/2 {
		return state
	}
	return incidentState{syncedAt: now, due: r.sync(ctx, incidentEvents(r.node, incident), now)}
}

// sync writes the Events that are due. It returns when the next of the others is, or zero.
func (r *Reporter) sync(ctx context.Context, events []desiredEvent, now time.Time) (next time.Time) {
	for _, e := range events {
		former := desiredEvent{subject: e.formerSubject, reason: e.reason, on: e.on}
		if e.formerSubject != "" && r.events[former.key()] != nil {
			e.subject = e.formerSubject
		}
		state := r.stateOf(e, now)
		if due, isNeeded := state.nextWrite(e); isNeeded && !now.Before(later(due, r.pausedUntil)) {
			r.send(ctx, e, state)
		}
		if due, isNeeded := state.nextWrite(e); isNeeded {
			next = kube.Sooner(next, later(due, now)) // one never written is due at zero
		}
	}
	return next
}

// stateOf returns an Event's state, and notes that it is still desired.
func (r *Reporter) stateOf(e desiredEvent, now time.Time) *eventState {
	key := e.key()
	state := r.events[key]
	if state == nil {
		state = &eventState{}
		r.events[key] = state
	}
	if state.expiredBeforeStart && e.incident != nil {
		// An upgrade may word an old incident differently, which is no reason to report it again.
		state.sent.Digest = e.contentHash()
	}
	state.desiredAt, state.expiredBeforeStart = now, false
	return state
}

// nextWrite returns the earliest time for a write, and whether one is needed.
func (s *eventState) nextWrite(e desiredEvent) (at time.Time, isNeeded bool) {
	switch {
	case s.sent.Digest != e.contentHash():
		at = s.sent.At.Add(rewordPeriod)
	case e.renew:
		at = s.sent.At.Add(renewPeriod)
	case s.sent.Count < e.count:
		at = s.sent.At.Add(countPeriod)
	default:
		return at, false
	}
	return later(at, s.retry.NotBefore), true
}

func (r *Reporter) send(ctx context.Context, e desiredEvent, state *eventState) {
	if !r.limiter.Allow() {
		r.pausedUntil = time.Now().Add(wait.Jitter(kube.WritePeriod, 1))
		return
	}
	exists := state.sent.Count > 0
	if e.renew && exists {
		e.count, e.last = state.sent.Count+1, time.Now()
	}
	if e.episode != nil {
		e.count = max(e.count, state.sent.Count) // the write at its end keeps the renewals
	}
	err := r.write(ctx, e, exists)
	if err == nil {
		r.written.Add(1)
	} else {
		r.failed.Add(1)
	}
	willRetry := err != nil && !kube.IsPermanent(err)
	if err != nil && !r.failing && ctx.Err() == nil {
		r.log.Warn("cannot write an Event", "reason", e.reason, "kind", e.on.Kind, "name", e.on.Name, "retry", willRetry, "error", err)
	}
	if r.failing = willRetry; willRetry {
		state.retry.Failed(err, maxBackoff)
		if delay, ok := kube.RetryAfter(err); ok {
			r.pausedUntil = time.Now().Add(delay)
		}
		return
	}
	state.sent, state.retry = record.Report{Digest: e.contentHash(), Count: e.count, At: time.Now()}, kube.Retry{}
	r.ledger.Remember(e.key(), state.sent)
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
