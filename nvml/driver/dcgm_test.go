//go:build cgo

package driver_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/NVIDIA/go-dcgm/pkg/dcgm"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func dcgmNode(t *testing.T, gpus int, without ...string) (*simnode.Node, *nvml.DCGM) {
	t.Helper()
	node := simnode.ForTest(t, simnode.Options{GPUs: gpus, DCGM: true, WithoutDCGMSymbols: without})
	return node, &nvml.DCGM{Engine: simnode.EngineAddress, Path: node.DCGMLibrary(), Program: self(t), Period: period}
}

func connect(t *testing.T, source *nvml.DCGM) *watch {
	t.Helper()
	w := start(t, source)
	wantEqual(t, model.SourceStatus{Source: model.DCGM, State: model.SourceOK}, next[model.SourceStatus](w))
	return w
}

func raise(t *testing.T, node *simnode.Node, gpu, code int) {
	t.Helper()
	must(t, node.Raise(simnode.Xid{GPU: gpu, Code: code, Via: simnode.ViaDCGM}))
}

// wantFault checks the next fault, and returns its window.
func (w *watch) wantFault(gpu simnode.GPU, code int, historic bool) model.Window {
	w.t.Helper()
	got := next[model.Fault](w)
	want := model.Fault{Signal: model.Signal{Kind: model.Xid, Code: code}, Source: model.DCGM, PCI: model.PCI(gpu.PCI), Historic: historic, Window: got.Window}
	wantEqual(w.t, want, got)
	return got.Window
}

// wantNoFault reads on past a sweep.
func (w *watch) wantNoFault() {
	w.t.Helper()
	for inventories := 0; inventories < 8; {
		switch seen := next[model.Observation](w).(type) {
		case model.Fault:
			w.t.Errorf("unwanted fault %+v", seen)
		case model.Inventory:
			inventories++
		}
	}
}

func TestDCGMNamesEveryGPU(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 10)
	inventory := next[model.Inventory](start(t, source))
	slices.Reverse(inventory.Devices) // the stand-in's own numbering
	want := devicesOf(node)
	for i := range want {
		want[i].UsersUnknown = true
	}
	wantDevices(t, inventory, want)
	if inventory.Source != model.DCGM || inventory.DriverVersion != simnode.DriverVersion {
		t.Errorf("inventory is from %q, driver %q", inventory.Source, inventory.DriverVersion)
	}
}

func TestDCGMsReadingsAgreeWithNVMLs(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 1)
	want := wear(t, node).Readings
	want.NVLinks, want.PCIe = nil, model.PCIeLink{Replays: want.PCIe.Replays}
	forget(&want.Fabric)
	forget(&want.Utilization)
	forget(&want.ECC.SRAMCorrected, &want.ECC.SRAMUncorrected)
	forget(&want.ECC.SRAMThresholdExceeded)
	wantEqual(t, want, connect(t, source).freshDevice().Readings)

	must(t, node.ForgetField(int(dcgm.DCGM_FI_DEV_GPU_RECOVERY_ACTION)))
	must(t, node.RemoveReadings(0, simnode.Power, simnode.Temperature))
	must(t, node.SetGPU(0, "serial", ""))
	forget(&want.Recovery)
	forget(&want.PowerMilliwatts, &want.TemperatureC)
	older := connect(t, &nvml.DCGM{Engine: source.Engine, Path: source.Path, Program: source.Program, Period: period}).freshDevice()
	wantEqual(t, want, older.Readings)
	wantEqual(t, "", older.Serial)
}

func TestEverySampleArrivesOnceAndEarlierOnesAreHistory(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 2)
	raise(t, node, 1, 48)
	w := start(t, source)
	w.wantFault(node.GPUs[1], 48, true)
	next[model.SourceStatus](w)

	before, now := clock.Uptime(), time.Now()
	var samples []simnode.Sample
	for i, value := range []int64{13, 13, simnode.Blank, 0, 31, 13} {
		samples = append(samples, simnode.Sample{Value: value, Stamp: now.Add(time.Duration(i) * time.Microsecond)})
	}
	must(t, node.StoreSample(samples...))
	for _, code := range []int{13, 13, 31, 13} {
		if window := w.wantFault(node.GPUs[0], code, false); window.After > before || window.By < before-2*time.Millisecond {
			t.Errorf("window %+v misses the Xid at %v", window, before)
		}
	}
	w.wantNoFault()
}

