// Package deviceplugin tells from the kubelet's answers whether the GPUs' device plugin works, and if not, why.
package deviceplugin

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
	// agentStart is how long a new agent may take to see the driver.
	agentStart = 30 * time.Second

	// A plugin that drops out flapDrops times within flapWindow is flapping, until
	// it has stayed for flapCalm.
	flapDrops, flapWindow, flapCalm = 4, 10 * time.Minute, time.Minute

	// longestPause is the most time between two looks that counts as watching.
	longestPause = 25 * time.Second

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

// Node is what the watch needs to know of the rest of the node.
type Node struct {
	Now        model.Moment
	AgentBegan model.Uptime
	// Paused says that somebody has asked for the driver or the plugin to go.
	Paused bool
	// HasDriver says that the driver has shown a GPU in this boot.
	HasDriver              bool
	ResetDue, HasFailedGPU bool
	KubeletWorks           bool
	APIServer              model.SourceState
	// PodTrouble says what became of the plugin's pod.
	PodTrouble string
}

// A Watch follows the device plugin's registration. It draws conclusions
// only when the kubelet answers, so a kubelet that is away raises no alarm.
type Watch struct {
	node   Node // as of the call under way
	change Change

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

// A Change says what a look has changed.
type Change struct {
	Unsaved bool
	// IsNewPlugin says that another process has registered, which may have other settings.
	IsNewPlugin bool
}

// Observe takes in one of the kubelet's answers.
func (w *Watch) Observe(node Node, allocations model.Allocations) Change {
	seen := allocations.Registration
	if seen == nil {
		return Change{}
	}
	w.node, w.change = node, Change{}
	before := w.describe()
	w.usesDRA = w.usesDRA || slices.ContainsFunc(allocations.Claims, func(claim model.Claim) bool { return claim.Device.IsDRA() })
	isNewKubelet := !w.kubeletStarted.IsZero() && !seen.KubeletStarted.Equal(w.kubeletStarted)
	wasWatching := w.seen != nil && w.node.Now.Boot-w.looked <= longestPause
	w.seen, w.kubeletStarted = seen, seen.KubeletStarted
	if seen.Offers {
		w.observeRegistered(isNewKubelet, wasWatching)
	} else {
		w.observeUnregistered(isNewKubelet)
	}
	w.looked = w.node.Now.Boot
	w.ended = slices.DeleteFunc(w.ended, func(g model.PluginGap) bool { return w.node.Now.Wall.Sub(g.Ended) > gapMemory })

	after := w.describe()
	w.change.Unsaved = w.change.Unsaved || isNewKubelet || after.State != before.State || after.Detail != before.Detail
	return w.change
}

func (w *Watch) observeRegistered(isNewKubelet, wasWatching bool) {
	var created time.Time
	if len(w.seen.Sockets) > 0 {
		created = w.seen.Sockets[0].Created
	}
	isNewSocket := !created.IsZero() && !w.socketCreated.IsZero() && !created.Equal(w.socketCreated)
	wasBack := w.gap == nil || w.gap.back.Known
	// A plugin that restarts between two looks leaves only a new socket to show for it.
	restartedUnseen := wasBack && isNewSocket && !isNewKubelet && wasWatching && !w.wasPaused
	if restartedUnseen {
		w.noteDrop(model.Moment{Boot: w.looked, Wall: w.node.Now.WallAt(w.looked)})
	}
	if !wasBack || isNewSocket || isNewKubelet || w.registered.IsZero() {
		w.registered, w.change = w.node.Now.Wall, Change{Unsaved: true, IsNewPlugin: true}
	}
	w.socketCreated, w.wasPaused = created, w.node.Paused
	if w.gap == nil {
		return
	}
	if isNewKubelet {
		w.excuseGap(kubeletRestart)
	}
	if !w.gap.back.Known {
		w.gap.back = model.Some(w.node.Now.Boot)
	}
	if w.gap.cause != Flapping || w.node.Now.Boot-w.gap.back.Value >= flapCalm {
		w.endGap(restartedUnseen || !wasWatching)
	}
}

// noteDrop opens a gap that nothing excuses, or adds to that of a flapping plugin.
func (w *Watch) noteDrop(at model.Moment) {
	w.drops = append(slices.DeleteFunc(w.drops, func(drop model.Uptime) bool { return at.Boot-drop > flapWindow }), at.Boot)
	if w.gap == nil {
		w.gap = &gap{began: at}
	}
	w.gap.waiting, w.gap.back = at.Boot, model.Optional[model.Uptime]{}
	w.gap.drops++
	if len(w.drops) >= flapDrops && w.gap.cause == "" && w.whyNoAlarm() == "" {
		w.gap.cause, w.gap.detail = Flapping, flappingDetail
	}
}

func (w *Watch) endGap(atMost bool) {
	g := w.gap
	if g.cause != "" || g.excuse == noExcuse {
		ended := model.PluginGap{
			Began: g.began.Wall, Ended: w.node.Now.WallAt(g.back.Value), Length: g.back.Value - g.began.Boot, AtMost: atMost,
			Cause: g.cause, Drops: g.drops,
		}
		if g.cause != "" {
			ended.Alarm = w.alarm().Explain()
		}
		w.ended = append(w.ended[max(len(w.ended)-mostGaps+1, 0):], ended)
	}
	if g.cause == Flapping {
		w.drops = nil
	}
	w.gap, w.change.Unsaved = nil, true
}

func (w *Watch) observeUnregistered(isNewKubelet bool) {
	switch why := w.excuseFor(isNewKubelet); {
	case w.gap == nil && why != noExcuse:
		w.gap = &gap{began: w.node.Now, excuse: why, waiting: w.node.Now.Boot}
	case w.gap == nil, w.gap.back.Known && why == noExcuse:
		w.noteDrop(w.node.Now)
	case why == plannedPause, why == kubeletRestart:
		w.excuseGap(why)
	}
	g := w.gap
	g.back = model.Optional[model.Uptime]{}
	if isNewKubelet || w.whyNoAlarm() != "" {
		g.waiting = w.node.Now.Boot
	} else if cause, detail := w.diagnose(); cause != "" && (g.cause != Flapping || w.node.Now.Boot-g.waiting > flapWindow) {
		g.cause, g.detail = cause, detail
	}
}

// excuseGap takes a gap that is no alarm yet for the first sign of what has now shown itself.
func (w *Watch) excuseGap(why excuse) {
	switch {
	case w.gap.cause != "":
	case w.gap.excuse == noExcuse:
		w.gap.excuse, w.drops = why, w.drops[:max(len(w.drops)-1, 0)]
	case why == plannedPause:
		w.gap.excuse = why
	}
}

func (w *Watch) excuseFor(isNewKubelet bool) excuse {
	seen := w.seen
	// An agent that is new to the node has only the checkpoint to tell it of the past.
	written := seen.Checkpoint.Written
	hadRegistered := seen.Checkpoint.Healthy > 0 && written.After(w.node.Now.WallAt(0))
	switch {
	case w.wasPaused || w.node.Paused:
		return plannedPause
	case w.registered.IsZero() && !hadRegistered:
		return firstStart
	case isNewKubelet, w.registered.IsZero() && written.Before(seen.KubeletStarted):
		return kubeletRestart
	default:
		return noExcuse
	}
}

// NotePause remembers a pause at once: it may stop the agent before the plugin.
func (w *Watch) NotePause() { w.wasPaused = true }

// Seen returns the kubelet's latest word, or nil before the first.
func (w *Watch) Seen() *model.Registration { return w.seen }

// MayUseDRA reports whether the node may hand GPUs out through DRA.
func (w *Watch) MayUseDRA() bool { return w.usesDRA || w.seen != nil && w.seen.DRA }

// Describe says how the plugin stands on a node.
func (w *Watch) Describe(node Node) model.Plugin {
	asOfNow := *w
	asOfNow.node = node
	return asOfNow.describe()
}

func (w *Watch) describe() model.Plugin {
	var described model.Plugin
	switch {
	case w.gap != nil && w.gap.cause != "" && w.whyNoPlugin() == "":
		described = w.alarm() // not knowing more ends no alarm
		described.WithholdsAll = w.gap.cause == AllUnhealthy && w.seen != nil && hasNoHealthyDevice(w.seen)
	case w.seen == nil || !w.node.KubeletWorks:
		described.Detail = "The kubelet has not said which GPUs it can hand out."
	case w.seen.Offers:
		described.State, described.Since = model.PluginRegistered, w.registered
	default:
		described.Since, described.Detail = w.gap.began.Wall, w.explainWait()
	}
	described.Gaps = slices.Clone(w.ended)
	return described
}

func (w *Watch) alarm() model.Plugin {
	g := w.gap
	return model.Plugin{State: model.PluginDown, Since: g.began.Wall, Cause: g.cause, Detail: g.detail, Pod: w.node.PodTrouble}
}
