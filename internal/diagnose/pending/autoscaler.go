package pending

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// isFromKarpenter tells Karpenter's Events from the scheduler's, whose reason they share.
func isFromKarpenter(event *corev1.Event) bool {
	return strings.Contains(event.Source.Component+event.ReportingController, "karpenter") ||
		strings.HasPrefix(event.Message, "Failed to schedule pod,") || strings.HasPrefix(event.Message, "Pod should schedule on")
}

func promisesNode(event *corev1.Event) bool {
	return event.Reason == "TriggeredScaleUp" || event.Reason == "Nominated" && isFromKarpenter(event)
}

func isFromAutoscaler(event *corev1.Event) bool {
	declinesNode := event.Reason == "NotTriggerScaleUp" || event.Reason == "FailedScheduling" && isFromKarpenter(event)
	return isScaleUp(event) || declinesNode
}

func isScaleUp(event *corev1.Event) bool {
	return promisesNode(event) || event.Reason == "FailedScaleUp"
}

// latest returns the last of the Events that matches, or nil.
func latest(events []*corev1.Event, matches func(*corev1.Event) bool) *corev1.Event {
	for _, event := range slices.Backward(events) {
		if matches(event) {
			return event
		}
	}
	return nil
}

func (a *analyzer) hasAutoscaler() bool { return latest(a.events, isFromAutoscaler) != nil }

// withAutoscaler adds the autoscaler's latest Event. It goes first if it decides what
// happens next: a node is on its way, or the only node that could serve failed to come.
func (a *analyzer) withAutoscaler(findings []finding.Finding) []finding.Finding {
	last := latest(a.events, isFromAutoscaler)
	if last == nil {
		return findings
	}
	// After a failure its Events say only that it backs off, so the failure is shown.
	if tried := latest(a.events, isScaleUp); tried != nil && !promisesNode(tried) {
		last = tried
	}
	lead := findings[0]
	lacksNode := slices.Contains([]string{causeNoNodes, causeNoGPUNodes, causeSelector, causeProduct, causeFewGPUs, causeTaint}, lead.Cause)
	lacksRoom := slices.Contains([]string{causeInUse, causeFragmented, causeTooLarge, causeLittleCPU, causeLittleMemory, causeAntiAffinity},
		lead.Cause)
	found, isFirst := scheduler("no-scale-up", "The autoscaler will not add a node for the pod."), false
	found.Fix = []string{
		"# Its Event gives a reason for each node group: a size limit, or labels, taints or sizes that do not suit the pod.", a.podEvents(),
	}
	switch {
	case promisesNode(last):
		found, isFirst = scheduler("scaling-up", "The autoscaler is adding a node for the pod."), lacksNode || lacksRoom
		found.Fix = []string{
			"# A GPU node takes some minutes to start and install its driver. If none comes, read the autoscaler's log.",
			kubectl("get", "nodes", "--watch"),
		}
	case last.Reason == "FailedScaleUp":
		found = scheduler("scale-up-failed", "The autoscaler tried to add a node for the pod, and failed.")
		isFirst = lacksNode && lead.Cause != causeTaint
		found.Fix = []string{"# Check the cloud's GPU quota and stock, and the node group's settings.", a.podEvents()}
	}
	found.Evidence = []finding.Evidence{eventEvidence(last)}
	if isFirst {
		return slices.Insert(findings, 0, found)
	}
	return slices.Insert(findings, 1, found)
}
