//go:build cgo

package driver_test

import (
	"errors"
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

func TestATimeoutThatTheGPUSurvivesIsNoFaultOnADriverThatCallsItUnavailable(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1, Driver: "580.82.07"})
	w := watchNode(t, node)
	wantEqual(t, nil, w.heardOf(node, 119))
	for survived, began := clock.Uptime()+4*time.Second, model.Uptime(0); began < survived; {
		switch seen := next[model.Observation](w).(type) {
		case model.Fault:
			t.Fatalf("unwanted fault %+v", seen)
		case model.Inventory:
			began = seen.Began
		}
	}

	// Nor is it one when the GPU needs a reset later, for some other reason.
	must(t, node.SetReadings(0, simnode.Readings{simnode.Recovery: 1}))
	w.wantNoFault()
}

func TestATimeoutThatTheGPUBearsOutIsAFaultOnSuchADriver(t *testing.T) {
	t.Parallel()
	timeout := func(node *simnode.Node) error { return node.Raise(simnode.Xid{Code: 119}) }
	for name, follow := range map[string]func(*simnode.Node) error{
		"it is the third": func(node *simnode.Node) error { return errors.Join(timeout(node), timeout(node)) },
		"calls time out":  func(node *simnode.Node) error { return node.FailGPU(0, "nvmlDeviceGetPciInfo_v3", simnode.Timeout) },
		"a call hangs":    func(node *simnode.Node) error { return node.HangGPU(0, "nvmlDeviceGetPowerUsage") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := simnode.ForTest(t, simnode.Options{GPUs: 1, Driver: "580.82.07"})
			w := startWatch(t, nvml.Library{Path: node.Library(), Silence: 9 * time.Second})
			next[model.Inventory](w)
			must(t, errors.Join(follow(node), timeout(node)))
			wantEqual(t, model.Unavailable, next[model.Fault](w).Kind)
		})
	}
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
		uncorrected := uint64(i + 1)
		must(t, node.SetReadings(0, simnode.Readings{simnode.VolatileUncorrected: uncorrected}))
		must(t, node.RaiseEvent(0, event))
		wantEqual(t, count(uncorrected), next[model.Inventory](w).Devices[0].Readings.ECC.VolatileUncorrected)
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
