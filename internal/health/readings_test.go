package health

import (
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func (n *node) readFor(d time.Duration, readings model.Readings) {
	n.devices[0].Readings = readings
	for end := n.now.Boot + d; n.now.Boot < end; n.wait(2 * time.Second) {
		n.read()
	}
}

func TestReadingsSetTheGPUsStateAndRestartNothing(t *testing.T) {
	slowLink := model.PCIeLink{Generation: model.Some(1), MaxGeneration: model.Some(5), Width: model.Some(16), MaxWidth: model.Some(16)}
	busyLink := slowLink
	busyLink.Busy = model.Some(true)
	for name, test := range map[string]struct {
		readings model.Readings
		state    model.State
		action   model.Action
	}{
		"nothing supported": {model.Readings{}, model.Healthy, model.NoAction},
		"power cap":         {model.Readings{Throttle: model.Some(model.ThrottlePowerCap)}, model.Healthy, model.NoAction},
		"idle link":         {model.Readings{PCIe: slowLink}, model.Healthy, model.NoAction},
		"unused NVLink":     {model.Readings{NVLinks: []model.NVLink{{}}}, model.Healthy, model.NoAction},
		"busy link":         {model.Readings{PCIe: busyLink}, model.Degraded, model.Inspect},
		"heat":              {model.Readings{Throttle: model.Some(model.ThrottleHardwareThermal)}, model.Degraded, model.Inspect},
		"power brake":       {model.Readings{Throttle: model.Some(model.ThrottlePowerBrake)}, model.Degraded, model.Inspect},
		"fabric":            {model.Readings{Fabric: model.Some(model.FabricFailed)}, model.Degraded, model.Inspect},
		"remap pending":     {model.Readings{Repairs: model.Repairs{Pending: model.Some(true)}}, model.Draining, model.ResetWhenIdle},
		"reboot required":   {model.Readings{Recovery: model.Some(model.RecoveryReboot)}, model.Draining, model.RebootNode},
		"remap failed":      {model.Readings{Repairs: model.Repairs{Failed: model.Some(true)}}, model.Failed, model.ReplaceGPU},
		"SRAM threshold":    {model.Readings{ECC: model.ECC{SRAMThresholdExceeded: model.Some(true)}}, model.Failed, model.ReplaceGPU},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.start("trainer", whole(0))
			n.readFor(time.Minute, test.readings)
			n.wantGPU(0, test.state, test.action)
			n.wantFailed()
		})
	}
}

