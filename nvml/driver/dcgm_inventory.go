//go:build cgo

package driver

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/NVIDIA/go-dcgm/pkg/dcgm"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

// Where the engine takes a value from.
const (
	cached = 0
	live   = dcgm.DCGM_FV_FLAG_LIVE_DATA
)

// readingSets holds the fields to watch, and in how many inventories the engine
// is to read them once. It refuses a whole set for one field that it does not know.
var readingSets = []struct {
	rounds int
	fields []dcgm.Short
}{
	{1, []dcgm.Short{
		dcgm.DCGM_FI_DEV_GPU_TEMP_CELSIUS, dcgm.DCGM_FI_DEV_BOARD_POWER_WATTS, dcgm.DCGM_FI_DEV_CLOCKS_EVENT_REASONS,
		dcgm.DCGM_FI_DEV_FB_USED, dcgm.DCGM_FI_DEV_FB_TOTAL,
	}},
	{1, []dcgm.Short{dcgm.DCGM_FI_DEV_GPU_RECOVERY_ACTION}},
	{slowRounds, []dcgm.Short{
		dcgm.DCGM_FI_DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS, dcgm.DCGM_FI_DEV_PCIE_REPLAY_TOTAL,
		dcgm.DCGM_FI_DEV_ECC_SBE_VOL_TOTAL, dcgm.DCGM_FI_DEV_ECC_DBE_VOL_TOTAL,
		dcgm.DCGM_FI_DEV_ECC_SBE_AGG_TOTAL, dcgm.DCGM_FI_DEV_ECC_DBE_AGG_TOTAL,
		dcgm.DCGM_FI_DEV_ROW_REMAP_CORRECTABLE_TOTAL, dcgm.DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL,
		dcgm.DCGM_FI_DEV_ROW_REMAP_PENDING, dcgm.DCGM_FI_DEV_ROW_REMAP_FAILED,
		dcgm.DCGM_FI_DEV_PAGE_RETIRED_SBE_TOTAL, dcgm.DCGM_FI_DEV_PAGE_RETIRED_DBE_TOTAL, dcgm.DCGM_FI_DEV_PAGE_RETIRED_PENDING,
	}},
}

func (s *session) sendInventory(checksHealth bool) error {
	inventory := &wire.Inventory{Began: clock.Uptime(), DriverVersion: s.driverVersion}
	if checksHealth {
		s.health.check(s.gpuGroup)
	}
	inventory.Lacking = s.health.trouble
	for _, g := range s.gpus {
		inventory.Devices = append(inventory.Devices, s.measure(g))
	}
	// This comes last, since to a reading, an engine that has gone looks like GPUs that do not answer.
	if err := s.checkArrangement(); err != nil {
		return err
	}
	s.send(wire.Message{Inventory: inventory})
	return nil
}

func (s *session) measure(g *engineGPU) wire.Device {
	device := wire.Device{Device: g.Device, Unheard: g.trouble}
	device.UsersUnknown = true // they are not read from DCGM
	device.InstancesUnknown = !s.hasWholeLayout(g)
	if device.Lost = s.statusOf(g.id) == dcgm.EntityStatusLost; device.Lost || g.trouble != "" {
		device.Unresponsive = !device.Lost
		return device
	}
	device.Readings = readingsIn(valuesOf(g.entity(), cached, s.fields...))
	device.Readings.Alerts = s.health.alerts[g.id]
	device.Readings.MIG = len(g.Instances) > 0
	hasReadings := hasGauges(device.Readings)
	device.Unresponsive = !hasReadings && slices.Contains(s.fields, dcgm.DCGM_FI_DEV_FB_TOTAL)
	if g.hasRead && !hasReadings {
		device.Unheard = "the host engine has stopped reading, as it does for as long as Xid 119 is in the kernel log"
	}
	g.hasRead = g.hasRead || hasReadings
	return device
}

func (s *session) hasWholeLayout(g *engineGPU) bool {
	isNameless := func(instance model.Instance) bool { return instance.UUID == "" }
	return s.arrangement.knowsMIG && g.trouble == "" && !g.lacksInstance && !slices.ContainsFunc(g.Instances, isNameless)
}

// identify returns what never changes about a GPU, as it is or was last known.
func (e *engine) identify(gpu dcgm.GroupEntityPair) model.Device {
	v := valuesOf(gpu, live, dcgm.DCGM_FI_DEV_PCI_BUS_ID, dcgm.DCGM_FI_DEV_GPU_UUID, dcgm.DCGM_FI_DEV_NVML_INDEX,
		dcgm.DCGM_FI_DEV_GPU_MINOR_NUMBER, dcgm.DCGM_FI_DEV_GPU_NAME, dcgm.DCGM_FI_DEV_BOARD_SERIAL, dcgm.DCGM_FI_DEV_VBIOS_VERSION)
	if e.driverVersion == "" {
		e.driverVersion = valuesOf(gpu, live, dcgm.DCGM_FI_SYSTEM_DRIVER_VERSION).text(dcgm.DCGM_FI_SYSTEM_DRIVER_VERSION)
	}
	if pci, ok := model.ParsePCI(v.text(dcgm.DCGM_FI_DEV_PCI_BUS_ID)); ok {
		e.names[gpu.EntityId] = model.Device{
			PCI:    pci,
			UUID:   v.text(dcgm.DCGM_FI_DEV_GPU_UUID),
			Index:  as[int](v.integer(dcgm.DCGM_FI_DEV_NVML_INDEX)),
			Minor:  as[int](v.integer(dcgm.DCGM_FI_DEV_GPU_MINOR_NUMBER)),
			Model:  v.text(dcgm.DCGM_FI_DEV_GPU_NAME),
			Serial: v.text(dcgm.DCGM_FI_DEV_BOARD_SERIAL),
			VBIOS:  v.text(dcgm.DCGM_FI_DEV_VBIOS_VERSION),
		}
	}
	return e.names[gpu.EntityId]
}