func TestAReconnectFillsTheGapAndRepeatsNothing(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 1)
	w := connect(t, source)
	raise(t, node, 0, 31)
	w.wantFault(node.GPUs[0], 31, false)

	must(t, node.StopEngine())
	wantError(t, w.end(), simnode.EngineAddress, "nv-hostengine is running")
	raise(t, node, 0, 48)
	raise(t, node, 0, 63)
	wantError(t, start(t, source).end(), "cannot reach", simnode.EngineAddress, "--dcgm")

	must(t, node.StartEngine())
	w = start(t, source)
	w.wantFault(node.GPUs[0], 48, false)
	w.wantFault(node.GPUs[0], 63, false)
	w.wantNoFault()
}

func TestAnXidThatTheKernelLogMisdatedIsStillNews(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 3)
	w := connect(t, source)
	replayEnds := clock.Uptime() + wire.Replay
	until(w, func(i model.Inventory) bool { return i.Began > replayEnds })
	w.wantNoFault()
	for i, drift := range []time.Duration{-20 * time.Minute, -3 * time.Hour, 3 * time.Hour} {
		before := clock.Uptime()
		must(t, node.StoreSample(simnode.Sample{GPU: i, Value: 119, Stamp: time.Now().Add(drift)}))
		if window := w.wantFault(node.GPUs[i], 119, false); window.After > before || window.By < before {
			t.Errorf("drift %v: window %+v misses the Xid at %v", drift, window, before)
		}
		w.wantNoFault()
	}
}

func TestARestartedEngineRepeatsNoXidOfTheKernelLog(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 1)
	w := connect(t, source)
	must(t, node.Raise(simnode.Xid{Code: 120, Via: simnode.ViaAll}))
	w.wantFault(node.GPUs[0], 120, false)
	w.wantNoFault()

	must(t, node.RestartEngine(time.Microsecond))
	wantError(t, w.end(), simnode.EngineAddress)
	start(t, source).wantNoFault()
}

func TestDCGMFollowsMIGLayoutsAndLeaksNoGroups(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 1)
	w := connect(t, source)
	for parts := 7; parts > 1; parts-- {
		want := splitMIG(t, node, parts)
		for i := range want {
			forget(&want[i].Start)
		}
		wantEqual(t, want, w.untilDevice(func(d model.Device) bool { return len(d.Instances) == parts }).Instances)
	}

	for _, mig := range []simnode.Instance{{GPUInstance: 8}, {GPUInstance: 7, ComputeInstance: simnode.NoInstance}} {
		now := time.Now()
		must(t, node.StoreSample(simnode.Sample{MIG: &mig, Value: 94, Stamp: now}))
		got := next[model.Fault](w)
		if got.Code != 94 || got.GPUInstance != model.Some(int(mig.GPUInstance)) || got.ComputeInstance.Known != (mig.ComputeInstance == 0) {
			t.Errorf("fault = %+v, want 94 on %+v", got, mig)
		}
		must(t, node.StoreSample(simnode.Sample{Value: 94, Stamp: now}))
		w.wantNoFault()
	}
}

func TestAlertsLeaveOutWhatIsNoNews(t *testing.T) {
	t.Parallel()
	alert := func(watch dcgm.HealthSystem, code dcgm.HealthCheckErrorCode, message string) simnode.Alert {
		return simnode.Alert{Watch: uint32(watch), Code: int(code), Failing: watch == dcgm.DCGM_HEALTH_WATCH_NVLINK, Message: message}
	}
	noNews := []simnode.Alert{
		alert(dcgm.DCGM_HEALTH_WATCH_MEM, dcgm.DCGM_FR_XID_ERROR, "XID 31"),
		alert(dcgm.DCGM_HEALTH_WATCH_ALL, dcgm.DCGM_FR_UNCONTAINED_ERROR, "XID 95"),
		alert(dcgm.DCGM_HEALTH_WATCH_POWER, dcgm.DCGM_FR_CLOCK_THROTTLE_POWER, "power capped"),
		alert(dcgm.DCGM_HEALTH_WATCH_NVLINK, dcgm.DCGM_FR_NVLINK_DOWN, "link 0 is down"),
	}
	node, source := dcgmNode(t, 1)
	must(t, node.SetAlerts(0, noNews...))
	w := connect(t, source)
	wantEqual(t, nil, w.freshDevice().Readings.Alerts)

	must(t, node.SetAlerts(0, append(noNews,
		alert(dcgm.DCGM_HEALTH_WATCH_PCIE, dcgm.DCGM_FR_PCI_REPLAY_RATE, "many replays"),
		alert(dcgm.DCGM_HEALTH_WATCH_NVLINK, dcgm.DCGM_FR_NVLINK_DOWN, "link 1 is down"))...))
	want := []model.Alert{{Watch: "pcie", Message: "many replays"}, {Watch: "nvlink", Failing: true, Message: "link 1 is down"}}
	wantEqual(t, want, w.untilDevice(func(d model.Device) bool { return len(d.Readings.Alerts) > 0 }).Readings.Alerts)

	must(t, node.SetAlerts(0))
	w.untilDevice(func(d model.Device) bool { return len(d.Readings.Alerts) == 0 })
}

