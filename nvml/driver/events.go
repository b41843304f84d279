//go:build cgo

package driver

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

// waitTimeout keeps an event's window within twice itself. It is also the pause
// after a wait that failed, which may do so at once.
const waitTimeout = 250 * time.Millisecond

// otherEvents are registered for where a GPU has them. A fatal timeout of the firmware
// raises no Xid event, only the first of these. The rest say that the readings have changed.
const otherEvents = nvml.EventTypeGpuUnavailableError | nvml.EventTypeGpuRecoveryAction |
	nvml.EventTypeFatalPoisonError | nvml.EventTypeNonFatalPoisonError

// An inbox takes the events of all listeners.
type inbox struct {
	options
	lib         library
	send        func(wire.Message)
	unavailable *unavailability
	// urgent asks for the next inventory ahead of its time.
	urgent chan struct{}

	addresses sync.Map // each nvml.Device's model.PCI, since a lost GPU cannot be asked for its own
	heard     sync.Map // has the model.PCI of each GPU that has had an event since it was last read
}

// placeOf returns the GPU that an event names, or failing that, the one of its set.
func (in *inbox) placeOf(event nvml.EventData, ofSet model.PCI) model.PCI {
	if pci, ok := in.addresses.Load(event.Device); ok {
		return pci.(model.PCI)
	}
	if info, result := call(in.lib, "nvmlDeviceGetPciInfo_v3", event.Device.GetPciInfo); result == nvml.SUCCESS {
		return addressOf(info)
	}
	return ofSet
}

func (in *inbox) deliver(event nvml.EventData, ofSet model.PCI, after model.Uptime) {
	told := &model.Fault{Source: model.NVML, PCI: in.placeOf(event, ofSet), Window: model.Window{After: after, By: clock.Uptime()}}
	in.heard.Store(told.PCI, true)

	switch event.EventType {
	case nvml.EventTypeXidCriticalError:
		told.Signal = model.Signal{Kind: model.Xid, Code: int(event.EventData)}
		told.GPUInstance, told.ComputeInstance = instanceID(event.GpuInstanceId), instanceID(event.ComputeInstanceId)
		in.send(wire.Message{Event: told})
		return
	case nvml.EventTypeGpuUnavailableError:
		told.Kind = model.Unavailable
		in.unavailable.heard(told)
	}
	pace.Nudge(in.urgent)
}

func instanceID(id uint32) model.Optional[int] {
	return known(int(id), id != math.MaxUint32) // which means the whole GPU
}

// A listener waits for one GPU's events for as long as the process lives.
//
// Each GPU has an event set of its own. A wait may fail while any GPU of its
// set is lost, and then would never again show that the others' queue is empty.
type listener struct {
	*inbox
	set nvml.EventSet
	pci model.PCI

	waiting atomic.Int64 // since when, on the boot clock; zero between waits
	result  atomic.Int32 // of the last wait
}

func (in *inbox) listen(device nvml.Device, pci model.PCI) (*listener, error) {
	lib := in.lib
	for _, needed := range []string{"nvmlEventSetCreate", "nvmlDeviceRegisterEvents", "nvmlEventSetWait_v2", "nvmlEventSetFree"} {
		if !lib.has(needed) {
			return nil, fmt.Errorf("the library has no %s", needed)
		}
	}
	supported, result := call(lib, "nvmlDeviceGetSupportedEventTypes", device.GetSupportedEventTypes)
	if result == nvml.SUCCESS && supported&nvml.EventTypeXidCriticalError == 0 {
		return nil, errors.New("Xid events are not supported") //nolint:staticcheck // Xid is a name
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
	go l.run(registering)
	return l, nil
}

// run starts from a time at which the queue was empty. Only a wait that times
// out moves that on, and only to when the wait began: the process may have been
// frozen for any length of time before it could read the clock again.
//
// While the node is calm, the kernel log gives word of a fault first. Events are then
// left in the driver's queue and fetched once a period, as DCGM fetches them.
func (l *listener) run(emptyAt model.Uptime) {
	for timeout := waitTimeout; ; {
		began := clock.Uptime()
		l.waiting.Store(int64(began))
		event, result := l.set.Wait(uint32(timeout.Milliseconds()))
		l.waiting.Store(0)
		l.result.Store(int32(result))
		timeout = 0 // or a steady run of events would never show an empty queue
		switch {
		case result == nvml.SUCCESS:
			l.deliver(event, l.pci, emptyAt)
		case result != nvml.ERROR_TIMEOUT:
			time.Sleep(waitTimeout)
		case l.pace.IsCalm():
			emptyAt = began
			l.pace.Wait(context.Background(), pace.Periods{Alert: waitTimeout, Calm: l.period}, nil)
		default:
			emptyAt, timeout = began, waitTimeout
		}
	}
}

// stalled reports whether a wait has lasted well past its timeout.
func (l *listener) stalled() bool {
	since := model.Uptime(l.waiting.Load())
	return since != 0 && clock.Uptime()-since > 4*waitTimeout
}

// trouble says why the last wait failed, if it did.
func (l *listener) trouble() string {
	result := nvml.Return(l.result.Load())
	if result == nvml.SUCCESS || result == nvml.ERROR_TIMEOUT {
		return ""
	}
	return "cannot wait for events: " + l.lib.describe(result)
}
