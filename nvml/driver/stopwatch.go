package driver

import (
	"sync/atomic"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// ticksAllowed is how many ticks make up a stopwatch's patience. It counts ticks, since
// a ticker drops those that pass while the process is frozen, which are not the GPU's fault.
const ticksAllowed = 5

// A stopwatch times how long the GPU that is being asked has given no answer. That
// may be one call that hangs, or several that each wait some seconds and fail.
type stopwatch struct {
	tick    time.Duration
	ticker  *time.Ticker                   // runs only while a GPU is being asked
	waiting atomic.Pointer[model.NoAnswer] // nil while none is
}

func newStopwatch(patience time.Duration) *stopwatch {
	return &stopwatch{tick: patience / ticksAllowed, ticker: time.NewTicker(patience)}
}

// restart times from now on. A GPU that has yet to give its address is not timed:
// the driver may be starting it, which is slow.
func (s *stopwatch) restart(pci model.PCI) {
	if pci == "" {
		s.stop()
		return
	}
	s.ticker.Reset(s.tick)
	s.waiting.Store(&model.NoAnswer{PCI: pci, Since: clock.Uptime()})
}

func (s *stopwatch) stop() {
	s.waiting.Store(nil)
	s.ticker.Stop()
}

// report tells of a wait each time that it has lasted for patience, until the process ends.
func (s *stopwatch) report(tell func(*model.NoAnswer)) {
	var last *model.NoAnswer
	ticks := 0
	for range s.ticker.C {
		waiting := s.waiting.Load()
		if waiting == nil || waiting != last {
			last, ticks = waiting, 0
		} else if ticks++; ticks%ticksAllowed == 0 {
			tell(waiting)
		}
	}
}
