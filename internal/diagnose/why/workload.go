package why

import (
	"fmt"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/pending"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// explainWorkload explains each of a workload's pods, present or gone, and then
// which of them failed first.
func (az *analyzer) explainWorkload(workload Target) (report, error) {
	pods, family := az.podsOf(workload), az.family(workload)
	if az.GivenLog != "" && len(pods) > 1 {
		return report{}, fmt.Errorf("--logs takes the log of one pod, and %s has %d: ask about that pod, or give a directory with a POD.log for each", workload, len(pods))
	}
	found := merge(az.explainEach(pods))
	gone := az.deletedPodFindings(family)
	if len(pods)+len(gone)+len(az.events[workload]) == 0 && az.owners[workload] == nil {
		return report{}, ErrNotFound
	}
	job := az.job(workload)
	isComplete := jobCondition(job, batchv1.JobComplete) != nil
	for i := range gone {
		if isComplete && endedOn(job, gone[i].fault) {
			gone[i].Cause = causeFalselyComplete
			gone[i].Summary = fmt.Sprintf("Job %s counts as completed, but its work is probably unfinished or wrong. %s", job.Name, gone[i].Summary)
			gone[i].Fix = slices.Concat([]string{checkOutput}, gone[i].Fix)
		}
	}
	found.findings = append(found.findings, gone...)
	az.markPast(found.findings, pods, isComplete)
	ranked := group(rankWorkload(found.findings))
	if !isComplete {
		ranked = withQuietPods(az.withSuspects(ranked, pods), pods)
	}
	found.unread = append(found.unread, az.unsavedLogs(pods)...)
	queued := az.queued(family, pods)
	found.subject, found.findings = workload, slices.Concat(queued, az.notCreated(family), ranked, jobFindings(workload, job, len(queued) > 0))
	found.sort()
	switch name := workload.Kind + " " + workload.Name; {
	case len(found.findings) > 0 && found.findings[0].relevance == past && (isComplete || az.allReady(pods)):
		found.state, found.isWell, found.findings[0].isSideNote = name+" is running, after earlier trouble.", true, true
		if isComplete {
			found.state = name + " completed, after earlier trouble."
		}
	case isComplete:
		found.state, found.isWell = name+" completed, and nothing shows that it was harmed.", true
	case len(pods) == 0:
		found.state, found.isWell = name+" has no pods, and nothing says why. It may be scaled to zero, or suspended.", false
	case found.isWell:
		found.state = fmt.Sprintf("%s has %s, and nothing shows that any is harmed.", name, show.Count(len(pods), "pod"))
	}
	if len(pods) == 0 && len(gone) == 0 && !az.Now.IsZero() && len(az.Unread) == 0 {
		found.ruleOutf(gpuFault, "A GPU fault: neither the agents nor the Events know of one that hit its pods.")
	}
	return found, nil
}

func (az *analyzer) allReady(pods []*corev1.Pod) bool {
	return !slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return !capacity.IsFinished(pod) && !az.forPod(pod).isReady() })
}

// endedOn reports whether a Job completed with no new attempt after a fault: it
// had no time for one, or would have counted it.
func endedOn(job *batchv1.Job, f *fault) bool {
	if f == nil {
		return false
	}
	isSudden := job.Status.CompletionTime != nil && job.Status.CompletionTime.Sub(f.FirstSeen) < time.Minute
	return isSudden || job.Status.Failed == 0 && job.Spec.PodFailurePolicy == nil && job.Spec.Template.Spec.RestartPolicy == corev1.RestartPolicyNever
}

func (az *analyzer) referencesTo(family []Target) (owners []corev1.ObjectReference) {
	for _, member := range family {
		uid := az.metaOf(member).UID
		owners = append(owners, corev1.ObjectReference{Kind: member.Kind, Namespace: member.Namespace, Name: member.Name, UID: uid})
	}
	return owners
}

func (az *analyzer) notCreated(family []Target) (findings []rankedFinding) {
	for _, found := range pending.NotCreated(az.referencesTo(family), &az.Objects) {
		findings = append(findings, rankedFinding{Finding: found})
	}
	return findings
}

// queued says why a queue holds back a workload with no pods. A pod that waits has its own answer.
func (az *analyzer) queued(family []Target, pods []*corev1.Pod) (findings []rankedFinding) {
	if !areAllFinished(pods) {
		return nil
	}
	for _, found := range pending.Queued(az.referencesTo(family), &az.Objects) {
		findings = append(findings, rankedFinding{Finding: found})
	}
	return findings
}

func areAllFinished(pods []*corev1.Pod) bool {
	return !slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return !capacity.IsFinished(pod) })
}

// withQuietPods gives a next step where ranks have only given up on another: the pods that
// have not, if they are the few.
func withQuietPods(findings []rankedFinding, pods []*corev1.Pod) []rankedFinding {
	if len(findings) == 0 || findings[0].relevance != current || !isNetworkSymptom(findings[0]) || !findings[0].mayFollow || len(findings[0].Suspects) > 0 {
		return findings
	}
	isTroubled := map[string]bool{}
	for _, rf := range findings {
		for _, name := range slices.Concat(rf.Pods, rf.followers) {
			isTroubled[name] = isTroubled[name] || rf.relevance == current
		}
	}
	quiet := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool {
		isReplacement := !findings[0].at.IsZero() && pod.CreationTimestamp.After(findings[0].at)
		return isTroubled[fullName(pod)] || isReplacement || pod.Status.Phase != corev1.PodRunning || !capacity.AsksForGPU(pod)
	})
	if len(quiet) == 0 || 2*len(quiet) > len(pods) {
		return findings
	}
	first := &findings[0]
	names := show.Each(quiet, func(pod *corev1.Pod) string { return pod.Name + " on node " + pod.Spec.NodeName })
	first.Summary += " Still running with no such error, and so perhaps what the others waited for: " + show.Some(names, 3) + "."
	first.Fix = slices.Concat([]string{
		show.Shell("kubectl", "-n", quiet[0].Namespace, "logs", quiet[0].Name, "--tail=100"),
		Target{Kind: kindNode, Name: quiet[0].Spec.NodeName}.question(),
	}, first.Fix)
	return findings
}
