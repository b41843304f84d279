package health

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// calmAfter is how long the node stays alert after any change. It covers the lines and
// readings that follow a fault, and the first moments of a run.
const calmAfter = 10 * time.Second

// IsCalm reports whether the sources may look seldom, at no cost to any verdict.
//
// Frequent looks date a fault, and all that a verdict needs of the date is whether a run
// had begun by then. While no run has begun lately, a look of a second ago tells that as
// well as any. So the node is calm only while a new run or a fault would be heard of at once.
func (t *Tracker) IsCalm() bool {
	wouldHear := t.works(model.Kubernetes) && t.works(model.KernelLog) && t.works(model.PodResources) && !t.isKubeletStarting
	awaitsEvidence := len(t.deferred)+len(t.attributions)+len(t.escalations) > 0
	return wouldHear && !awaitsEvidence && t.now.Boot-t.lastChange >= calmAfter && t.isAllWell()
}

// isAllWell is false too for a check that has failed just once, so that a second reading follows soon.
func (t *Tracker) isAllWell() bool {
	for _, known := range t.problems {
		// Such a notice, as of a tenant's mistyped setting, may stand for months, and no reading ends it.
		if isNotice := known.Layer == model.LayerMonitoring && known.State == model.Healthy; !isNotice {
			return false
		}
	}
	return !t.mayFindStall() && !slices.ContainsFunc(t.gpus, t.needsWatching) &&
		!slices.ContainsFunc(t.nics, func(n *nic) bool { return len(n.problems) > 0 })
}

func (t *Tracker) needsWatching(g *gpu) bool {
	isBeingVerified := g.comeback != nil && t.works(model.NVML) // without it, that never ends
	return len(g.problems) > 0 || g.health != model.Healthy || isBeingVerified || g.silent > g.answered.Value
}

// noteChange ends each step of the tracker. What is worth saving is worth a closer look too.
func (t *Tracker) noteChange() {
	if t.changed {
		t.changed, t.unsaved, t.lastChange = false, true, t.now.Boot
	}
}
