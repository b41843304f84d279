//go:build cgo

package driver

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

// errRenumbered ends the child, because what it remembers goes by index.
var errRenumbered = errors.New("the node's GPUs have changed: NVML is being started again to read them")

// watchNVML sends an inventory every period, and Xids as they come.
func watchNVML(opts options, send func(wire.Message)) error {
	lib, err := openLibrary(opts.library)
	if err != nil {
		return err
	}
	w := &watcher{lib: lib, sysRoot: opts.sysRoot, send: send}
	for {
		inventory, err := w.read()
		if err != nil {
			return err
		}
		send(wire.Message{Inventory: inventory})
		time.Sleep(opts.period)
	}
}

type watcher struct {
	lib           library
	sysRoot       string
	send          func(wire.Message)
	driverVersion string
	gpus          []gpu // by index
}

// A gpu is what is remembered between readings, since a lost GPU says nothing.
type gpu struct {
	wire.Device
	handle   nvml.Device
	result   nvml.Return // of the last attempt to reach it
	listener *listener   // nil until its events are registered
	gauges
}

func (w *watcher) read() (*wire.Inventory, error) {
	if w.driverVersion == "" {
		w.driverVersion, _ = call(w.lib, fnDriverVersion, w.lib.SystemGetDriverVersion)
	}
	inventory := &wire.Inventory{Began: clock.Uptime(), DriverVersion: w.driverVersion}
	if err := w.count(); err != nil {
		return nil, err
	}
	// Every GPU is listened to before any is read, which may take long.
	for i := range w.gpus {
		if err := w.reach(&w.gpus[i]); err != nil {
			return nil, err
		}
	}
	for i := range w.gpus {
		g := &w.gpus[i]
		w.measure(g)
		if g.listener != nil && g.listener.stalled() {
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
		w.gpus = make([]gpu, count)
		for index := range w.gpus {
			w.gpus[index].Index = model.Some(index)
		}
	case count != len(w.gpus):
		return errRenumbered
	}
	return nil
}

// reach finds one GPU again, and listens to it if that has yet to work.
func (w *watcher) reach(g *gpu) error {
	pci, uuid := g.PCI, g.UUID
	g.result = w.identify(g)
	if pci != "" && pci != g.PCI || uuid != "" && uuid != g.UUID {
		return errRenumbered
	}
	g.Unheard = w.keepListening(g)
	return nil
}

// keepListening returns why a GPU's Xids would not arrive, if they would not.
func (w *watcher) keepListening(g *gpu) string {
	if g.result != nvml.SUCCESS {
		return w.lib.describe(g.result)
	}
	var err error
	if g.listener == nil {
		g.listener, err = listen(w.lib, g.handle, g.PCI, w.send)
	} else {
		err = g.listener.err()
	}
	if err != nil {
		return err.Error()
	}
	return ""
}

// identify asks which GPU is at g's index. It fails if that gives no address.
func (w *watcher) identify(g *gpu) nvml.Return {
	handle, result := call(w.lib, fnHandle, with(w.lib.DeviceGetHandleByIndex, g.Index.Value))
	if result != nvml.SUCCESS {
		return result
	}
	pci, result := call(w.lib, fnPCI, handle.GetPciInfo)
	if result != nvml.SUCCESS {
		return result
	}
	g.handle, g.PCI = handle, addressOf(pci)
	if uuid, result := call(w.lib, fnUUID, handle.GetUUID); result == nvml.SUCCESS {
		g.UUID = uuid
	}
	return nvml.SUCCESS
}

// measure replaces a GPU's readings.
func (w *watcher) measure(g *gpu) {
	r := &reader{lib: w.lib, gpu: g.handle}
	r.note(g.result)
	g.Readings, g.Users = model.Readings{}, nil
	if g.result == nvml.SUCCESS {
		// An Xid often comes with new counts, or a repair that is due.
		if g.listener != nil && g.listener.heard.Swap(false) {
			g.expire()
		}
		g.read(r, &g.Device.Device, w.sysRoot)
	}
	// An error of another kind is no evidence either way.
	g.Lost = r.lost || g.Lost && g.result != nvml.SUCCESS
	// A GPU's name may come from the library's memory, so only a reading is an answer.
	g.Unresponsive = !g.Lost && !r.needsReset && r.unsure && !hasGauges(g.Readings)
	switch {
	case g.Lost:
		g.Readings, g.Users, g.gauges = model.Readings{}, nil, gauges{}
	case r.needsReset && g.Readings.Recovery.Value == model.RecoveryNone:
		g.Readings.Recovery = model.Some(model.RecoveryReset)
	}
}

func addressOf(pci nvml.PciInfo) model.PCI {
	return model.PCI(fmt.Sprintf("%04x:%02x:%02x", pci.Domain, pci.Bus, pci.Device))
}
