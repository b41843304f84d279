package pending

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// NotCreated says why controllers cannot create their pods, from the FailedCreate
// Events about the owners: a workload and what it owns, such as a Deployment and
// its ReplicaSets. An owner needs a kind, a namespace and a name; its UID is
// compared if it has one.
func NotCreated(owners []corev1.ObjectReference, objects *cluster.Objects) []finding.Finding {
	var findings []finding.Finding
	for _, owner := range owners {
		if refusal := lastRefusal(owner, objects); refusal.Text != "" {
			found := explainRefusal(owner, refusal.Text, objects)
			refusal.Text = "FailedCreate: " + quotation(refusal.Text)
			found.Evidence = append(found.Evidence, refusal)
			findings = append(findings, found)
		}
	}
	return deduplicate(findings)
}

// lastRefusal returns the API server's answer to an owner that still lacks pods.
// A ReplicaSet keeps it in a condition, which outlasts the Event.
func lastRefusal(owner corev1.ObjectReference, objects *cluster.Objects) finding.Evidence {
	if set := cluster.Find(objects.ReplicaSets, owner.Namespace, owner.Name); set != nil && owner.Kind == "ReplicaSet" {
		for _, condition := range set.Status.Conditions {
			if condition.Type == appsv1.ReplicaSetReplicaFailure && condition.Reason == "FailedCreate" && condition.Status == corev1.ConditionTrue {
				return finding.Evidence{Time: condition.LastTransitionTime.UTC(), Text: condition.Message}
			}
		}
	}
	events := objects.EventsAbout(owner.Kind, owner.Namespace, owner.Name, owner.UID)
	failed, succeeded := cluster.Newest(events, "FailedCreate"), cluster.Newest(events, "SuccessfulCreate")
	isFailing := failed != nil && (succeeded == nil || !cluster.LastSeen(succeeded).After(cluster.LastSeen(failed)))
	if !isFailing || hasItsPods(owner, objects) {
		return finding.Evidence{}
	}
	return finding.Evidence{Time: cluster.LastSeen(failed), Text: failed.Message}
}

func hasItsPods(owner corev1.ObjectReference, objects *cluster.Objects) bool {
	switch owner.Kind {
	case "ReplicaSet":
		set := cluster.Find(objects.ReplicaSets, owner.Namespace, owner.Name)
		return set != nil && set.Status.Replicas >= ptr.Deref(set.Spec.Replicas, 1)
	case "StatefulSet":
		set := cluster.Find(objects.StatefulSets, owner.Namespace, owner.Name)
		return set != nil && set.Status.Replicas >= ptr.Deref(set.Spec.Replicas, 1)
	case "Job":
		job := cluster.Find(objects.Jobs, owner.Namespace, owner.Name)
		return job != nil && (job.Status.CompletionTime != nil || job.Status.Active >= ptr.Deref(job.Spec.Parallelism, 1))
	}
	return false
}

var (
	overQuota  = regexp.MustCompile(`exceeded quota: ([^,\s]+), requested: (\S+), used: (\S+), limited: (\S+)`)
	quotaNeeds = regexp.MustCompile(`failed quota: ([^:\s]+): must specify (.+)`)
	// preamble is what controllers and the API server put before the reason.
	preamble = regexp.MustCompile(`^.*?(is forbidden|is invalid): |^.*?Error creating: |^.*? failed error: `)
)

// refusals says where to look next, by what the API server answered.
var refusals = []struct {
	pattern    *regexp.Regexp
	advice     string
	lookAt     string
	namespaced bool
}{
	{
		regexp.MustCompile(`violates PodSecurity`),
		"Change the pod as the message says, or the namespace's pod-security.kubernetes.io/enforce label.", "", false,
	},
	{
		regexp.MustCompile(`ValidatingAdmissionPolicy`), "Change the pod as the policy says, or ask its owner for an exemption.",
		"validatingadmissionpolicies", false,
	},
	{
		regexp.MustCompile(`webhook`), "Change the pod as the webhook says. If it could not be called, check its Service and pods.",
		"validatingwebhookconfigurations,mutatingwebhookconfigurations", false,
	},
	{regexp.MustCompile(`(?i)service ?account`), "Create the ServiceAccount, or correct serviceAccountName.", "serviceaccounts", true},
	{regexp.MustCompile(`RuntimeClass`), "Create the RuntimeClass, or correct runtimeClassName.", "runtimeclasses", false},
	{regexp.MustCompile(`PriorityClass`), "Create the PriorityClass, or correct priorityClassName.", "priorityclasses", false},
	{
		regexp.MustCompile(`(usage|ratio) per (Container|Pod)`), "Keep the pod's resources within the namespace's LimitRange.",
		"limitranges", true,
	},
}

