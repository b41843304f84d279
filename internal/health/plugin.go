package health

import (
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/health/deviceplugin"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func (t *Tracker) observeRegistration(allocations model.Allocations) {
	change := t.plugin.Observe(t.pluginsNode(), allocations)
	t.changed = t.changed || change.Unsaved
	if change.IsNewPlugin {
		for _, g := range t.gpus {
			g.offer.most = 0
		}
	}
}

func (t *Tracker) observeNode(node model.Node) {
	t.unsaved = true // the writers that follow the journal read more of the Node than this
	t.changed = t.changed || t.scheduling != node.Scheduling || t.pausedBy != node.PausedBy || t.mpsNode != node.MPS
	t.scheduling, t.pausedBy, t.mpsNode = node.Scheduling, node.PausedBy, node.MPS
	if t.isPluginPaused() {
		t.plugin.NotePause()
	}
}

// isPluginPaused reports whether somebody has said that the driver or the plugin is
// to go. The agent also lets go of the driver by itself, for as long as a reset is
// due, and that is nobody's plan.
func (t *Tracker) isPluginPaused() bool {
	return t.scheduling.PluginOff || t.pausedBy != "" || t.sources[model.NVML].Requested || t.sources[model.DCGM].Requested
}

func (t *Tracker) pluginsNode() deviceplugin.Node {
	anyGPU := func(is func(*gpu) bool) bool { return slices.ContainsFunc(t.gpus, is) }
	node := deviceplugin.Node{
		Now: t.now, AgentBegan: t.began, Paused: t.isPluginPaused(),
		HasDriver:    anyGPU(func(g *gpu) bool { return !g.placeholder && !g.unconfirmed && (g.inFiles || g.readBy != "") }),
		ResetDue:     anyGPU(func(g *gpu) bool { return g.action >= model.ResetWhenIdle }),
		HasFailedGPU: anyGPU(func(g *gpu) bool { return g.health == model.Failed }),
		KubeletWorks: t.works(model.PodResources), APIServer: t.sources[model.Kubernetes].State,
	}
	for _, known := range t.pods { // the least, so that the words stay the same
		if known.PluginTrouble != "" && (node.PodTrouble == "" || known.PluginTrouble < node.PodTrouble) {
			node.PodTrouble = known.PluginTrouble
		}
	}
	return node
}
