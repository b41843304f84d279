package api

import "github.com/gpuwitness/gpuwitness/internal/model"

// Readings is a GPU's state. What the GPU or its driver does not support is left out.
type Readings struct {
	TemperatureCelsius *int        `json:"temperatureCelsius,omitempty"`
	Power              Power       `json:"power,omitzero"`
	Utilization        Utilization `json:"utilization,omitzero"`
	Memory             Memory      `json:"memory,omitzero"`
	ECC                ECC         `json:"ecc,omitzero"`
	Remaps             Remaps      `json:"remaps,omitzero"`
	RecoveryAction     string      `json:"recoveryAction,omitempty"`
	Throttling         []string    `json:"throttling,omitzero"`
	PCIe               PCIe        `json:"pcie,omitzero"`
	NVLinks            NVLinks     `json:"nvlinks,omitzero"`
	Fabric             string      `json:"fabric,omitempty"`
	MIG                []MIG       `json:"mig,omitempty"`
	Processes          []Process   `json:"processes,omitempty"`
}

// Utilization is how busy a GPU is. Its Activity is "idle", "working" or "spinning", if its power is known too.
type Utilization struct {
	GPUPercent    *int   `json:"gpuPercent,omitempty"`
	MemoryPercent *int   `json:"memoryPercent,omitempty"`
	Activity      string `json:"activity,omitempty"`
}

func utilizationOf(r model.Readings) Utilization {
	if !r.Utilization.Known {
		return Utilization{}
	}
	return Utilization{&r.Utilization.Value.GPU, &r.Utilization.Value.Memory, string(r.Activity())}
}

// Power is what a GPU draws, and may.
type Power struct {
	Watts      *int `json:"watts,omitempty"`
	LimitWatts *int `json:"limitWatts,omitempty"`
}

// Memory is a GPU's own memory.
type Memory struct {
	UsedBytes  *uint64 `json:"usedBytes,omitempty"`
	TotalBytes *uint64 `json:"totalBytes,omitempty"`
}

// ECC counts memory errors since the driver loaded, and over the GPU's life.
type ECC struct {
	VolatileCorrected     *uint64 `json:"volatileCorrected,omitempty"`
	VolatileUncorrected   *uint64 `json:"volatileUncorrected,omitempty"`
	AggregateCorrected    *uint64 `json:"aggregateCorrected,omitempty"`
	AggregateUncorrected  *uint64 `json:"aggregateUncorrected,omitempty"`
	SRAMCorrected         *uint64 `json:"sramCorrected,omitempty"`
	SRAMUncorrected       *uint64 `json:"sramUncorrected,omitempty"`
	SRAMThresholdExceeded *bool   `json:"sramThresholdExceeded,omitempty"`
}

// Remaps counts remapped rows, or on older GPUs retired pages.
type Remaps struct {
	RowsCorrectable   *int  `json:"rowsCorrectable,omitempty"`
	RowsUncorrectable *int  `json:"rowsUncorrectable,omitempty"`
	PagesSingleBit    *int  `json:"pagesSingleBit,omitempty"`
	PagesDoubleBit    *int  `json:"pagesDoubleBit,omitempty"`
	Pending           *bool `json:"pending,omitempty"`
	Failed            *bool `json:"failed,omitempty"`
}

// PCIe is the link to the host.
type PCIe struct {
	Generation    *int    `json:"generation,omitempty"`
	MaxGeneration *int    `json:"maxGeneration,omitempty"`
	Width         *int    `json:"width,omitempty"`
	MaxWidth      *int    `json:"maxWidth,omitempty"`
	Replays       *uint64 `json:"replays,omitempty"`
}

// NVLinks sums up a GPU's links.
type NVLinks struct {
	Up     int     `json:"up"`
	Down   []int   `json:"down"`
	Errors *uint64 `json:"errors,omitempty"`
}

// MIG is one MIG device.
type MIG struct {
	UUID            string `json:"uuid"`
	Profile         string `json:"profile,omitempty"`
	GPUInstance     int    `json:"gi"`
	ComputeInstance int    `json:"ci"`
}

// A Process has a context on the GPU. Only callers on the node are told.
type Process struct {
	PID         int     `json:"pid"`
	PodUID      string  `json:"podUID,omitempty"`
	MemoryBytes *uint64 `json:"memoryBytes,omitempty"`
	MPS         bool    `json:"mps,omitempty"`
}

