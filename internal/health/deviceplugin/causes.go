package deviceplugin

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// The causes of a plugin that is down. Programs match on them.
const (
	NeverRegistered = "NeverRegistered"
	Died            = "Died"
	HungOnStart     = "HungOnStart"
	Flapping        = "Flapping"
	NotBack         = "NotBackAfterKubeletRestart"
	AllUnhealthy    = "AllDevicesUnhealthy"
)

const (
	noNewPods      = " No new GPU pod can start on this node. "
	flappingDetail = "The device plugin keeps dropping out and registering again. A GPU pod that arrives in a gap is rejected with UnexpectedAdmissionError. " +
		"Read why it exits, with `kubectl logs --previous` on its pod, and check its memory limit."
)

// whyNoPlugin says why the node is meant to be without a plugin, if it is.
func (w *Watch) whyNoPlugin() string {
	switch {
	case w.node.Paused:
		return "The device plugin is paused, by the node's labels or by `gpuwitness release`."
	case w.MayUseDRA() && hasNoSignOfPlugin(w.seen):
		return "This node hands out its GPUs through DRA, and needs no device plugin."
	default:
		return ""
	}
}

func hasNoSignOfPlugin(seen *model.Registration) bool {
	return seen != nil && !seen.Offers && !seen.PluginPod && len(seen.Sockets) == 0
}

// whyNoAlarm says why no length of time would make a gap an alarm, if none would.
func (w *Watch) whyNoAlarm() string {
	isAwaited := w.gap.excuse == firstStart || w.gap.excuse == plannedPause
	hasTrace := w.seen.PluginPod || len(w.seen.Sockets) > 0 || !w.seen.Checkpoint.Written.IsZero()
	switch why := w.whyNoPlugin(); {
	case why != "":
		return why
	case w.seen.Unreadable != "":
		return "The kubelet offers no GPU, and the plugin's socket cannot be looked at: " + plain.Line(w.seen.Unreadable) + "."
	case w.gap.excuse == plannedPause && w.node.APIServer == model.SourceDown:
		return "The device plugin was paused, and the API server does not say whether it still is."
	case isAwaited && !w.node.HasDriver:
		return "No driver has shown a GPU, so no device plugin is expected yet."
	case w.gap.excuse == firstStart && !hasTrace && w.node.APIServer != model.SourceOK:
		return "Nothing on this node shows that it is meant to have a device plugin."
	default:
		return ""
	}
}

// explainWait describes a gap that is no alarm.
func (w *Watch) explainWait() string {
	if why := w.whyNoAlarm(); why != "" {
		return why
	}
	switch w.gap.excuse {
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

// diagnose returns nothing while the gap may yet heal by itself.
func (w *Watch) diagnose() (cause, detail string) {
	g, seen := w.gap, w.seen
	waited := w.node.Now.Boot - g.waiting
	if waited < deathGrace {
		return "", ""
	}
	socket, hasSocket := likeliestSocket(seen.Sockets)
	name, age := plain.Line(socket.Name), w.node.Now.Wall.Sub(socket.Created)
	isListening := hasSocket && !socket.Stale
	isOverdue := waited >= w.graceFor(g)
	switch {
	case hasNoHealthyDevice(seen) && age >= deathGrace && (isOverdue || age >= returnGrace):
		return AllUnhealthy, "The device plugin runs, but calls every GPU unhealthy." + noNewPods + w.adviseAllUnhealthy()
	case isListening && age >= deathGrace && (isOverdue || min(age, waited) >= returnGrace):
		return HungOnStart, fmt.Sprintf("The device plugin listens on %s, but has given the kubelet no devices.%s"+
			"Read its log and the kubelet's, check that nvidia-smi answers, then delete the plugin's pod.", name, noNewPods)
	case isListening && g.cause != "":
		return "", "" // a new one is starting
	case socket.Stale && (isOverdue || g.excuse != plannedPause):
		return Died, fmt.Sprintf("The device plugin died: its socket %s is still there, and nothing listens on it.%s%s", name, noNewPods, checkThePod)
	case !isOverdue:
		return "", ""
	case g.excuse == firstStart:
		return NeverRegistered, "The driver shows GPUs, but no device plugin has registered them since the node started." + noNewPods +
			"Check that the plugin's DaemonSet selects this node and tolerates its taints, then read its pod's log."
	case g.excuse == plannedPause:
		return NeverRegistered, "The planned pause is over, but the device plugin has not registered since." + noNewPods + checkThePod
	case g.excuse == kubeletRestart:
		return NotBack, "The kubelet restarted, and the device plugin has not registered again." + noNewPods +
			"Delete the plugin's pod, so that a new one registers."
	default:
		return Died, "The device plugin has stopped." + noNewPods + checkThePod
	}
}

// hasNoHealthyDevice reports whether the plugin that listens now has told the kubelet so.
func hasNoHealthyDevice(seen *model.Registration) bool {
	socket, hasSocket := likeliestSocket(seen.Sockets)
	return hasSocket && !socket.Stale && seen.Checkpoint.Healthy == 0 && !seen.Checkpoint.Written.Before(socket.Created)
}

const checkThePod = "Check that its pod is on the node and running, and read `kubectl logs --previous`."

func (w *Watch) graceFor(g *gap) time.Duration {
	switch {
	case g.excuse == noExcuse && len(w.seen.Sockets) == 0 && w.node.ResetDue:
		return installGrace // it left in good order, as it must for a reset
	case g.excuse == noExcuse:
		return deathGrace
	case g.excuse == kubeletRestart:
		return returnGrace
	case g.excuse == firstStart && g.waiting-w.node.AgentBegan < agentStart && w.node.Now.Wall.Sub(w.kubeletStarted) > settledAge:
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

func (w *Watch) adviseAllUnhealthy() string {
	if w.node.HasFailedGPU {
		return "A GPU here has failed: repair it first, as its GPUFailed Event says, then delete the plugin's pod."
	}
	return "The agent knows of no failed GPU here. Read the plugin's log for its reason, then delete its pod: it takes a GPU back only when it restarts."
}
