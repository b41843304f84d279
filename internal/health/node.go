package health

import (
	"fmt"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// checkNode runs the checks whose subject is the node itself.
func (t *Tracker) checkNode() {
	plugin := t.plugin.Describe(t.pluginsNode())
	down := resultOf(pluginDown, plugin.State == model.PluginDown, plugin.Detail)
	if down.Failing {
		down.Headline = fmt.Sprintf("The GPU device plugin on node %s is down (%s).", t.config.NodeName, plugin.Cause)
		down.Since, down.Private, down.Reason = plugin.Since, plugin.Pod, plugin.Cause
	}
	sight := model.Snapshot{Sources: t.sources, Blindness: t.blindness()}
	isBlind := resultOf(blind, sight.Blindness != "", sight.ExplainBlindness())
	isBlind.Headline = "gpuwitness is blind:"

	journal := t.sources[model.Journal]
	for _, result := range [...]model.Result{
		down, isBlind,
		resultOf(journalDown, journal.State == model.SourceDown, journal.Detail),
		resultOf(journalIncomplete, journal.State == model.SourceOK && journal.Detail != "", journal.Detail),
	} {
		t.report(t.problems, result, t.now.Boot)
	}
}

func (t *Tracker) seesFaults() bool {
	return t.works(model.KernelLog) || t.works(model.NVML) || t.works(model.DCGM)
}

const noXidSource = "no source of Xids works, so GPU faults go unseen"

// whyBlind says why no fault would be seen now, if none would.
func (t *Tracker) whyBlind() string {
	switch {
	case t.seesFaults():
		return ""
	case t.isReleased():
		return "the agent has let go of the driver for now and does not read the kernel log, so GPU faults go unseen"
	default:
		return noXidSource
	}
}

// blindness says why faults would go unnoticed or unassigned, if they would.
func (t *Tracker) blindness() string {
	switch {
	case !t.seesFaults() && !t.isReleased():
		return noXidSource
	case !t.works(model.PodResources):
		return "the kubelet does not say who holds which GPU, so faults may not reach new pods"
	default:
		return ""
	}
}
