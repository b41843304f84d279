//go:build cgo

package driver

import (
	"cmp"
	"slices"

	"github.com/NVIDIA/go-dcgm/pkg/dcgm"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var watchNames = map[dcgm.HealthSystem]string{
	dcgm.DCGM_HEALTH_WATCH_PCIE:    "pcie",
	dcgm.DCGM_HEALTH_WATCH_NVLINK:  "nvlink",
	dcgm.DCGM_HEALTH_WATCH_MEM:     "memory",
	dcgm.DCGM_HEALTH_WATCH_INFOROM: "inforom",
	dcgm.DCGM_HEALTH_WATCH_THERMAL: "thermal",
	dcgm.DCGM_HEALTH_WATCH_POWER:   "power",
	dcgm.DCGM_HEALTH_WATCH_DRIVER:  "driver",
}

var notAlerts = []dcgm.HealthCheckErrorCode{
	// These repeat an Xid, for as long as the engine runs.
	dcgm.DCGM_FR_XID_ERROR, dcgm.DCGM_FR_FALLEN_OFF_BUS, dcgm.DCGM_FR_CONTAINED_ERROR, dcgm.DCGM_FR_UNCONTAINED_ERROR,
	// These repeat the recovery action.
	dcgm.DCGM_FR_GPU_RECOVERY_RESET, dcgm.DCGM_FR_GPU_RECOVERY_REBOOT,
	dcgm.DCGM_FR_GPU_RECOVERY_DRAIN_P2P, dcgm.DCGM_FR_GPU_RECOVERY_DRAIN_RESET,
	// A GPU that works hard meets its power limit.
	dcgm.DCGM_FR_CLOCK_THROTTLE_POWER,
}

// healthWatches keeps what DCGM's health watches last said.
type healthWatches struct {
	started bool
	trouble string                 // why there are no alerts, if they fail
	alerts  map[uint][]model.Alert // by DCGM's GPU ID
	// neverUp holds the NVLinks that have been down at every check, as those of a
	// card without a bridge are. It is nil before the first.
	neverUp map[dcgm.Incident]bool
}

func (h *healthWatches) start(group dcgm.GroupHandle, missingSymbol string) {
	h.started, h.alerts = false, nil
	if missingSymbol != "" {
		h.trouble = "no health watches: the library has no " + missingSymbol
		return
	}
	var systems dcgm.HealthSystem
	for system := range watchNames {
		systems |= system
	}
	if err := dcgm.HealthSet(group, systems); err != nil {
		h.trouble = "no health watches: " + err.Error()
		return
	}
	h.started = true
}

func (h *healthWatches) check(group dcgm.GroupHandle) {
	if !h.started {
		return
	}
	response, err := dcgm.HealthCheck(group)
	h.alerts, h.trouble = map[uint][]model.Alert{}, ""
	if err != nil {
		h.trouble = "no health watches: " + err.Error()
		return
	}
	neverUp := map[dcgm.Incident]bool{}
	for _, incident := range response.Incidents {
		switch code, gpu := incident.Error.Code, incident.EntityInfo; {
		case gpu.EntityGroupId != dcgm.FE_GPU || incident.Health == dcgm.DCGM_HEALTH_RESULT_PASS || slices.Contains(notAlerts, code):
		case code == dcgm.DCGM_FR_NVLINK_DOWN && (h.neverUp == nil || h.neverUp[incident]):
			neverUp[incident] = true
		default:
			h.alerts[gpu.EntityId] = append(h.alerts[gpu.EntityId], model.Alert{
				Watch:   cmp.Or(watchNames[incident.System], "general"),
				Failing: incident.Health == dcgm.DCGM_HEALTH_RESULT_FAIL,
				Message: incident.Error.Message,
			})
		}
	}
	h.neverUp = neverUp
}
