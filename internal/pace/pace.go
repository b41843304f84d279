// Package pace says when the sources look.
//
// They look often while something is happening on the node, and seldom while it is
// calm. All periods count from the boot, so looks fall together, even those of different
// processes, and a processor wakes once for all of them.
package pace

import (
	"context"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
)

// Periods gives the time between two looks.
type Periods struct{ Alert, Calm time.Duration }

// A Pace is alert or calm. The zero value is alert, and a nil one stays so.
type Pace struct {
	mu      sync.Mutex
	isCalm  bool
	changed chan struct{} // closed at the next change; nil if nobody has asked
}

// Set makes the pace calm or alert.
func (p *Pace) Set(isCalm bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if isCalm != p.isCalm && p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
	p.isCalm = isCalm
}

// Now returns whether the pace is calm, and a channel that is closed when that changes.
func (p *Pace) Now() (isCalm bool, changed <-chan struct{}) {
	if p == nil {
		return false, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.changed == nil {
		p.changed = make(chan struct{})
	}
	return p.isCalm, p.changed
}

// IsCalm reports whether the pace is calm.
func (p *Pace) IsCalm() bool {
	isCalm, _ := p.Now()
	return isCalm
}

// Wait returns when the next look is due, or sooner if the pace changes or ctx ends.
// It also returns on a receive from nudged, which may be nil, and then reports true.
func (p *Pace) Wait(ctx context.Context, periods Periods, nudged <-chan struct{}) (wasNudged bool) {
	isCalm, changed := p.Now()
	period := periods.Alert
	if isCalm {
		period = periods.Calm
	}
	select {
	case <-nudged:
		return true
	case <-time.After(period - clock.Uptime()%period):
	case <-changed:
	case <-ctx.Done():
	}
	return false
}

// Nudge wakes whoever waits on a channel, such as a Wait. The channel needs a buffer of one. It never blocks.
func Nudge(nudged chan<- struct{}) {
	select {
	case nudged <- struct{}{}:
	default:
	}
}

// HasTicked reports whether a look of this period has fallen due since an earlier one.
func HasTicked(period, since, now time.Duration) bool { return now/period > since/period }
