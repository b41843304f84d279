package pending

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// KueueQueueLabel is on a job or a pod that Kueue admits.
const KueueQueueLabel = "kueue.x-k8s.io/queue-name"

// A podGroup is the pods that a batch scheduler places together, or that a queue admits
// together. What holds them back is said of the group, and only hinted at on its pods.
type podGroup struct {
	kind            schema.GroupKind
	namespace, name string
	queue           string
	// said has what is said against the group now.
	said []finding.Evidence
}

// GroupKindOf returns the kind of group that a waiting pod is in, if it is in one.
func GroupKindOf(pod *corev1.Pod) (schema.GroupKind, bool) {
	kind, _ := namedGroup(pod)
	return kind, !kind.Empty()
}

// namedGroup reads a pod's labels and annotations. Kueue may give no name: its Workload then names the pod or its owner.
func namedGroup(pod *corev1.Pod) (kind schema.GroupKind, name string) {
	if isGatedByKueue(pod) {
		return cluster.KueueWorkload, cmp.Or(pod.Annotations["kueue.x-k8s.io/workload"], pod.Labels["kueue.x-k8s.io/pod-group-name"])
	}
	if name := pod.Annotations["pod-group-name"]; name != "" {
		return cluster.KAIPodGroup, name
	}
	if name := pod.Annotations["scheduling.k8s.io/group-name"]; name != "" {
		return cluster.VolcanoPodGroup, name
	}
	if name := pod.Labels["scheduling.x-k8s.io/pod-group"]; name != "" {
		return cluster.CoschedulingPodGroup, name
	}
	return kind, ""
}

func isGatedByKueue(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.SchedulingGates, func(gate corev1.PodSchedulingGate) bool { return strings.HasPrefix(gate.Name, "kueue.x-k8s.io/") })
}

// podGroup returns the pod's group, with what is said of the pod itself too. A pod that names none
// gets a group with no name, since its scheduler's message may still speak of one.
func (a *analyzer) podGroup() podGroup {
	kind, name := namedGroup(a.pod)
	group := groupNamed(kind, a.pod.Namespace, name, a.objects)
	if name == "" {
		owners := []corev1.ObjectReference{{Kind: "Pod", Namespace: a.pod.Namespace, Name: a.pod.Name, UID: a.pod.UID}}
		if owner := metav1.GetControllerOf(a.pod); owner != nil {
			owners = append(owners, corev1.ObjectReference{Kind: owner.Kind, Namespace: a.pod.Namespace, Name: owner.Name, UID: owner.UID})
		}
		if owned := groupsOwnedBy(owners, a.objects); len(owned) > 0 && owned[0].kind == kind {
			group = owned[0]
		}
	}
	group.queue = cmp.Or(group.queue, a.pod.Labels[KueueQueueLabel], a.pod.Labels["kai.scheduler/queue"], a.pod.Annotations["scheduling.volcano.sh/queue-name"])
	if a.attempt.text != "" && !a.isGated() && (a.hasOwnScheduler() || !kind.Empty()) {
		group.said = append(group.said, a.attempt.evidence())
	}
	return group
}

var createdWorkload = regexp.MustCompile(`^Created Workload: [^/ ]+/(\S+)`)

// groupsOwnedBy returns the groups of some objects. Kueue's Event names a Workload to those who may not read it.
func groupsOwnedBy(owners []corev1.ObjectReference, objects *cluster.Objects) (groups []podGroup) {
	for _, owner := range owners {
		isOwner := func(ref metav1.OwnerReference) bool {
			return ref.Kind == owner.Kind && ref.Name == owner.Name && (ref.UID == "" || owner.UID == "" || ref.UID == owner.UID)
		}
		i := slices.IndexFunc(objects.Groups, func(group cluster.Group) bool {
			return group.Namespace == owner.Namespace && slices.ContainsFunc(group.OwnerReferences, isOwner)
		})
		if i >= 0 {
			group := &objects.Groups[i]
			groups = append(groups, groupNamed(group.GroupVersionKind().GroupKind(), group.Namespace, group.Name, objects))
			continue
		}
		last := cluster.Newest(objects.EventsAbout(owner.Kind, owner.Namespace, owner.Name, owner.UID), "CreatedWorkload", "Started", "Stopped")
		if match := createdWorkload.FindStringSubmatch(cmp.Or(last, &corev1.Event{}).Message); match != nil {
			groups = append(groups, groupNamed(cluster.KueueWorkload, owner.Namespace, match[1], objects))
		}
	}
	return groups
}

// groupNamed reads a group's status, or its Events where that is not known.
func groupNamed(kind schema.GroupKind, namespace, name string, objects *cluster.Objects) podGroup {
	group := podGroup{kind: kind, namespace: namespace, name: name}
	if name == "" {
		return group
	}
	i := slices.IndexFunc(objects.Groups, func(other cluster.Group) bool {
		return other.GroupVersionKind().GroupKind() == kind && other.Namespace == namespace && other.Name == name
	})
	object := &cluster.Group{}
	if i >= 0 {
		object = &objects.Groups[i]
		group.queue, group.said = cmp.Or(object.Spec.Queue, object.Spec.QueueName), complaintsOf(object)
	}
	events := objects.EventsAbout(kind.Kind, namespace, name, object.UID)
	switch {
	case kind == cluster.VolcanoPodGroup && cmp.Or(object.Status.Phase, "Pending") == "Pending":
		// Only an Event says why Volcano keeps a group out of its queue. It is stale once the group is in.
		for _, event := range events[max(len(events)-fewFacts, 0):] {
			if event.Reason == "Unschedulable" {
				group.said = append(group.said, eventEvidence(event))
			}
		}
	case i < 0 && len(events) > 0:
		if last := events[len(events)-1]; last.Type == corev1.EventTypeWarning || slices.Contains([]string{"Pending", "Unschedulable", "NotReady"}, last.Reason) {
			group.said = append(group.said, eventEvidence(last))
		}
	}
	return group
}

func complaintsOf(group *cluster.Group) (said []finding.Evidence) {
	conditions := slices.Concat(group.Status.Conditions, group.Status.SchedulingConditions)
	if group.Status.Phase == "Running" || group.Status.Phase == "Completed" || meta.IsStatusConditionTrue(conditions, "Finished") {
		return nil // Volcano keeps the condition of a wait that is over
	}
	for _, c := range conditions {
		isRefusal := c.Status == metav1.ConditionTrue && (strings.HasPrefix(c.Type, "Unschedulable") || c.Type == "Evicted")
		if isRefusal || c.Status == metav1.ConditionFalse && c.Type == "QuotaReserved" {
			text := facts("The %s has %s=%s (%s): %s", group.Kind, c.Type, c.Status, c.Reason, quotation(c.Message))[0].Text
			said = append(said, finding.Evidence{Time: c.LastTransitionTime.UTC(), Text: text})
		}
	}
	for _, check := range firstFew(group.Status.AdmissionChecks) {
		if check.State != "Ready" {
			said = append(said, facts("Its admission check %s is %s. %s", check.Name, check.State, quotation(check.Message))...)
		}
	}
	return said
}
