//go:build cgo

package driver_test

import (
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func wantEqual[T any](t *testing.T, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func firstDevice(t *testing.T, node *simnode.Node) model.Device {
	t.Helper()
	return next[model.Inventory](startWatch(t, nvml.Library{Path: node.Library(), SysRoot: node.SysRoot()})).Devices[0]
}

func (w *watch) untilDevice(holds func(model.Device) bool) model.Device {
	w.t.Helper()
	return until(w, func(i model.Inventory) bool { return holds(i.Devices[0]) }).Devices[0]
}

// freshDevice returns the first GPU from an inventory that begins after now.
func (w *watch) freshDevice() model.Device {
	w.t.Helper()
	now := clock.Uptime()
	return until(w, func(i model.Inventory) bool { return i.Began > now }).Devices[0]
}

func count(number uint64) model.Optional[uint64] { return model.Some(number) }

// wear gives GPU 0 readings that all differ, and returns what NVML should make of it.
func wear(t *testing.T, node *simnode.Node) model.Device {
	t.Helper()
	must(t, node.SetReadings(0, simnode.Readings{
		simnode.Temperature: 83, simnode.Power: 612_345, simnode.MemoryUsed: 60 << 30, simnode.Utilization: 97,
		simnode.Throttle: 0x24, simnode.Recovery: 4, simnode.PCIeGeneration: 3, simnode.PCIeWidth: 8, simnode.PCIeReplays: 12,
		simnode.VolatileCorrected: 5, simnode.VolatileUncorrected: 1, simnode.AggregateCorrected: 5 << 32, simnode.AggregateUncorrected: 6,
		simnode.SRAMCorrected: 7, simnode.SRAMParity: 8, simnode.SRAMDoubleBit: 2, simnode.SRAMExceeded: 1,
		simnode.RowsCorrectable: 9, simnode.RowsUncorrectable: 11, simnode.RemapPending: 1,
		simnode.LinkUp(3): 0, simnode.LinkErrors(17): 1 << 40,
	}))
	must(t, node.SetUsers(0,
		simnode.User{PID: 300, MemoryBytes: 3 << 30, Context: simnode.MPSClient},
		simnode.User{PID: 100, MemoryBytes: 1 << 30},
		simnode.User{PID: 200, Context: simnode.Graphics}))
	device := devicesOf(node)[0]
	device.Users = []model.User{{PID: 300, MemoryBytes: count(3 << 30), MPSClient: true}, {PID: 100, MemoryBytes: count(1 << 30)}, {PID: 200}}
	device.Readings = model.Readings{
		TemperatureC: model.Some(83), PowerMilliwatts: model.Some(612_345), PowerLimitMilliW: model.Some(700_000),
		Utilization:     model.Some(model.Utilization{GPU: 97}),
		MemoryUsedBytes: count(60 << 30), MemoryTotalBytes: count(81559 << 20),
		ECC: model.ECC{
			VolatileCorrected: count(5), VolatileUncorrected: count(1), AggregateCorrected: count(5 << 32), AggregateUncorrected: count(6),
			SRAMCorrected: count(7), SRAMUncorrected: count(10), SRAMThresholdExceeded: model.Some(true),
		},
		Repairs:  model.Repairs{RowsCorrectable: model.Some(9), RowsUncorrectable: model.Some(11), Pending: model.Some(true), Failed: model.Some(false)},
		Recovery: model.Some(model.RecoveryDrainAndReset),
		Throttle: model.Some(model.ThrottlePowerCap | model.ThrottleSoftwareThermal),
		PCIe: model.PCIeLink{
			Generation: model.Some(3), MaxGeneration: model.Some(5), Width: model.Some(8), MaxWidth: model.Some(16),
			Replays: count(12), Busy: model.Some(true),
		},
		Fabric: model.Some(model.FabricCompleted),
	}
	links := make([]model.NVLink, simnode.Links)
	for i := range links {
		port := simnode.PortOf(0, i)
		links[i] = model.NVLink{Index: i, Up: true, Errors: count(0), RemotePCI: model.PCI(port.PCI()), RemotePort: model.Some(port.Number)}
	}
	links[3], links[17].Errors = model.NVLink{Index: 3, Errors: count(0)}, count(1<<40)
	device.Readings.NVLinks = links
	return device
}

func forget[T comparable](values ...*model.Optional[T]) {
	for _, value := range values {
		*value = model.Optional[T]{}
	}
}

func eachLink(change func(*model.NVLink)) func(*model.Device) {
	return func(d *model.Device) {
		for i := range d.Readings.NVLinks {
			change(&d.Readings.NVLinks[i])
		}
	}
}

func TestEveryReadingArrives(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	wantEqual(t, wear(t, node), firstDevice(t, node))
}

func TestAMissingSymbolCostsOnlyItsReading(t *testing.T) {
	t.Parallel()
	nothing := func(*model.Device) {} // another symbol does the job
	for _, test := range []struct {
		without []string // after "nvmlDeviceGet"
		costs   func(*model.Device)
	}{
		{[]string{"Temperature", "MemoryInfo_v2", "CurrentClocksEventReasons", "GpuFabricInfoV", "ComputeRunningProcesses_v3", "ComputeRunningProcesses_v2"}, nothing},
		{[]string{"UtilizationRates"}, func(d *model.Device) { forget(&d.Readings.Utilization) }},
		{[]string{"TemperatureV", "MemoryInfo", "CurrentClocksThrottleReasons", "GpuFabricInfo", "NvLinkErrorCounter", "MigMode"}, nothing},
		{[]string{"Temperature", "TemperatureV"}, func(d *model.Device) { forget(&d.Readings.TemperatureC) }},
		{[]string{"MemoryInfo", "MemoryInfo_v2"}, func(d *model.Device) { forget(&d.Readings.MemoryUsedBytes, &d.Readings.MemoryTotalBytes) }},
		{[]string{"CurrentClocksEventReasons", "CurrentClocksThrottleReasons"}, func(d *model.Device) { forget(&d.Readings.Throttle) }},
		{[]string{"GpuFabricInfo", "GpuFabricInfoV"}, func(d *model.Device) { forget(&d.Readings.Fabric) }},
		{[]string{"PowerUsage"}, func(d *model.Device) { forget(&d.Readings.PowerMilliwatts) }},
		{[]string{"EnforcedPowerLimit"}, func(d *model.Device) { forget(&d.Readings.PowerLimitMilliW) }},
		{[]string{"PerformanceState"}, func(d *model.Device) { forget(&d.Readings.PCIe.Busy) }},
		{[]string{"CurrPcieLinkGeneration"}, func(d *model.Device) { forget(&d.Readings.PCIe.Generation) }},
		{[]string{"MaxPcieLinkGeneration"}, func(d *model.Device) { forget(&d.Readings.PCIe.MaxGeneration) }},
		{[]string{"CurrPcieLinkWidth"}, func(d *model.Device) { forget(&d.Readings.PCIe.Width) }},
		{[]string{"MaxPcieLinkWidth"}, func(d *model.Device) { forget(&d.Readings.PCIe.MaxWidth) }},
		{[]string{"PcieReplayCounter"}, func(d *model.Device) { forget(&d.Readings.PCIe.Replays) }},
		{[]string{"TotalEccErrors"}, func(d *model.Device) {
			ecc := &d.Readings.ECC
			forget(&ecc.VolatileCorrected, &ecc.VolatileUncorrected, &ecc.AggregateCorrected, &ecc.AggregateUncorrected)
		}},
		{[]string{"SramEccErrorStatus"}, func(d *model.Device) {
			forget(&d.Readings.ECC.SRAMCorrected, &d.Readings.ECC.SRAMUncorrected)
			forget(&d.Readings.ECC.SRAMThresholdExceeded)
		}},
		{[]string{"RemappedRows", "RetiredPages", "RetiredPagesPendingStatus"}, func(d *model.Device) { d.Readings.Repairs = model.Repairs{} }},
		{[]string{"FieldValues"}, func(d *model.Device) {
			d.Readings.Recovery = model.Some(model.RecoveryNone)
			eachLink(func(link *model.NVLink) { forget(&link.RemotePort) })(d)
		}},
		{[]string{"FieldValues", "NvLinkErrorCounter", "NvLinkRemotePciInfo_v2"}, func(d *model.Device) {
			d.Readings.Recovery = model.Some(model.RecoveryNone)
			eachLink(func(link *model.NVLink) { *link = model.NVLink{Index: link.Index, Up: link.Up} })(d)
		}},
		{[]string{"NvLinkState"}, func(d *model.Device) { d.Readings.NVLinks = nil }},
		{[]string{"MPSComputeRunningProcesses_v3", "MPSComputeRunningProcesses_v2"}, func(d *model.Device) { d.Users = d.Users[1:] }},
		{[]string{
			"ComputeRunningProcesses_v3", "ComputeRunningProcesses_v2", "ComputeRunningProcesses",
			"GraphicsRunningProcesses_v3", "GraphicsRunningProcesses_v2",
		}, func(d *model.Device) { d.Users = d.Users[:1] }},
		{[]string{"UUID", "Name", "VbiosVersion", "MinorNumber"}, func(d *model.Device) {
			d.UUID, d.Model, d.VBIOS = "", "", ""
			forget(&d.Minor)
		}},
	} {
		t.Run(test.without[0], func(t *testing.T) {
			options := simnode.Options{GPUs: 1}
			for _, symbol := range test.without {
				options.WithoutSymbols = append(options.WithoutSymbols, "nvmlDeviceGet"+symbol)
			}
			node := simnode.ForTest(t, options)
			want := wear(t, node)
			test.costs(&want)
			wantEqual(t, want, firstDevice(t, node))
		})
	}
}

func TestAGeForceSaysWhatLittleItCan(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1, GeForce: true})
	want := devicesOf(node)[0]
	want.Readings = model.Readings{
		TemperatureC: model.Some(41), PowerMilliwatts: model.Some(19_200), PowerLimitMilliW: model.Some(450_000),
		Utilization:     model.Some(model.Utilization{}),
		MemoryUsedBytes: count(2 << 20), MemoryTotalBytes: count(24564 << 20), Throttle: model.Some[model.Throttle](1),
		Recovery: model.Some(model.RecoveryNone),
		PCIe: model.PCIeLink{
			Generation: model.Some(1), MaxGeneration: model.Some(4), Width: model.Some(16), MaxWidth: model.Some(16),
			Replays: count(0), Busy: model.Some(false),
		},
	}
	wantEqual(t, want, firstDevice(t, node))
}

