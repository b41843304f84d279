package nvml

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

// A roster remembers which GPU is at each index, from one child to the next: a
// GPU that was lost before a child started cannot tell it who it is.
type roster []model.Device

// complete names the devices that have no address, unless the numbering may have changed.
func (r *roster) complete(devices []wire.Device) {
	isSame := slices.EqualFunc(*r, devices, func(known model.Device, now wire.Device) bool {
		return known.PCI == now.PCI || now.PCI == "" || known.PCI == "" && !r.has(now.PCI)
	})
	before := *r
	*r = make(roster, len(devices))
	for i := range devices {
		device := &devices[i].Device
		if isSame && device.PCI == "" {
			device.PCI, device.UUID = before[i].PCI, before[i].UUID
		}
		(*r)[i] = model.Device{PCI: device.PCI, UUID: device.UUID}
	}
}

func (r *roster) has(pci model.PCI) bool {
	return slices.ContainsFunc(*r, func(known model.Device) bool { return known.PCI == pci })
}
