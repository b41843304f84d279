//go:build cgo

package driver_test

import (
	"testing"

	"github.com/NVIDIA/go-dcgm/pkg/dcgm"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/nvml"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestACalmChildListsOnlyProcessesAndStillMissesNothing(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	calm := new(pace.Pace)
	calm.Set(true)
	w := startWatch(t, nvml.Library{Path: node.Library(), Pace: calm})
	next[model.SameUsers](w)

	must(t, node.SetUsers(1, simnode.User{PID: 41001}))
	until(w, func(inventory model.Inventory) bool { return len(inventory.Devices[1].Users) == 1 })
	same := next[model.SameUsers](w)

	must(t, node.Raise(simnode.Xid{GPU: 0, Code: 31, Via: simnode.ViaNVML}))
	if event := next[model.Fault](w); event.Code != 31 || event.Window.By < same.Began {
		t.Errorf("the event is %+v", event)
	}

	must(t, node.LoseGPU(0))
	until(w, func(inventory model.Inventory) bool { return inventory.Devices[0].Lost })
	for range 20 { // rounds, most of which would be glances
		if same, isGlance := (<-w.reports).(model.SameUsers); isGlance {
			t.Fatalf("a lost GPU passed for one with the same processes at %v", same.Began)
		}
	}
}

func TestACalmChildAsksTheHealthWatchesAtEachInventory(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 1)
	source.Pace = new(pace.Pace)
	source.Pace.Set(true)
	w := connect(t, source)
	next[model.Inventory](w)

	must(t, node.SetAlerts(0, simnode.Alert{Watch: uint32(dcgm.DCGM_HEALTH_WATCH_PCIE), Code: int(dcgm.DCGM_FR_PCI_REPLAY_RATE), Message: "many replays"}))
	raised := clock.Uptime()
	inventory := until(w, func(inventory model.Inventory) bool { return inventory.Began > raised })
	wantEqual(t, []model.Alert{{Watch: "pcie", Message: "many replays"}}, inventory.Devices[0].Readings.Alerts)
}