func TestAnOlderGPURetiresPages(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	must(t, node.RemoveReadings(0, simnode.RowsCorrectable))
	must(t, node.SetReadings(0, simnode.Readings{simnode.PagesSingleBit: 5, simnode.PagesDoubleBit: 0, simnode.PagesPending: 1}))
	want := model.Repairs{PagesSingleBit: model.Some(5), PagesDoubleBit: model.Some(0), Pending: model.Some(true)}
	wantEqual(t, want, firstDevice(t, node).Readings.Repairs)
}

func TestOnlyRealWorkMakesALinkBusy(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	for _, test := range []struct {
		state, utilization uint64
		busy               bool
	}{{0, 0, false}, {8, 30, false}, {2, 30, true}} {
		must(t, node.SetReadings(0, simnode.Readings{simnode.PerformanceState: test.state, simnode.Utilization: test.utilization}))
		if got := w.freshDevice().Readings.PCIe.Busy; got != model.Some(test.busy) {
			t.Errorf("%+v: Busy = %+v", test, got)
		}
	}
}

func TestANarrowSlotIsTheMostThatALinkCanDo(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	for lanes, want := range map[int]int{8: 8, 32: 16, 0: 16} {
		must(t, node.SetSlotWidth(0, lanes))
		wantEqual(t, model.Some(want), firstDevice(t, node).Readings.PCIe.MaxWidth)
	}
}