func TestDCGMKeepsALostGPUsNameAndHearsOneThatComesBack(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 3)
	must(t, node.LoseGPU(0))
	w := start(t, source)
	wantError(t, errors.New(next[model.SourceStatus](w).Detail), "cannot read its address")

	raise(t, node, 2, 79)
	w.wantFault(node.GPUs[2], 79, false)
	want := devicesOf(node)[2]
	want.Lost, want.UsersUnknown = true, true
	wantEqual(t, want, w.untilDevice(func(d model.Device) bool { return d.Lost }))

	must(t, node.HealGPU(0))
	until(w, func(status model.SourceStatus) bool { return status.Detail == "" })
	wantEqual(t, lost(want), w.freshDevice())
	raise(t, node, 0, 13)
	w.wantFault(node.GPUs[0], 13, false)
}

func TestAnEngineThatStopsReadingIsDown(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 1)
	w := connect(t, source)
	must(t, node.Raise(simnode.Xid{Code: 119, Via: simnode.ViaLog}))
	status := next[model.SourceStatus](w)
	wantEqual(t, model.SourceDown, status.State)
	wantError(t, errors.New(status.Detail), "Xid 119", "kernel log")
	wantEqual(t, true, w.freshDevice().Unresponsive)
	w.cancel()
	_ = w.end()
	must(t, node.RestartEngine(0))
	wantError(t, start(t, source).end(), "can read no GPU", "restart it", "reboot")
}

func TestAnEngineThatGoesAwayInTheMiddleOfAReadingSaysNothingOfTheGPUs(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 1)
	raise(t, node, 0, 31)
	must(t, node.Hang("dcgmHealthCheck"))
	w := start(t, source)
	w.wantFault(node.GPUs[0], 31, true) // which is sent just before the first reading
	must(t, errors.Join(node.StopEngine(), node.Heal()))
	for seen := range w.reports {
		if inventory, isOne := seen.(model.Inventory); isOne {
			t.Errorf("got %+v", inventory)
		}
	}
	wantError(t, w.end(), simnode.EngineAddress, "nv-hostengine is running")
}

func TestAHungEngineIsLeft(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 1)
	source.Silence = time.Second
	must(t, node.Hang("dcgmGetValuesSince_v2"))
	wantError(t, start(t, source).end(), "host engine has hung for 1s")
}

func TestAMissingDCGMSymbolIsNamedOrDoneWithout(t *testing.T) {
	t.Parallel()
	for _, symbol := range []string{"errorString", "dcgmUpdateAllFields", "dcgmGetValuesSince_v2"} {
		_, source := dcgmNode(t, 1, symbol)
		wantError(t, start(t, source).end(), "has no "+symbol, "--dcgm-library")
	}

	node, source := dcgmNode(t, 1, "dcgmHealthCheck", "dcgmGetGpuStatus", "dcgmGetGpuInstanceHierarchy")
	w := start(t, source)
	if status := next[model.SourceStatus](w); status.State != model.SourceOK || !strings.Contains(status.Detail, "no health watches") {
		t.Errorf("status = %+v, want ok with a word on the health watches", status)
	}
	wantEqual(t, true, w.freshDevice().InstancesUnknown)
	raise(t, node, 0, 48)
	w.wantFault(node.GPUs[0], 48, false)
}

func TestTheWrongLibraryForDCGMIsRefused(t *testing.T) {
	t.Parallel()
	node, source := dcgmNode(t, 1)
	library, err := os.ReadFile(node.DCGMLibrary())
	must(t, err)
	older, text := filepath.Join(node.Dir, "lib", "older.so"), filepath.Join(node.Dir, "lib", "text.so")
	must(t, os.WriteFile(older, bytes.ReplaceAll(library, []byte("libdcgm.so.4"), []byte("libdcgm.so.3")), 0o644))
	must(t, os.WriteFile(text, []byte("text"), 0o644))
	for path, cause := range map[string]string{
		node.Library(): "has no", older: "another version", text: "cannot load DCGM", node.Dir: "not a file", node.Dir + "/gone": "no such file",
	} {
		source.Path = path
		wantError(t, start(t, source).end(), cause, "--dcgm-library")
	}
}
