package health

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// learnTopology keeps the devices that have left the bus, since the kernel's
// last lines about one may be read after it has gone.
func (t *Tracker) learnTopology(reading model.BusReading) {
	for _, device := range reading.Devices {
		i := slices.IndexFunc(t.topology, func(known model.PCIDevice) bool { return known.Address == device.Address })
		if i < 0 {
			t.topology, t.changed = append(t.topology, device.PCIDevice), true
		} else {
			t.topology[i] = device.PCIDevice
		}
	}
}

// behind returns the GPU, NVSwitch or compute NIC at an address, or else those below the port with that address.
func (t *Tracker) behind(address model.PCIFunction) []model.PCIDevice {
	devices := slices.DeleteFunc(t.topology.Behind(address), func(device model.PCIDevice) bool {
		return slices.ContainsFunc(t.nics, func(n *nic) bool { return n.PCI == device.Address && !n.wasEverUp() })
	})
	isKnownGPU := func(g *gpu) bool { return g.PCI != "" && g.PCI.BusID() == string(address) }
	if len(devices) == 0 && t.findGPU(isKnownGPU) != nil { // sysfs may be unreadable
		return []model.PCIDevice{{Kind: model.PCIGPU, Address: address}}
	}
	return devices
}