func TestStateDoesNotFlap(t *testing.T) {
	n := newNode(t)
	hot, cool := model.Readings{Throttle: model.Some(model.ThrottleSoftwareThermal)}, model.Readings{Throttle: model.Some[model.Throttle](0)}
	n.readFor(2*time.Second, hot)
	n.wantGPU(0, model.Healthy, model.NoAction)
	for range 5 {
		n.readFor(10*time.Second, hot)
		n.readFor(30*time.Second, cool)
		n.wantGPU(0, model.Degraded, model.Inspect)
	}
	n.readFor(time.Minute, cool)
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestNVLinkThatGoesDownDegrades(t *testing.T) {
	n := newNode(t)
	n.readFor(2*time.Second, model.Readings{NVLinks: []model.NVLink{{Index: 3, Up: true}}})
	n.readFor(time.Minute, model.Readings{NVLinks: []model.NVLink{{Index: 3}}})
	n.wantGPU(0, model.Degraded, model.Inspect)
}

func TestGPUThatNVMLStopsListingIsNotForgotten(t *testing.T) {
	n := newNode(t)
	n.devices = n.devices[:3]
	n.readFor(time.Minute, model.Readings{})
	n.wantGPU(3, model.Degraded, model.Inspect)
}

func TestSlowLinkMustShowTwiceInARow(t *testing.T) {
	n := newNode(t)
	idle := model.Readings{PCIe: model.PCIeLink{Width: model.Some(8), MaxWidth: model.Some(16)}}
	busy := idle
	busy.PCIe.Busy = model.Some(true)
	for range 3 {
		n.readFor(2*time.Second, busy)
		n.readFor(time.Minute, idle)
	}
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestDCGMsReadingsGiveWayToNVMLs(t *testing.T) {
	n := newNode(t)
	n.readFor(2*time.Second, model.Readings{TemperatureC: model.Some(60)})
	n.set(model.NVML, model.SourceDown)
	for _, want := range []int{60, 70} {
		device := model.Device{PCI: pci(0), UUID: uuid(0), Readings: model.Readings{TemperatureC: model.Some(70)}}
		n.observe(model.Inventory{Source: model.DCGM, Began: n.now.Boot, Devices: []model.Device{device}})
		if got := n.gpu(0).Readings.TemperatureC.Value; got != want {
			t.Errorf("got %d, want %d", got, want)
		}
		n.wait(time.Minute)
	}
}

func TestMIGModeTakesNoNVLinkDown(t *testing.T) {
	n := newNode(t)
	n.readFor(2*time.Second, model.Readings{NVLinks: []model.NVLink{{Index: 3, Up: true}}})
	n.readFor(time.Minute, model.Readings{NVLinks: []model.NVLink{{Index: 3}}, MIG: true})
	n.wantGPU(0, model.Healthy, model.NoAction)
}

func TestFabricTroubleDegradesAfterItsGrace(t *testing.T) {
	for grace, readings := range map[time.Duration]model.Readings{
		5 * time.Minute:  {Fabric: model.Some(model.FabricInProgress)},
		30 * time.Second: {Fabric: model.Some(model.FabricCompleted), FabricTrouble: []string{"bandwidth is degraded"}},
	} {
		n := newNode(t)
		n.readFor(grace, readings)
		n.wantGPU(0, model.Healthy, model.NoAction)
		n.readFor(4*time.Second, readings)
		n.wantGPU(0, model.Degraded, model.Inspect)
	}
}

func TestOnlyALossOfLanesDegrades(t *testing.T) {
	lanes := func(width int) model.Readings {
		return model.Readings{PCIe: model.PCIeLink{Width: model.Some(width), MaxWidth: model.Some(16), Busy: model.Some(true)}}
	}
	n := newNode(t)
	n.readFor(time.Minute, lanes(8))
	n.wantGPU(0, model.Healthy, model.NoAction)
	n.reboot()
	n.readFor(time.Minute, lanes(4))
	n.wantGPU(0, model.Degraded, model.Inspect)
}

func (n *node) alert() {
	device := model.Device{PCI: pci(0), UUID: uuid(0), Readings: model.Readings{Alerts: []model.Alert{{Watch: "pcie", Message: "too many replays"}}}}
	n.set(model.DCGM, model.SourceOK)
	for range 2 {
		n.wait(2 * time.Second)
		n.observe(model.Inventory{Source: model.DCGM, Began: n.now.Boot, Devices: []model.Device{device}})
	}
	n.wantGPU(0, model.Degraded, model.Inspect)
}

func TestDCGMsWarningDoesNotOutliveDCGM(t *testing.T) {
	for _, state := range []model.SourceState{model.SourceOff, model.SourceDown} {
		n := newNode(t)
		n.alert()
		n.tracker.sources[model.DCGM] = model.SourceStatus{Source: model.DCGM, State: state}
		n.restartAgent(func() {})
		n.readFor(2*time.Minute, model.Readings{})
		n.wantGPU(0, model.Healthy, model.NoAction)
	}
}

func TestClearedGPUStillShowsWhatWillComeBack(t *testing.T) {
	n := newNode(t)
	n.readFor(time.Minute, model.Readings{PCIe: model.PCIeLink{Generation: model.Some(1), MaxGeneration: model.Some(5), Busy: model.Some(true)}})
	n.alert()
	n.observe(model.Clear{GPU: uuid(0)})
	n.wantGPU(0, model.Healthy, model.NoAction)
	if symptoms := n.gpu(0).Symptoms; len(symptoms) != 2 {
		t.Errorf("got %q, want PCIe's and DCGM's", symptoms)
	}
}
