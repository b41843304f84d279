package health

import (
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// mismatchGrace gives the plugin time to see a fault itself, the agent time to
// see what the plugin saw, and the Node's status time to catch up.
const mismatchGrace = 30 * time.Second

// An offer is the plugin's word on one GPU, in devices: MIG and replicas make
// several of one GPU.
type offer struct {
	devices int
	// most is how many the running plugin is known to have had. A GPU that it
	// never had was left out on purpose.
	most int

	kind   model.MismatchKind
	since  model.Moment
	raised bool
}

// matchOffers counts each GPU's devices among those that the kubelet offers.
func (t *Tracker) matchOffers() {
	devices, isComplete := map[*gpu]int{}, t.offeredIDs != nil
	for _, id := range t.offeredIDs {
		if id.Annotated {
			// HAMi may grant another GPU than an ID names, but offers each under its own UUID.
			id.UUID = id.ID[:max(strings.LastIndexByte(id.ID, '-'), 0)]
		}
		g, _ := t.resolve(id)
		devices[g]++
		isComplete = isComplete && g != nil
	}
	for _, g := range t.gpus {
		g.offer.devices = devices[g]
		// What a DRA driver offers, the kubelet does not say.
		mayBeDRAs := g.offer.most == 0 && t.mayUseDRA()
		g.offered = model.Optional[bool]{Value: devices[g] > 0, Known: devices[g] > 0 || isComplete && !mayBeDRAs}
	}
}

func (t *Tracker) mayUseDRA() bool {
	return t.plugin.usesDRA || t.plugin.seen != nil && t.plugin.seen.DRA
}

// forgetOffers starts afresh with a plugin that may have new settings.
func (t *Tracker) forgetOffers() {
	for _, g := range t.gpus {
		g.offer.most = 0
	}
}

// compareOffer returns how a GPU's health and the plugin disagree, once they have
// for a while. What cannot be seen is left out, but not forgotten.
func (t *Tracker) compareOffer(g *gpu) model.Mismatch {
	o, seen := &g.offer, t.plugin.seen
	// A placeholder is made anew with each answer, and remembers nothing.
	if g.placeholder || seen == nil || !seen.Offers || !t.works(model.PodResources) || !g.offered.Known || t.pluginPaused() {
		o.interrupt()
		return model.Mismatch{}
	}
	t.unsaved = t.unsaved || o.devices > o.most
	o.most = max(o.most, o.devices)

	var kind model.MismatchKind
	expected := t.expectedDevices(g)
	switch {
	case g.health == model.Failed && o.devices > 0 && !t.scheduling.Closed:
		kind = model.StillOffered
	case g.health == model.Healthy && o.devices < expected:
		kind = model.Withheld
	}
	if kind == model.Withheld && (t.whyUnseen(g) != "" || g.readBy != "" && !t.works(g.readBy)) {
		o.interrupt()
		return model.Mismatch{}
	}
	if kind != o.kind {
		t.unsaved = t.unsaved || o.raised
		o.kind, o.since, o.raised = kind, t.now, false
	}
	if kind != "" && !o.raised && t.now.Boot-o.since.Boot >= mismatchGrace {
		o.raised, o.most, t.unsaved = true, expected, true
	}
	if !o.raised {
		return model.Mismatch{}
	}
	return model.Mismatch{Kind: kind, Since: o.since.Wall, Offered: o.devices, Devices: expected}
}

// interrupt has a mismatch that is not yet raised wait its whole time again.
func (o *offer) interrupt() {
	if !o.raised {
		o.kind = ""
	}
}

// expectedDevices returns how many devices the plugin has of a GPU. For one that
// it withheld before the agent came, there are two witnesses: a pod that got it
// from the plugin, and the Node's count of unhealthy devices.
func (t *Tracker) expectedDevices(g *gpu) int {
	if g.offer.most > 0 {
		return g.offer.most
	}
	offered, unoffered := 0, 0
	for _, other := range t.gpus {
		if other.offer.devices > 0 {
			offered++
		} else {
			unoffered++
		}
	}
	each := len(t.offeredIDs) / max(offered, 1)
	isHeld := slices.ContainsFunc(g.holders, func(held grant) bool { return !slices.ContainsFunc(held.devices, model.DeviceID.IsDRA) })
	if isHeld || t.scheduling.Unhealthy == unoffered*each {
		return each
	}
	return 0
}
