//go:build cgo

package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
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
	w := &watcher{options: opts, lib: lib, confidential: lib.isConfidential(), stopwatch: newStopwatch(opts.patience)}
	w.driverVersion, _ = call(lib, "nvmlSystemGetDriverVersion", lib.SystemGetDriverVersion)
	w.inbox = &inbox{options: opts, lib: lib, send: send, unavailable: newUnavailability(w.driverVersion, send), urgent: make(chan struct{}, 1)}
	go w.stopwatch.report(func(silent *model.NoAnswer) {
		send(wire.Message{NoAnswer: silent})
		w.inbox.unavailable.unanswered(silent.PCI, opts.patience)
	})
	for {
		inventory, err := w.read()
		if err != nil {
			return err
		}
		send(wire.Message{Inventory: inventory})
		// A flood of events must not keep the driver busy.
		time.Sleep(min(w.period, waitTimeout))
		for last := inventory.Began; w.rest(inventory.Began, last); {
			if last = clock.Uptime(); !w.hasSameUsers() {
				break
			}
			send(wire.Message{SameUsers: &model.SameUsers{Began: last}})
		}
	}
}

// rest waits for the next round, and reports whether a look at the processes will do for it.
// It will not after a pause, in which a pid may have changed hands.
func (w *watcher) rest(lastInventory, lastRound model.Uptime) (mayGlance bool) {
	isUrgent := w.pace.Wait(context.Background(), pace.Periods{Alert: w.period, Calm: w.period}, w.inbox.urgent)
	now := clock.Uptime()
	return w.pace.IsCalm() && !isUrgent && now-lastRound < 2*w.period && !pace.HasTicked(calmRounds*w.period, lastInventory, now)
}

// hasSameUsers reports whether every GPU answers, is listened to, and lists the processes that it last did.
func (w *watcher) hasSameUsers() bool {
	defer w.stopwatch.stop()
	for i := range w.gpus {
		g := &w.gpus[i]
		if g.result != nvml.SUCCESS || g.listener != nil && (g.listener.stalled() || g.listener.trouble() != g.Unheard) {
			return false
		}
		r := w.readerOf(g)
		users, incomplete := r.users()
		isSame := slices.EqualFunc(users, g.Users, func(a, b model.User) bool { return a.PID == b.PID && a.MPSClient == b.MPSClient })
		if !isSame || incomplete != g.UsersUnknown || r.failures > 0 {
			return false
		}
	}
	return true
}

// readerOf starts a round of calls about a GPU, and times them until the stopwatch is stopped.
func (w *watcher) readerOf(g *gpu) *reader {
	w.stopwatch.restart(g.PCI)
	return &reader{lib: w.lib, gpu: g.handle, driverVersion: w.driverVersion, answered: func() { w.stopwatch.restart(g.PCI) }}
}

type watcher struct {
	options
	lib           library
	inbox         *inbox
	stopwatch     *stopwatch
	confidential  bool
	isCalm        bool // at the last inventory
	driverVersion string
	gpus          []gpu // by index
}

// A gpu is what is remembered between readings, since a lost GPU says nothing.
type gpu struct {
	wire.Device
	handle     nvml.Device
	result     nvml.Return // of the last attempt to reach it
	listener   *listener   // nil until its events are registered
	persistent bool        // whether persistence mode is on; read only where it matters
	gauges
}

func (w *watcher) read() (*wire.Inventory, error) {
	if w.driverVersion == "" {
		w.driverVersion, _ = call(w.lib, "nvmlSystemGetDriverVersion", w.lib.SystemGetDriverVersion)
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
	wasCalm := w.isCalm
	w.isCalm = w.pace.IsCalm()
	for i := range w.gpus {
		g := &w.gpus[i]
		if wasCalm && !w.isCalm {
			g.expire() // what is read slowly may be minutes old
		}
		w.measure(g)
		w.inbox.unavailable.read(g.Device.Device, inventory.Began)
		if g.listener != nil && g.listener.stalled() {
			inventory.Stalled = true
		}
		// A confidential GPU starts only once between resets, and without persistence
		// mode the driver stops it when its last client goes.
		if w.confidential && !g.persistent {
			inventory.Fragile = true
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
	count, result := call(w.lib, "nvmlDeviceGetCount_v2", w.lib.DeviceGetCount)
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
	w.stopwatch.restart(g.PCI)
	defer w.stopwatch.stop()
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
	if g.listener != nil {
		return g.listener.trouble()
	}
	var err error
	if g.listener, err = w.inbox.listen(g.handle, g.PCI); err != nil {
		return err.Error()
	}
	return ""
}

// identify asks which GPU is at g's index. It fails if that gives no address.
func (w *watcher) identify(g *gpu) nvml.Return {
	handle, result := call(w.lib, "nvmlDeviceGetHandleByIndex_v2", with(w.lib.DeviceGetHandleByIndex, g.Index.Value))
	if result != nvml.SUCCESS {
		return result
	}
	pci, result := call(w.lib, "nvmlDeviceGetPciInfo_v3", handle.GetPciInfo)
	if result != nvml.SUCCESS {
		return result
	}
	g.handle, g.PCI = handle, addressOf(pci)
	w.inbox.addresses.Store(handle, g.PCI)
	if uuid, result := call(w.lib, "nvmlDeviceGetUUID", handle.GetUUID); result == nvml.SUCCESS {
		g.UUID = uuid
	}
	return nvml.SUCCESS
}

// measure replaces a GPU's readings.
func (w *watcher) measure(g *gpu) {
	r := w.readerOf(g)
	defer w.stopwatch.stop()
	g.Readings = model.Readings{}
	if r.note(g.result) {
		// An event often comes with new counts, or a repair that is due.
		if _, hadEvent := w.inbox.heard.LoadAndDelete(g.PCI); hadEvent {
			g.expire()
		}
		g.read(r, &g.Device.Device, w.sysRoot)
		if w.confidential {
			mode, ok := try(r, "nvmlDeviceGetPersistenceMode", g.handle.GetPersistenceMode)
			g.persistent = mode == nvml.FEATURE_ENABLED || !ok && g.persistent
		}
	}
	// An error of another kind is no evidence either way.
	g.Lost = r.lost || g.Lost && g.result != nvml.SUCCESS
	if g.Lost || g.result != nvml.SUCCESS {
		g.Instances, g.InstancesUnknown = nil, true
		g.Users, g.UsersUnknown = nil, true
	}
	g.Unresponsive = false
	switch {
	case g.Lost:
		g.Readings, g.gauges = model.Readings{}, gauges{}
	case r.needsReset:
		g.expire() // or an inventory without the call that said so would look like a reset
		g.Readings.Recovery = model.Some(cmp.Or(g.Readings.Recovery.Value, model.RecoveryReset))
	case !hasGauges(g.Readings):
		// A GPU's name may come from the library's memory, so only a reading is an answer.
		g.Unresponsive = r.failures > 0
	case r.lacksRecovery:
		// Before driver 565 a reset that is due shows only in calls that fail.
		g.Readings.Recovery = model.Some(model.RecoveryNone)
	}
}

func addressOf(pci nvml.PciInfo) model.PCI {
	return model.PCI(fmt.Sprintf("%04x:%02x:%02x", pci.Domain, pci.Bus, pci.Device))
}
