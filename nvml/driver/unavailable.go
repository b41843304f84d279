package driver

import (
	"fmt"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

const (
	// fatalOnlyBranch is the first driver that calls a GPU unavailable only for a fatal
	// timeout. Earlier ones do so at every Xid 119, which the GPU may well survive.
	fatalOnlyBranch = 595
	// verdictDelay is how long after that event the driver may still ask for a reset.
	verdictDelay = 3 * time.Second
)

// An unavailability passes on the events that call a GPU unavailable. Where those
// prove nothing, it holds them until the GPU bears them out or answers again.
type unavailability struct {
	send      func(wire.Message)
	fatalOnly bool

	mu   sync.Mutex
	held map[model.PCI]*model.Fault // each GPU's first since it last answered
}

func newUnavailability(driverVersion string, send func(wire.Message)) *unavailability {
	branch, _ := parseVersion(driverVersion)
	return &unavailability{send: send, fatalOnly: branch >= fatalOnlyBranch, held: map[model.PCI]*model.Fault{}}
}

func (u *unavailability) heard(event *model.Fault) {
	if u.fatalOnly {
		u.send(wire.Message{Event: event})
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.held[event.PCI] == nil {
		u.held[event.PCI] = event
	}
}

// read takes a reading of a GPU that began at this time.
func (u *unavailability) read(device model.Device, began model.Uptime) {
	u.mu.Lock()
	defer u.mu.Unlock()
	event := u.held[device.PCI]
	switch {
	case event == nil || began < event.Window.By:
	case device.Unresponsive || device.Readings.Recovery.Value == model.RecoveryReset:
		u.confirmLocked(event)
	case device.Lost || began > event.Window.By+verdictDelay: // a loss is reported as such
		delete(u.held, device.PCI)
	}
}

// unanswered takes word that a GPU has answered no call for this long. The call
// that timed out is such a call, so all of that time must come after the event.
func (u *unavailability) unanswered(pci model.PCI, lasted time.Duration) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if event := u.held[pci]; event != nil && clock.Uptime()-event.Window.By >= lasted {
		u.confirmLocked(event)
	}
}

func (u *unavailability) confirmLocked(event *model.Fault) {
	delete(u.held, event.PCI)
	u.send(wire.Message{Event: event})
}

// parseVersion reads the start of a driver's version, "535.86.10". What is missing is zero.
func parseVersion(version string) (branch, minor int) {
	_, _ = fmt.Sscanf(version, "%d.%d", &branch, &minor)
	return branch, minor
}
