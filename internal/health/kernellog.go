package health

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// observePosition takes the reader's word for how far it has reported. Faults
// that were queued since may already have moved the cursor further.
func (t *Tracker) observePosition(position model.LogPosition) {
	if position == (model.LogPosition{}) {
		return
	}
	last := t.log.Value.Last
	t.changed = t.changed || t.log.Value.Empty == 0 && position.Empty != 0
	t.log = model.Some(position)
	if last.Known {
		t.advanceLog(last.Value)
	}
}

func (t *Tracker) advanceLog(to model.LogRecord) {
	if last := t.log.Value.Last; !last.Known || to.Sequence > last.Value.Sequence || to.Stamp > last.Value.Stamp {
		t.log.Value.Last, t.log.Known = model.Some(to), true
	}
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
