package health

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// The checks of a GPU's readings, whether NVML or DCGM took them. readings.go says how each is told.
var (
	remapFailed    = wornOut("remap-failed")
	sramWornOut    = wornOut("sram-worn-out")
	remapPending   = model.Check{Code: "remap-pending", Layer: model.LayerHardware, State: model.Draining, Action: model.ResetWhenIdle}
	recoveryAsked  = model.Check{Code: "recovery-asked", Layer: model.LayerHardware, State: model.Draining} // its action is the driver's
	tooHot         = degrading("too-hot", secondReading)
	powerBrake     = degrading("power-brake", secondReading)
	pcieSlow       = degrading("pcie-slow", secondReading)
	nvlinkDown     = degrading("nvlink-down", secondReading)
	fabricFailed   = degrading("fabric-failed", secondReading)
	fabricNotReady = degrading("fabric-not-ready", 5*time.Minute)
	fabricTrouble  = degrading("fabric-trouble", 30*time.Second) // it routes round a bad link sooner
	nvlinkErrors   = lingering("nvlink-errors", linkErrorWindow)
)

// The checks of the PCI bus, as they are for a GPU. pcie.go says how each is told.
var (
	aerChecks = [...]model.Check{
		model.PCIeCorrected: lingering("pcie-corrected-errors", correctedWindow),
		model.PCIeNonFatal:  lingering("pcie-nonfatal-error", time.Hour),
		model.PCIeFatal:     lingering("pcie-fatal-error", time.Hour),
	}
	pcieNarrow = degrading("pcie-narrow", secondPoll)
	// Only the driver's word that the GPU is lost makes it failed.
	pcieGone = model.Check{Code: "pcie-device-gone", Layer: model.LayerHardware, State: model.Degraded, Action: model.Inspect, RaiseAfter: secondPoll}
)

// The checks of a NIC. nics.go and ports.go say how each is told.
var (
	nicPortDown = onNIC(model.Check{Code: "nic-port-down", State: model.Failed, ClearAfter: secondPoll, SurvivesReboot: true})
	nicMissing  = onNIC(model.Check{Code: "nic-missing", State: model.Failed, RaiseAfter: secondPoll, SurvivesReboot: true})
	nicFatal    = onNIC(model.Check{Code: "nic-fatal-error", State: model.Failed, ClearAfter: time.Hour})
	nicSlow     = onNIC(model.Check{Code: "nic-slow", State: model.Degraded, ClearAfter: secondPoll, SurvivesReboot: true})
	nicUnlike   = onNIC(model.Check{Code: "nic-unlike-others", State: model.Degraded, RaiseAfter: 2 * time.Minute}) // ports come up one by one
	nicFlapping = onNIC(lingering("nic-flapping", dropWindow))
	nicErrors   = onNIC(lingering("nic-errors", 10*time.Minute))
	// A tenant can cause this one, so it sets no condition, which could taint the node.
	nicRetries = model.Check{
		Code: "nic-retries", Layer: model.LayerNetwork, State: model.Degraded, Action: model.Watch, ClearAfter: 5 * time.Minute, Event: "GPUNetworkDegraded",
	}
)

// dcgmPrefix and the name of one of DCGM's health watches make the code of that watch's check.
const dcgmPrefix = "dcgm-"

// The checks of a GPU's history.
var (
	gpuUnlisted = degrading("gpu-unlisted", secondReading)
	gpuMissing  = model.Check{Code: "gpu-missing", Layer: model.LayerHardware, State: model.Failed, Action: model.Inspect, SurvivesReboot: true}
	// gpuFailed is only ever an episode. It stands for a failure that has no incident or problem of the GPU's own.
	gpuFailed  = model.Check{Code: "gpu-failed", Layer: model.LayerHardware, State: model.Failed}
	gpuSuspect = model.Check{Code: "gpu-suspect", Layer: model.LayerHardware, State: model.Degraded, Action: model.Inspect, SurvivesReboot: true}
)

// The checks of a GPU that is back, after a failure and after none. verify.go says how each is told.
var (
	failedVerification = model.Check{Code: "failed-verification", Layer: model.LayerHardware, State: model.Failed, Action: model.Inspect, SurvivesReboot: true}
	cameBackShort      = model.Check{Code: "came-back-short", Layer: model.LayerHardware, State: model.Degraded, Action: model.Inspect, SurvivesReboot: true}
)

// The checks of the device plugin. A mismatch gives the plugin time to see a fault itself,
// the agent time to see what the plugin saw, and the Node's status time to catch up.
var (
	pluginDown = model.Check{
		Code: "device-plugin-down", Layer: model.LayerDevicePlugin, State: model.Failed,
		Event: "GPUDevicePluginDown", Condition: "GPUDevicePluginProblem",
	}
	stillOffered = model.Check{Code: "gpu-still-offered", Layer: model.LayerDevicePlugin, RaiseAfter: 30 * time.Second, Event: "GPUStillOffered"}
	withheld     = model.Check{Code: "gpu-withheld", Layer: model.LayerDevicePlugin, RaiseAfter: 30 * time.Second, Event: "GPUWithheld"}
)

// The checks of the agent itself.
var (
	blind = model.Check{
		Code: "blind", Layer: model.LayerMonitoring, State: model.Unseen, Action: model.FixAccess, Event: "GPUMonitoringBlind",
		RaiseAfter: 30 * time.Second, // a restart of the kubelet or of the agent passes in silence
	}
	journalDown = model.Check{
		Code: "journal-down", Layer: model.LayerMonitoring, State: model.Degraded, Action: model.FixAccess, Event: "GPUJournalProblem",
	}
	journalIncomplete = model.Check{Code: "journal-incomplete", Layer: model.LayerMonitoring, Event: "GPUJournalProblem", EventOnce: true}
)

// secondReading lets a symptom that shows only once pass.
const secondReading = time.Second

// secondPoll does the same for what is read from sysfs.
const secondPoll = 8 * time.Second

// degrading declares a symptom that comes and goes, so that a GPU near a limit does not flap.
func degrading(code string, raiseAfter time.Duration) model.Check {
	return model.Check{
		Code: code, Layer: model.LayerHardware, State: model.Degraded, Action: model.Inspect,
		RaiseAfter: raiseAfter, ClearAfter: time.Minute,
	}
}

// lingering declares errors that come at an instant, and count until none has come for a while.
func lingering(code string, clearAfter time.Duration) model.Check {
	return model.Check{Code: code, Layer: model.LayerHardware, State: model.Degraded, Action: model.Inspect, ClearAfter: clearAfter}
}

// onNIC makes a check the network's.
func onNIC(check model.Check) model.Check {
	check.Layer, check.Action, check.Condition, check.Event = model.LayerNetwork, model.Inspect, model.ConditionNetwork, "GPUNetworkDegraded"
	if check.State == model.Failed {
		check.Event = "GPUNetworkDown"
	}
	return check
}

func wornOut(code string) model.Check {
	return model.Check{Code: code, Layer: model.LayerHardware, State: model.Failed, Action: model.ReplaceGPU, SurvivesReboot: true}
}
