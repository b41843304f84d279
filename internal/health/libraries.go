package health

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// NVML and DCGM give an Xid's code and nothing else. So their reports wait until the
// kernel log has been read that far, and count only for what it does not show.

const (
	// logPoll is how often to look whether the log has been read far enough.
	logPoll = 100 * time.Millisecond
	// logPatience is how long a report waits for a log that is far behind.
	logPatience = 10 * time.Second
	// mostDeferred is how many reports wait before those that are alike become a count.
	mostDeferred = 256
)

// Xids that DCGM itself reads from the kernel log, anew each time that it starts.
var loggedByDCGM = []int{xid.FellOffBus, xid.FirmwareTimeout, xid.FirmwareCrash}

type deferredFault struct {
	model.Fault
	giveUp model.Uptime
}

func (t *Tracker) observeEvent(event model.Fault) {
	if t.isReplay(event) {
		return
	}
	if len(t.deferred) >= mostDeferred {
		i := slices.IndexFunc(t.deferred, func(waiting deferredFault) bool {
			return waiting.Signal == event.Signal && waiting.Source == event.Source && waiting.PCI == event.PCI &&
				waiting.GPUInstance == event.GPUInstance && waiting.Historic == event.Historic
		})
		if i >= 0 {
			t.deferred[i].Repeats += 1 + event.Repeats
			return
		}
	}
	t.deferred = append(t.deferred, deferredFault{event, t.now.Boot + logPatience})
	t.releaseDeferred()
}

// isReplay reports whether a library repeats what the kernel log, NVML or the
// journal has told, too late to be matched with it.
func (t *Tracker) isReplay(event model.Fault) bool {
	switch {
	case event.Source == model.DCGM && slices.Contains(loggedByDCGM, event.Code) && t.expectsLines():
		return true
	case !event.Historic:
		return t.works(model.KernelLog) && t.now.Boot-event.Window.By > incidentQuiet
	case t.log.Known && t.sources[model.KernelLog].State != model.SourceOff:
		return true
	default:
		isInJournal := t.resumed.Known && event.Window.By <= t.resumed.Value
		wasSeenByNVML := t.works(model.NVML) && event.Window.By > t.began
		return isInJournal || wasSeenByNVML
	}
}

// lineDue returns by when the driver will have logged the line that goes with an event.
func (d deferredFault) lineDue() model.Uptime {
	if xid.NeedsLine(d.Signal) {
		return d.Window.By + burst
	}
	return d.Window.By + logPoll
}

func (t *Tracker) releaseDeferred() {
	t.deferred = slices.DeleteFunc(t.deferred, func(waiting deferredFault) bool {
		if t.expectsLines() && !t.hasReadLogTo(waiting.lineDue()) && t.now.Boot < waiting.giveUp {
			return false
		}
		if t.changed = true; waiting.Kind == model.Unavailable {
			t.observeUnavailable(waiting.Fault)
		} else {
			t.countAndAct(waiting.Fault)
		}
		return true
	})
}
