package health

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// A passing symptom must show in this many readings in a row to count, and stay
// away this long to end, so that a GPU near a limit does not flap.
const (
	readingsToRaise = 2
	quietToClear    = time.Minute
)

// The conditions that outlast a reboot.
const (
	repairFailed = "repair-failed"
	sramWornOut  = "sram"
	suspected    = "suspect"
	missing      = "missing"
)

const unlisted = "unlisted"

// How long a GPU may take to join the NVLink fabric, and the fabric to route round a bad link.
const (
	fabricGrace = 5 * time.Minute
	routeGrace  = 30 * time.Second
)

const alertPrefix = "dcgm-"

// A condition is trouble that shows in a GPU's readings.
type condition struct {
	finding
	active              bool
	streak              int
	firstSeen, lastSeen model.Uptime
}

// A symptom is what one reading says of one kind of trouble.
type symptom struct {
	name  string
	shows bool
	finding
	brief string        // a clause in the past tense
	grace time.Duration // for which it is normal
	// isSure marks what the driver itself has concluded. That does not flap, so it counts at once.
	isSure bool
}

func (g *gpu) observeReadings(at model.Uptime, readings model.Readings) {
	g.Readings = readings
	g.widestLink = max(g.widestLink, readings.PCIe.Width.Value)
	for _, link := range readings.NVLinks {
		if link.Up {
			g.linksSeen[link.Index] = link
		}
	}
	if slow := g.conditions["pcie"]; slow != nil && !slow.active && !readings.PCIe.Busy.Value {
		delete(g.conditions, "pcie") // the readings were not in a row
	}
	for _, seen := range g.symptoms() {
		g.observeSymptom(at, seen)
	}
}

// symptoms returns those of which the latest reading says anything, either way.
func (g *gpu) symptoms() []symptom {
	return slices.Concat(g.driversVerdicts(), g.slowdowns(), g.linkTroubles())
}

func (g *gpu) driversVerdicts() (seen []symptom) {
	add := func(name string, shows bool, brief string, found finding) {
		seen = append(seen, symptom{name: name, shows: shows, finding: found, brief: brief, isSure: true})
	}
	if g.Readings.Repairs.Failed.Value {
		add(repairFailed, true, "row remapping had failed",
			finding{model.Failed, model.ReplaceGPU, "Bad GPU memory could not be taken out of use (row remapping failed)."})
	}
	if g.Readings.ECC.SRAMThresholdExceeded.Value {
		add(sramWornOut, true, "its SRAM errors were past the threshold",
			finding{model.Failed, model.ReplaceGPU, "Uncorrectable SRAM errors have passed NVIDIA's threshold for replacement."})
	}
	if pending := g.Readings.Repairs.Pending; pending.Known {
		add("repair-pending", pending.Value, "a memory repair was waiting for a reset",
			finding{model.Draining, model.ResetWhenIdle, "Bad GPU memory is marked, and goes out of use at the next reset."})
	}
	if recovery := g.Readings.Recovery; recovery.Known {
		asked := xid.DiagnoseRecovery(recovery.Value)
		add("recovery", recovery.Value != model.RecoveryNone, "the driver asked for a recovery action", finding{asked.State, asked.Action, asked.Meaning})
	}
	return seen
}

func degrading(name string, shows bool, brief, reason string) symptom {
	return symptom{name: name, shows: shows, finding: finding{model.Degraded, model.Inspect, reason}, brief: brief}
}

func (g *gpu) slowdowns() (seen []symptom) {
	if throttle := g.Readings.Throttle; throttle.Known {
		isHot := throttle.Value&(model.ThrottleSoftwareThermal|model.ThrottleHardwareThermal) != 0
		isBraked := throttle.Value&model.ThrottlePowerBrake != 0
		seen = append(seen,
			degrading("heat", isHot, "it was too hot", "The GPU is too hot, and has lowered its clocks."),
			degrading("power-brake", isBraked, "its power brake was on", "The power supply is holding the GPU back (power brake)."))
	}
	if link := g.Readings.PCIe; link.Busy.Value { // an idle link slows down to save power
		// Some clouds wire a GPU with fewer lanes than it has, so only a loss of lanes counts.
		isSlow := below(link.Width, model.Some(g.widestLink)) || below(link.Generation, link.MaxGeneration)
		seen = append(seen, degrading("pcie", isSlow, "its PCIe link was slow", fmt.Sprintf("Under load, PCIe runs at Gen%d x%d instead of Gen%d x%d.",
			link.Generation.Value, link.Width.Value, link.MaxGeneration.Value, g.widestLink)))
	}
	return seen
}

