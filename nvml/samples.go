package nvml

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

// DCGM takes one event from the driver's queue, stamps it, and sleeps a second.
const (
	// longestTurn is how long an event may wait in a queue that was empty.
	longestTurn = 1500 * time.Millisecond
	// twoTurns is the least time between samples that shows an empty queue.
	twoTurns = 2 * time.Second
	// stepSize tells a step of the wall clock from the jitter of reading two clocks.
	stepSize = 100 * time.Millisecond
)

// loggedXids are those that DCGM reads from the kernel log. They bear that log's
// time, which drifts by hours.
var loggedXids = []int{79, 119, 120}

// A sampleLog turns overlapping readings of DCGM's Xids into faults, each once.
//
// A time would not do as its cursor. The wall clock steps, and samples are not
// stored in the order of their stamps.
type sampleLog struct {
	seen      map[sampleKey]model.Uptime // when each was last read; nil at first
	connected model.Uptime

	previous, sweep wire.Samples // the last reading, and the last sweep
	burst           model.Window // of the last sample from the driver's queue
}

// A sampleKey leaves the MIG device out, since one Xid may be on its GPU too.
type sampleKey struct {
	pci   model.PCI
	code  int
	stamp time.Duration
}

// add returns the faults that are new in a reading.
func (l *sampleLog) add(reading wire.Samples) (faults []model.Fault) {
	first := l.seen == nil
	if first {
		l.seen, l.connected = map[sampleKey]model.Uptime{}, reading.Ended
		l.previous = wire.Samples{Booted: reading.Booted}
	}
	slices.SortStableFunc(reading.Xids, func(a, b wire.Sample) int {
		return cmp.Or(cmp.Compare(a.Stamp, b.Stamp), precision(b)-precision(a))
	})
	for _, sample := range reading.Xids {
		key := sampleKey{sample.PCI, sample.Code, sample.Stamp}
		if _, repeated := l.seen[key]; !repeated {
			window := l.windowOf(sample, reading)
			faults = append(faults, model.Fault{
				Signal:          model.Signal{Kind: model.Xid, Code: sample.Code},
				Source:          model.DCGM,
				PCI:             sample.PCI,
				Window:          window,
				Historic:        first || window.By < l.connected,
				GPUInstance:     sample.GPUInstance,
				ComputeInstance: sample.ComputeInstance,
			})
		}
		l.seen[key] = reading.Ended
	}
	reading.Xids = nil
	l.previous = reading
	if len(reading.Swept) > 0 {
		l.sweep = reading
		l.forget(reading)
	}
	return faults
}

func precision(sample wire.Sample) int {
	switch {
	case sample.ComputeInstance.Known:
		return 2
	case sample.GPUInstance.Known:
		return 1
	default:
		return 0
	}
}

func (l *sampleLog) windowOf(sample wire.Sample, reading wire.Samples) model.Window {
	// If the wall clock has stepped, the sample was stamped on one side or the other.
	beforeStep, afterStep := sample.Stamp-l.previous.Booted, sample.Stamp-reading.Booted
	possible := slices.DeleteFunc([]model.Uptime{beforeStep, afterStep}, func(at model.Uptime) bool {
		return at < l.previous.Began-wire.Overlap || at > reading.Ended
	})
	switch {
	case len(possible) > 0:
		return l.queued(slices.Min(possible), slices.Max(possible))
	case l.isMisdated(sample, reading):
		return model.Window{After: l.sweep.Began - longestTurn, By: reading.Ended}
	case min(beforeStep, afterStep) > reading.Ended:
		return model.Window{} // from before an earlier step back, who knows when
	default:
		return model.Window{After: max(min(beforeStep, afterStep)-longestTurn, 0), By: max(min(beforeStep, afterStep), 0)}
	}
}

// queued bounds an event that DCGM took from the queue between two times. One
// that follows on the heels of another may have been waiting as long as that.
func (l *sampleLog) queued(earliest, latest model.Uptime) model.Window {
	window := model.Window{After: max(earliest-longestTurn, 0), By: latest}
	if earliest-l.burst.By < twoTurns {
		window.After = min(window.After, l.burst.After)
	}
	l.burst = model.Window{After: window.After, By: max(latest, l.burst.By)}
	return window
}

// isMisdated reports whether a sample is new whatever its stamp says: the last
// sweep would have found it.
func (l *sampleLog) isMisdated(sample wire.Sample, reading wire.Samples) bool {
	return slices.Contains(loggedXids, sample.Code) && slices.Contains(l.sweep.Swept, sample.PCI) &&
		(reading.Booted-l.sweep.Booted).Abs() < stepSize
}

// forget drops the samples that are out of reach on both clocks.
func (l *sampleLog) forget(now wire.Samples) {
	cutoff := now.Ended - 2*wire.Horizon
	maps.DeleteFunc(l.seen, func(key sampleKey, read model.Uptime) bool {
		return read < cutoff && key.stamp-now.Booted < cutoff
	})
}
