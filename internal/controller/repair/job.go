package repair

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

// nodeAnnotation is on each Job, for the watch that wakes its repair.
const nodeAnnotation = "gpuwitness.io/node"

// A verdict is what a Job's end says of the GPU.
type verdict int

const (
	pending verdict = iota
	passed
	failed
	couldNotRun
)

type jobResult struct {
	verdict verdict
	detail  string // sentences
}

// noVerdictCodes are the exit statuses that say nothing of the GPU: EX_TEMPFAIL, which a
// script returns for that purpose, a command that could not start, a kill from outside, and
// what containerd says of a container whose node went down under it.
var noVerdictCodes = []int32{75, 125, 126, 127, 128, 137, 143, 255}

func jobTime(template *batchv1.Job) time.Duration {
	const usual, longest = 3600, 7 * 24 * 3600
	return time.Duration(min(ptr.Deref(template.Spec.ActiveDeadlineSeconds, usual), longest)) * time.Second
}

// jobName follows from the step, so that no crash can make its Job twice.
func jobName(incident *v1alpha1.GPUIncident) string {
	verbs := map[v1alpha1.Step]string{
		v1alpha1.Resetting: "reset", v1alpha1.Rebooting: "reboot", v1alpha1.AwaitingReplacement: "replace", v1alpha1.Testing: "test",
	}
	r := incident.Status.Repair
	return fmt.Sprintf("gpuwitness-%s-%s", verbs[r.Step], v1alpha1.Hash(string(incident.UID), fmt.Sprint(r.Serial, r.Since.Unix())))
}

// An agent's words reach a privileged pod only in this shape.
var plainID = regexp.MustCompile(`^[[:alnum:]][[:alnum:]:.-]{0,63}$`)

// jobFor fills in an operator's template for the present step. The Job runs once, on the incident's node.
func (p *Plan) jobFor(incident *v1alpha1.GPUIncident) *batchv1.Job {
	template, spec := p.jobs[incident.Status.Repair.Step].DeepCopy(), incident.Spec
	job := &batchv1.Job{Spec: template.Spec, ObjectMeta: metav1.ObjectMeta{
		Name: jobName(incident), Namespace: p.namespace, Labels: template.Labels, Annotations: template.Annotations,
		OwnerReferences: []metav1.OwnerReference{{
			APIVersion: v1alpha1.Resource.GroupVersion().String(), Kind: "GPUIncident", Name: incident.Name, UID: incident.UID,
		}},
	}}
	metav1.SetMetaDataLabel(&job.ObjectMeta, v1alpha1.KeyRepair, string(incident.Status.Repair.Step))
	metav1.SetMetaDataAnnotation(&job.ObjectMeta, nodeAnnotation, spec.Node)
	job.Spec.BackoffLimit, job.Spec.ActiveDeadlineSeconds = new(int32(0)), new(int64(jobTime(template)/time.Second))
	job.Spec.TTLSecondsAfterFinished = nil // its verdict must wait for a controller that is down
	job.Spec.PodFailurePolicy = &batchv1.PodFailurePolicy{Rules: []batchv1.PodFailurePolicyRule{
		{
			Action:          batchv1.PodFailurePolicyActionCount,
			OnPodConditions: []batchv1.PodFailurePolicyOnPodConditionsPattern{{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue}},
		},
		{
			Action:      batchv1.PodFailurePolicyActionFailJob,
			OnExitCodes: &batchv1.PodFailurePolicyOnExitCodesRequirement{Operator: batchv1.PodFailurePolicyOnExitCodesOpNotIn, Values: noVerdictCodes},
		},
	}}

	// Or else the agent would evict the test from the GPU that it finds at fault.
	metav1.SetMetaDataAnnotation(&job.Spec.Template.ObjectMeta, api.KeyOnFault, string(api.OnFaultIgnore))
	pod := &job.Spec.Template.Spec
	pod.RestartPolicy, pod.NodeName = corev1.RestartPolicyNever, ""
	pod.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
	// The scheduler must see the pod, since only it allocates DRA claims.
	onNode := corev1.NodeSelectorRequirement{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{spec.Node}}
	pod.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
		NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchFields: []corev1.NodeSelectorRequirement{onNode}}},
	}}}
	env := []corev1.EnvVar{
		{Name: "NODE_NAME", Value: spec.Node},
		{Name: "GPU_UUID", Value: plainID.FindString(cmp.Or(spec.Progress.ReplacedBy, spec.Device.UUID))},
		{Name: "GPU_PCI", Value: plainID.FindString(spec.Device.PCI)},
	}
	for _, containers := range [][]corev1.Container{pod.InitContainers, pod.Containers} {
		for i := range containers {
			containers[i].Env = slices.Concat(env, containers[i].Env) // first, so that the template's own can use them
		}
	}
	return job
}

// runJob makes the step's Job if that is due, and returns its name once it has been made, and how it stands.
func (r *reconciler) runJob(ctx context.Context, s situation) (name string, result jobResult, err error) {
	repair := s.repair()
	if r.jobs[repair.Step] == nil {
		return repair.Job, result, nil
	}
	job := &batchv1.Job{}
	switch err := r.reader.Get(ctx, client.ObjectKey{Namespace: r.namespace, Name: jobName(s.incident)}, job); {
	case err == nil:
		return job.Name, resultOf(job), nil
	case !apierrors.IsNotFound(err):
		return repair.Job, result, err
	case repair.Job != "":
		return repair.Job, jobResult{couldNotRun, "its Job was deleted."}, nil
	case repair.Step == v1alpha1.Resetting && (!s.heard().IsReleased || !s.isDrained()), repair.Step == v1alpha1.Testing && !s.isDrained():
		return "", result, nil
	}
	job = r.jobFor(s.incident)
	if err := r.client.Create(ctx, job); err != nil {
		return "", result, fmt.Errorf("create its Job: %w", err)
	}
	return job.Name, result, nil
}

// resultOf reads the verdict from the reason: only the exit statuses of jobFor's policy fail a Job by it.
func resultOf(job *batchv1.Job) jobResult {
	for _, condition := range job.Status.Conditions {
		why := strings.TrimSuffix(condition.Message, ".")
		if condition.Reason == batchv1.JobReasonBackoffLimitExceeded { // which is 0, by our own doing
			why = "its pod was lost, or exited with a status that says nothing of the GPU"
		}
		detail := fmt.Sprintf("%s. See `kubectl logs -n %s job/%s`.", why, job.Namespace, job.Name)
		switch {
		case condition.Status != corev1.ConditionTrue:
		case condition.Type == batchv1.JobComplete:
			return jobResult{verdict: passed}
		case condition.Type == batchv1.JobFailed && condition.Reason == batchv1.JobReasonPodFailurePolicy:
			return jobResult{failed, detail}
		case condition.Type == batchv1.JobFailed:
			return jobResult{couldNotRun, detail}
		}
	}
	return jobResult{}
}

// cancelJob deletes the step's Job if it has not ended, since it must not touch a GPU that is back in service.
func (r *reconciler) cancelJob(ctx context.Context, incident *v1alpha1.GPUIncident) error {
	if r.jobs[incident.Status.Repair.Step] == nil {
		return nil
	}
	job := &batchv1.Job{}
	err := r.reader.Get(ctx, client.ObjectKey{Namespace: r.namespace, Name: jobName(incident)}, job)
	if err == nil && resultOf(job).verdict == pending {
		err = r.client.Delete(ctx, job, client.PropagationPolicy(metav1.DeletePropagationBackground))
	}
	return client.IgnoreNotFound(err)
}
