package health

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// deathGrace lets a plugin restart once without an alarm.
	deathGrace = 6 * time.Second
	// returnGrace outlasts the 30 s for which NVIDIA's plugin waits to try again.
	returnGrace = 45 * time.Second
	// installGrace covers what is installed between the driver and the plugin.
	installGrace = 10 * time.Minute
	// A node whose kubelet has run for settledAge is past all that.
	settledAge, settledGrace = time.Hour, time.Minute

	// A plugin that drops out flapDrops times within flapWindow is flapping, until
	// it has stayed for flapCalm.
	flapDrops, flapWindow, flapCalm = 4, 10 * time.Minute, time.Minute

	// longestBlink is the most time between two looks that counts as watching.
	longestBlink = 10 * time.Second

	mostGaps, gapMemory = 16, 24 * time.Hour
)

// An excuse is a reason to expect a gap, which earns it more time.
type excuse string

const (
	noExcuse       excuse = ""
	firstStart     excuse = "first-start"
	kubeletRestart excuse = "kubelet-restart"
	plannedPause   excuse = "pause"
)

// A pluginWatch follows the device plugin's registration. It draws conclusions
// only when the kubelet answers, so a kubelet that is away raises no alarm.
type pluginWatch struct {
	seen   *model.Registration // nil until this agent's first look
	looked model.Uptime

	kubeletStarted, socketCreated time.Time

	registered time.Time // since when; zero if it has not been in this boot
	wasPaused  bool      // since it was last seen registered outside a pause
	usesDRA    bool

	gap   *gap
	drops []model.Uptime
	ended []model.PluginGap
}

// A gap is a time without a working plugin that has not ended yet.
type gap struct {
	began  model.Moment
	excuse excuse
	// waiting is since when nothing has been in the way of a registration.
	waiting model.Uptime
	drops   int
	// back is when a plugin that may still be flapping last returned.
	back model.Optional[model.Uptime]
	// cause and detail are set once it is an alarm.
	cause, detail string
}

func (t *Tracker) observeRegistration(allocations model.Allocations) {
	w, seen := &t.plugin, allocations.Registration
	if seen == nil {
		return
	}
	before := t.describePlugin()
	w.usesDRA = w.usesDRA || slices.ContainsFunc(allocations.Claims, func(claim model.Claim) bool { return claim.Device.IsDRA() })
	isNewKubelet := !w.kubeletStarted.IsZero() && !seen.KubeletStarted.Equal(w.kubeletStarted)
	wasWatching := w.seen != nil && t.now.Boot-w.looked <= longestBlink
	w.seen, w.kubeletStarted = seen, seen.KubeletStarted
	if seen.Offers {
		t.observeRegistered(isNewKubelet, wasWatching)
	} else {
		t.observeUnregistered(isNewKubelet)
	}
	w.looked = t.now.Boot
	w.ended = slices.DeleteFunc(w.ended, func(g model.PluginGap) bool { return t.now.Wall.Sub(g.Ended) > gapMemory })

	after := t.describePlugin()
	t.unsaved = t.unsaved || isNewKubelet || after.State != before.State || after.Detail != before.Detail
}

func (t *Tracker) observeRegistered(isNewKubelet, wasWatching bool) {
	w := &t.plugin
	var created time.Time
	if len(w.seen.Sockets) > 0 {
		created = w.seen.Sockets[0].Created
	}
	isNewSocket := !created.IsZero() && !w.socketCreated.IsZero() && !created.Equal(w.socketCreated)
	wasBack := w.gap == nil || w.gap.back.Known
	// A plugin that restarts between two looks leaves only a new socket to show for it.
	blinked := wasBack && isNewSocket && !isNewKubelet && wasWatching && !w.wasPaused
	if blinked {
		t.noteDrop(model.Moment{Boot: w.looked, Wall: t.now.WallAt(w.looked)})
	}
	if !wasBack || isNewSocket || isNewKubelet || w.registered.IsZero() {
		w.registered, t.unsaved = t.now.Wall, true
		t.forgetOffers()
	}
	w.socketCreated, w.wasPaused = created, t.pluginPaused()
	if w.gap == nil {
		return
	}
	if isNewKubelet {
		t.excuseGap(kubeletRestart)
	}
	if !w.gap.back.Known {
		w.gap.back = model.Some(t.now.Boot)
	}
	if w.gap.cause != flapping || t.now.Boot-w.gap.back.Value >= flapCalm {
		t.endGap(blinked || !wasWatching)
	}
}

// noteDrop opens a gap that nothing excuses, or adds to that of a flapping plugin.
func (t *Tracker) noteDrop(at model.Moment) {
	w := &t.plugin
	w.drops = append(slices.DeleteFunc(w.drops, func(drop model.Uptime) bool { return at.Boot-drop > flapWindow }), at.Boot)
	if w.gap == nil {
		w.gap = &gap{began: at}
	}
	w.gap.waiting, w.gap.back = at.Boot, model.Optional[model.Uptime]{}
	w.gap.drops++
	if len(w.drops) >= flapDrops && w.gap.cause == "" && t.whyNoAlarm() == "" {
		w.gap.cause, w.gap.detail = flapping, flappingDetail
	}
}

