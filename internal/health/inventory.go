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
		g.wasReset(loaded.At)
	}
}

func (t *Tracker) observeInventory(inventory model.Inventory) {
	t.driverVersion = cmp.Or(inventory.DriverVersion, t.driverVersion)
	if inventory.Source == model.DriverFiles {
		for _, device := range inventory.Devices {
			t.identify(device).inFiles = device.UUID != ""
		}
		return
	}
	t.grantsStale = t.grantsStale || !t.enumerated
	t.enumerated = true
	// Where both libraries answer, NVML's readings are the fuller ones.
	isFullest := inventory.Source == model.NVML || t.findGPU(func(g *gpu) bool {
		return g.readBy == model.NVML && inventory.Began-g.answered.Value < libraryWait
	}) == nil
	for _, device := range inventory.Devices {
		g := t.identify(device)
		g.observeAlerts(inventory, device.Readings.Alerts)
		if isFullest {
			t.observeDevice(g, device, inventory)
		}
	}
	if isFullest {
		t.checkListed(inventory.Began, func(g *gpu) bool {
			return slices.ContainsFunc(inventory.Devices, func(d model.Device) bool { return d.PCI == g.PCI })
		})
	}
}

// identify returns the GPU that a description is of, having added what it tells.
func (t *Tracker) identify(device model.Device) *gpu {
	g := t.seat(device)
	uuid, minor := g.UUID, g.Minor
	g.UUID = cmp.Or(device.UUID, g.UUID)
	g.Index = cmp.Or(device.Index, g.Index)
	g.Minor = cmp.Or(device.Minor, g.Minor)
	g.Model = cmp.Or(device.Model, g.Model)
	g.Serial = cmp.Or(device.Serial, g.Serial)
	g.VBIOS = cmp.Or(device.VBIOS, g.VBIOS)
	if g.UUID != uuid || g.Minor != minor {
		t.grantsStale, t.unsaved = true, true
	}
	return g
}

// seat returns the GPU at a device's address, having made sure that it is that
// device. What is remembered follows the UUID: addresses change with a reboot.
func (t *Tracker) seat(device model.Device) *gpu {
	seated := t.findGPU(func(g *gpu) bool { return !g.placeholder && g.PCI == device.PCI })
	if seated != nil && (device.UUID == "" || seated.UUID == device.UUID) {
		return seated
	}
	g := t.findGPU(func(g *gpu) bool { return g.unconfirmed && g.UUID != "" && g.UUID == device.UUID })
	switch {
	case g == nil && seated != nil && seated.UUID == "":
		return seated
	case g == nil:
		g = t.addGPU(model.Device{})
		if seated != nil {
			g.health, g.replaces = seated.health, seated.UUID
		}
	case seated != nil && seated.UUID == "": // a fault named the address first
		g.problems = append(g.problems, seated.problems...)
		g.xids = seated.xids
	}
	if seated != nil && seated.unconfirmed {
		seated.PCI = "" // it may turn up elsewhere
	} else {
		t.removeGPUs(func(other *gpu) bool { return other == seated })
	}
	g.PCI, t.unsaved = device.PCI, true
	return g
}

func (t *Tracker) removeGPUs(matches func(*gpu) bool) {
	t.gpus = slices.DeleteFunc(t.gpus, matches)
	t.grantsStale = true
}

func (t *Tracker) observeDevice(g *gpu, device model.Device, inventory model.Inventory) {
	wasLost := g.Lost
	g.readBy, g.Lost, g.unconfirmed = inventory.Source, device.Lost, false
	if device.Lost {
		t.observeLoss(g, inventory.Source, wasLost)
		g.Users = nil // its last readings stay, for the people who will replace it
		return
	}
	if device.Unresponsive {
		return
	}
	g.answered, g.readAt = model.Some(inventory.Began), t.now.WallAt(inventory.Began)
	if g.Readings.Recovery.Value != model.RecoveryNone && device.Readings.Recovery == model.Some(model.RecoveryNone) {
		g.problems.wereReset(inventory.Began - 1)
	}
	t.cure(g, inventory.Began)
	// One reading that fails must not hide the change to none.
	device.Readings.Recovery = cmp.Or(device.Readings.Recovery, g.Readings.Recovery)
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
