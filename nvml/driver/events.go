//go:build cgo

package driver

import (
	"errors"
	"fmt"
	"math"
	"sync"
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

// otherEvents are registered for where a GPU has them. A fatal timeout of the firmware
// raises no Xid event, only the first of these. The rest say that the readings have changed.
const otherEvents = nvml.EventTypeGpuUnavailableError | nvml.EventTypeGpuRecoveryAction |
	nvml.EventTypeFatalPoisonError | nvml.EventTypeNonFatalPoisonError

// An inbox takes the events of all listeners.
type inbox struct {
	lib  library
	send func(wire.Message)
	// urgent asks for the next inventory ahead of its time.
	urgent chan struct{}

	mu        sync.Mutex
	addresses map[nvml.Device]model.PCI // since a lost GPU cannot be asked for its own
	heard     map[model.PCI]bool
}

func newInbox(lib library, send func(wire.Message)) *inbox {
	return &inbox{
		lib: lib, send: send, urgent: make(chan struct{}, 1),
		addresses: map[nvml.Device]model.PCI{}, heard: map[model.PCI]bool{},
	}
}

func (in *inbox) introduce(device nvml.Device, pci model.PCI) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.addresses[device] = pci
}

// takeNews reports whether a GPU has had an event since the last call.
func (in *inbox) takeNews(pci model.PCI) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	defer delete(in.heard, pci)
	return in.heard[pci]
}

// placeOf returns the GPU that an event names, or failing that, the one of its set.
func (in *inbox) placeOf(event nvml.EventData, ofSet model.PCI) model.PCI {
	in.mu.Lock()
	pci, ok := in.addresses[event.Device]
	in.mu.Unlock()
	if ok {
		return pci
	}
	if info, result := call(in.lib, fnPCI, event.Device.GetPciInfo); result == nvml.SUCCESS {
		return addressOf(info)
	}
	return ofSet
}

func (in *inbox) deliver(event nvml.EventData, ofSet model.PCI, after model.Uptime) {
	told := &wire.Event{PCI: in.placeOf(event, ofSet), After: after, By: clock.Uptime()}
	in.mu.Lock()
	in.heard[told.PCI] = true
	in.mu.Unlock()

	switch event.EventType {
	case nvml.EventTypeXidCriticalError:
		told.Signal = model.Signal{Kind: model.Xid, Code: int(event.EventData)}
		told.GPUInstance, told.ComputeInstance = instanceID(event.GpuInstanceId), instanceID(event.ComputeInstanceId)
		in.send(wire.Message{Event: told})
		return
	case nvml.EventTypeGpuUnavailableError:
		told.Kind = model.Unavailable
		in.send(wire.Message{Event: told})
	}
	select {
	case in.urgent <- struct{}{}:
	default:
	}
}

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

func instanceID(id uint32) model.Optional[int] {
	return known(int(id), id != math.MaxUint32) // which means the whole GPU
}