func TestSlowReadingsFollowChanges(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	must(t, node.SetReadings(0, simnode.Readings{simnode.RemapFailed: 1, simnode.FabricStatus: 999, simnode.LinkUp(2): 0, simnode.LinkErrors(2): 4}))
	link := w.untilDevice(func(d model.Device) bool {
		r := d.Readings
		return r.Repairs.Failed.Value && r.Fabric.Value == model.FabricFailed && !r.NVLinks[2].Up && r.NVLinks[2].Errors.Value == 4
	}).Readings.NVLinks[2]
	wantEqual(t, model.PCI(simnode.PortOf(0, 2).PCI()), link.RemotePCI)
}

func TestWhatNeverChangesIsReadOnce(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	for _, function := range []string{"nvmlDeviceGetSerial", "nvmlDeviceGetMaxPcieLinkWidth", "nvmlDeviceGetNvLinkRemotePciInfo_v2"} {
		must(t, node.Crash(function))
	}
	for range 12 {
		wantEqual(t, node.GPUs[0].Serial, w.freshDevice().Serial)
	}
}

func TestAHungReadingDelaysNoXid(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	w := watchNode(t, node)
	must(t, node.Hang("nvmlDeviceGetPowerUsage"))
	// A window that opens this late shows that the next inventory has long been due.
	for due, after := clock.Uptime()+4*period, model.Uptime(0); after < due; {
		must(t, node.Raise(simnode.Xid{GPU: 1, Code: 31}))
		after = next[model.Fault](w).Window.After
	}
}

