//go:build cgo

package driver

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

// errRenumbered ends the child, because what it remembers goes by index.
var errRenumbered = errors.New("the node's GPUs have changed: NVML is being started again to read them")

// watchNVML sends an inventory every period, and Xids as they come. It returns
// only when NVML is of no more use.
func watchNVML(path string, period time.Duration, send func(wire.Message)) error {
	lib, err := openLibrary(path)
	if err != nil {
		return err
	}
	w := &watcher{lib: lib, send: send}
	for {
		inventory, err := w.read()
		if err != nil {
			return err
		}
		send(wire.Message{Inventory: inventory})
		time.Sleep(period)
	}
}

type watcher struct {
	lib  library
	send func(wire.Message)
	gpus []gpu // by index
}

// A gpu is what is remembered between readings, since a lost GPU says nothing.
type gpu struct {
	wire.Device
	result   nvml.Return // of the last attempt to reach it
	listener *listener   // nil until its events are registered
}

func (w *watcher) read() (*wire.Inventory, error) {
	inventory := &wire.Inventory{Began: clock.Uptime()}
	if version, result := call(w.lib, fnDriverVersion, w.lib.SystemGetDriverVersion); result == nvml.SUCCESS {
		inventory.DriverVersion = version
	}
	if err := w.count(); err != nil {
		return nil, err
	}
	for i := range w.gpus {
		g := &w.gpus[i]
		if err := w.refresh(g); err != nil {
			return nil, err
		}
		if g.listener != nil && !g.listener.returned.Swap(false) {
			inventory.Stalled = true
		}
		inventory.Devices = append(inventory.Devices, g.Device)
	}
	if !slices.ContainsFunc(w.gpus, func(g gpu) bool { return g.PCI != "" }) {
		return nil, fmt.Errorf("no GPU answers NVML: %s", w.lib.advise(w.gpus[0].result))
	}
	return inventory, nil
}

// count makes room for the GPUs at first, and later checks that they are as many.
func (w *watcher) count() error {
	count, result := call(w.lib, fnCount, w.lib.DeviceGetCount)
	switch {
	case result == nvml.ERROR_GPU_IS_LOST && w.gpus != nil:
		return nil // asking each will show which
	case result != nvml.SUCCESS:
		return fmt.Errorf("NVML cannot count the GPUs: %s", w.lib.advise(result))
	case count == 0:
		return errors.New("NVML sees no GPU: check that nvidia-smi lists some on the node, and that the agent is privileged")
	case w.gpus == nil:
		for index := range count {
			w.gpus = append(w.gpus, gpu{Device: wire.Device{Index: index}})
		}
	case count != len(w.gpus):
		return errRenumbered
	}
	return nil
}

// refresh reads one GPU again, and listens to it if that has yet to work.
func (w *watcher) refresh(g *gpu) error {
	before := g.Device
	var handle nvml.Device
	handle, g.result = call(w.lib, fnHandle, func() (nvml.Device, nvml.Return) { return w.lib.DeviceGetHandleByIndex(g.Index) })
	if g.result == nvml.SUCCESS {
		g.result = w.identify(handle, &g.Device)
	}
	if before.PCI != "" && before.PCI != g.PCI || before.UUID != "" && before.UUID != g.UUID {
		return errRenumbered
	}

	if g.result != nvml.SUCCESS {
		// An error of another kind is no evidence either way.
		g.Lost = g.Lost || g.result == nvml.ERROR_GPU_IS_LOST
		g.Unheard = w.lib.describe(g.result)
		return nil
	}
	g.Lost, g.Unheard = false, ""
	var err error
	if g.listener == nil {
		g.listener, err = listen(w.lib, handle, g.PCI, w.send)
	} else {
		err = g.listener.err()
	}
	if err != nil {
		g.Unheard = err.Error()
	}
	return nil
}

// identify updates what the GPU will say of itself, and keeps the rest. It fails
// if the GPU is lost or gives no address.
func (w *watcher) identify(handle nvml.Device, device *wire.Device) nvml.Return {
	pci, result := call(w.lib, fnPCI, handle.GetPciInfo)
	if result != nvml.SUCCESS {
		return result
	}
	device.PCI = fmt.Sprintf("%04x:%02x:%02x", pci.Domain, pci.Bus, pci.Device)

	results := []nvml.Return{
		read(w.lib, fnUUID, handle.GetUUID, func(uuid string) { device.UUID = uuid }),
		read(w.lib, fnMinor, handle.GetMinorNumber, func(minor int) { device.Minor = &minor }),
		read(w.lib, fnName, handle.GetName, func(name string) { device.Model = name }),
		read(w.lib, fnSerial, handle.GetSerial, func(serial string) { device.Serial = serial }),
		read(w.lib, fnVBIOS, handle.GetVbiosVersion, func(vbios string) { device.VBIOS = vbios }),
	}
	if slices.Contains(results, nvml.ERROR_GPU_IS_LOST) {
		return nvml.ERROR_GPU_IS_LOST
	}
	return nvml.SUCCESS
}

// read makes one optional reading, and passes it to keep if there is one.
func read[T any](lib library, f function, get func() (T, nvml.Return), keep func(T)) nvml.Return {
	value, result := call(lib, f, get)
	if result == nvml.SUCCESS {
		keep(value)
	}
	return result
}
