package agent

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// exitPatience is how long a child that was killed may take to go, before it is
// shown as stuck. An agent that is ending waits no longer than that.
const exitPatience = 2 * time.Second

var errChildStuck = errors.New("gpuwitness-driver was killed, but is stuck in the driver and still holds it: " +
	"look for Xids in the kernel log, and reboot the node if this lasts")

// A driverManager starts and stops the sources that hold the driver open, each of
// which does so in a child process. Its planner decides when.
type driverManager struct {
	sources []source
	loop    *loop
	report  func(model.Observation)

	requests chan chan plan // each gets the plan, once that is in effect
	pollNow  chan struct{}

	mu    sync.Mutex
	known planInput // all but the time and the snapshot
}

// observe keeps what the planner needs to know and the snapshot does not show.
func (m *driverManager) observe(observation model.Observation) {
	switch seen := observation.(type) {
	case model.Node:
		m.update(func(s *planInput) { s.pausedBy = seen.PausedBy })
	case model.Attachment:
		m.update(func(s *planInput) { s.fragile = seen.Fragile })
	case model.Inventory:
		if slices.ContainsFunc(m.sources, func(src source) bool { return src.name == seen.Source }) {
			m.update(func(s *planInput) { s.lastReading = max(s.lastReading, seen.Began) })
		}
	}
}

func (m *driverManager) update(change func(*planInput)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.known)
}

func (m *driverManager) input() planInput {
	snapshot := m.loop.current.latest() // read first, so that m.known is at least as new
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.known
	s.now, s.snapshot = clock.Uptime(), snapshot
	return s
}

// awaitPlan returns the plan for what is known now, once it is in effect.
func (m *driverManager) awaitPlan(ctx context.Context) (plan, bool) {
	answer := make(chan plan, 1)
	select {
	case m.requests <- answer:
	case <-ctx.Done():
	}
	select {
	case current := <-answer:
		return current, m.loop.apply(ctx, nil) // so that /gpus shows it
	case <-ctx.Done():
		return plan{}, false
	}
}

func (m *driverManager) run(ctx context.Context) {
	planner := planner{began: clock.Uptime()}
	for _, src := range m.sources {
		planner.sources = append(planner.sources, src.name)
	}
	current := m.startWorker(ctx, plan{}, plan{})
	changed := m.loop.current.subscribe()
	var asker chan plan
	for {
		if next := planner.step(m.input()); next != current.plan {
			wasStuck := !current.stop()
			if wasStuck && !m.awaitStuck(ctx, current) {
				return
			}
			m.reportStatuses(next, current.plan, wasStuck)
			current = m.startWorker(ctx, next, current.plan)
			continue // stopping may have taken long, so plan again
		}
		if asker != nil {
			asker <- current.plan
			asker = nil
		}
		var tick <-chan time.Time
		if current.mode != holding { // the other modes can end with time alone
			tick = time.After(time.Second)
		}
		select {
		case <-ctx.Done():
			current.stop()
			return
		case asker = <-m.requests:
		case <-changed:
		case <-tick:
		}
	}
}

// A worker carries out one plan. It is done when every child process has exited.
type worker struct {
	plan
	cancel func()
	done   chan struct{}
}

func (m *driverManager) startWorker(ctx context.Context, next, previous plan) worker {
	ctx, cancel := context.WithCancel(ctx)
	w := worker{next, cancel, make(chan struct{})}
	go func() {
		defer close(w.done)
		switch next.mode {
		case holding:
			var wg sync.WaitGroup
			for _, src := range m.sources {
				wg.Go(func() { src.supervise(ctx, m.report) })
			}
			wg.Wait()
		case polling:
			m.poll(ctx, next, previous.mode != holding)
		case undecided, released:
		}
	}()
	return w
}

// stop reports whether the worker ended within exitPatience.
func (w worker) stop() bool {
	w.cancel()
	select {
	case <-w.done:
		return true
	case <-time.After(exitPatience):
		return false
	}
}

// awaitStuck waits for as long as the worker takes, so that stuck children cannot
// pile up. It reports false if ctx ends first.
func (m *driverManager) awaitStuck(ctx context.Context, w worker) bool {
	for _, src := range m.sources {
		m.report(src.statusAfter(errChildStuck))
	}
	select {
	case <-w.done:
		return true
	case <-ctx.Done():
		return false
	}
}

// reportStatuses shows a change of plan. wasStuck says that the sources are down
// only for errChildStuck, which has now ended.
func (m *driverManager) reportStatuses(next, previous plan, wasStuck bool) {
	isFirstStart := next.mode == undecided || next.mode == holding && previous.mode == undecided
	if isFirstStart {
		return // they already show as starting
	}
	for _, src := range m.sources {
		status := m.loop.Snapshot().Sources[src.name]
		isBroken := status.State == model.SourceDown && !status.Starting && !wasStuck
		if next.mode == polling && isBroken {
			continue // it stays down until a poll has worked
		}
		m.report(next.statusOf(src.name))
	}
}

// statusOf is what a source shows under a plan, until its child says otherwise.
func (p plan) statusOf(name model.SourceName) model.SourceStatus {
	switch {
	case p.overdue:
		return model.SourceStatus{Source: name, State: model.SourceDown, Detail: p.why}
	case p.mode == holding:
		return model.SourceStatus{Source: name, State: model.SourceOff, Detail: startingDetail, Starting: true, Released: true}
	default:
		return model.SourceStatus{Source: name, State: model.SourceOff, Detail: p.why, Released: true, Requested: p.mode == released}
	}
}