func readingsOf(device model.Device, audience Audience) Readings {
	r := device.Readings
	readings := Readings{
		TemperatureCelsius: r.TemperatureC.Pointer(),
		Power:              Power{watts(r.PowerMilliwatts), watts(r.PowerLimitMilliW)},
		Utilization:        utilizationOf(r),
		Memory:             Memory{r.MemoryUsedBytes.Pointer(), r.MemoryTotalBytes.Pointer()},
		ECC: ECC{
			r.ECC.VolatileCorrected.Pointer(), r.ECC.VolatileUncorrected.Pointer(),
			r.ECC.AggregateCorrected.Pointer(), r.ECC.AggregateUncorrected.Pointer(),
			r.ECC.SRAMCorrected.Pointer(), r.ECC.SRAMUncorrected.Pointer(), r.ECC.SRAMThresholdExceeded.Pointer(),
		},
		Remaps: Remaps{
			r.Repairs.RowsCorrectable.Pointer(), r.Repairs.RowsUncorrectable.Pointer(),
			r.Repairs.PagesSingleBit.Pointer(), r.Repairs.PagesDoubleBit.Pointer(),
			r.Repairs.Pending.Pointer(), r.Repairs.Failed.Pointer(),
		},
		RecoveryAction: recoveryName(r.Recovery),
		Throttling:     throttleNames(r.Throttle),
		PCIe: PCIe{
			r.PCIe.Generation.Pointer(), r.PCIe.MaxGeneration.Pointer(),
			r.PCIe.Width.Pointer(), r.PCIe.MaxWidth.Pointer(), r.PCIe.Replays.Pointer(),
		},
		NVLinks: sumUpLinks(r.NVLinks),
		Fabric:  string(r.Fabric.Value),
	}
	for _, mig := range device.Instances {
		readings.MIG = append(readings.MIG, MIG{mig.UUID, mig.Profile, mig.GPUInstance, mig.ComputeInstance})
	}
	if audience == OnNode {
		readings.Processes = processesOf(device.Users)
	}
	return readings
}

func processesOf(users []model.User) (processes []Process) {
	for _, user := range users {
		process := Process{PID: user.PID, MemoryBytes: user.MemoryBytes.Pointer(), MPS: user.MPSClient}
		if user.Process != nil {
			process.PodUID = user.Process.PodUID
		}
		processes = append(processes, process)
	}
	return processes
}

func watts(milliwatts model.Optional[int]) *int {
	milliwatts.Value = (milliwatts.Value + 500) / 1000
	return milliwatts.Pointer()
}

func recoveryName(recovery model.Optional[model.Recovery]) string {
	names := [...]string{"none", "reset", "reboot", "drain-p2p", "drain-and-reset", "recover-imex-domain", "bus-reset", "system-reboot"}
	switch {
	case !recovery.Known:
		return ""
	case recovery.Value < 0 || int(recovery.Value) >= len(names):
		return "other"
	default:
		return names[recovery.Value]
	}
}

func throttleNames(throttle model.Optional[model.Throttle]) []string {
	if !throttle.Known {
		return nil
	}
	names := []string{}
	for _, reason := range [...]struct {
		bit  model.Throttle
		name string
	}{
		{model.ThrottlePowerCap, "power-cap"},
		{model.ThrottleHardware, "hardware-slowdown"},
		{model.ThrottleSoftwareThermal, "software-thermal"},
		{model.ThrottleHardwareThermal, "hardware-thermal"},
		{model.ThrottlePowerBrake, "power-brake"},
	} {
		if throttle.Value&reason.bit != 0 {
			names = append(names, reason.name)
		}
	}
	return names
}

func sumUpLinks(links []model.NVLink) (sum NVLinks) {
	var errors model.Optional[uint64]
	if len(links) > 0 {
		sum.Down = []int{}
	}
	for _, link := range links {
		if link.Up {
			sum.Up++
		} else {
			sum.Down = append(sum.Down, link.Index)
		}
		if link.Errors.Known {
			errors = model.Some(errors.Value + link.Errors.Value)
		}
	}
	sum.Errors = errors.Pointer()
	return sum
}