func explainRefusal(owner corev1.ObjectReference, message string, objects *cluster.Objects) finding.Finding {
	who := owner.Kind + " " + owner.Name
	if match := overQuota.FindStringSubmatch(message); match != nil {
		found := scheduler("quota-exceeded",
			"%s cannot create a pod, because the quota %s is used up: the pod needs %s, with %s in use and a limit of %s.", who, match[1], match[2], match[3], match[4])
		found.Evidence = quotaHolders(owner.Namespace, match[2], objects)
		found.Fix = []string{
			kubectl("describe", "resourcequota", "-n", owner.Namespace, match[1]),
			"# End other pods of the namespace (Pending ones count too), ask for less, or have an administrator raise it:",
			kubectl("edit", "resourcequota", "-n", owner.Namespace, match[1]),
		}
		if exceeds(match[2], match[4]) {
			found.Summary = fmt.Sprintf(
				"%s cannot create a pod, because one pod alone is over the quota %s: it needs %s, and the limit is %s.", who, match[1], match[2], match[4])
			found.Evidence, found.Fix[1] = nil, "# Waiting will not help. Ask for less, or have an administrator raise it:"
		}
		return found
	}
	if match := quotaNeeds.FindStringSubmatch(message); match != nil {
		found := scheduler("quota-needs-requests", "%s cannot create a pod, because the quota %s requires it to set %s.", who, match[1],
			quotation(match[2]))
		found.Fix = []string{
			"# Set them on every container, init containers too, or add a LimitRange with defaults.",
			kubectl("describe", "resourcequota", "-n", owner.Namespace, match[1]),
		}
		return found
	}
	reason := strings.TrimRight(preamble.ReplaceAllString(quotation(message), ""), ". ")
	found := scheduler("pod-creation-refused", "%s cannot create a pod: %s.", who, reason)
	for _, refusal := range refusals {
		if found.Fix != nil || !refusal.pattern.MatchString(reason) {
			continue
		}
		found.Fix = []string{"# " + refusal.advice}
		if refusal.namespaced {
			found.Fix = append(found.Fix, kubectl("get", refusal.lookAt, "-n", owner.Namespace))
		} else if refusal.lookAt != "" {
			found.Fix = append(found.Fix, kubectl("get", refusal.lookAt))
		}
	}
	found.Fix = append(found.Fix, kubectl("describe", "-n", owner.Namespace, strings.ToLower(owner.Kind)+"/"+owner.Name))
	return found
}

// exceeds compares two lists such as "pods=1,requests.cpu=2", which name the same
// resources in the same order.
func exceeds(requested, limited string) bool {
	quantity := func(item string) (resource.Quantity, error) {
		_, value, _ := strings.Cut(item, "=")
		return resource.ParseQuantity(value)
	}
	requests, limits := strings.Split(requested, ","), strings.Split(limited, ",")
	for i := range min(len(requests), len(limits)) {
		request, badRequest := quantity(requests[i])
		limit, badLimit := quantity(limits[i])
		if badRequest == nil && badLimit == nil && request.Cmp(limit) > 0 {
			return true
		}
	}
	return false
}

// quotaHolders names the pods that request the first resource of "requests.cpu=2,…".
func quotaHolders(namespace, requested string, objects *cluster.Objects) []finding.Evidence {
	first, _, _ := strings.Cut(requested, "=")
	name := corev1.ResourceName(strings.TrimPrefix(first, "requests."))
	var holders []capacity.Pod
	for i := range objects.Pods {
		if pod := &objects.Pods[i]; pod.Namespace == namespace && !capacity.IsFinished(pod) {
			holders = append(holders, capacity.Pod{Pod: pod, Requests: capacity.Requests(pod)})
		}
	}
	if holders = where(holders, func(pod capacity.Pod) bool { return pod.Requests[name] > 0 }); len(holders) == 0 {
		return nil
	}
	slices.SortStableFunc(holders, func(a, b capacity.Pod) int { return cmp.Compare(b.Requests[name], a.Requests[name]) })
	return facts("Among the pods that request %s are %s.", noun(name), holdings(holders, name))
}