func (g *gpu) linkTroubles() (seen []symptom) {
	if len(g.Readings.NVLinks) > 0 || g.Readings.MIG {
		down := g.linksGoneDown()
		seen = append(seen, degrading("nvlink", len(down) > 0, "NVLinks were down", fmt.Sprintf("NVLinks that were up are down: %v.", down)))
	}
	fabric, trouble := g.Readings.Fabric, g.Readings.FabricTrouble
	if !fabric.Known {
		return seen
	}
	isJoining := fabric.Value == model.FabricNotStarted || fabric.Value == model.FabricInProgress
	failed := degrading("fabric", fabric.Value == model.FabricFailed, "it had failed to join the NVLink fabric",
		"The GPU could not join the NVLink fabric; read Fabric Manager's log.")
	joining := degrading("fabric-joining", isJoining && !g.Readings.MIG, "it had not joined the NVLink fabric",
		"The GPU has not joined the NVLink fabric; check that Fabric Manager runs.")
	unwell := degrading("fabric-health", len(trouble) > 0, "the NVLink fabric reported trouble",
		"The NVLink fabric reports trouble: "+strings.Join(trouble, ", ")+".")
	joining.grace, unwell.grace = fabricGrace, routeGrace
	return append(seen, failed, joining, unwell)
}

// shownSymptoms returns all that the latest readings hold against a GPU, whether or not it counts yet.
func (g *gpu) shownSymptoms() (briefs []string) {
	if g.Lost {
		return []string{"the driver said that it is lost"} // and its readings are old
	}
	for _, seen := range g.symptoms() {
		if seen.shows {
			briefs = append(briefs, seen.brief)
		}
	}
	for _, alert := range g.alerts {
		briefs = append(briefs, symptomOf(alert).brief)
	}
	return briefs
}

func (g *gpu) setCondition(name string, found finding) {
	g.conditions[name] = &condition{finding: found, active: true}
}

func (g *gpu) observeSymptom(at model.Uptime, seen symptom) {
	known := g.conditions[seen.name]
	if !seen.shows {
		if known != nil && (seen.isSure || !known.active || at-known.lastSeen >= quietToClear) {
			delete(g.conditions, seen.name)
		}
		return
	}
	if known == nil {
		known = &condition{firstSeen: at}
		g.conditions[seen.name] = known
	}
	known.finding, known.lastSeen = seen.finding, at
	known.streak++
	known.active = known.active || seen.isSure || known.streak >= readingsToRaise && at-known.firstSeen >= seen.grace
}

func symptomOf(alert model.Alert) symptom {
	watch := plain.Line("DCGM's " + alert.Watch + " watch")
	return degrading(alertPrefix+alert.Watch, true, watch+" had a warning", watch+" says: "+plain.Line(alert.Message))
}

func (g *gpu) observeAlerts(at model.Uptime, alerts []model.Alert) {
	g.alerts = alerts
	var raised []string
	for _, alert := range alerts {
		if seen := symptomOf(alert); !slices.Contains(raised, seen.name) {
			raised = append(raised, seen.name)
			g.observeSymptom(at, seen)
		}
	}
	for name := range g.conditions {
		if strings.HasPrefix(name, alertPrefix) && !slices.Contains(raised, name) {
			g.observeSymptom(at, symptom{name: name})
		}
	}
}

func (g *gpu) forgetAlerts() {
	g.alerts = nil
	maps.DeleteFunc(g.conditions, func(name string, _ *condition) bool { return strings.HasPrefix(name, alertPrefix) })
}

// linksGoneDown leaves out links that were never up, since many are not connected,
// and all links under MIG, where NVML calls them down.
func (g *gpu) linksGoneDown() (down []int) {
	for _, link := range g.Readings.NVLinks {
		if _, wasUp := g.linksSeen[link.Index]; wasUp && !link.Up && !g.Readings.MIG {
			down = append(down, link.Index)
		}
	}
	return down
}

func below(current, most model.Optional[int]) bool {
	return current.Known && most.Known && current.Value < most.Value
}
