package agent

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// poll takes a reading now and then, until ctx ends.
func (c *custodian) poll(ctx context.Context, p plan, atOnce bool) {
	if atOnce {
		c.pollOnce(ctx, p)
	}
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-c.reloaded:
			c.pollOnce(ctx, p)
		case <-time.After(p.every):
			c.pollOnce(ctx, p)
		}
	}
}

func (c *custodian) pollSoon() {
	select {
	case c.reloaded <- struct{}{}:
	default:
	}
}

// pollOnce takes the reading of the first child that gives one.
func (c *custodian) pollOnce(ctx context.Context, p plan) {
	hasReading := false
	for _, child := range c.children {
		var err error
		if !hasReading {
			err = child.readOnce(ctx, c.report)
			hasReading = err == nil
		}
		switch {
		case ctx.Err() != nil:
			return
		case err != nil:
			c.report(child.statusAfter(err))
		default:
			c.report(p.statusOf(child.name))
		}
	}
}

// readOnce runs a source until its first inventory. That is not watching, so the
// source is not shown as ok for it.
func (s source) readOnce(ctx context.Context, report func(model.Observation)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var hasRead atomic.Bool
	err := s.Watch(ctx, func(observation model.Observation) {
		switch observation.(type) {
		case model.Inventory:
			hasRead.Store(true)
			cancel()
		case model.SourceStatus:
			if hasRead.Load() { // one that comes first is of a hang or a crash
				return
			}
		}
		report(observation)
	})
	if hasRead.Load() {
		return nil
	}
	return err
}
