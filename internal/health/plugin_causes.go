package health

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// The causes of a plugin that is down. Programs match on them.
const (
	neverRegistered = "NeverRegistered"
	died            = "Died"
	hungOnStart     = "HungOnStart"
	flapping        = "Flapping"
	notBack         = "NotBackAfterKubeletRestart"
	allUnhealthy    = "AllDevicesUnhealthy"
)

const (
	noNewPods      = " No new GPU pod can start on this node. "
	flappingDetail = "The device plugin keeps dropping out and registering again. A GPU pod that arrives in a gap is rejected with UnexpectedAdmissionError. " +
		"Read why it exits, with `kubectl logs --previous` on its pod, and check its memory limit."
)

// whyNoPlugin says why the node is meant to be without a plugin, if it is.
func (t *Tracker) whyNoPlugin() string {
	w := &t.plugin
	switch {
	case t.pluginPaused():
		return "The device plugin is paused, by the node's labels or by `gpuwitness release`."
	case w.seen != nil && !w.seen.Offers && (w.seen.DRA || w.usesDRA) && !w.seen.PluginPod && len(w.seen.Sockets) == 0:
		return "This node hands out its GPUs through DRA, and needs no device plugin."
	default:
		return ""
	}
}

// whyNoAlarm says why no length of time would make a gap an alarm, if none would.
func (t *Tracker) whyNoAlarm() string {
	w := &t.plugin
	isAwaited := w.gap.excuse == firstStart || w.gap.excuse == plannedPause
	hasTrace := w.seen.PluginPod || len(w.seen.Sockets) > 0 || !w.seen.Checkpoint.Written.IsZero()
	switch why := t.whyNoPlugin(); {
	case why != "":
		return why
	case w.seen.Unreadable != "":
		return "The kubelet offers no GPU, and the plugin's socket cannot be looked at: " + plain.Line(w.seen.Unreadable) + "."
	case w.gap.excuse == plannedPause && t.sources[model.Kubernetes].State == model.SourceDown:
		return "The device plugin was paused, and the API server does not say whether it still is."
	case isAwaited && !t.hasDriver():
		return "No driver has shown a GPU, so no device plugin is expected yet."
	case w.gap.excuse == firstStart && !hasTrace && !t.works(model.Kubernetes):
		return "Nothing on this node shows that it is meant to have a device plugin."
	default:
		return ""
	}
}

// explainWait describes a gap that is no alarm.
func (t *Tracker) explainWait() string {
	if why := t.whyNoAlarm(); why != "" {
		return why
	}
	switch t.plugin.gap.excuse {
	case firstStart:
		return "Waiting for the device plugin's first registration."
	case kubeletRestart:
		return "The kubelet has restarted. Waiting for the device plugin to register again."
	case plannedPause:
		return "Waiting for the device plugin to return from a planned pause."
	default:
		return "The kubelet has just lost its GPUs. Waiting for the device plugin to return."
	}
}

// diagnosePlugin returns nothing while the gap may yet heal by itself.
func (t *Tracker) diagnosePlugin() (cause, detail string) {
	g, seen := t.plugin.gap, t.plugin.seen
	waited := t.now.Boot - g.waiting
	if waited < deathGrace {
		return "", ""
	}
	socket, hasSocket := likeliestSocket(seen.Sockets)
	name, age := plain.Line(socket.Name), t.now.Wall.Sub(socket.Created)
	isListening := hasSocket && !socket.Stale
	isOverdue := waited >= t.graceFor(g)
	switch {
	case hasNoHealthyDevice(seen) && age >= deathGrace && (isOverdue || age >= returnGrace):
		return allUnhealthy, "The device plugin runs, but calls every GPU unhealthy." + noNewPods + t.adviseAllUnhealthy()
	case isListening && age >= deathGrace && (isOverdue || min(age, waited) >= returnGrace):
		return hungOnStart, fmt.Sprintf("The device plugin listens on %s, but has given the kubelet no devices.%s"+
			"Read its log and the kubelet's, check that nvidia-smi answers, then delete the plugin's pod.", name, noNewPods)
	case isListening && g.cause != "":
		return "", "" // a new one is starting
	case socket.Stale && (isOverdue || g.excuse != plannedPause):
		return died, fmt.Sprintf("The device plugin died: its socket %s is still there, and nothing listens on it.%s%s", name, noNewPods, checkThePod)
	case !isOverdue:
		return "", ""
	case g.excuse == firstStart:
		return neverRegistered, "The driver shows GPUs, but no device plugin has registered them since the node started." + noNewPods +
			"Check that the plugin's DaemonSet selects this node and tolerates its taints, then read its pod's log."
	case g.excuse == plannedPause:
		return neverRegistered, "The planned pause is over, but the device plugin has not registered since." + noNewPods + checkThePod
	case g.excuse == kubeletRestart:
		return notBack, "The kubelet restarted, and the device plugin has not registered again." + noNewPods +
			"Delete the plugin's pod, so that a new one registers."
	default:
		return died, "The device plugin has stopped." + noNewPods + checkThePod
	}
}

// hasNoHealthyDevice reports whether the plugin that listens now has told the kubelet so.
func hasNoHealthyDevice(seen *model.Registration) bool {
	socket, hasSocket := likeliestSocket(seen.Sockets)
	return hasSocket && !socket.Stale && seen.Checkpoint.Healthy == 0 && !seen.Checkpoint.Written.Before(socket.Created)
}

const checkThePod = "Check that its pod is on the node and running, and read `kubectl logs --previous`."

func (t *Tracker) graceFor(g *gap) time.Duration {
	switch {
	case g.excuse == noExcuse && len(t.plugin.seen.Sockets) == 0 && t.isResetDue():
		return installGrace // it left in good order, as it must for a reset
	case g.excuse == noExcuse:
		return deathGrace
	case g.excuse == kubeletRestart:
		return returnGrace
	case g.excuse == firstStart && g.waiting-t.began < libraryWait && t.now.Wall.Sub(t.plugin.kubeletStarted) > settledAge:
		return settledGrace // the agent is new, and neither the node nor its driver is
	default:
		return installGrace
	}
}

// likeliestSocket returns the newest that listens, or else the newest.
func likeliestSocket(sockets []model.PluginSocket) (model.PluginSocket, bool) {
	for _, socket := range slices.Backward(sockets) {
		if !socket.Stale {
			return socket, true
		}
	}
	if len(sockets) == 0 {
		return model.PluginSocket{}, false
	}
	return sockets[len(sockets)-1], true
}

func (t *Tracker) adviseAllUnhealthy() string {
	if t.findGPU(func(g *gpu) bool { return g.health == model.Failed }) != nil {
		return "A GPU here has failed: repair it first, as its GPUFailed Event says, then delete the plugin's pod."
	}
	return "The agent knows of no failed GPU here. Read the plugin's log for its reason, then delete its pod: it takes a GPU back only when it restarts."
}
