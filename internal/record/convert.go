package record

import "github.com/gpuwitness/gpuwitness/internal/model"

// Each converts every item of a list.
func Each[From, To any](list []From, convert func(From) To) (converted []To) {
	for _, item := range list {
		converted = append(converted, convert(item))
	}
	return converted
}

// SignalOf returns a signal as it is stored.
func SignalOf(from model.Signal) Signal { return Signal{string(from.Kind), from.Code} }

// Model undoes SignalOf.
func (s Signal) Model() model.Signal {
	return model.Signal{Kind: model.FaultKind(s.Kind), Code: s.Code}
}

// DiagnosisOf returns a diagnosis as it is stored.
func DiagnosisOf(from model.Diagnosis) Diagnosis {
	return Diagnosis{
		SignalOf(from.Signal), string(from.Switch), from.Name, from.Meaning,
		from.Reach.String(), from.State.String(), from.Action.String(), from.Weight,
	}
}

// Model undoes DiagnosisOf.
func (d Diagnosis) Model() model.Diagnosis {
	return model.Diagnosis{
		Signal: d.Signal.Model(), Switch: model.PCI(d.Switch), Name: d.Name, Meaning: d.Meaning,
		Reach: model.ParseReach(d.Reach), State: model.ParseState(d.State), Action: model.ParseAction(d.Action), Weight: d.Weight,
	}
}

// PositionOf returns a place in the kernel log as it is stored.
func PositionOf(from model.LogPosition) Position {
	last := from.Last.Value
	return Position{from.Last.Known, last.Sequence, last.Stamp, from.Empty, from.Lost, from.AnchorStamp, Window(from.Anchor)}
}

// Model undoes PositionOf.
func (p Position) Model() model.LogPosition {
	return model.LogPosition{
		Last:  model.Optional[model.LogRecord]{Value: model.LogRecord{Sequence: p.Sequence, Stamp: p.Stamp}, Known: p.Records},
		Empty: p.Empty, Lost: p.Lost, AnchorStamp: p.AnchorStamp, Anchor: model.Window(p.Anchor),
	}
}

// DeviceOf returns a device's ID as it is stored.
func DeviceOf(id model.DeviceID) Device {
	return Device{
		id.Resource, id.ID, id.UUID, id.Minor.Pointer(), id.InstanceUUID,
		id.GPUInstance.Pointer(), id.ComputeInstance.Pointer(), id.ProfileID.Pointer(), id.Start.Pointer(), id.Annotated, id.Replica,
	}
}

// Model undoes DeviceOf.
func (d Device) Model() model.DeviceID {
	return model.DeviceID{
		Resource: d.Resource, ID: d.ID, UUID: d.UUID, Minor: model.OptionalOf(d.Minor), InstanceUUID: d.InstanceUUID,
		GPUInstance: model.OptionalOf(d.GPUInstance), ComputeInstance: model.OptionalOf(d.ComputeInstance),
		ProfileID: model.OptionalOf(d.ProfileID), Start: model.OptionalOf(d.Start), Annotated: d.Annotated, Replica: d.Replica,
	}
}

// GPUOf returns a device's identity, layout and lasting counters as they are stored.
func GPUOf(from model.Device) GPU {
	stored := GPU{
		PCI: string(from.PCI), UUID: from.UUID, Index: from.Index.Pointer(), Minor: from.Minor.Pointer(),
		Model: from.Model, Serial: from.Serial, VBIOS: from.VBIOS, Lost: from.Lost,
		Counters: map[string]uint64{},
		Instances: Each(from.Instances, func(mig model.Instance) Instance {
			return Instance{mig.UUID, mig.GPUInstance, mig.ComputeInstance, mig.Profile, mig.ProfileID.Pointer(), mig.Start.Pointer()}
		}),
	}
	for name, counter := range countersIn(&from.Readings) {
		if value, ok := counter.get(); ok {
			stored.Counters[name] = value
		}
	}
	return stored
}

// Device undoes GPUOf.
func (g GPU) Device() model.Device {
	device := model.Device{
		PCI: model.PCI(g.PCI), UUID: g.UUID, Index: model.OptionalOf(g.Index), Minor: model.OptionalOf(g.Minor),
		Model: g.Model, Serial: g.Serial, VBIOS: g.VBIOS, Lost: g.Lost,
		Instances: Each(g.Instances, func(mig Instance) model.Instance {
			return model.Instance{
				UUID: mig.UUID, GPUInstance: mig.GPUInstance, ComputeInstance: mig.ComputeInstance,
				Profile: mig.Profile, ProfileID: model.OptionalOf(mig.ProfileID), Start: model.OptionalOf(mig.Start),
			}
		}),
	}
	for name, counter := range countersIn(&device.Readings) {
		if value, ok := g.Counters[name]; ok {
			counter.set(value)
		}
	}
	return device
}

// A counter is one reading, seen as a number.
type counter struct {
	get func() (uint64, bool)
	set func(uint64)
}

func number[T ~int | ~uint64](reading *model.Optional[T]) counter {
	return counter{
		func() (uint64, bool) { return uint64(reading.Value), reading.Known },
		func(value uint64) { *reading = model.Some(T(value)) },
	}
}

func flag(reading *model.Optional[bool]) counter {
	return counter{
		func() (uint64, bool) { return map[bool]uint64{true: 1}[reading.Value], reading.Known },
		func(value uint64) { *reading = model.Some(value != 0) },
	}
}

// countersIn names the readings that are still wanted of a GPU that has died.
func countersIn(r *model.Readings) map[string]counter {
	return map[string]counter{
		"ecc.volatile.corrected":    number(&r.ECC.VolatileCorrected),
		"ecc.volatile.uncorrected":  number(&r.ECC.VolatileUncorrected),
		"ecc.aggregate.corrected":   number(&r.ECC.AggregateCorrected),
		"ecc.aggregate.uncorrected": number(&r.ECC.AggregateUncorrected),
		"sram.corrected":            number(&r.ECC.SRAMCorrected),
		"sram.uncorrected":          number(&r.ECC.SRAMUncorrected),
		"sram.exceeded":             flag(&r.ECC.SRAMThresholdExceeded),
		"rows.correctable":          number(&r.Repairs.RowsCorrectable),
		"rows.uncorrectable":        number(&r.Repairs.RowsUncorrectable),
		"pages.single":              number(&r.Repairs.PagesSingleBit),
		"pages.double":              number(&r.Repairs.PagesDoubleBit),
		"repair.pending":            flag(&r.Repairs.Pending),
		"repair.failed":             flag(&r.Repairs.Failed),
		"recovery":                  number(&r.Recovery),
		"pcie.replays":              number(&r.PCIe.Replays),
		"temperature":               number(&r.TemperatureC),
	}
}
