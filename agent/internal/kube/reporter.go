package kube

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

const (
	// An Event's count is raised at most this often. New words go out sooner,
	// since they mean a new verdict.
	countPeriod  = time.Minute
	rewordPeriod = time.Second
	// standingPeriod is how often a standing Event is renewed. The usual TTL is an hour.
	standingPeriod = 5 * time.Minute
	// reportMemory is the longest that a write is remembered once its notice is gone.
	reportMemory = time.Hour

	longestRetry  = 16 * time.Second
	longestHold   = 5 * time.Minute
	writeBurst    = 30
	writesASecond = 5
	// blindGrace lets a restart of the kubelet or of the agent pass in silence.
	blindGrace = 30 * time.Second
	// passPause keeps a flood of snapshots from being worded one by one.
	passPause = 20 * time.Millisecond
)

// A Ledger keeps what was written, for the next start of the agent. It must not block.
type Ledger interface {
	Remember(key string, report record.Report)
	Forget(key string)
}

// A Reporter makes the cluster's Events match the latest snapshot. An Event has
// a name that follows from its subject, and an absolute count, so writing it
// again does no harm. client-go's recorders would drop and merge messages.
type Reporter struct {
	node    string
	write   func(ctx context.Context, n notice, exists bool) error
	ledger  Ledger
	log     *slog.Logger
	limiter *rate.Limiter
	heldTo  time.Time // the API server asked for no writes before this
	failing bool

	looks    map[*model.Incident]look
	progress map[string]*progress
	remarks  remarks

	written, failed atomic.Uint64
}

// A wanted is a notice with its digests.
type wanted struct {
	notice
	key, digest string
}

func want(notices ...notice) []wanted {
	return record.Each(notices, func(n notice) wanted { return wanted{n, n.key(), n.gist()} })
}

// A look is when an incident was last worded, and when it next has a write due, if ever.
type look struct{ at, due time.Time }

type progress struct {
	sent     record.Report
	retry    Retry
	wantedAt time.Time
}

// NewReporter returns a Reporter that does not repeat the reports already made.
func NewReporter(client *Client, made map[string]record.Report, ledger Ledger, log *slog.Logger) *Reporter {
	r := &Reporter{
		node: client.node, write: client.writeEvent, ledger: ledger, log: log,
		limiter:  rate.NewLimiter(writesASecond, writeBurst),
		looks:    map[*model.Incident]look{},
		progress: map[string]*progress{},
		remarks:  remarks{added: make(chan struct{}, 1)},
	}
	now := time.Now()
	for key, report := range made {
		report.At = now.Add(-max(now.Sub(report.At), 0)) // onto the clock that does not step
		r.progress[key] = &progress{sent: report, wantedAt: now}
	}
	return r
}

// Run reconciles after each change, and whenever something that had to wait is
// due, until ctx ends.
func (r *Reporter) Run(ctx context.Context, snapshot func() *model.Snapshot, changed <-chan struct{}) {
	repeat(ctx, changed, r.remarks.added, func(ctx context.Context) time.Time { return r.reconcile(ctx, snapshot()) })
}

// Writes returns how many attempts to write an Event have worked, and have not.
func (r *Reporter) Writes() (written, failed uint64) { return r.written.Load(), r.failed.Load() }

// reconcile writes what is due, and returns when to look again. The order keeps any
// crowd of pods from holding up the news: the newest incident on one pod and the node,
// the node's state, that incident's other pods, and then the rest.
func (r *Reporter) reconcile(ctx context.Context, snapshot *model.Snapshot) (next time.Time) {
	now := time.Now()
	next = now.Add(standingPeriod)
	onNode, onHolders := r.stateOf(snapshot, now)
	if due := snapshot.BlindSince.Add(blindGrace); snapshot.Blindness != "" && now.Before(due) {
		next = Sooner(next, due)
	} else if snapshot.Blindness != "" {
		onNode = append(onNode, blindNotice(snapshot))
	}

	newest := newestTold(snapshot.Incidents)
	isNews := newest != nil && r.needsLook(newest, now)
	var headline, others []notice
	if isNews {
		headline, others = cutHeadline(incidentNotices(r.node, newest))
	}
	headlineDue := r.deliver(ctx, want(headline...), now)
	due := r.deliver(ctx, want(onNode...), now)
	othersDue := r.deliver(ctx, want(others...), now)
	if isNews { // which spares deliverIncidents from wording it again
		r.looks[newest] = look{at: now, due: Sooner(headlineDue, othersDue)}
	}
	due = Sooner(due, r.deliver(ctx, append(want(onHolders...), r.remarks.current(now)...), now))
	due = Sooner(due, r.deliverIncidents(ctx, snapshot.Incidents, now))
	if !due.IsZero() {
		next = Sooner(next, latest(due, r.heldTo))
	}
	for key, p := range r.progress {
		if now.Sub(p.wantedAt) > reportMemory {
			delete(r.progress, key)
			r.ledger.Forget(key)
		}
	}
	return next
}

