package kube

import (
	"context"
	"log/slog"
	"maps"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// An Event's count is raised at most this often. New words go out sooner,
	// since they mean a new verdict.
	countPeriod   = time.Minute
	rewordPeriod  = time.Second
	longestRetry  = 30 * time.Second
	writeBurst    = 30
	writesASecond = 2
	// blindGrace lets a restart of the kubelet or of the agent pass in silence.
	blindGrace = 30 * time.Second
	// passPause keeps a flood of snapshots from being worded one by one.
	passPause = 20 * time.Millisecond
)

// A Reporter makes the cluster's Events match the latest snapshot. An Event has
// a name that follows from its subject, and an absolute count, so writing it
// again does no harm. client-go's recorders would drop and merge messages.
type Reporter struct {
	node    string
	write   func(ctx context.Context, n notice, exists bool) error
	log     *slog.Logger
	limiter *rate.Limiter

	worded   map[*model.Incident][]notice
	progress map[noticeKey]*progress
}

type noticeKey struct {
	subject, reason string
	on              target
}

type progress struct {
	sent      notice
	sentAt    time.Time
	failures  int
	notBefore time.Time
	wanted    bool
}

// NewReporter returns a Reporter for the client's node.
func NewReporter(client *Client, log *slog.Logger) *Reporter {
	return &Reporter{
		node: client.node, write: client.writeEvent, log: log,
		limiter:  rate.NewLimiter(writesASecond, writeBurst),
		progress: map[noticeKey]*progress{},
	}
}

// Run reconciles after each change, and whenever something that had to wait is
// due, until ctx ends.
func (r *Reporter) Run(ctx context.Context, latest func() *model.Snapshot, changed <-chan struct{}) {
	for ctx.Err() == nil {
		var due <-chan time.Time
		if at := r.reconcile(ctx, latest()); !at.IsZero() {
			due = time.After(time.Until(at))
		}
		select {
		case <-ctx.Done():
		case <-time.After(passPause):
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-due:
		}
	}
}

// reconcile writes what is due, and returns when more will be, if ever.
func (r *Reporter) reconcile(ctx context.Context, snapshot *model.Snapshot) (next time.Time) {
	waitUntil := func(at time.Time) {
		if next.IsZero() || at.Before(next) {
			next = at
		}
	}
	notices := r.notices(snapshot)
	if snapshot.Blindness != "" {
		if due := snapshot.BlindSince.Add(blindGrace); time.Now().Before(due) {
			waitUntil(due)
		} else {
			notices = append(notices, blindNotice(snapshot))
		}
	}

	for _, n := range notices {
		p := r.progressOf(n)
		due, isNeeded := p.due(n)
		switch {
		case !isNeeded:
		case time.Now().Before(due):
			waitUntil(due)
		case !r.limiter.Allow():
			waitUntil(time.Now().Add(wait.Jitter(time.Second/writesASecond, 1)))
		case !r.send(ctx, n, p):
			waitUntil(p.notBefore)
		}
	}
	maps.DeleteFunc(r.progress, func(_ noticeKey, p *progress) bool {
		wanted := p.wanted
		p.wanted = false
		return !wanted && time.Since(p.sentAt) > time.Hour
	})
	return next
}

// notices puts the newest incident first, where a backlog cannot hold it up.
func (r *Reporter) notices(snapshot *model.Snapshot) (notices []notice) {
	worded := make(map[*model.Incident][]notice, len(snapshot.Incidents))
	for i := len(snapshot.Incidents) - 1; i >= 0; i-- {
		incident := snapshot.Incidents[i]
		told, ok := r.worded[incident]
		if !ok {
			told = incidentNotices(r.node, incident)
		}
		worded[incident] = told
		notices = append(notices, told...)
	}
	r.worded = worded
	var states []notice
	for _, gpu := range snapshot.GPUs {
		states = append(states, stateNotices(r.node, gpu)...)
	}
	return append(states, notices...)
}

func (r *Reporter) progressOf(n notice) *progress {
	key := noticeKey{n.subject, n.reason, n.on}
	if r.progress[key] == nil {
		r.progress[key] = &progress{}
	}
	r.progress[key].wanted = true
	return r.progress[key]
}

// due returns the earliest time for a write, and whether one is needed.
func (p *progress) due(n notice) (at time.Time, isNeeded bool) {
	switch {
	case p.sent.message != n.message:
		at = p.sentAt.Add(rewordPeriod)
	case p.sent.count != n.count:
		at = p.sentAt.Add(countPeriod)
	default:
		return at, false
	}
	if p.notBefore.After(at) {
		at = p.notBefore
	}
	return at, true
}

// send reports false if the write is to be tried again.
func (r *Reporter) send(ctx context.Context, n notice, p *progress) bool {
	err := r.write(ctx, n, !p.sentAt.IsZero())
	if err != nil && p.failures == 0 && ctx.Err() == nil {
		r.log.Warn("cannot write an Event", "reason", n.reason, "kind", n.on.kind, "name", n.on.name, "retry", !isHopeless(err), "error", err)
	}
	if err != nil && !isHopeless(err) {
		p.notBefore = time.Now().Add(wait.Jitter(min(time.Second<<min(p.failures, 5), longestRetry)/2, 1))
		p.failures++
		return false
	}
	p.sent, p.sentAt, p.failures = n, time.Now(), 0
	return true
}
