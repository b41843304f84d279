package audit

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// drained lists the pods that draining the GPU nodes would evict.
func (index *clusterIndex) drained() []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(index.pods), func(pod *corev1.Pod) bool {
		return index.gpuNode[pod.Spec.NodeName] == nil || capacity.IsNodeService(pod)
	})
}

func barePods(index *clusterIndex, found *findings) {
	for _, pod := range index.drained() {
		switch {
		case metav1.GetControllerOfNoCopy(pod) != nil:
		case hasFailed(index.gpuNode[pod.Spec.NodeName]):
			found.addAt(Error, workloadSubject(pod, "on "+pod.Spec.NodeName+", which has a GPU problem now"))
		default:
			found.add(workloadSubject(pod, "on "+pod.Spec.NodeName))
		}
	}
}

func blockingBudgets(index *clusterIndex, found *findings) {
	byLabel := indexBudgets(index.Budgets)
	for _, pod := range index.drained() {
		if pod.Status.Phase == corev1.PodPending {
			continue // it is evicted whatever its budget says
		}
		covering := byLabel.covering(pod)
		for _, b := range covering {
			severity, detail := whyEvictionIsRefused(b.PodDisruptionBudget, pod)
			if len(covering) > 1 {
				severity, detail = Warning, "another budget selects "+pod.Name+" too, so it cannot be evicted at all"
			}
			if detail == "" {
				continue
			}
			if hasFailed(index.gpuNode[pod.Spec.NodeName]) {
				severity, detail = Error, detail+"; "+pod.Spec.NodeName+" has a GPU problem now"
			}
			s := Subject{Kind: "PodDisruptionBudget", Namespace: b.Namespace, Name: b.Name, Pods: 1, Detail: detail}
			if len(covering) == 1 && !evictsUnready(b.PodDisruptionBudget) {
				s.Fix = show.Shell("kubectl", "-n", b.Namespace, "patch", "pdb", b.Name, "--type=merge", "-p",
					`{"spec":{"unhealthyPodEvictionPolicy":"AlwaysAllow"}}`)
			}
			found.addAt(severity, s)
		}
	}
}

// whyEvictionIsRefused says why the eviction API would refuse a pod that has one budget.
func whyEvictionIsRefused(b *policyv1.PodDisruptionBudget, pod *corev1.Pod) (Severity, string) {
	status := b.Status
	isWhole := status.CurrentHealthy >= status.DesiredHealthy && status.DesiredHealthy > 0
	switch {
	case status.DisruptionsAllowed > 0, !capacity.IsReady(pod) && (evictsUnready(b) || isWhole):
		return "", ""
	case status.ExpectedPods == 0:
		return Warning, "its pods cannot be counted, so it allows no disruption: see its Events"
	case status.DesiredHealthy < status.ExpectedPods:
		return Note, "it allows no disruption until more of its pods are ready"
	case evictsUnready(b):
		return Note, "it never lets a ready pod go"
	default:
		return Warning, "it never allows a disruption"
	}
}

func evictsUnready(b *policyv1.PodDisruptionBudget) bool {
	return ptr.Deref(b.Spec.UnhealthyPodEvictionPolicy, "") == policyv1.AlwaysAllow
}

type budget struct {
	*policyv1.PodDisruptionBudget
	selector labels.Selector
}

// A budgetIndex files each budget under the rarest label that it insists on, so
// that a pod is tried against few. One that insists on none is under the empty label.
type budgetIndex map[namespacedLabel][]budget

type namespacedLabel struct{ namespace, key, value string }

func indexBudgets(all []policyv1.PodDisruptionBudget) budgetIndex {
	uses := map[namespacedLabel]int{}
	for i := range all {
		if selector := all[i].Spec.Selector; selector != nil {
			for key, value := range selector.MatchLabels {
				uses[namespacedLabel{all[i].Namespace, key, value}]++
			}
		}
	}
	byLabel := budgetIndex{}
	for i := range all {
		b := &all[i]
		selector, err := metav1.LabelSelectorAsSelector(b.Spec.Selector)
		if err != nil || b.Spec.Selector == nil {
			continue // it selects nothing
		}
		rarest := namespacedLabel{namespace: b.Namespace}
		for _, key := range slices.Sorted(maps.Keys(b.Spec.Selector.MatchLabels)) {
			if label := (namespacedLabel{b.Namespace, key, b.Spec.Selector.MatchLabels[key]}); rarest.key == "" || uses[label] < uses[rarest] {
				rarest = label
			}
		}
		byLabel[rarest] = append(byLabel[rarest], budget{b, selector})
	}
	return byLabel
}

func (byLabel budgetIndex) covering(pod *corev1.Pod) []budget {
	candidates := slices.Clone(byLabel[namespacedLabel{namespace: pod.Namespace}])
	for key, value := range pod.Labels {
		candidates = append(candidates, byLabel[namespacedLabel{pod.Namespace, key, value}]...)
	}
	return slices.DeleteFunc(candidates, func(b budget) bool { return !b.selector.Matches(labels.Set(pod.Labels)) })
}
