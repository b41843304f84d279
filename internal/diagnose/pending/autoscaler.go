package pending

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// isKarpenters tells Karpenter's Events from the scheduler's, whose reason they share.
func isKarpenters(event *corev1.Event) bool {
	return strings.Contains(event.Source.Component+event.ReportingController, "karpenter") ||
		strings.HasPrefix(event.Message, "Failed to schedule pod,") || strings.HasPrefix(event.Message, "Pod should schedule on")
}

func promisesNode(event *corev1.Event) bool {
	return event.Reason == "TriggeredScaleUp" || event.Reason == "Nominated" && isKarpenters(event)
}

func isAutoscalers(event *corev1.Event) bool {
	return promisesNode(event) || event.Reason == "FailedScaleUp" || event.Reason == "NotTriggerScaleUp" ||
		event.Reason == "FailedScheduling" && isKarpenters(event)
}

func (q *inquiry) hasAutoscaler() bool { return latest(q.events, isAutoscalers) != nil }

// withAutoscaler adds the autoscaler's last word. It goes first if it settles the
// matter: a node is on its way, or the only node that could serve failed to come.
func (q *inquiry) withAutoscaler(findings []finding.Finding) []finding.Finding {
	last := latest(q.events, isAutoscalers)
	if last == nil {
		return findings
	}
	// After a failure it backs off, and says only that.
	if tried := latest(q.events, func(e *corev1.Event) bool { return promisesNode(e) || e.Reason == "FailedScaleUp" }); tried != nil && !promisesNode(tried) {
		last = tried
	}
	lead := findings[0]
	lacksNode := slices.Contains([]string{causeNoNodes, causeNoGPUNodes, causeSelector, causeProduct, causeFewGPUs, causeTaint}, lead.Cause)
	lacksRoom := slices.Contains([]string{causeInUse, causeFragmented, causeTooLarge, causeLittleCPU, causeLittleMemory, causeAntiAffinity}, lead.Cause)
	found, isFirst := scheduler(causeNoScaleUp, "The autoscaler will not add a node for the pod."), false
	found.Fix = []string{"# Its Event gives a reason for each node group: a size limit, or labels, taints or sizes that do not suit the pod.", q.podEvents()}
	switch {
	case promisesNode(last):
		found, isFirst = scheduler(causeScalingUp, "The autoscaler is adding a node for the pod."), lacksNode || lacksRoom
		found.Fix = []string{"# A GPU node takes some minutes to start and install its driver. If none comes, read the autoscaler's log.", kubectl("get", "nodes", "--watch")}
	case last.Reason == "FailedScaleUp":
		found, isFirst = scheduler(causeScaleUpFailed, "The autoscaler tried to add a node for the pod, and failed."), lacksNode && lead.Cause != causeTaint
		found.Fix = []string{"# Check the cloud's GPU quota and stock, and the node group's settings.", q.podEvents()}
	}
	found.Evidence = []finding.Evidence{eventEvidence(last)}
	if isFirst {
		return slices.Insert(findings, 0, found)
	}
	return slices.Insert(findings, 1, found)
}
