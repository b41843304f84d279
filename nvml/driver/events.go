//go:build cgo

package driver

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// waitTimeout keeps an event's window within twice itself. It is also the pause
// after a wait that failed, which may do so at once.
const waitTimeout = 250 * time.Millisecond

var errNoEvents = errors.New("Xid events are not supported") //nolint:staticcheck // Xid is a name

// otherEvents are registered for where a GPU has them. A fatal timeout of the firmware
// raises no Xid event, only the first of these. The rest say that the readings have changed.
const otherEvents = nvml.EventTypeGpuUnavailableError | nvml.EventTypeGpuRecoveryAction |
	nvml.EventTypeFatalPoisonError | nvml.EventTypeNonFatalPoisonError

// A listener waits for one GPU's events for as long as the process lives.
//
// Each GPU has an event set of its own. A wait may fail while any GPU of its
// set is lost, and then would never again show that the others' queue is empty.
type listener struct {
	*inbox
	set nvml.EventSet
	pci model.PCI

	returned atomic.Int64 // when the last wait did, on the boot clock
	result   atomic.Int32 // of the last wait
}

func (in *inbox) listen(device nvml.Device, pci model.PCI) (*listener, error) {
	lib := in.lib
	for _, needed := range []function{fnEventSet, fnRegister, fnWait, fnFree} {
		if !lib.has(needed) {
			return nil, fmt.Errorf("the library has no %s", needed[0])
		}
	}
	supported, result := call(lib, fnEventTypes, device.GetSupportedEventTypes)
	if result == nvml.SUCCESS && supported&nvml.EventTypeXidCriticalError == 0 {
		return nil, errNoEvents
	}
	set, result := lib.EventSetCreate()
	if result != nvml.SUCCESS {
		return nil, fmt.Errorf("cannot create an event set: %s", lib.describe(result))
	}
	registering := clock.Uptime()
	result = device.RegisterEvents(nvml.EventTypeXidCriticalError|supported&otherEvents, set)
	if result != nvml.SUCCESS && supported&otherEvents != 0 {
		result = device.RegisterEvents(nvml.EventTypeXidCriticalError, set) // which matter most
	}
	if result != nvml.SUCCESS {
		_ = set.Free() // the next inventory tries again either way
		return nil, fmt.Errorf("cannot register for events: %s", lib.describe(result))
	}
	l := &listener{inbox: in, set: set, pci: pci}
	l.returned.Store(int64(registering))
	go l.run(registering)
	return l, nil
}

// run starts from a time at which the queue was empty. Only a wait that times
// out moves that on, and only to when the wait began: the process may have been
// frozen for any length of time before it could read the clock again.
func (l *listener) run(emptyAt model.Uptime) {
	for timeout := waitTimeout; ; {
		began := clock.Uptime()
		event, result := l.set.Wait(uint32(timeout.Milliseconds()))
		timeout = waitTimeout
		l.result.Store(int32(result))
		l.returned.Store(int64(clock.Uptime()))
		switch {
		case result == nvml.ERROR_TIMEOUT:
			emptyAt = began
		case result != nvml.SUCCESS:
			time.Sleep(waitTimeout)
		default:
			l.deliver(event, l.pci, emptyAt)
			timeout = 0 // or a steady run of events would never show an empty queue
		}
	}
}

// stalled reports whether a wait has lasted well past its timeout.
func (l *listener) stalled() bool {
	return clock.Uptime()-model.Uptime(l.returned.Load()) > 4*waitTimeout
}

// err says why the last wait failed, if it did.
func (l *listener) err() error {
	result := nvml.Return(l.result.Load())
	if result == nvml.SUCCESS || result == nvml.ERROR_TIMEOUT {
		return nil
	}
	return fmt.Errorf("cannot wait for events: %s", l.lib.describe(result))
}
