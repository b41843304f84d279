package fleet

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// This file follows a repair by hand, and advises only the steps that are left.

// stepsLeft leaves a repair that is under way to the controller.
func (s *nodeStatus) stepsLeft() []string {
	history := show.Shell("kubectl", "gpuwitness", "history", "node/"+s.Name)
	if s.isUnderRepair() {
		return []string{"# It is under repair: see below.", history}
	}
	steps := []string{history}
	if !s.refusesNewPods() {
		steps = []string{show.Shell("kubectl", "cordon", s.Name), history}
	}
	switch gpu := s.worstFailure(); model.ParseAction(gpu.Action) {
	case model.RebootNode: // a drain ends the healthy GPUs' work too, so it is offered only for this
		if s.isDrained() {
			return append(steps, "# It is drained. Reboot it, and run status again.")
		}
		return append(steps, show.Shell("kubectl", "drain", s.Name, "--ignore-daemonsets", "--delete-emptydir-data"))
	case model.ResetGPU:
		return append(steps, s.stepsToReset(gpu)...)
	case model.ReplaceGPU:
		return append(steps, "# Have it replaced. This has its serial, and the evidence for the vendor:", "kubectl gpuwitness report -o markdown")
	default:
		return steps
	}
}

// worstFailure returns the GPU that needs most, by the agent's word or else by what it last wrote.
func (s *nodeStatus) worstFailure() api.GPU {
	failed := s.gpusIn(model.Failed)
	if len(failed) == 0 {
		for _, incident := range s.incidents {
			if device := incident.Spec.Device; isLastingFailure(incident) {
				failed = append(failed, api.GPU{UUID: device.UUID, PCI: device.PCI, Action: incident.Spec.Action})
			}
		}
	}
	return slices.MaxFunc(append(failed, api.GPU{Action: model.NoAction.String()}), byAction)
}

func byAction(a, b api.GPU) int {
	return cmp.Compare(model.ParseAction(a.Action), model.ParseAction(b.Action))
}

func isLastingFailure(incident *v1alpha1.GPUIncident) bool {
	spec := &incident.Spec
	return spec.Until == nil && spec.State == model.Failed.String() && spec.Device.Kind == string(model.SubjectGPU)
}

func (s *nodeStatus) isDrained() bool {
	return s.knowsPods && !slices.ContainsFunc(s.Pods, func(pod capacity.Pod) bool { return !capacity.IsNodeService(pod.Pod) })
}

func (s *nodeStatus) stepsToReset(gpu api.GPU) (steps []string) {
	if len(gpu.Holders) > 0 {
		steps = []string{"# Delete the pods that hold it."}
	}
	release := show.Shell("kubectl", "gpuwitness", "release", s.Name)
	if !s.details.Sources[model.NVML].Released {
		steps = append(steps, release)
	}
	name := cmp.Or(gpu.UUID, model.PCI(gpu.PCI).BusID())
	if gpu.Index != nil {
		name = strconv.Itoa(*gpu.Index)
	}
	return append(steps, "# On the node: nvidia-smi --gpu-reset -i "+show.Quote(name), release+" --resume")
}

// stillCordoned needs a recovery after the cordon, since nodes are cordoned for many reasons.
func stillCordoned(s *nodeStatus) *Problem {
	if !s.Spec.Unschedulable || len(s.repairs()) > 0 || slices.ContainsFunc(s.incidents, isLastingFailure) {
		return nil
	}
	recovered := s.lastRecovery()
	if !recovered.After(s.cordonTime()) {
		return nil
	}
	return &Problem{
		Since: recovered, Summary: "It has recovered, and is still cordoned. Unless that is for another reason, return it to service.",
		Fix: []string{show.Shell("kubectl", "uncordon", s.Name)},
	}
}

// cordonTime errs early. Where the cluster does not say, it is a week ago.
func (s *nodeStatus) cordonTime() time.Time {
	const week, taintDelay = 7 * 24 * time.Hour, 10 * time.Second
	for _, taint := range s.Spec.Taints {
		if taint.Key == corev1.TaintNodeUnschedulable && taint.TimeAdded != nil {
			return taint.TimeAdded.Add(-taintDelay)
		}
	}
	return s.now.Add(-week)
}

func (s *nodeStatus) lastRecovery() time.Time {
	times := []time.Time{{}}
	if event := cluster.Newest(s.events, api.ReasonRecovered, api.ReasonNetworkRecovered); event != nil {
		times = append(times, cluster.LastSeen(event))
	}
	for _, incident := range s.incidents {
		if incident.Spec.State != model.Healthy.String() {
			times = append(times, timeOf(incident.Spec.Until))
		}
	}
	return slices.MaxFunc(times, time.Time.Compare)
}
