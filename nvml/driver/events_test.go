//go:build cgo

package driver_test

import (
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// heardOf raises Xids on GPU 0, and returns all that NVML makes of them.
func (w *watch) heardOf(node *simnode.Node, codes ...int) (heard []string) {
	w.t.Helper()
	const last = 999
	for _, code := range append(codes, last) {
		must(w.t, node.Raise(simnode.Xid{Code: code, Channels: 2}))
	}
	for fault := next[model.Fault](w); fault.Code != last; fault = next[model.Fault](w) {
		heard = append(heard, fault.String())
	}
	return heard
}

func TestAFatalTimeoutArrivesThoughItRaisesNoXidEvent(t *testing.T) {
	t.Parallel()
	const unavailable = "Unavailable GPU"
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	wantEqual(t, nil, w.heardOf(node, 119, 119))
	must(t, node.HealGPU(0))
	wantEqual(t, nil, w.heardOf(node, 119, 119))
	wantEqual(t, []string{unavailable}, w.heardOf(node, 119))
	wantEqual(t, []string{unavailable}, w.heardOf(node, 175))
	wantEqual(t, []string{"Xid 120", "Xid 120", "Xid 94", "Xid 95"}, w.heardOf(node, 120, 63, 94, 95))
	wantEqual(t, []string{unavailable, "Xid 79", "Xid 79"}, w.heardOf(node, 79))
}

func TestAnOlderDriverIsAskedOnlyForTheEventsThatItHas(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1, Driver: "550.163.01"})
	wantEqual(t, []string{"Xid 31"}, watchNode(t, node).heardOf(node, 175, 31))
}

func TestEventsOfRecoveryAndPoisonBringAReadingAtOnce(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := start(t, &nvml.Library{Path: node.Library(), Program: self(t), Period: time.Hour, Silence: time.Hour})
	next[model.Inventory](w)
	for i, event := range []simnode.Event{simnode.RecoveryActionEvent, simnode.FatalPoisonEvent, simnode.NonFatalPoisonEvent} {
		errors := uint64(i + 1)
		must(t, node.SetReadings(0, simnode.Readings{simnode.VolatileUncorrected: errors}))
		must(t, node.RaiseEvent(0, event))
		wantEqual(t, count(errors), next[model.Inventory](w).Devices[0].Readings.ECC.VolatileUncorrected)
	}
}

func TestAnEventIsOfTheGPUThatItNamesWhicheverSetGetsIt(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 4})
	must(t, node.ShareEvents(0))
	w := watchNode(t, node)
	must(t, node.LoseGPU(3))
	for _, gpu := range node.GPUs {
		must(t, node.Raise(simnode.Xid{GPU: gpu.Index, Code: 48}))
		wantEqual(t, model.PCI(gpu.PCI), next[model.Fault](w).PCI)
	}
}

func TestAHungCallNamesItsGPUBeforeTheChildIsKilled(t *testing.T) {
	t.Parallel()
	const silence = 6 * time.Second
	for _, function := range []string{"nvmlDeviceGetPowerUsage", "nvmlDeviceGetHandleByIndex_v2"} {
		t.Run(function, func(t *testing.T) {
			t.Parallel()
			node := simnode.ForTest(t, simnode.Options{GPUs: 3})
			w := startWatch(t, nvml.Library{Path: node.Library(), Silence: silence})
			before := next[model.Inventory](w).Began
			must(t, node.HangGPU(1, function))
			got := next[model.NoAnswer](w)
			if got.PCI != model.PCI(node.GPUs[1].PCI) || got.Since < before || clock.Uptime()-got.Since < silence/4 {
				t.Errorf("at %v got %+v, want GPU 1 after a wait", clock.Uptime(), got)
			}
		})
	}
}

func TestAHungCallAboutNoGPUNamesNone(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	w := startWatch(t, nvml.Library{Path: node.Library(), Silence: 3 * time.Second})
	next[model.Inventory](w)
	must(t, node.Hang("nvmlDeviceGetCount_v2"))
	for observation := range w.reports {
		if _, ok := observation.(model.NoAnswer); ok {
			t.Errorf("got %+v", observation)
		}
	}
	wantError(t, w.err, "has hung")
}
