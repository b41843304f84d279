package why

import (
	"cmp"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/pending"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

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
func jobFindings(workload Target, job *batchv1.Job, isQueued bool) []rankedFinding {
	var found finding.Finding
	condition := cmp.Or(jobCondition(job, batchv1.JobFailed), jobCondition(job, batchv1.JobSuspended))
	switch {
	case condition == nil, condition.Type == batchv1.JobSuspended && isQueued:
		return nil
	case condition.Type == batchv1.JobSuspended && job.Labels[pending.KueueQueueLabel] != "":
		found = finding.Finding{Layer: model.LayerScheduler, Cause: "job-suspended", Summary: "Job " + job.Name + " is suspended until Kueue admits it, so it has no pods.", Fix: []string{
			"# Its Workload says what it waits for. Kueue would undo a change to spec.suspend.",
			show.Shell("kubectl", "-n", workload.Namespace, "describe", "workloads.kueue.x-k8s.io", "-l", "kueue.x-k8s.io/job-uid="+string(job.UID)),
		}}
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