func TestResetRequiredReadsAsARecoveryAction(t *testing.T) {
	t.Parallel()
	for _, function := range []string{simnode.EveryCall, "nvmlDeviceGetPowerUsage", "nvmlDeviceGetTotalEccErrors"} {
		t.Run(function, func(t *testing.T) {
			node := simnode.ForTest(t, simnode.Options{GPUs: 1})
			w := watchNode(t, node)
			must(t, node.FailGPU(0, function, simnode.ResetRequired))
			w.untilDevice(func(d model.Device) bool { return d.Readings.Recovery.Value == model.RecoveryReset })
			for range 6 {
				if got := w.freshDevice(); got.Readings.Recovery.Value != model.RecoveryReset || got.Lost {
					t.Fatalf("the GPU flapped to %+v", got)
				}
			}
			must(t, node.HealGPU(0))
			w.untilDevice(func(d model.Device) bool { return d.Readings.Recovery == model.Some(model.RecoveryNone) })
		})
	}
}

func TestAnyReadingCanShowThatAGPUIsLost(t *testing.T) {
	t.Parallel()
	for _, function := range []string{"nvmlDeviceGetPowerUsage", "nvmlDeviceGetTotalEccErrors"} {
		node := simnode.ForTest(t, simnode.Options{GPUs: 1})
		w := watchNode(t, node)
		must(t, node.FailGPU(0, function, simnode.GPUIsLost))
		w.untilDevice(func(d model.Device) bool { return d.Lost })
		wantEqual(t, lost(devicesOf(node)[0]), w.freshDevice())
	}
}

