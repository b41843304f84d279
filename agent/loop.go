package agent

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// queueLength bounds what waits for the loop, and so what one turn takes in. A
// full queue makes the sources wait; nothing is dropped.
const queueLength = 1024

// A loop owns the node's state. Everything else sees only its snapshots.
type loop struct {
	tracker *health.Tracker
	changes *changeLog

	queue     chan model.Observation
	pings     chan struct{}
	published chan struct{}
	snapshot  atomic.Pointer[health.Snapshot]
}

func newLoop(config health.Config, statuses []model.SourceStatus, log *slog.Logger) *loop {
	now := clock.Now()
	l := &loop{
		tracker:   health.NewTracker(config, now),
		changes:   newChangeLog(log),
		queue:     make(chan model.Observation, queueLength),
		pings:     make(chan struct{}),
		published: make(chan struct{}, 1),
	}
	for _, status := range statuses {
		l.tracker.Observe(now, status)
	}
	l.publish()
	return l
}

// Snapshot returns the latest snapshot.
func (l *loop) Snapshot() *health.Snapshot { return l.snapshot.Load() }

// Responds reports whether the loop turns before ctx ends.
func (l *loop) Responds(ctx context.Context) bool {
	select {
	case l.pings <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (l *loop) enqueue(ctx context.Context, observation model.Observation) {
	select {
	case l.queue <- observation:
	case <-ctx.Done():
	}
}

func (l *loop) run(ctx context.Context) {
	for {
		var due <-chan time.Time
		if at, ok := l.tracker.NextDue(); ok {
			due = time.After(at - clock.Uptime())
		}
		select {
		case <-ctx.Done():
			return
		case <-l.pings:
			continue
		case <-due:
		case first := <-l.queue:
			l.drain(first)
		}
		l.publish()
	}
}

// drain takes in all that is waiting, so that a storm costs one snapshot for
// many lines.
func (l *loop) drain(first model.Observation) {
	waiting := len(l.queue)
	now := clock.Now() // later than all of them
	l.tracker.Observe(now, first)
	for range waiting {
		l.tracker.Observe(now, <-l.queue)
	}
}

func (l *loop) publish() {
	snapshot := l.tracker.Snapshot(clock.Now())
	l.snapshot.Store(snapshot)
	select {
	case l.published <- struct{}{}:
	default: // the reader has yet to see the last one, and will find this instead
	}
	l.changes.record(&snapshot.Snapshot)
}
