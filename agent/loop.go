package agent

import (
	"context"
	"iter"
	"log/slog"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

const (
	// queueLength bounds what waits for the loop, and so what one turn takes in.
	// A full queue makes the sources wait; nothing is dropped.
	queueLength = 64
	// slowDisk is how long Events, and the end of the agent, wait for the journal.
	slowDisk = 5 * time.Second
)

// A loop owns the node's state. Everything else sees only its snapshots.
type loop struct {
	tracker  *health.Tracker
	journal  *journalWriter
	changes  *changeLog
	position func() model.LogPosition
	pace     *pace.Pace

	queue    chan model.Observation
	requests chan request
	saves    chan chan struct{} // each is closed when the journal has what came before it

	// Probes get each snapshot at once. Events get it when the journal has it, so
	// that no crash can leave an Event whose incident is then opened a second time.
	current, saved feed
	saving         *health.Snapshot // is being written, since saveBegan
	saveBegan      model.Uptime
	// Those who wait for the save that is under way, and for the next.
	awaitThis, awaitNext []chan struct{}
}

// A request is an observation, or none, whose sender waits for its effect.
type request struct {
	observation model.Observation
	done        chan struct{}
}

func newLoop(tracker *health.Tracker, journal *journalWriter, s sources, log *slog.Logger) *loop {
	l := &loop{
		tracker: tracker, journal: journal, position: s.kernelLog.Position, pace: s.pace,
		changes: &changeLog{log: log, states: map[model.PCI]model.State{}},
		queue:   make(chan model.Observation, queueLength), requests: make(chan request), saves: make(chan chan struct{}),
	}
	l.saved.Store(&health.Snapshot{})
	for _, status := range append(s.initialStatuses(), journal.status()) {
		tracker.Observe(clock.Now(), status)
	}
	l.publish()
	return l
}

// Snapshot returns the latest snapshot.
func (l *loop) Snapshot() *health.Snapshot { return l.current.Load() }

// Archived returns the journal's incidents, if memory is too full to hold them all.
func (l *loop) Archived() iter.Seq[*model.Incident] {
	if len(l.Snapshot().Incidents) < maxIncidents {
		return nil
	}
	return l.journal.incidents
}

// Responds reports whether the loop answers before ctx ends.
func (l *loop) Responds(ctx context.Context) bool { return l.apply(ctx, nil) }

// apply returns once Snapshot shows an observation's effect, and that of all
// queued before it, or false if ctx ends first.
func (l *loop) apply(ctx context.Context, observation model.Observation) bool {
	r := request{observation, make(chan struct{})}
	select {
	case l.requests <- r:
		<-r.done
		return true
	case <-ctx.Done():
		return false
	}
}

// save reports whether the journal has, in good time, all that Snapshot shows.
func (l *loop) save(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, slowDisk)
	defer cancel()
	done := make(chan struct{})
	select {
	case l.saves <- done:
	case <-ctx.Done():
	}
	select {
	case <-done:
		return l.journal.status().State == model.SourceOK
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
	defer l.saveForTheLastTime()
	for {
		queue := l.queue
		if l.tracker.Backlogged() && !l.isDiskStuck(clock.Uptime()) {
			queue = nil // the sources wait, so that no incident is dropped before it is saved
		}
		select {
		case <-ctx.Done():
			return
		case r := <-l.requests:
			l.answer(ctx, r)
			continue
		case done := <-l.saves:
			l.awaitNext = append(l.awaitNext, done)
		case <-time.After(l.untilDue()):
			if queue != nil {
				l.drain(ctx, nil) // a verdict may be waiting for the log to have been read further
			}
		case <-l.journal.written:
			l.finishSave()
		case first := <-queue:
			if _, isSame := first.(model.SameUsers); isSame && l.pace.IsCalm() && l.saving == nil {
				l.tracker.Observe(clock.Now(), first)
				continue // no snapshot would differ for it
			}
			l.drain(ctx, first)
		}
		l.publish()
	}
}

// answer handles a request after whatever was queued before it.
func (l *loop) answer(ctx context.Context, r request) {
	defer close(r.done)
	if len(l.queue) > 0 && (r.observation != nil || !l.tracker.Backlogged()) {
		l.drain(ctx, <-l.queue)
	} else if r.observation == nil {
		return
	}
	if r.observation != nil {
		l.tracker.Observe(clock.Now(), r.observation)
	}
	l.publish()
}

func (l *loop) untilDue() time.Duration {
	if at, ok := l.tracker.NextDue(); ok {
		return min(at-clock.Uptime(), slowDisk)
	}
	return slowDisk
}

// drain takes in all that is waiting, so that a storm costs one snapshot for
// many lines.
func (l *loop) drain(ctx context.Context, first model.Observation) {
	// The position is read first, so that every fault before it is already in the queue.
	position := l.position()
	waiting := len(l.queue)
	if ctx.Err() != nil {
		return // sources have begun to drop what they read, and the cursor must not pass that
	}
	now := clock.Now()
	if first != nil {
		l.tracker.Observe(now, first)
	}
	for range waiting {
		l.tracker.Observe(now, <-l.queue)
	}
	l.tracker.Observe(now, position)
}

func (l *loop) publish() {
	now := clock.Now()
	isStuck := l.isDiskStuck(now.Boot)
	if isStuck {
		l.tracker.Observe(now, model.SourceStatus{
			Source: model.Journal, State: model.SourceDown,
			Detail: "the disk under --state-dir has stopped answering, so the agent is working from memory: check that disk",
		})
	}
	news := l.tracker.Advance(now)
	snapshot := l.tracker.Snapshot()
	l.current.publish(snapshot)
	l.pace.Set(l.tracker.IsCalm())
	switch {
	case isStuck:
		l.saving = snapshot
		l.saved.publish(snapshot)
	case l.saving == nil && (l.tracker.IsSaveDue() || len(l.awaitNext) > 0):
		l.saving, l.saveBegan = snapshot, now.Boot
		l.awaitThis, l.awaitNext = l.awaitNext, nil
		l.journal.changes <- l.tracker.Save()
	}
	l.changes.record(&snapshot.Snapshot, news)
}

func (l *loop) isDiskStuck(now model.Uptime) bool {
	return l.saving != nil && now-l.saveBegan > slowDisk
}

func (l *loop) finishSave() {
	l.saved.publish(l.saving)
	for _, done := range l.awaitThis {
		close(done)
	}
	l.saving, l.awaitThis = nil, nil
	l.tracker.Observe(clock.Now(), l.journal.status())
}

func (l *loop) saveForTheLastTime() {
	giveUp := time.After(slowDisk)
	select {
	case l.journal.changes <- l.tracker.Save():
	case <-giveUp:
		return
	}
	close(l.journal.changes)
	select {
	case <-l.journal.stopped:
	case <-giveUp:
	}
}

func (l *loop) judge(query model.Query) model.Verdict {
	return l.Snapshot().Judge(query, clock.Uptime())
}

func (l *loop) verdicts() (*model.Snapshot, func(model.Query) model.Verdict) {
	snapshot := l.Snapshot()
	return &snapshot.Snapshot, func(query model.Query) model.Verdict { return snapshot.Judge(query, clock.Uptime()) }
}
