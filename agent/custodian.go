package agent

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// exitPatience is how long a child that was killed may take to go, before it is
// shown as stuck. An agent that is ending waits no longer than that.
const exitPatience = 2 * time.Second

var errStuck = errors.New("gpuwitness-driver was killed, but is stuck in the driver and still holds it: look for Xids in the kernel log, and reboot the node if this lasts")

// A custodian runs the sources that hold the driver, as a planner says.
type custodian struct {
	children []source // NVML first, whose readings are the fuller
	loop     *loop
	report   func(model.Observation)

	requests chan chan plan // each gets the plan, once that is in effect
	reloaded chan struct{}

	mu    sync.Mutex
	known situation // all but the time and the snapshot
}

func newCustodian(l *loop, report func(model.Observation), releaseUntil model.Moment) *custodian {
	return &custodian{
		loop: l, report: report, known: situation{releaseUntil: releaseUntil},
		requests: make(chan chan plan), reloaded: make(chan struct{}, 1),
	}
}

// notice takes from an observation what bears on the plan.
func (c *custodian) notice(observation model.Observation) {
	switch seen := observation.(type) {
	case model.Node:
		c.update(func(s *situation) { s.pausedBy = seen.PausedBy })
	case model.Attachment:
		c.update(func(s *situation) { s.fragile = seen.Fragile })
	case model.Inventory:
		if seen.Source != model.DriverFiles {
			c.update(func(s *situation) { s.lastReading = max(s.lastReading, seen.Began) })
		}
	}
}

func (c *custodian) update(change func(*situation)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.known)
}

func (c *custodian) situation() situation {
	snapshot := c.loop.current.latest() // first, so that what is known is no older
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.known
	s.now, s.snapshot = clock.Uptime(), snapshot
	return s
}

// settle returns the plan for what is known now, once it is in effect.
func (c *custodian) settle(ctx context.Context) (plan, bool) {
	answer := make(chan plan, 1)
	select {
	case c.requests <- answer:
	case <-ctx.Done():
	}
	select {
	case current := <-answer:
		return current, c.loop.apply(ctx, nil) // so that /gpus shows it
	case <-ctx.Done():
		return plan{}, false
	}
}

func (c *custodian) run(ctx context.Context) {
	planner := planner{began: clock.Uptime()}
	current := c.begin(ctx, plan{}, plan{})
	changed := c.loop.current.subscribe()
	var asker chan plan
	for {
		if next := planner.step(c.situation()); next != current.plan {
			if !c.end(ctx, current) {
				return
			}
			current = c.begin(ctx, next, current.plan)
			continue // ending may have taken long
		}
		if asker != nil {
			asker <- current.plan
		}
		asker = nil
		var tick <-chan time.Time
		if current.grip != holding { // which only news can end
			tick = time.After(time.Second)
		}
		select {
		case <-ctx.Done():
			current.endsWithin(exitPatience)
			return
		case asker = <-c.requests:
		case <-changed:
		case <-tick:
		}
	}
}

// A stint is the work on one plan. It is done when every child has been reaped.
type stint struct {
	plan
	cancel func()
	done   chan struct{}
}

func (s stint) endsWithin(patience time.Duration) bool {
	s.cancel()
	select {
	case <-s.done:
		return true
	case <-time.After(patience):
		return false
	}
}

func (c *custodian) begin(ctx context.Context, next, previous plan) stint {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	for _, child := range c.children {
		switch {
		case next.grip == undecided, next.grip == holding && previous.grip == undecided: // it is starting
		case next.grip == polling && c.isDown(child): // and stays so until a poll has worked
		default:
			c.report(next.statusOf(child.name))
		}
		if next.grip == holding {
			wg.Go(func() { child.supervise(ctx, c.report) })
		}
	}
	if next.grip == polling {
		wg.Go(func() { c.poll(ctx, next, previous.grip != holding) })
	}
	s := stint{next, cancel, make(chan struct{})}
	go func() {
		wg.Wait()
		close(s.done)
	}()
	return s
}

func (c *custodian) isDown(child source) bool {
	status := c.loop.Snapshot().Sources[child.name]
	return status.State == model.SourceDown && status.Detail != starting && status.Detail != errStuck.Error()
}

// end waits for as long as it takes, so that stuck children cannot pile up. It
// reports false if ctx ends first.
func (c *custodian) end(ctx context.Context, s stint) bool {
	if s.endsWithin(exitPatience) {
		return true
	}
	for _, child := range c.children {
		c.report(child.statusAfter(errStuck))
	}
	select {
	case <-s.done:
		return true
	case <-ctx.Done():
		return false
	}
}

// statusOf is what a source shows under a plan, until its child says otherwise.
func (p plan) statusOf(name model.SourceName) model.SourceStatus {
	switch {
	case p.overdue:
		return model.SourceStatus{Source: name, State: model.SourceDown, Detail: p.why}
	case p.grip == holding:
		return model.SourceStatus{Source: name, State: model.SourceOff, Detail: starting, Starting: true, Released: true}
	default:
		return model.SourceStatus{Source: name, State: model.SourceOff, Detail: p.why, Released: true, Requested: p.grip == released}
	}
}