// describeInstance leaves out the placement, which DCGM's hierarchy does not give.
func describeInstance(compute, parent dcgm.MigHierarchyInfo_v2) model.Instance {
	v := valuesOf(compute.Entity, live, dcgm.DCGM_FI_DEV_GPU_UUID, dcgm.DCGM_FI_DEV_GPU_NAME)
	return model.Instance{
		UUID:            v.text(dcgm.DCGM_FI_DEV_GPU_UUID),
		GPUInstance:     int(compute.Info.NvmlInstanceId),
		ComputeInstance: int(compute.Info.NvmlComputeInstanceId),
		Profile:         v.text(dcgm.DCGM_FI_DEV_GPU_NAME),
		ProfileID:       model.Some(int(parent.Info.NvmlMigProfileId)),
	}
}

func readingsIn(v values) model.Readings {
	count := func(field dcgm.Short) model.Optional[uint64] { return as[uint64](v.integer(field)) }
	mebibytes := func(field dcgm.Short) model.Optional[uint64] {
		return known(count(field).Value<<20, count(field).Known)
	}
	return model.Readings{
		TemperatureC:     as[int](v.integer(dcgm.DCGM_FI_DEV_GPU_TEMP_CELSIUS)),
		PowerMilliwatts:  v.thousandths(dcgm.DCGM_FI_DEV_BOARD_POWER_WATTS),
		PowerLimitMilliW: v.thousandths(dcgm.DCGM_FI_DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS),
		MemoryUsedBytes:  mebibytes(dcgm.DCGM_FI_DEV_FB_USED),
		MemoryTotalBytes: mebibytes(dcgm.DCGM_FI_DEV_FB_TOTAL),
		Recovery:         as[model.Recovery](v.integer(dcgm.DCGM_FI_DEV_GPU_RECOVERY_ACTION)),
		Throttle:         as[model.Throttle](v.integer(dcgm.DCGM_FI_DEV_CLOCKS_EVENT_REASONS)),
		PCIe:             model.PCIeLink{Replays: count(dcgm.DCGM_FI_DEV_PCIE_REPLAY_TOTAL)},
		ECC: model.ECC{
			VolatileCorrected:    count(dcgm.DCGM_FI_DEV_ECC_SBE_VOL_TOTAL),
			VolatileUncorrected:  count(dcgm.DCGM_FI_DEV_ECC_DBE_VOL_TOTAL),
			AggregateCorrected:   count(dcgm.DCGM_FI_DEV_ECC_SBE_AGG_TOTAL),
			AggregateUncorrected: count(dcgm.DCGM_FI_DEV_ECC_DBE_AGG_TOTAL),
		},
		Repairs: model.Repairs{
			RowsCorrectable:   as[int](v.integer(dcgm.DCGM_FI_DEV_ROW_REMAP_CORRECTABLE_TOTAL)),
			RowsUncorrectable: as[int](v.integer(dcgm.DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL)),
			PagesSingleBit:    as[int](v.integer(dcgm.DCGM_FI_DEV_PAGE_RETIRED_SBE_TOTAL)),
			PagesDoubleBit:    as[int](v.integer(dcgm.DCGM_FI_DEV_PAGE_RETIRED_DBE_TOTAL)),
			Pending:           asFlag(cmp.Or(v.integer(dcgm.DCGM_FI_DEV_ROW_REMAP_PENDING), v.integer(dcgm.DCGM_FI_DEV_PAGE_RETIRED_PENDING))),
			Failed:            asFlag(v.integer(dcgm.DCGM_FI_DEV_ROW_REMAP_FAILED)),
		},
	}
}

// values holds some fields of one entity. DCGM has no value where its status
// says so, and also where the value is one of its "blanks".
type values map[dcgm.Short]*dcgm.FieldValue_v2

func valuesOf(entity dcgm.GroupEntityPair, from uint, fields ...dcgm.Short) values {
	if len(fields) == 0 {
		return nil
	}
	// What fails reads as unknown. A lost engine shows at the next survey.
	list, _ := dcgm.EntitiesGetLatestValues([]dcgm.GroupEntityPair{entity}, fields, from)
	v := values{}
	for i := range list {
		v[list[i].FieldID] = &list[i]
	}
	return v
}

func holds(value *dcgm.FieldValue_v2, fieldType uint) bool {
	return value != nil && value.Status == dcgm.DCGM_ST_OK && value.FieldType == fieldType
}

func integerIn(value *dcgm.FieldValue_v2) model.Optional[int64] {
	if !holds(value, dcgm.DCGM_FT_INT64) {
		return model.Optional[int64]{}
	}
	// Some fields carry the 32-bit blanks.
	number := value.Int64()
	return known(number, !dcgm.IsInt64Blank(number) && (number < dcgm.DCGM_FT_INT32_BLANK || number > math.MaxInt32))
}

func (v values) integer(field dcgm.Short) model.Optional[int64] { return integerIn(v[field]) }

func (v values) thousandths(field dcgm.Short) model.Optional[int] {
	if !holds(v[field], dcgm.DCGM_FT_DOUBLE) {
		return model.Optional[int]{}
	}
	number := v[field].Float64()
	return known(int(math.Round(1000*number)), number < dcgm.DCGM_FT_FP64_BLANK)
}

func (v values) text(field dcgm.Short) string {
	if !holds(v[field], dcgm.DCGM_FT_STRING) || strings.HasPrefix(v[field].String(), "<<<") {
		return ""
	}
	return v[field].String()
}