// newestTold returns the newest incident that has notices, or nil.
func newestTold(incidents []*model.Incident) *model.Incident {
	for _, incident := range slices.Backward(incidents) {
		if !isSilent(incident) {
			return incident
		}
	}
	return nil
}

// cutHeadline puts a pod even before the node: its Event is looked for as it ends.
func cutHeadline(notices []notice) (headline, others []notice) {
	if len(notices) < 2 || notices[0].hit != nil {
		return nil, notices
	}
	return []notice{notices[1], notices[0]}, notices[2:]
}

func (r *Reporter) stateOf(snapshot *model.Snapshot, now time.Time) (onNode, onHolders []notice) {
	for _, gpu := range snapshot.GPUs {
		if notices := stateNotices(r.node, gpu); len(notices) > 0 {
			onNode, onHolders = append(onNode, notices[0]), append(onHolders, notices[1:]...)
		}
	}
	onNode = append(onNode, pluginNotices(r.node, snapshot)...)
	if journal := snapshot.Sources[model.Journal]; journal.Detail != "" {
		onNode = append(onNode, journalNotice(journal, now))
	}
	return onNode, onHolders
}

// deliverIncidents is deliver for incidents, newest first. It keeps none of their words,
// which would take more memory than they do.
func (r *Reporter) deliverIncidents(ctx context.Context, incidents []*model.Incident, now time.Time) (due time.Time) {
	looks := make(map[*model.Incident]look, len(incidents))
	for _, incident := range slices.Backward(incidents) {
		if looks[incident] = r.looks[incident]; r.needsLook(incident, now) {
			looks[incident] = look{at: now, due: r.deliver(ctx, want(incidentNotices(r.node, incident)...), now)}
		}
		due = Sooner(due, looks[incident].due)
	}
	r.looks = looks
	return due
}

// needsLook holds for an incident that is new or changed, that has a write due, or
// whose writes would soon be forgotten.
func (r *Reporter) needsLook(incident *model.Incident, now time.Time) bool {
	last, ok := r.looks[incident]
	return !ok || now.Sub(last.at) > reportMemory/2 || !last.due.IsZero() && !now.Before(latest(last.due, r.heldTo))
}

// deliver writes the notices that are due. It returns when the first of those that
// are left is, or zero.
func (r *Reporter) deliver(ctx context.Context, notices []wanted, now time.Time) (first time.Time) {
	for _, w := range notices {
		p := r.progressOf(w.key, now)
		if due, isNeeded := p.due(w); isNeeded && !now.Before(due) && !now.Before(r.heldTo) {
			r.send(ctx, w, p)
		}
		if due, isNeeded := p.due(w); isNeeded {
			first = Sooner(first, latest(due, now)) // one never written is due at zero
		}
	}
	return first
}

func (r *Reporter) progressOf(key string, now time.Time) *progress {
	if r.progress[key] == nil {
		r.progress[key] = &progress{}
	}
	r.progress[key].wantedAt = now
	return r.progress[key]
}

// due returns the earliest time for a write, and whether one is needed.
func (p *progress) due(w wanted) (at time.Time, isNeeded bool) {
	switch {
	case p.sent.Digest != w.digest:
		at = p.sent.At.Add(rewordPeriod)
	case w.standing:
		at = p.sent.At.Add(standingPeriod)
	case p.sent.Count < w.count:
		at = p.sent.At.Add(countPeriod)
	default:
		return at, false
	}
	return latest(at, p.retry.NotBefore), true
}

func (r *Reporter) send(ctx context.Context, w wanted, p *progress) {
	if !r.limiter.Allow() {
		r.heldTo = time.Now().Add(wait.Jitter(time.Second/writesASecond, 1))
		return
	}
	if w.standing && p.sent.Count > 0 {
		w.count, w.last = p.sent.Count+1, time.Now()
	}
	err := r.write(ctx, w.notice, p.sent.Count > 0)
	if err == nil {
		r.written.Add(1)
	} else {
		r.failed.Add(1)
	}
	if err != nil && !r.failing && ctx.Err() == nil {
		r.log.Warn("cannot write an Event", "reason", w.reason, "kind", w.on.kind, "name", w.on.name, "retry", !isHopeless(err), "error", err)
	}
	if r.failing = err != nil && !isHopeless(err); r.failing {
		p.retry.Failed(err, longestRetry)
		if delay, ok := askedDelay(err); ok {
			r.heldTo = time.Now().Add(delay)
		}
		return
	}
	p.sent, p.retry = record.Report{Digest: w.digest, Count: w.count, At: time.Now()}, Retry{}
	r.ledger.Remember(w.key, p.sent)
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
