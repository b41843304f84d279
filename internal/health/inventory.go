package health

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// libraryWait is how long after the start NVML or DCGM may still speak up.
const libraryWait = 30 * time.Second

func (t *Tracker) observeAnnouncement(announced model.Announcement) {
	t.identify(model.Device{PCI: announced.PCI, UUID: announced.UUID, Serial: announced.Serial})
}

func (t *Tracker) observeDriverLoad(loaded model.DriverLoaded) {
	t.driverVersion = loaded.Version
	t.endDriverProblems(loaded.At)
	for _, g := range t.gpus {
		t.noteReset(g, loaded.At)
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
		if inventory.Source == model.DCGM {
			t.observeAlerts(g, device.Readings.Alerts, inventory.Began)
		} else if !t.works(model.DCGM) {
			t.observeAlerts(g, nil, inventory.Began) // nothing else would ever end them
		}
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
	g := t.gpuInSlot(device)
	uuid, minor := g.UUID, g.Minor
	g.UUID = cmp.Or(device.UUID, g.UUID)
	g.Index = cmp.Or(device.Index, g.Index)
	g.Minor = cmp.Or(device.Minor, g.Minor)
	g.Model = cmp.Or(device.Model, g.Model)
	g.Serial = cmp.Or(device.Serial, g.Serial)
	g.VBIOS = cmp.Or(device.VBIOS, g.VBIOS)
	if g.UUID != uuid || g.Minor != minor {
		t.grantsStale, t.changed = true, true
	}
	return g
}

// gpuInSlot returns the GPU at a device's address, having made sure that it is that
// device. What is remembered follows the UUID: addresses change with a reboot.
func (t *Tracker) gpuInSlot(device model.Device) *gpu {
	inSlot := t.findGPU(func(g *gpu) bool { return !g.placeholder && g.PCI == device.PCI })
	if inSlot != nil && (device.UUID == "" || inSlot.UUID == device.UUID) {
		return inSlot
	}
	g := t.findGPU(func(g *gpu) bool { return g.unconfirmed && g.UUID != "" && g.UUID == device.UUID })
	switch {
	case g == nil && inSlot != nil && inSlot.UUID == "":
		return inSlot
	case g == nil:
		g = t.addGPU(model.Device{})
		if inSlot != nil {
			g.inherit(inSlot)
		}
	case inSlot != nil && inSlot.UUID == "": // a fault named the address first
		g.damage = append(g.damage, inSlot.damage...)
		g.xids = inSlot.xids
	}
	if inSlot != nil && inSlot.unconfirmed {
		inSlot.PCI = "" // it may turn up elsewhere
	} else {
		t.removeGPUs(func(other *gpu) bool { return other == inSlot })
	}
	g.PCI, t.changed = device.PCI, true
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
		g.userWatch.extend(inventory.Began, false)
		if inventory.Source == model.NVML {
			g.silent = inventory.Began
		}
		return
	}
	t.observeRecovery(g, device.Readings.Recovery, inventory.Began)
	g.answered, g.readAt = model.Some(inventory.Began), t.now.WallAt(inventory.Began)
	t.cure(g, inventory.Began)
	// One reading that fails must not hide the change to none.
	device.Readings.Recovery = cmp.Or(device.Readings.Recovery, g.Readings.Recovery)
	t.observeReadings(g, device.Readings, inventory.Began)
	if g.comeback != nil {
		g.comeback.isRead = inventory.Source == model.NVML // DCGM tells nothing of links
	}
	if !device.InstancesUnknown && !slices.Equal(g.Instances, device.Instances) {
		g.Instances, t.grantsStale = device.Instances, true
	}
	device.UsersUnknown = device.UsersUnknown || inventory.Source != model.NVML
	t.observeUsers(g, device, inventory.Began)
}

// observeRecovery acts on a change in the driver's recovery action since the last reading.
func (t *Tracker) observeRecovery(g *gpu, asked model.Optional[model.Recovery], at model.Uptime) {
	switch {
	case !asked.Known || asked.Value == g.Readings.Recovery.Value:
	case asked.Value == model.RecoveryNone:
		g.wasReset(at - 1)
		t.forgetEscalations(g)
	case !g.askedReset.Known: // or else the log has told when, more exactly
		g.noteRecovery(asked.Value, instant{window: model.Window{After: g.answered.Value, By: t.now.Boot}})
	}
}

func (t *Tracker) observeNoAnswer(hang model.NoAnswer) {
	if g := t.findGPU(func(g *gpu) bool { return g.PCI == hang.PCI }); g != nil {
		g.silent = t.now.Boot
	}
}

// checkListed reports the GPUs that the node had and no longer has.
func (t *Tracker) checkListed(at model.Uptime, isListed func(*gpu) bool) {
	listed := 0
	for _, g := range t.gpus {
		if isListed(g) {
			listed++
		}
	}
	// One that is gone was swapped if another has its slot, or there are as many as before.
	isSwapped := func(g *gpu) bool { return g.unconfirmed && !isListed(g) && (g.PCI == "" || listed >= t.remembered) }
	if slices.ContainsFunc(t.gpus, isSwapped) {
		t.removeGPUs(isSwapped)
		t.changed = true
	}
	for _, g := range t.gpus {
		isGone := !g.placeholder && !isListed(g)
		t.report(g.problems, resultOf(gpuUnlisted, isGone && !g.unconfirmed,
			"The kernel knows this GPU, but the driver's library does not list it."), at)
		if !isGone || g.unconfirmed {
			t.report(g.problems, resultOf(gpuMissing, isGone,
				"The GPU is missing since the node rebooted. If it was removed on purpose, run `kubectl gpuwitness clear NODE GPU`."), at)
		}
		if !isGone {
			continue
		}
		// People have been told its index, so it keeps that unless the others have moved up.
		if g.Users = nil; t.findGPU(func(other *gpu) bool { return isListed(other) && other.Index == g.Index }) != nil {
			g.Index = model.Optional[int]{}
		}
	}
}

// confirmByFiles lets the driver's files stand in for the GPUs' answers after a
// reboot, on a node where no library gives any.
func (t *Tracker) confirmByFiles() {
	areOff := t.sources[model.NVML].State == model.SourceOff && t.sources[model.DCGM].State == model.SourceOff
	libraryMayTell := t.enumerated || t.isReleased() || !areOff && t.now.Boot-t.began < libraryWait
	if libraryMayTell || t.findGPU(func(g *gpu) bool { return g.unconfirmed }) == nil || t.findGPU(func(g *gpu) bool { return g.inFiles }) == nil {
		return
	}
	for _, g := range t.gpus {
		if g.unconfirmed && g.inFiles {
			g.unconfirmed, t.changed = false, true
			t.cure(g, t.now.Boot)
		}
	}
	t.checkListed(t.now.Boot, func(g *gpu) bool { return !g.unconfirmed && !g.placeholder })
}
