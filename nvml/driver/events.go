//go:build cgo

package driver

import (
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

// waitTimeout keeps an event's window within twice itself. It is also the pause
// after a wait that failed, which may do so at once.
const waitTimeout = 250 * time.Millisecond

var errNoEvents = errors.New("Xid events are not supported") //nolint:staticcheck // Xid is a name

// A listener forwards one GPU's Xids for as long as the process lives.
//
// Each GPU has an event set of its own. A wait may fail while any GPU of its
// set is lost, and then would never again show that the others' queue is empty.
type listener struct {
	lib  library
	set  nvml.EventSet
	pci  model.PCI
	send func(wire.Message)

	returned atomic.Int64 // when the last wait did, on the boot clock
	heard    atomic.Bool  // set by each Xid, cleared by each inventory
	result   atomic.Int32 // of the last wait
}

func listen(lib library, device nvml.Device, pci model.PCI, send func(wire.Message)) (*listener, error) {
	for _, needed := range []function{fnEventSet, fnRegister, fnWait, fnFree} {
		if !lib.has(needed) {
			return nil, fmt.Errorf("the library has no %s", needed[0])
		}
	}
	types, result := call(lib, fnEventTypes, device.GetSupportedEventTypes)
	if result == nvml.SUCCESS && types&nvml.EventTypeXidCriticalError == 0 {
		return nil, errNoEvents
	}
	set, result := lib.EventSetCreate()
	if result != nvml.SUCCESS {
		return nil, fmt.Errorf("cannot create an event set: %s", lib.describe(result))
	}
	registering := clock.Uptime()
	if result := device.RegisterEvents(nvml.EventTypeXidCriticalError, set); result != nvml.SUCCESS {
		_ = set.Free() // the next inventory tries again either way
		return nil, fmt.Errorf("cannot register for events: %s", lib.describe(result))
	}
	l := &listener{lib: lib, set: set, pci: pci, send: send}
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
		case event.EventType&nvml.EventTypeXidCriticalError != 0:
			l.heard.Store(true)
			l.send(wire.Message{Xid: &wire.Xid{
				PCI:             l.pci,
				Code:            int(event.EventData),
				GPUInstance:     instanceID(event.GpuInstanceId),
				ComputeInstance: instanceID(event.ComputeInstanceId),
				After:           emptyAt,
				By:              clock.Uptime(),
			}})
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

func instanceID(id uint32) model.Optional[int] {
	return known(int(id), id != math.MaxUint32) // which means the whole GPU
}
