package model

import (
	"slices"
	"strings"
)

// A PCIFunction is a whole address as the kernel spells it, "0000:3b:00.1". Two
// NICs on a card, or two root ports, may differ only in the function.
type PCIFunction string

// ParsePCIFunction reads an address. Without a function, it is that of function 0.
func ParsePCIFunction(text string) (PCIFunction, bool) {
	pci, ok := ParsePCI(text)
	if !ok {
		return "", false
	}
	if _, function, hasFunction := strings.Cut(text, "."); hasFunction {
		return PCIFunction(string(pci) + "." + function), true
	}
	return PCIFunction(pci.BusID()), true
}

// Device returns the address without the function.
func (f PCIFunction) Device() PCI {
	device, _, _ := strings.Cut(string(f), ".")
	return PCI(device)
}

// PCIKind says what a device on the bus is.
type PCIKind string

// The devices that a job's data passes through.
const (
	PCIGPU    PCIKind = "gpu"
	PCISwitch PCIKind = "nvswitch"
	PCINIC    PCIKind = "nic"
)

// A PCIDevice is a GPU, an NVSwitch or an RDMA NIC, and its way to the processor.
type PCIDevice struct {
	Kind    PCIKind
	Address PCIFunction
	Ports   []PCIFunction // the bridges above it, nearest first
}

// A Topology lists the devices whose PCIe errors matter.
type Topology []PCIDevice

// Behind returns the device at an address, or else those below the port with that address.
func (t Topology) Behind(address PCIFunction) (devices []PCIDevice) {
	for _, device := range t {
		if device.Address == address || slices.Contains(device.Ports, address) {
			devices = append(devices, device)
		}
	}
	return devices
}

// PCIeSeverity is how bad a PCIe error is, in the terms of Advanced Error Reporting (AER).
type PCIeSeverity int

// The severities, mildest first.
const (
	PCIeCorrected PCIeSeverity = iota // the link sent the packet again
	PCIeNonFatal                      // one transaction was lost
	PCIeFatal                         // the link had to be reset
)

// AERCounts holds the number of errors since the boot, by PCIeSeverity.
type AERCounts [PCIeFatal + 1]Optional[uint64]

// A BusReading is every GPU, NVSwitch and RDMA NIC that is on the PCI bus.
type BusReading struct {
	At      Uptime
	Devices []BusDevice
}

func (BusReading) observation() {}

// A BusDevice is a device and the state of its way to the processor.
type BusDevice struct {
	PCIDevice
	// Product is the vendor's and the device's ID, which devices of one model share.
	Product string
	// Links holds the device's own link, and then that of each port above it.
	Links []BusLink
	// Received is what its root port was told, the only count of a fatal error, after which the kernel cannot
	// ask the device. It is unknown with a switch between them, since the sender could be any device.
	Received AERCounts
}

// A BusLink is one end of a PCIe link.
type BusLink struct {
	Address PCIFunction
	Errors  AERCounts
	// Width is in lanes. It is unknown while the link sleeps.
	Width Optional[int]
	// MaxWidth is the most that both ends can do.
	MaxWidth Optional[int]
}
