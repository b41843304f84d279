package health

import (
	"cmp"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func (t *Tracker) observeAnnouncement(announced model.Announcement) {
	t.identify(model.Device{PCI: announced.PCI, UUID: announced.UUID, Serial: announced.Serial})
}

func (t *Tracker) observeDriverLoad(loaded model.DriverLoaded) {
	t.driverVersion = loaded.Version
	for _, g := range t.gpus {
		g.problems.driverLoaded(loaded.At)
	}
}

func (t *Tracker) observeInventory(inventory model.Inventory) {
	t.driverVersion = cmp.Or(inventory.DriverVersion, t.driverVersion)
	if inventory.Source == model.DriverFiles {
		for _, device := range inventory.Devices {
			t.identify(device)
		}
		return
	}
	t.grantsStale = t.grantsStale || !t.enumerated
	t.enumerated = true
	for _, device := range inventory.Devices {
		g := t.identify(device)
		g.observeAlerts(inventory, device.Readings.Alerts)
		// Where both libraries work, NVML's readings are the fuller ones.
		if inventory.Source == model.NVML || !t.works(model.NVML) {
			t.observeDevice(g, device, inventory)
		}
	}
	if inventory.Source != model.NVML {
		return
	}
	for _, g := range t.gpus {
		listed := slices.ContainsFunc(inventory.Devices, func(d model.Device) bool { return d.PCI == g.PCI })
		g.observeSymptom("unlisted", inventory.Began, !listed && !g.placeholder, "The kernel knows this GPU, but NVML does not list it.")
		if !listed {
			g.Index, g.Users = model.Optional[int]{}, nil // the others have moved up
		}
	}
}

// identify returns the GPU that a description is of, having added what it tells.
func (t *Tracker) identify(device model.Device) *gpu {
	g := t.findGPU(func(g *gpu) bool { return !g.placeholder && g.PCI == device.PCI })
	if g != nil && g.UUID != "" && device.UUID != "" && g.UUID != device.UUID {
		t.removeGPUs(func(other *gpu) bool { return other == g })
		g = nil // another GPU took its place, and starts clean
	}
	if g == nil {
		g = t.addGPU(model.Device{PCI: device.PCI})
	}
	uuid, minor := g.UUID, g.Minor
	g.UUID = cmp.Or(device.UUID, g.UUID)
	g.Index = cmp.Or(device.Index, g.Index)
	g.Minor = cmp.Or(device.Minor, g.Minor)
	g.Model = cmp.Or(device.Model, g.Model)
	g.Serial = cmp.Or(device.Serial, g.Serial)
	g.VBIOS = cmp.Or(device.VBIOS, g.VBIOS)
	t.grantsStale = t.grantsStale || g.UUID != uuid || g.Minor != minor
	return g
}

func (t *Tracker) removeGPUs(matches func(*gpu) bool) {
	t.gpus = slices.DeleteFunc(t.gpus, matches)
	t.grantsStale = true
}

func (t *Tracker) observeDevice(g *gpu, device model.Device, inventory model.Inventory) {
	g.readBy, g.Lost = inventory.Source, device.Lost
	if device.Lost {
		t.observeLoss(g, inventory.Source)
		g.Users = nil // its last readings stay, for the people who will replace it
		return
	}
	g.answered = model.Some(inventory.Began)
	g.problems.answered(inventory.Began)
	g.observeReadings(inventory.Began, device.Readings)
	if !slices.Equal(g.Instances, device.Instances) {
		g.Instances, t.grantsStale = device.Instances, true
	}
	g.Users = device.Users
	for _, running := range device.Users {
		if running.Process != nil {
			g.users[running.PID] = user{Process: *running.Process, seen: inventory.Began, mpsClient: running.MPSClient}
		}
	}
	g.forgetUsers(inventory.Began)
}
