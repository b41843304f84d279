//go:build cgo

package driver

import (
	"time"

	"github.com/NVIDIA/go-dcgm/pkg/dcgm"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

var xidFields = []dcgm.Short{dcgm.DCGM_FI_DEV_XID_ERROR}

// sendSamples sends the recent Xids, or in a sweep all back to the horizon. The
// agent tells which are new.
func (s *session) sendSamples(sweep bool) error {
	now := bothClocks()
	reading := &wire.Samples{Began: now.Boot}
	reach := wire.Overlap
	if sweep {
		reach = wire.Horizon
		for _, g := range s.watchedGPUs() {
			reading.Swept = append(reading.Swept, s.places[g].PCI)
		}
	}
	// GetValuesSince stops at the present, and some Xids are stamped by a clock
	// that may be hours ahead. Each GPU's latest shows those.
	latest, _ := dcgm.EntitiesGetLatestValues(s.watchedGPUs(), xidFields, cached)
	values, _, err := dcgm.GetValuesSince(s.xidGroup, s.xidField, s.lastPollAt(now).Add(-reach))
	if err != nil {
		return s.failed("give its Xids", err)
	}
	ended := bothClocks()
	reading.Ended, reading.Booted = ended.Boot, time.Duration(ended.Wall.UnixNano())-ended.Boot
	s.lastPoll = now

	for _, batch := range [][]dcgm.FieldValue_v2{values, latest} {
		for i := range batch {
			value := &batch[i] // each is 4 KiB
			sample, ok := s.places[dcgm.GroupEntityPair{EntityGroupId: value.EntityGroupId, EntityId: value.EntityID}]
			if code := integerIn(value); ok && code.Value > 0 {
				sample.Code, sample.Stamp = int(code.Value), time.Duration(value.TS)*time.Microsecond
				reading.Xids = append(reading.Xids, sample)
			}
		}
	}
	s.send(wire.Message{Samples: reading})
	return nil
}

// lastPollAt returns the time of the last poll on the wall clock, as it was set
// then or as it is now, whichever is earlier.
func (s *session) lastPollAt(now model.Moment) time.Time {
	if s.lastPoll.Wall.IsZero() {
		return now.Wall
	}
	if asNow := now.WallAt(s.lastPoll.Boot); asNow.Before(s.lastPoll.Wall) {
		return asNow
	}
	return s.lastPoll.Wall
}

// bothClocks is clock.Now, made sure of: being put off the processor between the
// two clocks would look like a step.
func bothClocks() model.Moment {
	for {
		if now := clock.Now(); clock.Uptime()-now.Boot < time.Millisecond {
			return now
		}
	}
}

func (s *session) watchedGPUs() (entities []dcgm.GroupEntityPair) {
	for _, g := range s.gpus {
		if g.trouble == "" {
			entities = append(entities, g.entity())
		}
	}
	return entities
}
