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
	// mostLogged bounds the Xids from the kernel log that are remembered. The log
	// itself holds fewer, at its usual size.
	mostLogged = 10_000
)

// loggedXids are those that DCGM reads from the kernel log. They bear that log's
// time, which drifts by hours. Each time the engine starts it reads the whole log
// again, and works the stamps out anew.
var loggedXids = []int{79, 119, 120}

// A sampleLog turns overlapping readings of DCGM's Xids into faults, each once.
//
// A time would not do as its cursor. The wall clock steps, and samples are not
// stored in the order of their stamps.
type sampleLog struct {
	seen      map[sampleKey]model.Uptime // when each was last read; nil at first
	logged    []loggedXid                // all that a restarted engine may replay, oldest first
	connected model.Uptime               // for the first time
	// replayEnds is when the engine of this connection will have stored all old Xids.
	// It is zero until the connection's first reading.
	replayEnds model.Uptime

	previous, sweep wire.Samples // the last reading, and the last sweep
	burst           model.Window // of the last sample from the driver's queue
}

// A sampleKey leaves the MIG device out, since one Xid may be on its GPU too.
type sampleKey struct {
	pci   model.PCI
	code  int
	stamp time.Duration
}

// A loggedXid is dated by the kernel log's clock, which no step of the wall clock moves.
type loggedXid struct {
	pci  model.PCI
	code int
	at   time.Duration
}

// reconnect is to be called before each connection. The engine may be a new one.
func (l *sampleLog) reconnect() { l.replayEnds = 0 }

// add returns the faults that are new in a reading.
func (l *sampleLog) add(reading wire.Samples) (faults []model.Fault) {
	first := l.seen == nil
	if first {
		l.seen, l.connected = map[sampleKey]model.Uptime{}, reading.Ended
		l.previous = wire.Samples{Booted: reading.Booted}
	}
	if l.replayEnds == 0 {
		l.replayEnds = reading.Ended + wire.Replay
	}
	slices.SortStableFunc(reading.Xids, func(a, b wire.Sample) int {
		return cmp.Or(cmp.Compare(a.Stamp, b.Stamp), precision(b)-precision(a))
	})
	for _, sample := range reading.Xids {
		key := sampleKey{sample.PCI, sample.Code, sample.Stamp}
		if _, repeated := l.seen[key]; !repeated && !l.noteLogged(sample, reading) {
			window, isRecent := l.windowOf(sample, reading)
			mayBeReplay := isLogged(sample) && !isRecent
			faults = append(faults, model.Fault{
				Signal:          model.Signal{Kind: model.Xid, Code: sample.Code},
				Source:          model.DCGM,
				PCI:             sample.PCI,
				Window:          window,
				Historic:        first || mayBeReplay || window.By < l.connected,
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

func isLogged(sample wire.Sample) bool { return slices.Contains(loggedXids, sample.Code) }

// noteLogged remembers an Xid that may be from the kernel log, and reports whether
// it had come before, under a stamp that differs by jitter or a step of the clock.
func (l *sampleLog) noteLogged(sample wire.Sample, reading wire.Samples) (isReplay bool) {
	if !isLogged(sample) {
		return false
	}
	xid := loggedXid{sample.PCI, sample.Code, sample.Stamp - reading.Booted}
	isReplay = slices.ContainsFunc(l.logged, func(earlier loggedXid) bool {
		return earlier.pci == xid.pci && earlier.code == xid.code && (earlier.at-xid.at).Abs() < stepSize
	})
	if !isReplay {
		l.logged = append(l.logged[max(len(l.logged)-mostLogged+1, 0):], xid)
	}
	return isReplay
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

// windowOf dates a sample, and says whether that is since the readings before.
func (l *sampleLog) windowOf(sample wire.Sample, reading wire.Samples) (window model.Window, isRecent bool) {
	// If the wall clock has stepped, the sample was stamped on one side or the other.
	beforeStep, afterStep := sample.Stamp-l.previous.Booted, sample.Stamp-reading.Booted
	possible := slices.DeleteFunc([]model.Uptime{beforeStep, afterStep}, func(at model.Uptime) bool {
		return at < l.previous.Began-wire.Overlap || at > reading.Ended
	})
	switch {
	case len(possible) > 0:
		return l.queued(slices.Min(possible), slices.Max(possible)), true
	case l.isMisdated(sample, reading):
		return model.Window{After: l.sweep.Began - longestTurn, By: reading.Ended}, true
	case min(beforeStep, afterStep) > reading.Ended:
		return model.Window{}, false // from before an earlier step back, who knows when
	default:
		return model.Window{After: max(min(beforeStep, afterStep)-longestTurn, 0), By: max(min(beforeStep, afterStep), 0)}, false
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
// sweep would have found it, and the engine had done replaying the log by then.
func (l *sampleLog) isMisdated(sample wire.Sample, reading wire.Samples) bool {
	wasSwept := slices.Contains(l.sweep.Swept, sample.PCI) && l.sweep.Began >= l.replayEnds
	hasStepped := (reading.Booted - l.sweep.Booted).Abs() >= stepSize
	return isLogged(sample) && wasSwept && !hasStepped
}

// forget drops the samples that are out of reach on both clocks.
func (l *sampleLog) forget(now wire.Samples) {
	cutoff := now.Ended - 2*wire.Horizon
	maps.DeleteFunc(l.seen, func(key sampleKey, read model.Uptime) bool {
		return read < cutoff && key.stamp-now.Booted < cutoff
	})
}