func TestAProcessIsListedOnce(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	must(t, node.SetUsers(0,
		simnode.User{PID: 1, MemoryBytes: 10}, simnode.User{PID: 1, MemoryBytes: 10, Context: simnode.Graphics},
		simnode.User{PID: 2, MemoryBytes: 20}, simnode.User{PID: 2, MemoryBytes: 5},
		simnode.User{PID: 3, MemoryBytes: 30}, simnode.User{PID: 3, MemoryBytes: 30, Context: simnode.MPSClient}))
	want := []model.User{{PID: 3, MemoryBytes: count(30), MPSClient: true}, {PID: 1, MemoryBytes: count(10)}, {PID: 2, MemoryBytes: count(25)}}
	wantEqual(t, want, firstDevice(t, node).Users)
}

func TestAListOfProcessesWithAGapIsUnknown(t *testing.T) {
	t.Parallel()
	const compute, graphics = "nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetGraphicsRunningProcesses_v3"
	const mps = "nvmlDeviceGetMPSComputeRunningProcesses_v3"
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	for _, test := range []struct {
		failing []string
		result  simnode.Return
		unknown bool
	}{
		{[]string{graphics, mps}, simnode.NotSupported, false},
		{[]string{compute, graphics, mps}, simnode.NotSupported, true},
		{[]string{compute}, simnode.NoPermission, true},
		{[]string{mps}, simnode.Timeout, true},
		{nil, 0, false},
	} {
		must(t, node.HealGPU(0))
		for _, function := range test.failing {
			must(t, node.FailGPU(0, function, test.result))
		}
		if got := w.freshDevice().UsersUnknown; got != test.unknown {
			t.Errorf("%+v: UsersUnknown = %t", test, got)
		}
	}
}

func TestProcessesAreRightOnTheDriversWithALargerStructure(t *testing.T) {
	t.Parallel()
	var users []simnode.User
	var want []model.User
	for pid := 1; pid <= 40; pid++ {
		users = append(users, simnode.User{PID: pid, MemoryBytes: uint64(pid) << 20})
		want = append(want, model.User{PID: pid, MemoryBytes: count(uint64(pid) << 20)})
	}
	for _, version := range []string{"535.43.02", "535.86.10", "535.104.05"} {
		node := simnode.ForTest(t, simnode.Options{GPUs: 1, Driver: version})
		must(t, node.SetUsers(0, users...))
		wantEqual(t, want, firstDevice(t, node).Users)
	}
}

func TestADriverWithNoRecoveryActionStillShowsThatAResetIsOver(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1, Driver: "550.163.01"})
	for _, step := range []struct {
		result simnode.Return
		want   model.Optional[model.Recovery]
	}{
		{simnode.ResetRequired, model.Some(model.RecoveryReset)},
		{simnode.UnknownError, model.Optional[model.Recovery]{}},
		{0, model.Some(model.RecoveryNone)},
	} {
		must(t, node.FailGPU(0, simnode.EveryCall, step.result))
		for _, naming := range []string{"nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetPciInfo_v3"} {
			must(t, node.FailGPU(0, naming, 0))
		}
		wantEqual(t, step.want, firstDevice(t, node).Readings.Recovery)
	}
}

func TestARecoveryActionThatCannotBeReadIsNotNone(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	must(t, node.FailGPU(0, "nvmlDeviceGetFieldValues", simnode.Timeout))
	wantEqual(t, false, firstDevice(t, node).Readings.Recovery.Known)
}

func TestTheFabricsHealthMaskIsPutIntoWords(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	for mask, want := range map[uint64][]string{
		0:      nil,
		0x11aa: nil,
		0x01a9: {"bandwidth is degraded"},
		0x0196: {"routes are being recovered", "a route is unhealthy"},
		0x246a: {"an access has timed out", "no partition is assigned", "the configuration is incorrect"},
	} {
		must(t, node.SetReadings(0, simnode.Readings{simnode.FabricHealth: mask}))
		wantEqual(t, want, firstDevice(t, node).Readings.FabricTrouble)
	}
}

