package simnode

import (
	"fmt"
	"os"
	"strconv"
)

// A Reading is a number that a GPU reports, in NVML's units. A flag is 0 or 1.
type Reading string

// The readings. An H100 has all but the pages, which older GPUs retire.
const (
	Temperature      Reading = "temperature"
	Power            Reading = "power" // milliwatts
	PowerLimit       Reading = "power.limit"
	MemoryUsed       Reading = "memory.used" // bytes
	MemoryTotal      Reading = "memory.total"
	Utilization      Reading = "utilization" // percent
	PerformanceState Reading = "pstate"      // 0 is the fastest
	Throttle         Reading = "throttle"    // NVML's bit set
	Recovery         Reading = "recovery"    // numbered as in Xid 154

	VolatileCorrected    Reading = "ecc.volatile.corrected"
	VolatileUncorrected  Reading = "ecc.volatile.uncorrected"
	AggregateCorrected   Reading = "ecc.aggregate.corrected"
	AggregateUncorrected Reading = "ecc.aggregate.uncorrected"
	SRAMCorrected        Reading = "sram.corrected"
	SRAMParity           Reading = "sram.parity"
	SRAMDoubleBit        Reading = "sram.secded"
	SRAMExceeded         Reading = "sram.exceeded"

	RowsCorrectable   Reading = "rows.correctable"
	RowsUncorrectable Reading = "rows.uncorrectable"
	RemapPending      Reading = "rows.pending"
	RemapFailed       Reading = "rows.failed"
	PagesSingleBit    Reading = "pages.single"
	PagesDoubleBit    Reading = "pages.double"
	PagesPending      Reading = "pages.pending"

	PCIeGeneration    Reading = "pcie.generation"
	PCIeMaxGeneration Reading = "pcie.generation.max"
	PCIeWidth         Reading = "pcie.width"
	PCIeMaxWidth      Reading = "pcie.width.max"
	PCIeReplays       Reading = "pcie.replays"

	FabricState  Reading = "fabric.state"  // 1 not started, 2 in progress, 3 completed
	FabricStatus Reading = "fabric.status" // once completed, 0 or an error
	FabricHealth Reading = "fabric.health" // nvml.h's health mask
	Persistence  Reading = "persistence"

	migSlots Reading = "mig.slots"
	migCount Reading = "mig.count"
)

// HealthyFabric is the health mask whose four flags are false and whose configuration is right.
const HealthyFabric = 0x1aa

// Readings holds values to set together.
type Readings map[Reading]uint64

var idleH100 = Readings{
	Temperature: 34, Power: 71_500, PowerLimit: 700_000, MemoryUsed: 0, MemoryTotal: 81559 << 20,
	Utilization: 0, PerformanceState: 0, Throttle: 0x1, Recovery: 0,
	VolatileCorrected: 0, VolatileUncorrected: 0, AggregateCorrected: 0, AggregateUncorrected: 0,
	SRAMCorrected: 0, SRAMParity: 0, SRAMDoubleBit: 0, SRAMExceeded: 0,
	RowsCorrectable: 0, RowsUncorrectable: 0, RemapPending: 0, RemapFailed: 0,
	PCIeGeneration: 5, PCIeMaxGeneration: 5, PCIeWidth: 16, PCIeMaxWidth: 16, PCIeReplays: 0,
	FabricState: 3, FabricStatus: 0, FabricHealth: HealthyFabric, Persistence: 1, migSlots: maxMIG, migCount: 0,
}

var idleGeForce = Readings{
	Temperature: 41, Power: 19_200, PowerLimit: 450_000, MemoryUsed: 2 << 20, MemoryTotal: 24564 << 20,
	Utilization: 0, PerformanceState: 8, Throttle: 0x1,
	PCIeGeneration: 1, PCIeMaxGeneration: 4, PCIeWidth: 16, PCIeMaxWidth: 16, PCIeReplays: 0,
}

// SetReadings changes some of a GPU's readings, all at once.
func (n *Node) SetReadings(index int, readings Readings) error {
	return n.changeGPU(index, func(s state) { s.setReadings(readings) })
}

// RemoveReadings makes some of a GPU's readings ones that it does not support.
func (n *Node) RemoveReadings(index int, readings ...Reading) error {
	return n.changeGPU(index, func(s state) {
		for _, reading := range readings {
			delete(s, string(reading))
		}
	})
}

func (s state) setReadings(readings Readings) {
	for reading, value := range readings {
		s[string(reading)] = strconv.FormatUint(value, 10)
	}
}

// SetSlotWidth shows a GPU in /sys, behind a port with this many PCIe lanes.
func (n *Node) SetSlotWidth(index, lanes int) error {
	gpu, err := n.gpu(index)
	if err != nil {
		return err
	}
	port := fmt.Sprintf("devices/pci0000:00/0000:00:%02x.0", index)
	if err := replaceFile(n.path("sys", port, "max_link_width"), fmt.Appendln(nil, lanes)); err != nil {
		return err
	}
	for _, dir := range []string{n.path("sys", port, gpu.BusID()), n.path("sys/bus/pci/devices")} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	link := n.path("sys/bus/pci/devices", gpu.BusID())
	_ = os.Remove(link) // from an earlier call
	return os.Symlink("../../../"+port+"/"+gpu.BusID(), link)
}
