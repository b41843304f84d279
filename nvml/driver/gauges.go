//go:build cgo

package driver

import (
	"cmp"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Any call may go to the GPU's firmware, beside somebody's latency-sensitive
// job. So what changes slowly is read only once in so many inventories.
const (
	slowRounds      = 5
	linkErrorRounds = 30
)

// gauges keeps the readings of one GPU that are not made for every inventory.
type gauges struct {
	described bool           // whether what never changes has been read
	kept      model.Readings // that, and what changes slowly

	slowDue, linkErrorsDue int // in how many inventories
}

// expire has everything that can change read for the next inventory.
func (g *gauges) expire() { g.slowDue, g.linkErrorsDue = 0, 0 }

func (g *gauges) read(r *reader, device *model.Device, sysRoot string) {
	if !g.described {
		g.describe(r, device, sysRoot)
	}
	mig := r.migMode()
	if mig.Known && mig.Value != g.kept.MIG {
		g.kept.MIG = mig.Value
		g.expire() // the links read otherwise now
	}
	recovery := r.recovery()
	if recovery.Known && recovery != g.kept.Recovery {
		g.kept.Recovery = recovery
		g.expire() // a GPU that has been reset must not be verified by what was read before
	}
	g.slowDue--
	g.linkErrorsDue--
	slowRound := g.slowDue <= 0
	if slowRound {
		g.readSlow(r)
	}
	before := device.Instances
	if slowRound || device.InstancesUnknown {
		before = nil
	}
	device.Instances, device.InstancesUnknown = nil, !mig.Known
	if mig.Value {
		device.Instances, device.InstancesUnknown = r.instances(before)
	}
	device.Users, device.UsersUnknown = r.users()

	readings := g.kept
	if !mig.Known {
		readings.NVLinks = nil // one that is down may be so for MIG
	}
	readings.Recovery = recovery
	readings.TemperatureC = r.temperature()
	readings.PowerMilliwatts = as[int](ask(r, "nvmlDeviceGetPowerUsage", r.gpu.GetPowerUsage))
	readings.MemoryUsedBytes, readings.MemoryTotalBytes = r.memory()
	readings.Throttle = r.throttle()
	readings.Utilization = r.utilization()
	r.readPCIe(&readings.PCIe, readings.Utilization, len(device.Users) > 0)
	device.Readings = readings
}

// hasGauges reports whether any of what every GPU can tell was read.
func hasGauges(readings model.Readings) bool {
	return readings.TemperatureC.Known || readings.MemoryTotalBytes.Known
}

func (g *gauges) describe(r *reader, device *model.Device, sysRoot string) {
	device.Minor = cmp.Or(ask(r, "nvmlDeviceGetMinorNumber", r.gpu.GetMinorNumber), device.Minor)
	device.Model = cmp.Or(ask(r, "nvmlDeviceGetName", r.gpu.GetName).Value, device.Model)
	device.Serial = cmp.Or(ask(r, "nvmlDeviceGetSerial", r.gpu.GetSerial).Value, device.Serial)
	device.VBIOS = cmp.Or(ask(r, "nvmlDeviceGetVbiosVersion", r.gpu.GetVbiosVersion).Value, device.VBIOS)
	g.kept.PCIe = r.pcieLimits(sysRoot, device.PCI)
	g.described = r.failures == 0
}

func (g *gauges) readSlow(r *reader) {
	before := g.kept
	g.kept.PowerLimitMilliW = as[int](ask(r, "nvmlDeviceGetEnforcedPowerLimit", r.gpu.GetEnforcedPowerLimit))
	g.kept.PCIe.Replays = as[uint64](ask(r, "nvmlDeviceGetPcieReplayCounter", r.gpu.GetPcieReplayCounter))
	g.kept.ECC = r.ecc()
	g.kept.Repairs = r.repairs()
	g.kept.Fabric, g.kept.FabricTrouble = r.fabric()
	g.kept.NVLinks = r.links(before.NVLinks)
	if g.linkErrorsDue <= 0 {
		g.linkErrorsDue = linkErrorRounds
		r.countErrors(g.kept.NVLinks)
		if slices.ContainsFunc(g.kept.NVLinks, func(link model.NVLink) bool { return hasNewErrors(link, before.NVLinks) }) {
			g.linkErrorsDue = slowRounds // to see whether they keep rising
		}
	}

	// The agent believes a symptom that two inventories in a row show, so the
	// second must not be a copy of the first.
	sameState := func(a, b model.NVLink) bool { return a.Up == b.Up }
	sameLinks := slices.EqualFunc(before.NVLinks, g.kept.NVLinks, sameState)
	sameFabric := before.Fabric == g.kept.Fabric && slices.Equal(before.FabricTrouble, g.kept.FabricTrouble)
	if sameLinks && sameFabric {
		g.slowDue = slowRounds
	}
}

func hasNewErrors(link model.NVLink, before []model.NVLink) bool {
	return slices.ContainsFunc(before, func(old model.NVLink) bool {
		return old.Index == link.Index && old.Errors.Known && old.Errors.Value < link.Errors.Value
	})
}

func (r *reader) utilization() model.Optional[model.Utilization] {
	rates, ok := try(r, "nvmlDeviceGetUtilizationRates", r.gpu.GetUtilizationRates)
	return known(model.Utilization{GPU: int(rates.Gpu), Memory: int(rates.Memory)}, ok)
}

func (r *reader) recovery() model.Optional[model.Recovery] {
	action := r.fields(nvml.FieldValue{FieldId: nvml.FI_DEV_GET_GPU_RECOVERY_ACTION})[0]
	// To an older library, the field's number may be no valid argument.
	r.lacksRecovery = r.absent() || r.last == nvml.ERROR_INVALID_ARGUMENT
	return as[model.Recovery](action)
}

func (r *reader) temperature() model.Optional[int] {
	if celsius, ok := try(r, "nvmlDeviceGetTemperature", with(r.gpu.GetTemperature, nvml.TEMPERATURE_GPU)); ok {
		return model.Some(int(celsius))
	}
	reading, ok := try(r, "nvmlDeviceGetTemperatureV", r.gpu.GetTemperatureV().V1)
	return known(int(reading.Temperature), ok)
}

func (r *reader) memory() (used, total model.Optional[uint64]) {
	// The older call counts what the driver reserves as used.
	if memory, ok := try(r, "nvmlDeviceGetMemoryInfo_v2", r.gpu.GetMemoryInfo_v2); ok {
		return model.Some(memory.Used), model.Some(memory.Total)
	}
	memory, ok := try(r, "nvmlDeviceGetMemoryInfo", r.gpu.GetMemoryInfo)
	return known(memory.Used, ok), known(memory.Total, ok)
}

func (r *reader) throttle() model.Optional[model.Throttle] {
	if reasons, ok := try(r, "nvmlDeviceGetCurrentClocksEventReasons", r.gpu.GetCurrentClocksEventReasons); ok {
		return model.Some(model.Throttle(reasons))
	}
	return as[model.Throttle](ask(r, "nvmlDeviceGetCurrentClocksThrottleReasons", r.gpu.GetCurrentClocksThrottleReasons))
}

func (r *reader) ecc() model.ECC {
	count := func(kind nvml.MemoryErrorType, counter nvml.EccCounterType) model.Optional[uint64] {
		return ask(r, "nvmlDeviceGetTotalEccErrors", func() (uint64, nvml.Return) { return r.gpu.GetTotalEccErrors(kind, counter) })
	}
	sram, ok := try(r, "nvmlDeviceGetSramEccErrorStatus", r.gpu.GetSramEccErrorStatus)
	return model.ECC{
		VolatileCorrected:     count(nvml.MEMORY_ERROR_TYPE_CORRECTED, nvml.VOLATILE_ECC),
		VolatileUncorrected:   count(nvml.MEMORY_ERROR_TYPE_UNCORRECTED, nvml.VOLATILE_ECC),
		AggregateCorrected:    count(nvml.MEMORY_ERROR_TYPE_CORRECTED, nvml.AGGREGATE_ECC),
		AggregateUncorrected:  count(nvml.MEMORY_ERROR_TYPE_UNCORRECTED, nvml.AGGREGATE_ECC),
		SRAMCorrected:         known(sram.AggregateCor, ok),
		SRAMUncorrected:       known(sram.AggregateUncParity+sram.AggregateUncSecDed, ok),
		SRAMThresholdExceeded: known(sram.BThresholdExceeded != 0, ok),
	}
}

func (r *reader) repairs() model.Repairs {
	rows, ok := try(r, "nvmlDeviceGetRemappedRows", func() (model.Repairs, nvml.Return) {
		correctable, uncorrectable, pending, failed, result := r.gpu.GetRemappedRows()
		return model.Repairs{
			RowsCorrectable: model.Some(correctable), RowsUncorrectable: model.Some(uncorrectable),
			Pending: model.Some(pending), Failed: model.Some(failed),
		}, result
	})
	if ok {
		return rows
	}
	pages := func(cause nvml.PageRetirementCause) model.Optional[int] {
		addresses, ok := try(r, "nvmlDeviceGetRetiredPages", with(r.gpu.GetRetiredPages, cause))
		return known(len(addresses), ok)
	}
	return model.Repairs{
		PagesSingleBit: pages(nvml.PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS),
		PagesDoubleBit: pages(nvml.PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR),
		Pending:        asFlag(ask(r, "nvmlDeviceGetRetiredPagesPendingStatus", r.gpu.GetRetiredPagesPendingStatus)),
	}
}
