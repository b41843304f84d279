package agent

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// poll takes a reading now and then, until ctx ends.
func (m *driverManager) poll(ctx context.Context, p plan, atOnce bool) {
	if atOnce {
		m.pollOnce(ctx, p)
	}
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-m.pollNow:
			m.pollOnce(ctx, p)
		case <-time.After(p.every):
			m.pollOnce(ctx, p)
		}
	}
}

// pollOnce takes the reading of the first source that gives one.
func (m *driverManager) pollOnce(ctx context.Context, p plan) {
	hasReading := false
	for _, src := range m.sources {
		var err error
		if !hasReading {
			err = src.readOnce(ctx, m.report)
			hasReading = err == nil
		}
		switch {
		case ctx.Err() != nil:
			return
		case err != nil:
			m.report(src.statusAfter(err))
		default:
			m.report(p.statusOf(src.name))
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
			if hasRead.Load() { // a status before the inventory tells of a hang or a crash, and is passed on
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
