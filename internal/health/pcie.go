package health

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A sound link corrects an error now and then. So many, in so short a time, cost bandwidth.
const (
	manyCorrected   = 100
	correctedWindow = 10 * time.Minute
)

// A busDevice is what is remembered of the way from one GPU or NIC to the processor.
type busDevice struct {
	model.BusDevice       // as last read
	widest          []int // in lanes, for each of Links
	// wasSeen is for this boot, and isPresent for the latest reading.
	wasSeen, isPresent bool
	// The log and the counters tell of the same errors, so their counts are not added.
	counted, logged rises
	loggedAt        [model.PCIeFatal + 1]model.Optional[model.Uptime] // the latest of each severity
}

// isEcho reports whether a rise of a counter is an uncorrectable error of which the log has told already.
func (d *busDevice) isEcho(severity model.PCIeSeverity, at model.Uptime) bool {
	const countersLag = time.Minute // ample for a poll
	logged := d.loggedAt[severity]
	return severity != model.PCIeCorrected && logged.Known && at-logged.Value < countersLag
}

func (t *Tracker) busDeviceAt(address model.PCIFunction) *busDevice {
	if t.bus[address] == nil {
		t.bus[address] = &busDevice{}
	}
	return t.bus[address]
}

func (t *Tracker) observeBus(reading model.BusReading) {
	t.learnTopology(reading)
	t.hasReadBus = true
	for _, known := range t.bus {
		known.isPresent = false
	}
	for _, device := range reading.Devices {
		known := t.busDeviceAt(device.Address)
		if known.Product != device.Product || len(known.widest) != len(device.Links) { // it is another, or in another slot
			known.BusDevice, known.widest = model.BusDevice{}, make([]int, len(device.Links))
		}
		t.countErrors(known, device, reading.At)
		t.changed = known.noteWidths(device, reading.Devices) || t.changed
		known.BusDevice, known.wasSeen, known.isPresent = device, true, true
	}
}

// countErrors takes the largest rise on the way, since one error may be counted at several places.
func (t *Tracker) countErrors(known *busDevice, now model.BusDevice, at model.Uptime) {
	for severity := range model.PCIeFatal + 1 {
		where, most := now.Address, growth(known.Received[severity], now.Received[severity])
		for i, before := range known.Links {
			if by := growth(before.Errors[severity], now.Links[i].Errors[severity]); by > most {
				where, most = before.Address, by
			}
		}
		if most > 0 && !known.isEcho(severity, at) {
			t.judgePCIeErrors(now.PCIDevice, &known.counted, pcieErrors{where, severity, most, at})
		}
	}
}

// pcieErrors is some errors of one severity, at a device or at a port above it.
type pcieErrors struct {
	where    model.PCIFunction
	severity model.PCIeSeverity
	count    uint64
	at       model.Uptime
}

// notePCIeError takes errors from the kernel log. They raise the same problems as the counters do.
func (t *Tracker) notePCIeError(address model.PCIFunction, severity model.PCIeSeverity, count int, at model.Uptime) {
	for _, device := range t.behind(address) {
		known := t.busDeviceAt(device.Address)
		known.loggedAt[severity] = model.Some(at)
		t.judgePCIeErrors(device, &known.logged, pcieErrors{address, severity, uint64(max(count, 1)), at})
	}
}

func (t *Tracker) judgePCIeErrors(device model.PCIDevice, corrected *rises, seen pcieErrors) {
	if seen.severity == model.PCIeCorrected && corrected.add(seen.at, seen.count, correctedWindow) < manyCorrected {
		return
	}
	what := [...]string{
		model.PCIeCorrected: fmt.Sprintf("has had %d or more corrected PCIe errors within %.0f minutes", manyCorrected, correctedWindow.Minutes()),
		model.PCIeNonFatal:  "has had an uncorrectable PCIe error, which lost a transaction",
		model.PCIeFatal:     "has had a fatal PCIe error, which took its link down",
	}[seen.severity]
	t.reportOnBus(device, aerChecks[seen.severity], what+atPort(device, seen.where)+".", seen.at)
}

func atPort(device model.PCIDevice, where model.PCIFunction) string {
	if where == device.Address {
		return ""
	}
	return fmt.Sprintf(" (at port %s above it)", where)
}

