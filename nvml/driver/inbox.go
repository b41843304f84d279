//go:build cgo

package driver

import (
	"math"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

// An inbox takes the events of all listeners.
type inbox struct {
	lib         library
	send        func(wire.Message)
	unavailable *unavailability
	// urgent asks for the next inventory ahead of its time.
	urgent chan struct{}

	mu        sync.Mutex
	addresses map[nvml.Device]model.PCI // since a lost GPU cannot be asked for its own
	heard     map[model.PCI]bool
}

func newInbox(lib library, send func(wire.Message), unavailable *unavailability) *inbox {
	return &inbox{
		lib: lib, send: send, unavailable: unavailable, urgent: make(chan struct{}, 1),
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
		in.unavailable.heard(told)
	}
	select {
	case in.urgent <- struct{}{}:
	default:
	}
}

func instanceID(id uint32) model.Optional[int] {
	return known(int(id), id != math.MaxUint32) // which means the whole GPU
}
