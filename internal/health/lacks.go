package health

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// linkTraining is how long NVLinks may take to come up, unless the GPU is still joining the fabric.
const linkTraining = 2 * time.Minute

// A lack is one way in which a GPU that is back falls short.
type lack struct {
	clause string
	// patience is how long after the GPU's first answer it may still come right by itself.
	patience time.Duration
}

// lacksOf leaves out, where there was no failure, what a problem of its own tells of.
func (t *Tracker) lacksOf(g *gpu) (lacks []lack) {
	add := func(clause string, patience time.Duration, toldBy ...model.Check) {
		if clause != "" && (g.comeback.followsFailure() || !slices.ContainsFunc(toldBy, g.problems.has)) {
			lacks = append(lacks, lack{clause, patience})
		}
	}
	linkPatience := linkTraining
	if g.isJoiningFabric() {
		linkPatience = fabricNotReady.RaiseAfter
	}
	add(t.missingLinks(g), linkPatience, nvlinkDown)
	add(t.missingLanes(g), secondReading, pcieNarrow, pcieSlow)
	if !g.comeback.followsFailure() {
		return lacks
	}
	switch r := g.Readings; {
	case g.isJoiningFabric():
		add("it has not joined the NVLink fabric", fabricNotReady.RaiseAfter)
	case r.Fabric.Value == model.FabricFailed:
		add("it could not join the NVLink fabric", linkTraining)
	case len(r.FabricTrouble) > 0:
		add("the NVLink fabric reports that "+strings.Join(r.FabricTrouble, " and "), linkTraining)
	}
	if g.Readings.Repairs.Pending.Value {
		add("a memory repair still waits for a reset", linkTraining)
	}
	add(t.missingNICs(g.comeback.failedAt), bootGrace)
	return lacks
}

func (g *gpu) isJoiningFabric() bool {
	fabric := g.Readings.Fabric.Value
	return !g.Readings.MIG && (fabric == model.FabricNotStarted || fabric == model.FabricInProgress)
}

func (g *gpu) linksUp() (up int) {
	for _, link := range g.Readings.NVLinks {
		if link.Up {
			up++
		}
	}
	return up
}

// missingLinks counts links, since which of them are wired differs from slot to slot.
func (t *Tracker) missingLinks(g *gpu) string {
	if g.Readings.MIG {
		return ""
	}
	expected, up := g.mostLinks, g.linksUp()
	// A card with no link at all may just have no bridge, which some of its siblings have.
	if hasLinks := expected > 0 || g.Readings.Fabric.Known; hasLinks && !g.isAccepted {
		expected = max(expected, t.usualAmongSiblings(g, func(other *gpu) int { return other.mostLinks }))
	}
	for _, link := range g.Readings.NVLinks {
		peer := g.linksSeen[link.Index].RemotePCI
		isPeerAway := func(other *gpu) bool { return peer != "" && other.PCI == peer && (other.Lost || other.Readings.MIG) }
		if !link.Up && t.findGPU(isPeerAway) != nil {
			expected--
		}
	}
	if up >= expected {
		return ""
	}
	return fmt.Sprintf("%d of its %d NVLinks are down", expected-up, expected)
}

// isLinkAsleep reports whether the PCIe link has slowed down to save power, which on some models costs lanes too.
func (g *gpu) isLinkAsleep() bool {
	link := g.Readings.PCIe
	return !link.Busy.Value && link.Generation.Known && link.Generation.Value < link.MaxGeneration.Value
}

func (t *Tracker) missingLanes(g *gpu) string {
	link, expected := g.Readings.PCIe, g.comeback.lanes
	if expected == 0 && !g.isAccepted {
		expected = t.usualAmongSiblings(g, func(other *gpu) int { return other.widestLink })
	}
	expected = min(expected, cmp.Or(link.MaxWidth.Value, expected))
	if g.isLinkAsleep() { // it is held only to what its siblings keep while they sleep
		expected = min(expected, t.usualAmongSiblings(g, func(other *gpu) int {
			if !other.isLinkAsleep() {
				return 0
			}
			return other.Readings.PCIe.Width.Value
		}))
	}
	if link.Width.Known && link.Width.Value < expected {
		return fmt.Sprintf("its PCIe link has %d lanes instead of %d", link.Width.Value, expected)
	}
	if onBus := t.bus[model.PCIFunction(g.PCI.BusID())]; onBus != nil && onBus.isPresent && !g.isLinkAsleep() {
		if what, _ := onBus.narrowness(); what != "" { // as at a port above it, which NVML does not see
			return "it " + strings.TrimSuffix(what, ".")
		}
	}
	return ""
}

// usualAmongSiblings returns what over half of the other GPUs of the same model have at least.
func (t *Tracker) usualAmongSiblings(g *gpu, measure func(*gpu) int) int {
	var values []int
	for _, other := range t.gpus {
		if other != g && !other.placeholder && other.Model == g.Model {
			values = append(values, measure(other))
		}
	}
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[(len(values)-1)/2]
}

// missingNICs names those that worked when the GPU failed, and do not now.
func (t *Tracker) missingNICs(failedAt time.Time) string {
	if source := t.sources[model.RDMA]; source.State == model.SourceDown && !source.Starting {
		return ""
	}
	var names []string
	for _, n := range t.nics {
		wasBroken := slices.ContainsFunc(n.problems.raised(), func(p *problem) bool { return p.SurvivesReboot && p.Since.Before(failedAt) })
		if n.wasEverUp() && !n.isLent && !wasBroken && !n.isAsItWas() {
			names = append(names, "NIC "+n.Name+" is not up at its former speed")
		}
	}
	return strings.Join(names, "; ")
}

func (n *nic) isAsItWas() bool {
	return n.isPresent && !slices.ContainsFunc(n.Ports, func(port model.Port) bool {
		known := n.history[port.Number]
		isWorse := known != nil && known.wasUp && (!port.IsUp() || port.Gbps.Known && port.Gbps.Value < known.bestGbps)
		return isWorse && port.State != ""
	})
}
