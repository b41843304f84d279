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
)

// dcgmPrefix and the name of one of DCGM's health watches make the code of that watch's check.
const dcgmPrefix = "dcgm-"

// The checks of a GPU's history.
var (
	gpuUnlisted = degrading("gpu-unlisted", secondReading)
	gpuMissing  = model.Check{Code: "gpu-missing", Layer: model.LayerHardware, State: model.Failed, Action: model.Inspect, SurvivesReboot: true}
	gpuSuspect  = model.Check{Code: "gpu-suspect", Layer: model.LayerHardware, State: model.Degraded, Action: model.Inspect, SurvivesReboot: true}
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

// degrading declares a symptom that comes and goes, so that a GPU near a limit does not flap.
func degrading(code string, raiseAfter time.Duration) model.Check {
	return model.Check{
		Code: code, Layer: model.LayerHardware, State: model.Degraded, Action: model.Inspect,
		RaiseAfter: raiseAfter, ClearAfter: time.Minute,
	}
}

func wornOut(code string) model.Check {
	return model.Check{Code: code, Layer: model.LayerHardware, State: model.Failed, Action: model.ReplaceGPU, SurvivesReboot: true}
}
