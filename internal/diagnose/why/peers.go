package why

import (
	"strconv"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const causeStoppedWithGang = "stopped-with-gang"

// stoppedWithGang explains a pod that the controller ended for another's fault, as on-fault: restart-gang
// asks. Its deadline, its exit code and its errors then mean nothing. A pod that is gone still has the Event.
func (p *podAnalyzer) stoppedWithGang() (rf rankedFinding, ok bool) {
	mark := capacity.PodCondition(p.pod, api.PodGangPeer)
	message, at, source := mark.Message, mark.LastTransitionTime.Time, "The pod has the condition "+api.PodGangPeer
	if event := cluster.Newest(p.podEvents, api.ReasonGangRestarted); event != nil && mark.Status != corev1.ConditionTrue {
		message, at, source = event.Message, firstSeen(event), "Event "+event.Reason
	}
	hit, ok := api.ParseGangFields(message)
	if !ok || hit.Pod == p.pod.Name || p.wasHitItself() {
		return rf, false
	}
	layer := model.LayerApplication
	if cause := api.GangCause(mark.Reason); cause == api.GangHardware || cause == api.GangRepeated {
		layer = model.LayerHardware
	}
	rf = p.about(diagnosis{layer: layer, cause: causeStoppedWithGang}, evidencef(at, "%s: %s", source, quote(message)))
	rf.Summary += "was stopped with the rest of its job, because a GPU fault hit pod " + hit.Pod + " on node " + hit.Node + ". It was not hit itself."
	rf.Fix = []string{
		"# Ask about the pod that was hit, and its node:",
		Target{kindPod, p.pod.Namespace, hit.Pod}.question(), Target{Kind: kindNode, Name: hit.Node}.question(),
	}
	rf.at, rf.detail, rf.mayFollow = at, hit.Pod, true
	rf.Suspects = []finding.Suspect{{Pod: hit.Pod, Node: hit.Node, GPU: hit.GPUUUID}}
	// The message has the pod's index, which is its rank only where each pod has one, in order.
	c := p.mainContainer()
	if index, err := strconv.Atoi(hit.Rank); err == nil && c.Resources.Limits.Name(capacity.GPU, "").Value() == 1 && !c.isElastic() {
		rf.Suspects[0].Rank = &index
	}
	return rf, true
}

// wasHitItself reports whether a fault also reached this pod's last run, as one that takes a whole node does.
func (p *podAnalyzer) wasHitItself() bool {
	faults := p.faultsOf(p.troubledRun())
	return len(faults) > 0 && faults[0].lostWork()
}
