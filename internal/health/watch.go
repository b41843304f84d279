package health

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// longestPause is the most time between two answers of a source that is watching.
// They come every two seconds.
const longestPause = 5 * time.Second

// A watch is a source's latest series of complete answers. It is not saved: a new
// agent was not watching.
type watch struct {
	from, to model.Uptime
	broken   bool
	isFirst  bool // of this agent
}

func (w *watch) extend(at model.Uptime, isComplete bool) {
	switch {
	case !isComplete:
		w.broken = true
	case w.broken || w.to == 0 || at-w.to > longestPause:
		*w = watch{from: at, to: at, isFirst: w.to == 0 && !w.broken}
	default:
		w.to = at
	}
}

// covers reports whether the series runs from before a fault until after it. Sources
// start within moments of each other, so the first need only precede the fault's report.
func (w watch) covers(fault model.Window) bool {
	const startUp = 600 * time.Millisecond
	isInTime := w.from <= fault.After || w.isFirst && w.from <= min(fault.By, fault.After+startUp)
	return w.to != 0 && isInTime && fault.By <= w.to
}

// An instant is when something happened. Two records of the kernel log are compared
// by their stamps, which stay close together however late they are read.
type instant struct {
	window model.Window
	stamp  model.Optional[time.Duration]
}

func instantOf(fault model.Fault) instant {
	return instant{fault.Window, model.Optional[time.Duration]{Value: fault.Record.Stamp, Known: fault.Source == model.KernelLog}}
}

// isNear reports whether two instants may be within a distance of each other.
func (i instant) isNear(other instant, distance time.Duration) bool {
	if i.stamp.Known && other.stamp.Known {
		return (i.stamp.Value - other.stamp.Value).Abs() <= distance
	}
	return i.window.After-other.window.By <= distance && other.window.After-i.window.By <= distance
}

func isNear(earlier model.Optional[instant], now instant, distance time.Duration) bool {
	return earlier.Known && earlier.Value.isNear(now, distance)
}

// follows reports whether something happened with an instant, or soon after it.
func follows(later model.Optional[instant], at instant, within time.Duration) bool {
	isLater := later.Value.window.By >= at.window.After
	if later.Value.stamp.Known && at.stamp.Known {
		isLater = later.Value.stamp.Value >= at.stamp.Value
	}
	return isNear(later, at, burst) || isLater && isNear(later, at, within)
}

// lostLinesSince reports whether the log may have lost lines from a time before an instant onwards.
func (t *Tracker) lostLinesSince(at instant, before time.Duration) bool {
	gap := t.logGap.Value
	if at.stamp.Known {
		return t.logGap.Known && gap.stamp.Value >= at.stamp.Value-before
	}
	return t.logGap.Known && gap.window.By >= at.window.After-before
}

// hasReadLogTo reports whether every line logged by a time has been taken in, or is known to be lost.
func (t *Tracker) hasReadLogTo(at model.Uptime) bool { return t.log.Value.Empty >= at }

// expectsLines reports whether the kernel log is being read, or is about to be.
func (t *Tracker) expectsLines() bool {
	return t.works(model.KernelLog) || t.sources[model.KernelLog].Starting
}

// isTurnedOff reports whether the operator has configured a source away.
func (t *Tracker) isTurnedOff(source model.SourceName) bool {
	return t.sources[source].State == model.SourceOff && !t.sources[source].Released
}

// awaitsPods reports whether the API server is away, and may know pods that the agent does not.
func (t *Tracker) awaitsPods() bool { return t.sources[model.Kubernetes].State == model.SourceDown }
