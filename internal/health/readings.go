package health

import (
	"fmt"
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

// A condition is trouble that shows in a GPU's readings.
type condition struct {
	finding
	active   bool
	streak   int
	lastSeen model.Uptime
}

func (g *gpu) observeReadings(at model.Uptime, readings model.Readings) {
	g.Readings = readings
	g.observeVerdicts(readings)

	throttle, link := readings.Throttle, readings.PCIe
	if throttle.Known {
		g.observeSymptom("heat", at, throttle.Value&(model.ThrottleSoftwareThermal|model.ThrottleHardwareThermal) != 0,
			"The GPU is too hot, and has lowered its clocks.")
		g.observeSymptom("power-brake", at, throttle.Value&model.ThrottlePowerBrake != 0,
			"The power supply is holding the GPU back (power brake).")
	}
	if link.Busy.Value { // an idle link slows down to save power
		g.observeSymptom("pcie", at, below(link.Width, link.MaxWidth) || below(link.Generation, link.MaxGeneration),
			fmt.Sprintf("Under load, PCIe runs at Gen%d x%d instead of Gen%d x%d.",
				link.Generation.Value, link.Width.Value, link.MaxGeneration.Value, link.MaxWidth.Value))
	} else if slow := g.conditions["pcie"]; slow != nil && !slow.active {
		delete(g.conditions, "pcie") // the readings were not in a row
	}
	if len(readings.NVLinks) > 0 {
		down := g.linksGoneDown(readings.NVLinks)
		g.observeSymptom("nvlink", at, len(down) > 0, fmt.Sprintf("NVLinks that were up are down: %v.", down))
	}
	if readings.Fabric.Known {
		g.observeSymptom("fabric", at, readings.Fabric.Value == model.FabricFailed,
			"The GPU could not join the NVLink fabric; read Fabric Manager's log.")
	}
}

// observeVerdicts takes in what the driver itself has concluded. That does not
// flap, so it counts at once.
func (g *gpu) observeVerdicts(readings model.Readings) {
	if readings.Repairs.Failed.Value {
		g.setCondition(repairFailed, finding{model.Failed, model.ReplaceGPU, "Bad GPU memory could not be taken out of use (row remapping failed)."})
	}
	if readings.ECC.SRAMThresholdExceeded.Value {
		g.setCondition(sramWornOut, finding{model.Failed, model.ReplaceGPU, "Uncorrectable SRAM errors have passed NVIDIA's threshold for replacement."})
	}
	if pending := readings.Repairs.Pending; pending.Value {
		g.setCondition("repair-pending", finding{model.Draining, model.ResetWhenIdle, "Bad GPU memory is marked, and goes out of use at the next reset."})
	} else if pending.Known {
		delete(g.conditions, "repair-pending")
	}
	if recovery := readings.Recovery; recovery.Value != model.RecoveryNone {
		asked := xid.DiagnoseRecovery(recovery.Value)
		g.setCondition("recovery", finding{asked.State, asked.Action, asked.Meaning})
	} else if recovery.Known {
		delete(g.conditions, "recovery")
	}
}

func (g *gpu) setCondition(name string, found finding) {
	g.conditions[name] = &condition{finding: found, active: true}
}

func (g *gpu) observeSymptom(name string, at model.Uptime, present bool, reason string) {
	symptom := g.conditions[name]
	switch {
	case present && symptom == nil:
		symptom = &condition{}
		g.conditions[name] = symptom
		fallthrough
	case present:
		symptom.finding = finding{model.Degraded, model.Inspect, reason}
		symptom.streak++
		symptom.lastSeen = at
		symptom.active = symptom.active || symptom.streak >= readingsToRaise
	case symptom != nil && (!symptom.active || at-symptom.lastSeen >= quietToClear):
		delete(g.conditions, name)
	}
}

func (g *gpu) observeAlerts(inventory model.Inventory, alerts []model.Alert) {
	const prefix = "dcgm-"
	if inventory.Source != model.DCGM {
		return
	}
	var raised []string
	for _, alert := range alerts {
		if name := prefix + alert.Watch; !slices.Contains(raised, name) {
			raised = append(raised, name)
			g.observeSymptom(name, inventory.Began, true, plain.Line(fmt.Sprintf("DCGM's %s watch says: %s", alert.Watch, alert.Message)))
		}
	}
	for name := range g.conditions {
		if strings.HasPrefix(name, prefix) && !slices.Contains(raised, name) {
			g.observeSymptom(name, inventory.Began, false, "")
		}
	}
}

// linksGoneDown leaves out links that were never up: many are not connected.
func (g *gpu) linksGoneDown(links []model.NVLink) (down []int) {
	for _, link := range links {
		if link.Up {
			g.linksSeen[link.Index] = link
		} else if _, wasUp := g.linksSeen[link.Index]; wasUp {
			down = append(down, link.Index)
		}
	}
	return down
}

func below(current, most model.Optional[int]) bool {
	return current.Known && most.Known && current.Value < most.Value
}
