package pending

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

func (a *analyzer) isGated() bool {
	return len(a.pod.Spec.SchedulingGates) > 0 || a.attempt.reason == corev1.PodReasonSchedulingGated
}

func (a *analyzer) explainGates() finding.Finding {
	gates := show.Each(a.pod.Spec.SchedulingGates, func(gate corev1.PodSchedulingGate) string { return gate.Name })
	found := scheduler("scheduling-gated", "A scheduling gate holds the pod, so the scheduler has not tried to place it: %s.",
		cmp.Or(strings.Join(gates, ", "), "it has just been lifted, or was not saved"))
	if a.attempt.text != "" {
		found.Evidence = append(found.Evidence, a.attempt.evidence())
	}
	if isGatedByKueue(a.pod) {
		found.Fix = []string{
			"# Kueue lifts its gate when the queue has quota. The Workload says what it waits for:",
			kubectl("describe", "workloads.kueue.x-k8s.io", "-n", a.pod.Namespace),
		}
		return found
	}
	found.Fix = []string{
		"# The controller that set the gate should lift it: check that it runs. To go ahead without it:",
		kubectl("patch", "-n", a.pod.Namespace, "pod/"+a.pod.Name, "--type=merge", "-p", `{"spec":{"schedulingGates":null}}`),
	}
	return found
}

func (a *analyzer) explainNomination() []finding.Finding {
	name := a.pod.Status.NominatedNodeName
	at := slices.IndexFunc(a.nodes, func(node *candidate) bool { return node.Name == name })
	if name == "" || at >= 0 && slices.ContainsFunc(a.nodes[at].failures, func(o filterFailure) bool { return o.kind <= cordoned }) {
		return nil // no eviction will make that node fit
	}
	found := scheduler("node-nominated", "The scheduler has chosen %s for the pod, and waits for it to have room.", name)
	found.Fix = []string{"# This should pass by itself.", kubectl("get", "pods", "-A", "--field-selector", "spec.nodeName="+name)}
	if at < 0 {
		return []finding.Finding{found}
	}
	if leaving := where(a.nodes[at].Pods, func(pod capacity.Pod) bool { return pod.DeletionTimestamp != nil }); len(leaving) > 0 {
		found.Summary = fmt.Sprintf("The pod has preempted others on %s, and waits for them to end: %s.", name, podNames(leaving))
		for _, pod := range firstFew(leaving) {
			text := fmt.Sprintf("The grace period of %s/%s ends.", pod.Namespace, pod.Name)
			found.Evidence = append(found.Evidence, finding.Evidence{Time: pod.DeletionTimestamp.UTC(), Text: text})
		}
		found.Fix = []string{
			"# If it is still there after its grace period:", kubectl("gpuwitness", "why", "-n", leaving[0].Namespace, leaving[0].Name),
		}
	}
	return []finding.Finding{found}
}

func (a *analyzer) hasOwnScheduler() bool {
	return cmp.Or(a.pod.Spec.SchedulerName, corev1.DefaultSchedulerName) != corev1.DefaultSchedulerName
}

// explainNotAttempted tells of a pod that no scheduler has tried. With the default one,
// that is most often a pod a moment old, so a failed filter is the better answer.
func (a *analyzer) explainNotAttempted(ranked ranking) []finding.Finding {
	wasTried := a.attempt.text != "" || a.attempt.reason != ""
	fitsNoNode := len(a.nodes) > 0 && len(ranked.feasible) == 0
	if wasTried || fitsNoNode && !a.hasOwnScheduler() {
		return nil
	}
	name := a.pod.Spec.SchedulerName
	found := scheduler(CauseSilent, "The scheduler has said nothing of this pod: it is very new, or the scheduler is down or far behind.")
	found.Fix = []string{a.podEvents(), kubectl("get", "lease", "-n", "kube-system", "kube-scheduler", "-o", "yaml")}
	if a.hasOwnScheduler() {
		found.Summary = fmt.Sprintf("The pod names the scheduler %s, which has said nothing of it: check that one of that name is running.",
			name)
		found.Fix = slices.Concat([]string{kubectl("get", "deployments", "-A")}, a.change("Start that scheduler, or remove schedulerName"))
		if slices.ContainsFunc(a.objects.Pods, func(other corev1.Pod) bool { return other.Spec.SchedulerName == name && other.Spec.NodeName != "" }) {
			found.Summary = fmt.Sprintf(
				"The pod's scheduler, %s, has placed other pods and has said nothing of this one: it is queued there, or that scheduler has stopped.", name)
			found.Fix = []string{"# A batch scheduler reports on the pod's group or queue:", kubectl("get", "events", "-n", a.pod.Namespace)}
		}
	}
	if created := a.pod.CreationTimestamp; !created.IsZero() {
		found.Evidence = []finding.Evidence{{
			Time: created.UTC(), Text: "The pod was created. It has no PodScheduled condition and no FailedScheduling Event.",
		}}
	}
	return []finding.Finding{found}
}

// explainFitsNow is the answer when nothing else is.
func (a *analyzer) explainFitsNow(ranked ranking) finding.Finding {
	if len(ranked.feasible) == 0 {
		found := scheduler(causeRefused, "The scheduler could not place the pod, and did not say why.")
		found.Fix = []string{a.podEvents()}
		return found
	}
	found := scheduler(causeFitsNow, "The pod would now fit on %s, so the scheduler's message looks out of date.", nodeNames(ranked.feasible))
	if !a.objects.HasAllPods {
		found.Summary = fmt.Sprintf("The scheduler's reasons no longer hold for %s, unless pods that could not be read are in the way.",
			nodeNames(ranked.feasible))
	}
	found.Fix = []string{
		"# The scheduler tries again within five minutes. If the pod stays, check the scheduler.",
		kubectl("get", "pod", "-n", a.pod.Namespace, a.pod.Name, "--watch"),
	}
	return found
}