func splitMIG(t *testing.T, node *simnode.Node, parts int) (want []model.Instance) {
	t.Helper()
	devices, err := node.SplitMIG(0, parts)
	must(t, err)
	for _, mig := range devices {
		want = append(want, model.Instance{
			UUID: mig.UUID, GPUInstance: int(mig.GPUInstance), ComputeInstance: int(mig.ComputeInstance),
			Profile: mig.Profile, ProfileID: model.Some(mig.ProfileID), Start: model.Some(mig.Start),
		})
	}
	return want
}

func TestTheMIGLayoutFollowsChanges(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	for _, parts := range []int{7, 0, 2} {
		wantEqual(t, splitMIG(t, node, parts), w.freshDevice().Instances)
	}
}

func TestAMIGLayoutThatCannotBeReadIsUnknownAndNotEmpty(t *testing.T) {
	t.Parallel()
	for _, function := range []string{
		"nvmlDeviceGetMigMode", "nvmlDeviceGetMaxMigDeviceCount", "nvmlDeviceGetMigDeviceHandleByIndex", "nvmlDeviceGetUUID",
		"nvmlDeviceGetGpuInstanceId", "nvmlDeviceGetName", "nvmlDeviceGetGpuInstanceById", "nvmlGpuInstanceGetInfo",
	} {
		t.Run(function, func(t *testing.T) {
			node := simnode.ForTest(t, simnode.Options{GPUs: 1})
			want := splitMIG(t, node, 2)
			must(t, node.FailGPU(0, function, simnode.ResetRequired))
			w := watchNode(t, node)
			wantEqual(t, true, w.freshDevice().InstancesUnknown)

			must(t, node.HealGPU(0))
			got := w.freshDevice()
			wantEqual(t, false, got.InstancesUnknown)
			wantEqual(t, want, got.Instances)
		})
	}
}

func TestAMIGLayoutNeedsNoPrivilegesToBeWhole(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	splitMIG(t, node, 2)
	must(t, node.FailGPU(0, "nvmlDeviceGetGpuInstanceById", simnode.NoPermission))
	if got := firstDevice(t, node); got.InstancesUnknown || len(got.Instances) != 2 {
		t.Errorf("got %+v, want two instances and no doubt", got)
	}
}

func TestLinksAreNeverDownForMIGWithoutSayingSo(t *testing.T) {
	t.Parallel()
	node := simnode.ForTest(t, simnode.Options{GPUs: 1})
	w := watchNode(t, node)
	for _, parts := range []int{2, 0, 7, 0} {
		splitMIG(t, node, parts)
		for range 3 {
			got := w.freshDevice().Readings
			if got.MIG != (parts > 0) || got.NVLinks[0].Up == got.MIG {
				t.Errorf("with %d instances, MIG is %t and the first link %+v", parts, got.MIG, got.NVLinks[0])
			}
		}
	}
	splitMIG(t, node, 2)
	must(t, node.FailGPU(0, "nvmlDeviceGetMigMode", simnode.UnknownError))
	wantEqual(t, nil, firstDevice(t, node).Readings.NVLinks)
}

func TestAMissingMIGSymbolCostsOnlyWhatItGives(t *testing.T) {
	t.Parallel()
	for symbol, costsLayout := range map[string]bool{
		"nvmlDeviceGetMaxMigDeviceCount": true, "nvmlDeviceGetMigDeviceHandleByIndex": true,
		"nvmlDeviceGetGpuInstanceId": true, "nvmlDeviceGetComputeInstanceId": true,
		"nvmlDeviceGetGpuInstanceById": false, "nvmlGpuInstanceGetInfo": false,
	} {
		t.Run(symbol, func(t *testing.T) {
			node := simnode.ForTest(t, simnode.Options{GPUs: 1, WithoutSymbols: []string{symbol}})
			want := splitMIG(t, node, 1)
			if forget(&want[0].ProfileID, &want[0].Start); costsLayout {
				want = nil
			}
			got := firstDevice(t, node)
			wantEqual(t, want, got.Instances)
			wantEqual(t, costsLayout, got.InstancesUnknown)
		})
	}
}
