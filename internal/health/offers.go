package health

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// An offer is the plugin's word on one GPU, in devices: MIG and replicas make
// several of one GPU.
type offer struct {
	devices int
	// most is how many the running plugin is known to have had. A GPU that it
	// never had was left out on purpose.
	most int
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
		mayBeDRAs := g.offer.most == 0 && t.plugin.MayUseDRA()
		g.offered = model.Optional[bool]{Value: devices[g] > 0, Known: devices[g] > 0 || isComplete && !mayBeDRAs}
	}
}

// checkOffer compares a GPU's health with the plugin's word on it.
func (t *Tracker) checkOffer(g *gpu) {
	seen := t.plugin.Seen()
	hasPluginsWord := seen != nil && seen.Offers && t.works(model.PodResources) && g.offered.Known
	// A placeholder is made anew with each answer, and remembers nothing.
	if !hasPluginsWord || g.placeholder || t.isPluginPaused() {
		g.problems.hide(stillOffered)
		g.problems.hide(withheld)
		return
	}
	o, node := &g.offer, t.config.NodeName
	t.changed = t.changed || o.devices > o.most
	o.most = max(o.most, o.devices)
	expected := t.expectedDevices(g)
	share := func(devices int) string {
		if devices >= expected {
			return "it"
		}
		return fmt.Sprintf("%d of its %d devices", devices, expected)
	}

	offered := resultOf(stillOffered, g.health == model.Failed && o.devices > 0 && !t.scheduling.Closed, "")
	if offered.Failing {
		offered.Message = fmt.Sprintf("%s on node %s has failed, but the device plugin still offers %s, so a new pod can be given a dead GPU. "+
			"Keep pods off with `kubectl cordon %s`, or run the agent with --remedy=taint. %s", g.Name(), node, share(o.devices), node, g.action.Advice())
	}
	t.report(g.problems, offered, t.now.Boot)

	kept := resultOf(withheld, g.health == model.Healthy && o.devices < expected, "")
	if isUnread := g.readBy != "" && !t.works(g.readBy); kept.Failing && (isUnread || t.whyUnseen(g) != "") {
		g.problems.hide(withheld) // the plugin may know better
		return
	}
	if kept.Failing {
		kept.Message = fmt.Sprintf("%s on node %s is healthy as far as the agent can see, but the device plugin withholds %s from new pods, "+
			"and takes a device back only when it restarts. Read the plugin's log for its reason, then delete its pod on this node; "+
			"running pods keep their GPUs.", g.Name(), node, share(expected-o.devices))
	}
	if t.report(g.problems, kept, t.now.Boot); g.problems.has(withheld) {
		o.most = expected
	}
}

func (g *gpu) mismatch() model.Mismatch {
	switch {
	case g.problems.shows(stillOffered):
		return model.StillOffered
	case g.problems.shows(withheld):
		return model.Withheld
	default:
		return ""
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
