package incidents

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/display"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// evidenceOf returns the report on a failure's GPU. Of one that has left the node, its incidents and its serial remain.
func evidenceOf(snapshot *model.Snapshot, spec v1alpha1.Spec) string {
	var history api.Incidents
	for _, incident := range slices.Backward(snapshot.Incidents) {
		if incident.State != model.Healthy || incident.Cause.Reach >= model.ReachesProcess {
			history.Incidents = append(history.Incidents, api.IncidentOf(incident, api.OnNode))
		}
	}
	device := spec.Device
	node := api.GPUsOf(spec.Node, snapshot, api.Outside)
	if gpu := gpuOf(snapshot, device); gpu == nil || isReplacement(gpu, device) {
		node.GPUs = []api.GPU{{
			UUID: device.UUID, Index: device.Index, PCI: device.PCI, Serial: device.Serial, Model: device.Model, Lost: true,
			State: spec.State, Reasons: []string{spec.Message, "The node no longer has this GPU."},
		}}
	}
	report, err := api.ReportOf(model.GPUName{UUID: device.UUID, PCI: model.PCI(device.PCI)}.ID(), node, history, time.Now())
	if err != nil {
		return "" // nothing names the GPU
	}
	return display.Evidence(report, v1alpha1.LongestEvidence)
}

// groundsOf changes when there is better evidence of a failure. It is empty once the GPU has been
// reset or replaced, since what it says then is not what failed.
func groundsOf(snapshot *model.Snapshot, spec v1alpha1.Spec) string {
	gpu := gpuOf(snapshot, spec.Device)
	if !lasts(spec) || gpu == nil || gpu.State != model.Failed || gpu.Shortfall != "" || isReplacement(gpu, spec.Device) {
		return ""
	}
	lines := 0
	for _, incident := range snapshot.Incidents {
		if incident.ID == spec.ID {
			lines = len(incident.Lines)
		}
	}
	return fmt.Sprint(spec.Cause, spec.Action, gpu.Serial, lines, gpu.Readings.ECC.AggregateUncorrected, gpu.Readings.Repairs)
}

func isReplacement(gpu *model.GPU, of v1alpha1.Device) bool {
	return of.UUID != "" && gpu.UUID != "" && gpu.UUID != of.UUID
}
