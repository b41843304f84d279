package why

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

var heldByFinalizers = diagnosis{model.LayerKubelet, "finalizers", "stays Terminating until its finalizers are removed:", []string{
	"# Check the controller that owns each finalizer. If that is gone for good, remove them, and so skip its clean-up:",
	`kubectl -n {ns} patch pod {pod} --type=merge -p '{"metadata":{"finalizers":null}}'`,
}}

// deletedAt is when the deletion was asked for. The timestamp is its deadline.
func deletedAt(pod *corev1.Pod) time.Time {
	return pod.DeletionTimestamp.Add(-time.Duration(ptr.Deref(pod.DeletionGracePeriodSeconds, 0)) * time.Second)
}

// termination explains a pod that nobody can reach, or that is being deleted and is still there.
func (p *podAnalyzer) termination() []rankedFinding {
	var evidence []finding.Evidence
	if p.pod.DeletionTimestamp != nil {
		evidence = append(evidence, evidencef(deletedAt(p.pod), "The pod was deleted, with until %s to stop.", stamp(p.pod.DeletionTimestamp.Time)))
	}
	isRunning := slices.ContainsFunc(p.containers, container.isRunning)
	var findings []rankedFinding
	if silence, ok := p.nodeUnreachable(); ok {
		findings = append(findings, p.about(unreachable, append(evidence, silence)...))
	}
	if p.pod.DeletionTimestamp == nil {
		return findings
	}
	const timeout = 10 * time.Second
	failed := cluster.Newest(p.podEvents, "FailedKillPod")
	isOverdue := p.now.After(p.pod.DeletionTimestamp.Add(timeout))
	if findings == nil && (failed != nil || isOverdue) && (isRunning || len(p.pod.Finalizers) == 0) {
		if failed != nil {
			evidence = append(evidence, eventEvidence(failed))
		}
		findings = append(findings, p.about(p.whyStuck(), append(evidence, p.nodeTrouble(api.NodeGPUProblem)...)...))
	}
	if len(p.pod.Finalizers) > 0 {
		rf := p.about(heldByFinalizers, evidence...)
		rf.Summary += " " + strings.Join(p.pod.Finalizers, ", ") + "."
		findings = append(findings, rf)
	}
	if len(findings) == 0 && len(p.podFailure()) == 0 {
		findings = append(findings, p.about(diagnosis{model.LayerKubelet, "terminating", "has been deleted, and has until " + stamp(p.pod.DeletionTimestamp.Time) + " to stop. Nothing shows that it is stuck.", []string{
			"kubectl -n {ns} wait --for=delete pod/{pod}",
		}}, evidence...))
	}
	return findings
}

// whyStuck names the suspects for a pod that is overdue. While a claim is held, the kubelet does not update
// the pod's status either, so a container that seems to run does not clear the DRA driver.
func (p *podAnalyzer) whyStuck() diagnosis {
	d := diagnosis{model.LayerKubelet, "stuck-terminating", "is stuck Terminating: node {node} has not stopped it. A process that hangs in the GPU driver or on a volume cannot be killed.", []string{
		"# On the node, look for processes in state D, and check that nvidia-smi answers. If it hangs, reboot the node.",
		"# Deleting the pod by force hides it, and does not free its GPU.",
		seeHistory,
	}}
	if capacity.UsesDRA(p.pod) {
		d.says = "is stuck Terminating on node {node}. The kubelet keeps a pod until the DRA driver has released its claim, so that driver may be down. Otherwise a process hangs in the GPU driver or on a volume."
		d.fix = append([]string{"# If the DRA driver is not running on the node, start it again, and the pod will go:", seeDRADriver}, d.fix...)
	}
	return d
}

// nodeUnreachable returns the evidence that an unfinished pod's node has stopped reporting.
func (p *podAnalyzer) nodeUnreachable() (finding.Evidence, bool) {
	if capacity.IsFinished(p.pod) && (p.pod.DeletionTimestamp == nil || len(p.pod.Finalizers) > 0) {
		return finding.Evidence{}, false
	}
	if ready := capacity.NodeCondition(p.node, corev1.NodeReady); ready.Type != "" {
		return evidencef(ready.LastTransitionTime.Time, "Node %s became Ready=%s: %s", p.node.Name, ready.Status,
			quote(cmp.Or(ready.Message, ready.Reason))), ready.Status == corev1.ConditionUnknown
	}
	if p.node != nil && slices.ContainsFunc(p.node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeUnreachable }) {
		return evidencef(time.Time{}, "Node %s has the taint %s.", p.node.Name, corev1.TaintNodeUnreachable), true
	}
	// With no right to read the node, the pod's own Event may tell.
	event, ready := cluster.Newest(p.podEvents, "NodeNotReady"), capacity.PodCondition(p.pod, corev1.PodReady)
	isLatest := event != nil && event == cluster.Newest(p.podEvents, "NodeNotReady", "Started", "Killing", "Unhealthy", "BackOff")
	if isLatest && ready.Type != "" && ready.Status != corev1.ConditionTrue {
		return eventEvidence(event), true
	}
	return finding.Evidence{}, false
}
