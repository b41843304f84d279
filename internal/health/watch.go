package health

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// longestPause is the most time for which a source that is watching may say nothing.
// It looks every two seconds.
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
	case !w.goesOnAt(at):
		*w = watch{from: at, to: at, isFirst: w.to == 0 && !w.broken}
	default:
		w.to = at
	}
}

func (w watch) goesOnAt(at model.Uptime) bool {
	return !w.broken && w.to != 0 && at-w.to <= longestPause
}

// covers reports whether the series runs from before a fault until after it. Sources
// start within moments of each other, so the first need only precede the fault's report.
func (w watch) covers(fault model.Window) bool {
	const startUp = 600 * time.Millisecond
	isInTime := w.from <= fault.After || w.isFirst && w.from <= min(fault.By, fault.After+startUp)
	return w.to != 0 && isInTime && fault.By <= w.to
}
