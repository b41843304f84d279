package gang

import (
	"context"
	"fmt"
	"slices"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// A JobSet gives its Jobs these labels.
const (
	jobSetName    = "jobset.sigs.k8s.io/jobset-name"
	jobSetAttempt = "jobset.sigs.k8s.io/restart-attempt"
)

func indexOf(pod *corev1.Pod) string { return pod.Annotations[batchv1.JobCompletionIndexAnnotation] }

func isIndexed(job *batchv1.Job) bool {
	return ptr.Deref(job.Spec.CompletionMode, "") == batchv1.IndexedCompletion
}

func (r *restarter) jobGang(ctx context.Context, hit *corev1.Pod, cause api.GangCause) (gang, error) {
	owner, job := ownerOf(hit), &batchv1.Job{}
	if err := r.read(ctx, hit.Namespace, owner, job); err != nil {
		return gang{}, err
	}
	isInSet := kindOf(ownerOf(job)) == jobSetKind
	if !isInSet && !isIndexed(job) {
		return gang{}, errNoGang
	}
	if err := r.checkRank(ctx, job, hit); err != nil {
		return gang{}, err
	}
	if isInSet {
		return r.jobSetGang(ctx, job, hit, cause)
	}
	return gang{owner: owner, rankOf: indexOf, has: func(pod *corev1.Pod) bool { return ownerOf(pod).UID == job.UID }}, nil
}

// checkRank refuses a pod that the Job would not have made, or that came to a rank which another still holds.
// A Job adopts any pod that has its labels.
func (r *restarter) checkRank(ctx context.Context, job *batchv1.Job, hit *corev1.Pod) error {
	refusal := notOf(ownerOf(hit))
	selector, err := metav1.LabelSelectorAsSelector(job.Spec.Selector)
	if err != nil {
		return refusal
	}
	// Memory has no labels, and no pod that is not annotated.
	if isIndexed(job) {
		index, ok := parseIndex(indexOf(hit))
		if !ok || index >= int64(ptr.Deref(job.Spec.Completions, 0)) {
			return refusal
		}
		sameIndex, _ := labels.SelectorFromSet(labels.Set{batchv1.JobCompletionIndexAnnotation: indexOf(hit)}).Requirements()
		selector = selector.Add(sameIndex...)
	}
	// The API server's cache can answer that, where the latest state may cost a read of the whole namespace from etcd.
	sinceSignal := &metav1.ListOptions{ResourceVersion: hit.ResourceVersion, ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan}
	var holders corev1.PodList
	if err := r.owners.List(ctx, &holders, &client.ListOptions{Namespace: job.Namespace, LabelSelector: selector, Raw: sinceSignal}); err != nil {
		return err
	}
	isItself := func(pod corev1.Pod) bool { return pod.UID == hit.UID }
	wasThereFirst := func(pod corev1.Pod) bool {
		isHolding := pod.Status.Phase != corev1.PodFailed && pod.DeletionTimestamp == nil && ownerOf(&pod).UID == job.UID
		return isHolding && !isItself(pod) && !pod.CreationTimestamp.After(hit.CreationTimestamp.Time)
	}
	if !slices.ContainsFunc(holders.Items, isItself) || isIndexed(job) && slices.ContainsFunc(holders.Items, wasThereFirst) {
		return refusal
	}
	return nil
}

// jobSetGang follows JobSet's pkg/controllers. It names each Job SET-NAME-INDEX, and once one has failed,
// it restarts or fails them all, unless a rule says to restart only that one. A TrainJob is a JobSet underneath.
func (r *restarter) jobSetGang(ctx context.Context, job *batchv1.Job, hit *corev1.Pod, cause api.GangCause) (gang, error) {
	owner := ownerOf(job)
	spec, err := r.readSpec(ctx, job.Namespace, owner)
	if err != nil {
		return gang{}, err
	}
	replicated, _ := spec["replicatedJobs"].([]any)
	if !slices.ContainsFunc(replicated, func(each any) bool {
		return isNumbered(job.Name, owner.Name+"-"+textOf(each, "name"), 0, replicasOf(each))
	}) {
		return gang{}, notOf(owner)
	}
	if textOf(spec["failurePolicy"], "restartStrategy") == "InPlaceRestart" {
		return gang{}, answer{leftToOwner, "The JobSet restarts its other pods in place."}
	}
	rules, _, _ := unstructured.NestedSlice(spec, "failurePolicy", "rules")
	restartsOneJob := slices.ContainsFunc(rules, func(rule any) bool {
		action := textOf(rule, "action")
		return action == "RestartJob" || action == "RestartJobAndIgnoreMaxRestarts"
	})

	var jobs batchv1.JobList
	if err := r.owners.List(ctx, &jobs, client.InNamespace(job.Namespace), client.MatchingLabels{jobSetName: owner.Name}); err != nil {
		return gang{}, err
	}
	names := map[types.UID]string{job.UID: job.Name}
	for _, other := range jobs.Items {
		if ownerOf(&other).UID == owner.UID && other.Labels[jobSetAttempt] == job.Labels[jobSetAttempt] {
			names[other.UID] = other.Name
		}
	}
	return gang{
		owner: owner, restartsItself: failsJob(job, hit, cause) && !restartsOneJob, awaitsFailure: true,
		has: func(pod *corev1.Pod) bool { return names[ownerOf(pod).UID] != "" },
		rankOf: func(pod *corev1.Pod) string {
			name := strings.TrimPrefix(names[ownerOf(pod).UID], owner.Name+"-")
			if _, ok := parseIndex(indexOf(pod)); !ok {
				return pod.Name
			}
			return fmt.Sprintf("%s/%s", name, indexOf(pod))
		},
	}, nil
}

func textOf(object any, field string) string {
	fields, _ := object.(map[string]any)
	text, _ := fields[field].(string)
	return text
}

// failsJob reports whether the hit pod's failure will be its Job's, as far as that does not hang on an exit code.
func failsJob(job *batchv1.Job, hit *corev1.Pod, cause api.GangCause) bool {
	matches := func(pattern batchv1.PodFailurePolicyOnPodConditionsPattern) bool {
		willHave := has(hit, pattern.Type) || pattern.Type == api.PodGPUFault && cause == api.GangHardware
		return willHave && pattern.Status == corev1.ConditionTrue
	}
	rules := ptr.Deref(job.Spec.PodFailurePolicy, batchv1.PodFailurePolicy{}).Rules
	i := slices.IndexFunc(rules, func(rule batchv1.PodFailurePolicyRule) bool {
		return slices.ContainsFunc(rule.OnPodConditions, matches)
	})
	if i >= 0 && rules[i].Action != batchv1.PodFailurePolicyActionCount {
		return rules[i].Action == batchv1.PodFailurePolicyActionFailJob
	}
	return job.Spec.BackoffLimit != nil && job.Status.Failed >= *job.Spec.BackoffLimit
}
