package why

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/pending"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// explainWorkload explains each of a workload's pods, present or gone, and then
// which of them failed first.
func (az *analyzer) explainWorkload(workload Target) (report, error) {
	pods, family := az.podsOf(workload), az.family(workload)
	if az.GivenLog != "" && len(pods) > 1 {
		return report{}, fmt.Errorf("--logs takes the log of one pod, and %s has %d: ask about that pod", workload, len(pods))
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
	found.findings = slices.Concat(az.notCreated(family), group(rankWorkload(found.findings)), jobFindings(workload, job))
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
		found.ruledOut = append(found.ruledOut, "A GPU fault: neither the agents nor the Events know of one that hit its pods.")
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

func (az *analyzer) notCreated(family []Target) (findings []rankedFinding) {
	var owners []corev1.ObjectReference
	for _, member := range family {
		uid := az.metaOf(member).UID
		owners = append(owners, corev1.ObjectReference{Kind: member.Kind, Namespace: member.Namespace, Name: member.Name, UID: uid})
	}
	for _, found := range pending.NotCreated(owners, &az.Objects) {
		findings = append(findings, rankedFinding{Finding: found})
	}
	return findings
}

func (f *Facts) job(workload Target) *batchv1.Job {
	if workload.Kind != "Job" {
		return nil
	}
	return cluster.Find(f.Jobs, workload.Namespace, workload.Name)
}

func jobCondition(job *batchv1.Job, kind batchv1.JobConditionType) *batchv1.JobCondition {
	for i := 0; job != nil && i < len(job.Status.Conditions); i++ {
		if c := &job.Status.Conditions[i]; c.Type == kind && c.Status == corev1.ConditionTrue {
			return c
		}
	}
	return nil
}

// jobFindings says what the Job itself has to say. It comes after what its pods do.
func jobFindings(workload Target, job *batchv1.Job) []rankedFinding {
	var found finding.Finding
	condition := cmp.Or(jobCondition(job, batchv1.JobFailed), jobCondition(job, batchv1.JobSuspended))
	switch {
	case condition == nil:
		return nil
	case condition.Type == batchv1.JobSuspended:
		found = finding.Finding{Layer: model.LayerScheduler, Cause: "job-suspended", Summary: "Job " + job.Name + " is suspended, so it has no pods.", Fix: []string{
			"# If a queue such as Kueue holds it, ask the queue. Otherwise:",
			show.Shell("kubectl", "-n", workload.Namespace, "patch", "job", job.Name, "-p", `{"spec":{"suspend":false}}`),
		}}
	case condition.Reason == batchv1.JobReasonDeadlineExceeded:
		found = finding.Finding{Layer: model.LayerApplication, Cause: "job-deadline-exceeded", Summary: "Job " + job.Name + " ran for longer than its activeDeadlineSeconds, and its pods were deleted.", Fix: []string{
			"# Raise activeDeadlineSeconds, which also counts the wait for a node, and create the Job again.",
		}}
	default:
		found = finding.Finding{Layer: model.LayerApplication, Cause: "job-failed", Summary: "Job " + job.Name + " has failed, and will not try again.", Fix: []string{
			"# Create it again once the cause is fixed. With restartPolicy: Never, its failed pods and their logs are kept.",
		}}
	}
	found.Evidence = []finding.Evidence{evidencef(condition.LastTransitionTime.Time, "The Job has the condition %s (%s): %s", condition.Type, condition.Reason, quote(condition.Message))}
	return []rankedFinding{{Finding: found}}
}