func (t *Tracker) endGap(atMost bool) {
	w, g := &t.plugin, t.plugin.gap
	if g.cause != "" || g.excuse == noExcuse {
		ended := model.PluginGap{
			Began: g.began.Wall, Ended: t.now.WallAt(g.back.Value), Length: g.back.Value - g.began.Boot, AtMost: atMost,
			Cause: g.cause, Drops: g.drops,
		}
		if g.cause != "" {
			ended.Alarm = t.alarm().Explain()
		}
		w.ended = append(w.ended[max(len(w.ended)-mostGaps+1, 0):], ended)
	}
	if g.cause == flapping {
		w.drops = nil
	}
	w.gap, t.unsaved = nil, true
}

func (t *Tracker) observeUnregistered(isNewKubelet bool) {
	w := &t.plugin
	switch why := t.excuseFor(isNewKubelet); {
	case w.gap == nil && why != noExcuse:
		w.gap = &gap{began: t.now, excuse: why, waiting: t.now.Boot}
	case w.gap == nil, w.gap.back.Known && why == noExcuse:
		t.noteDrop(t.now)
	case why == plannedPause, why == kubeletRestart:
		t.excuseGap(why)
	}
	g := w.gap
	g.back = model.Optional[model.Uptime]{}
	if isNewKubelet || t.whyNoAlarm() != "" {
		g.waiting = t.now.Boot
	} else if cause, detail := t.diagnosePlugin(); cause != "" && (g.cause != flapping || t.now.Boot-g.waiting > flapWindow) {
		g.cause, g.detail = cause, detail
	}
}

// excuseGap takes a gap that is no alarm yet for the first sign of what has now shown itself.
func (t *Tracker) excuseGap(why excuse) {
	switch w := &t.plugin; {
	case w.gap.cause != "":
	case w.gap.excuse == noExcuse:
		w.gap.excuse, w.drops = why, w.drops[:max(len(w.drops)-1, 0)]
	case why == plannedPause:
		w.gap.excuse = why
	}
}

func (t *Tracker) excuseFor(isNewKubelet bool) excuse {
	w, seen := &t.plugin, t.plugin.seen
	// An agent that is new to the node has only the checkpoint to tell it of the past.
	written := seen.Checkpoint.Written
	hadRegistered := seen.Checkpoint.Healthy > 0 && written.After(t.now.WallAt(0))
	switch {
	case w.wasPaused || t.pluginPaused():
		return plannedPause
	case w.registered.IsZero() && !hadRegistered:
		return firstStart
	case isNewKubelet, w.registered.IsZero() && written.Before(seen.KubeletStarted):
		return kubeletRestart
	default:
		return noExcuse
	}
}

// observeScheduling notes a pause at once: it may stop the agent before the plugin.
func (t *Tracker) observeScheduling(node model.Node) {
	t.scheduling, t.pausedBy = node.Scheduling, node.PausedBy
	t.plugin.wasPaused = t.plugin.wasPaused || t.pluginPaused()
}

// pluginPaused reports whether somebody has said that the driver or the plugin is
// to go. The agent also lets go of the driver by itself, for as long as a reset is
// due, and that is nobody's plan.
func (t *Tracker) pluginPaused() bool {
	return t.scheduling.PluginOff || t.pausedBy != "" || t.sources[model.NVML].Requested || t.sources[model.DCGM].Requested
}

func (t *Tracker) isResetDue() bool {
	return t.findGPU(func(g *gpu) bool {
		_, action, _ := g.assess(true)
		return action >= model.ResetWhenIdle
	}) != nil
}

// hasDriver reports whether the driver has shown a GPU in this boot.
func (t *Tracker) hasDriver() bool {
	return t.findGPU(func(g *gpu) bool { return !g.placeholder && !g.unconfirmed && (g.inFiles || g.readBy != "") }) != nil
}

func (t *Tracker) describePlugin() model.Plugin {
	w := &t.plugin
	var described model.Plugin
	switch {
	case w.gap != nil && w.gap.cause != "" && t.whyNoPlugin() == "":
		described = t.alarm() // not knowing more ends no alarm
		described.WithholdsAll = w.gap.cause == allUnhealthy && w.seen != nil && hasNoHealthyDevice(w.seen)
	case w.seen == nil || !t.works(model.PodResources):
		described.Detail = "The kubelet has not said which GPUs it can hand out."
	case w.seen.Offers:
		described.State, described.Since = model.PluginRegistered, w.registered
	default:
		described.Since, described.Detail = w.gap.began.Wall, t.explainWait()
	}
	described.Gaps = slices.Clone(w.ended)
	return described
}

func (t *Tracker) alarm() model.Plugin {
	g := t.plugin.gap
	return model.Plugin{State: model.PluginDown, Since: g.began.Wall, Cause: g.cause, Detail: g.detail, Pod: t.pluginPodTrouble()}
}

// pluginPodTrouble goes by the least name, so that the words stay the same.
func (t *Tracker) pluginPodTrouble() (trouble string) {
	for _, known := range t.pods {
		if known.PluginTrouble != "" && (trouble == "" || known.PluginTrouble < trouble) {
			trouble = known.PluginTrouble
		}
	}
	return trouble
}
