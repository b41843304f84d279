package xid

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Concerned returns the GPUs, NVSwitches and NICs that a fault with an Address is about.
// behind gives the device at an address, or those below the port with that address.
func Concerned(fault model.Fault, behind func(model.PCIFunction) []model.PCIDevice) []model.PCIDevice {
	address := fault.Address
	devices := behind(address)
	isOfLink := fault.Kind == model.AERCorrected || fault.Kind != model.IOMMUFault && UpsetRank(fault.Kind) > 0
	switch {
	case fault.Driver == PassthroughDriver:
		return nil // it is a virtual machine's
	case !isOfLink:
		devices = slices.DeleteFunc(devices, func(device model.PCIDevice) bool { return device.Address != address })
	case len(devices) == 0:
		// A card's sound and USB functions share the GPU's link.
		first := model.PCIFunction(address.Device().BusID())
		devices = slices.DeleteFunc(behind(first), func(device model.PCIDevice) bool { return device.Address != first || device.Kind != model.PCIGPU })
	}
	if kind, ok := nvidiaDrivers[fault.Driver]; ok && len(devices) == 0 {
		return []model.PCIDevice{{Kind: kind, Address: address}}
	}
	return devices
}

var nvidiaDrivers = map[string]model.PCIKind{GPUDriver: model.PCIGPU, SwitchDriver: model.PCISwitch}

// Kind says what the device is, if its driver tells.
func (l DeviceLine) Kind() (model.PCIKind, bool) {
	if isNICDriver(l.Driver) && l.Driver != "bnxt_en" { // which most servers have for management
		return model.PCINIC, true
	}
	kind, ok := nvidiaDrivers[l.Driver]
	return kind, ok
}
