package health

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// A symptom is what one reading says of one check.
type symptom struct {
	model.Result
	brief string // a clause in the past tense
}

// symptoms returns the checks of which the latest reading says anything, either way.
func (g *gpu) symptoms() (seen []symptom) {
	tell := func(check model.Check, isKnown, fails bool, brief, message string) {
		if isKnown {
			seen = append(seen, symptom{resultOf(check, fails, message), brief})
		}
	}
	r := &g.Readings

	// Worn silicon does not heal, so a reading that says otherwise is not believed.
	isUnrepairable, isWornOut := r.Repairs.Failed.Value, r.ECC.SRAMThresholdExceeded.Value
	tell(remapFailed, isUnrepairable, isUnrepairable, "row remapping had failed",
		"Bad GPU memory could not be taken out of use (row remapping failed).")
	tell(sramWornOut, isWornOut, isWornOut, "its SRAM errors were past the threshold",
		"Uncorrectable SRAM errors have passed NVIDIA's threshold for replacement.")
	tell(remapPending, r.Repairs.Pending.Known, r.Repairs.Pending.Value, "a memory repair was waiting for a reset",
		"Bad GPU memory is marked, and goes out of use at the next reset.")
	recovery, asked := recoveryAsked, xid.DiagnoseRecovery(r.Recovery.Value)
	recovery.Action = asked.Action
	tell(recovery, r.Recovery.Known, r.Recovery.Value != model.RecoveryNone, "the driver asked for a recovery action", asked.Meaning)

	tell(tooHot, r.Throttle.Known, r.Throttle.Value&(model.ThrottleSoftwareThermal|model.ThrottleHardwareThermal) != 0,
		"it was too hot", "The GPU is too hot, and has lowered its clocks.")
	tell(powerBrake, r.Throttle.Known, r.Throttle.Value&model.ThrottlePowerBrake != 0,
		"its power brake was on", "The power supply is holding the GPU back (power brake).")

	slow, down := g.pcieSlowdown(), g.linksGoneDown()
	tell(pcieSlow, r.PCIe.Busy.Value, slow != "", "its PCIe link was slow", slow) // an idle link slows down to save power
	tell(nvlinkDown, len(r.NVLinks) > 0 || r.MIG, down != "", "NVLinks were down", down)

	tell(fabricFailed, r.Fabric.Known, r.Fabric.Value == model.FabricFailed, "it had failed to join the NVLink fabric",
		"The GPU could not join the NVLink fabric; read Fabric Manager's log.")
	tell(fabricNotReady, r.Fabric.Known, g.isJoiningFabric(), "it had not joined the NVLink fabric",
		"The GPU has not joined the NVLink fabric; check that Fabric Manager runs.")
	tell(fabricTrouble, r.Fabric.Known, len(r.FabricTrouble) > 0, "the NVLink fabric reported trouble",
		"The NVLink fabric reports trouble: "+strings.Join(r.FabricTrouble, ", ")+".")
	return seen
}

func (t *Tracker) observeReadings(g *gpu, readings model.Readings, at model.Uptime) {
	g.Readings = readings
	g.widestLink = max(g.widestLink, readings.PCIe.Width.Value)
	if up := g.linksUp(); up > g.mostLinks {
		g.mostLinks, t.changed = up, true
	}
	for _, link := range readings.NVLinks {
		if link.Up {
			g.linksSeen[link.Index] = link
		}
	}
	t.observeLinkErrors(g, readings.NVLinks, at)
	if !readings.PCIe.Busy.Value {
		g.problems.interrupt(pcieSlow)
	}
	for _, seen := range g.symptoms() {
		t.report(g.problems, seen.Result, at)
	}
}

// pcieSlowdown counts only a loss of lanes, since some clouds wire a GPU with fewer than it has.
func (g *gpu) pcieSlowdown() string {
	link := g.Readings.PCIe
	hasLostLanes := link.Width.Known && link.Width.Value < g.widestLink && (g.problems.has(pcieSlow) || !g.problems.has(pcieNarrow))
	isOlderGeneration := link.Generation.Known && link.Generation.Value < link.MaxGeneration.Value
	if !hasLostLanes && !isOlderGeneration {
		return ""
	}
	return fmt.Sprintf("Under load, PCIe runs at Gen%d x%d instead of Gen%d x%d.",
		link.Generation.Value, link.Width.Value, link.MaxGeneration.Value, g.widestLink)
}

// linksGoneDown leaves out links that were never up, since many are not connected,
// and all links under MIG, where NVML calls them down.
func (g *gpu) linksGoneDown() string {
	var down []string
	for _, link := range g.Readings.NVLinks {
		if _, wasUp := g.linksSeen[link.Index]; wasUp && !link.Up && !g.Readings.MIG {
			down = append(down, fmt.Sprint(link.Index))
		}
	}
	switch len(down) {
	case 0:
		return ""
	case 1:
		return "NVLink " + down[0] + " has gone down."
	default:
		return fmt.Sprintf("%d NVLinks have gone down (links %s).", len(down), strings.Join(down, ", "))
	}
}

// shownSymptoms returns all that the latest readings hold against a GPU, whether or not it counts yet.
func (g *gpu) shownSymptoms() (briefs []string) {
	if g.Lost {
		return []string{"the driver said that it is lost"} // and its readings are old
	}
	for _, seen := range slices.Concat(g.symptoms(), g.alerts) {
		if seen.Failing {
			briefs = append(briefs, seen.brief)
		}
	}
	return briefs
}

// observeAlerts takes in DCGM's health watches, of which it lists only those that fail.
func (t *Tracker) observeAlerts(g *gpu, alerts []model.Alert, at model.Uptime) {
	g.alerts = nil
	isListed := func(code string) bool {
		return slices.ContainsFunc(g.alerts, func(s symptom) bool { return s.Code == code })
	}
	for _, alert := range alerts {
		watch, check := plain.Line("DCGM's "+alert.Watch+" watch"), degrading(dcgmPrefix+alert.Watch, secondReading)
		if !isListed(check.Code) {
			result := resultOf(check, true, watch+" says: "+plain.Line(alert.Message))
			g.alerts = append(g.alerts, symptom{result, watch + " had a warning"})
			t.report(g.problems, result, at)
		}
	}
	for key, known := range g.problems {
		if strings.HasPrefix(key.code, dcgmPrefix) && !isListed(key.code) {
			t.report(g.problems, resultOf(known.Check, false, ""), at)
		}
	}
}

func (g *gpu) forgetAlerts() {
	g.alerts = nil
	maps.DeleteFunc(g.problems, func(key problemKey, _ *problem) bool { return strings.HasPrefix(key.code, dcgmPrefix) })
}
