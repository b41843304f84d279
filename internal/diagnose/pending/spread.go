package pending

import (
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// A spread is a hard topology spread constraint, with its pods counted.
type spread struct {
	corev1.TopologySpreadConstraint
	// pods counts them by the topology key's value.
	pods map[string]int32
	// most is how many a domain may have and still take this pod.
	most int32
}

func (a *analyzer) countSpreads() []spread {
	hard := where(a.pod.Spec.TopologySpreadConstraints, func(c corev1.TopologySpreadConstraint) bool {
		return c.WhenUnsatisfiable == corev1.DoNotSchedule
	})
	labelled := a.nodes
	for _, constraint := range hard {
		labelled = where(labelled, func(node *candidate) bool { return metav1.HasLabel(node.ObjectMeta, constraint.TopologyKey) })
	}
	spreads := make([]spread, len(hard))
	for i, constraint := range hard {
		spreads[i] = a.countSpread(constraint, labelled)
	}
	return spreads
}

func (a *analyzer) countSpread(constraint corev1.TopologySpreadConstraint, nodes []*candidate) spread {
	selector := selectorOf(constraint.LabelSelector)
	for _, key := range constraint.MatchLabelKeys {
		if value, has := a.pod.Labels[key]; has {
			same, _ := labels.SelectorFromValidatedSet(labels.Set{key: value}).Requirements()
			selector = selector.Add(same...)
		}
	}
	ignoresSelector := ptr.Deref(constraint.NodeAffinityPolicy, "") == corev1.NodeInclusionPolicyIgnore
	honorsTaints := ptr.Deref(constraint.NodeTaintsPolicy, "") == corev1.NodeInclusionPolicyHonor
	s := spread{TopologySpreadConstraint: constraint, pods: map[string]int32{}, most: constraint.MaxSkew}
	for _, node := range nodes {
		if !node.isSelected && !ignoresSelector || len(node.untolerated) > 0 && honorsTaints {
			continue
		}
		var count int32
		for _, other := range node.Pods {
			isCountable := other.Namespace == a.pod.Namespace && other.DeletionTimestamp == nil
			if isCountable && !selector.Empty() && selector.Matches(labels.Set(other.Labels)) {
				count++
			}
		}
		s.pods[node.Labels[constraint.TopologyKey]] += count
	}
	if len(s.pods) > 0 && !s.lacksDomains() {
		s.most += s.pods[s.emptiest()]
	}
	if selector.Matches(labels.Set(a.pod.Labels)) {
		s.most--
	}
	return s
}

func (s spread) lacksDomains() bool { return s.MinDomains != nil && len(s.pods) < int(*s.MinDomains) }

func (s spread) emptiest() string {
	return most(slices.Sorted(maps.Keys(s.pods)), func(value string) int64 { return -int64(s.pods[value]) })
}

func (s spread) isUnlabelled(node *candidate) bool {
	return !metav1.HasLabel(node.ObjectMeta, s.TopologyKey)
}

func (s spread) isFull(node *candidate) bool { return s.pods[node.Labels[s.TopologyKey]] > s.most }

func (a *analyzer) checkSpread(node *candidate) {
	for _, s := range a.spreads {
		switch {
		case s.isUnlabelled(node):
			node.reject(noTopologyLabel, "")
		case s.isFull(node) && (a.objects.HasAllPods || a.attempt.mentions(clauseSpread)):
			node.reject(skewed, "")
		}
	}
}

func (a *analyzer) explainNoTopologyLabel(g group) finding.Finding {
	key := where(a.spreads, func(s spread) bool { return s.isUnlabelled(g.nodes[0]) })[0].TopologyKey
	found := scheduler(causeSpread, "The pod's topology spread is by the label %s, which is missing on %s.", key, nodeNames(g.nodes))
	found.Fix = slices.Concat([]string{kubectl("get", "nodes", "-L", key)}, a.change("Label the nodes, or correct the topologyKey"))
	return found
}

func (a *analyzer) explainSkew(g group) finding.Finding {
	s := where(a.spreads, func(s spread) bool { return s.isFull(g.nodes[0]) })[0]
	unit := unitOf(s.TopologyKey)
	found := scheduler(causeSpread,
		"Topology spread (maxSkew %d) keeps the pod off %s until the %s %s has more replicas, and no node there can take it.",
		s.MaxSkew, nodeNames(g.nodes), unit, s.emptiest())
	if s.lacksDomains() {
		found.Summary = fmt.Sprintf("Topology spread asks for at least %s (minDomains), and with %d it allows no more replicas on %s.",
			show.Count(*s.MinDomains, unit), len(s.pods), nodeNames(g.nodes))
	}
	counts := show.Each(slices.Sorted(maps.Keys(s.pods)), func(value string) string { return fmt.Sprintf("%d in %s", s.pods[value], value) })
	found.Evidence = facts("Replicas by %s: %s.", s.TopologyKey, show.Some(counts, 2*fewFacts))
	found.Fix = slices.Concat([]string{
		"# A " + unit + " counts even if its nodes have no GPU or are tainted, unless a node selector or nodeTaintsPolicy: Honor leaves them out.",
		kubectl("get", "nodes", "-L", s.TopologyKey),
	}, a.change("Make room there, or raise maxSkew, or set whenUnsatisfiable: ScheduleAnyway"))
	return found
}