// reportOnBus gives a result to the GPU or the NIC that a device is. The check fails unless what is empty.
func (t *Tracker) reportOnBus(device model.PCIDevice, check model.Check, what string, at model.Uptime) {
	switch device.Kind {
	case model.PCIGPU:
		if g := t.gpuOnBus(device.Address); g != nil {
			t.report(g.problems, resultOf(check, what != "", "The GPU "+what), at)
		}
	case model.PCISwitch:
		check.Condition = model.ConditionDegraded
		t.report(t.problems, resultOf(check, what != "", fmt.Sprintf("NVSwitch %s %s %s", device.Address, what, model.InspectSwitch.Advice())), at)
	case model.PCINIC:
		if n := t.nicAt(device.Address); n != nil {
			t.reportOnNIC(n, onNIC(check), what, "Have the card reseated or replaced.", at)
		}
	}
}

func (t *Tracker) gpuOnBus(address model.PCIFunction) *gpu {
	return t.findGPU(func(g *gpu) bool { return g.PCI == address.Device() })
}

// noteWidths keeps the most lanes that each link has had, and says whether that changed. A link is not held to
// what it could do, since many are wired with fewer. At first sight, it is held to what most of its like have.
func (d *busDevice) noteWidths(now model.BusDevice, all []model.BusDevice) (isChanged bool) {
	for i, link := range now.Links {
		widest := max(d.widest[i], link.Width.Value)
		if d.widest[i] == 0 && link.Width.Known {
			widest = max(widest, usualWidth(now, i, all))
		}
		isChanged = isChanged || widest != d.widest[i]
		d.widest[i] = widest
	}
	return isChanged
}

// usualWidth is what over half of the devices of one model have at the same place on their way.
func usualWidth(device model.BusDevice, hop int, all []model.BusDevice) int {
	var widths []int
	for _, other := range all {
		if other.Kind == device.Kind && other.Product == device.Product && len(other.Links) == len(device.Links) {
			widths = append(widths, other.Links[hop].Width.Value)
		}
	}
	slices.Sort(widths)
	return min(widths[(len(widths)-1)/2], device.Links[hop].MaxWidth.Value)
}

// narrowness says which link has lost lanes, if one has, and whether that can be told now.
func (d *busDevice) narrowness() (what string, isKnown bool) {
	for i, link := range d.Links {
		expected := min(d.widest[i], cmp.Or(link.MaxWidth.Value, d.widest[i]))
		if link.Width.Known && link.Width.Value < expected {
			return fmt.Sprintf("has a PCIe link of %d lanes instead of %d%s.", link.Width.Value, expected, atPort(d.PCIDevice, link.Address)), true
		}
	}
	return "", len(d.Links) > 0 && d.Links[0].Width.Known
}

// acceptBus takes an operator's word that a device's links are as they should be, or that it was removed.
func (t *Tracker) acceptBus(address model.PCIFunction) {
	known := t.bus[address]
	if known == nil || !known.isPresent {
		delete(t.bus, address)
		return
	}
	known.counted, known.logged = nil, nil
	for i, link := range known.Links {
		known.widest[i] = max(link.Width.Value, 1)
	}
}

// checkBus judges the latest reading, and ends the problems of errors that have not come again.
func (t *Tracker) checkBus() {
	t.expire(t.problems, aerChecks[:]...)
	for _, g := range t.gpus {
		t.expire(g.problems, aerChecks[:]...)
	}
	if !t.hasReadBus || t.sources[model.PCIe].State == model.SourceDown {
		return
	}
	for address, known := range t.bus {
		if !known.wasSeen || known.Kind == model.PCISwitch {
			continue
		}
		what, isKnown := known.narrowness()
		if g := t.gpuOnBus(address); g != nil && known.Kind == model.PCIGPU {
			t.report(g.problems, resultOf(pcieGone, !known.isPresent, "The GPU is no longer on the PCI bus."), t.now.Boot)
			isKnown = isKnown && (g.problems.has(pcieNarrow) || !g.problems.has(pcieSlow)) // one problem is enough
		}
		if isKnown && known.isPresent {
			t.reportOnBus(known.PCIDevice, pcieNarrow, what, t.now.Boot)
		}
	}
}
