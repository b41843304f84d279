package pending

import (
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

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

func (q *inquiry) countSpreads() []spread {
	hard := where(q.pod.Spec.TopologySpreadConstraints, func(c corev1.TopologySpreadConstraint) bool { return c.WhenUnsatisfiable == corev1.DoNotSchedule })
	labelled := where(q.nodes, func(node *candidate) bool { return missingKey(hard, node) == "" })
	spreads := make([]spread, len(hard))
	for i, constraint := range hard {
		spreads[i] = q.countSpread(constraint, labelled)
	}
	return spreads
}

func missingKey(constraints []corev1.TopologySpreadConstraint, node *candidate) string {
	for _, constraint := range constraints {
		if _, isLabelled := node.Labels[constraint.TopologyKey]; !isLabelled {
			return constraint.TopologyKey
		}
	}
	return ""
}

func (q *inquiry) countSpread(constraint corev1.TopologySpreadConstraint, nodes []*candidate) spread {
	selector := selectorOf(constraint.LabelSelector)
	for _, key := range constraint.MatchLabelKeys {
		if value, has := q.pod.Labels[key]; has {
			same, _ := labels.SelectorFromValidatedSet(labels.Set{key: value}).Requirements()
			selector = selector.Add(same...)
		}
	}
	is := func(policy *corev1.NodeInclusionPolicy, want corev1.NodeInclusionPolicy) bool {
		return policy != nil && *policy == want
	}
	s := spread{TopologySpreadConstraint: constraint, pods: map[string]int32{}, most: constraint.MaxSkew}
	for _, node := range nodes {
		if !node.isSelected && !is(constraint.NodeAffinityPolicy, corev1.NodeInclusionPolicyIgnore) ||
			len(node.untolerated) > 0 && is(constraint.NodeTaintsPolicy, corev1.NodeInclusionPolicyHonor) {
			continue
		}
		var count int32
		for _, other := range node.Pods {
			if other.Namespace == q.pod.Namespace && other.DeletionTimestamp == nil && !selector.Empty() && selector.Matches(labels.Set(other.Labels)) {
				count++
			}
		}
		s.pods[node.Labels[constraint.TopologyKey]] += count
	}
	if len(s.pods) > 0 && !s.lacksDomains() {
		s.most += s.pods[s.emptiest()]
	}
	if selector.Matches(labels.Set(q.pod.Labels)) {
		s.most--
	}
	return s
}

func (s spread) lacksDomains() bool { return s.MinDomains != nil && len(s.pods) < int(*s.MinDomains) }

func (s spread) emptiest() string {
	return most(slices.Sorted(maps.Keys(s.pods)), func(value string) int64 { return -int64(s.pods[value]) })
}

func (s spread) isUnlabelled(node *candidate) bool {
	_, isLabelled := node.domain(s.TopologyKey)
	return !isLabelled
}

func (s spread) isFull(node *candidate) bool { return s.pods[node.Labels[s.TopologyKey]] > s.most }

func (q *inquiry) checkSpread(node *candidate) {
	for _, s := range q.spreads {
		switch {
		case s.isUnlabelled(node):
			node.block(noTopologyLabel, "")
		case s.isFull(node) && (q.objects.HasAllPods || q.said.mentions(clauseSpread)):
			node.block(skewed, "")
		}
	}
}

func (q *inquiry) explainNoTopologyLabel(g group) finding.Finding {
	key := where(q.spreads, func(s spread) bool { return s.isUnlabelled(g.nodes[0]) })[0].TopologyKey
	found := scheduler(causeSpread, "The pod's topology spread is by the label %s, which is missing on %s.", key, nodeNames(g.nodes))
	found.Fix = slices.Concat([]string{kubectl("get", "nodes", "-L", key)}, q.change("Label the nodes, or correct the topologyKey"))
	return found
}

func (q *inquiry) explainSkew(g group) finding.Finding {
	s := where(q.spreads, func(s spread) bool { return s.isFull(g.nodes[0]) })[0]
	unit := unitOf(s.TopologyKey)
	found := scheduler(causeSpread, "Topology spread (maxSkew %d) keeps the pod off %s until the %s %s has more replicas, and no node there can take it.",
		s.MaxSkew, nodeNames(g.nodes), unit, s.emptiest())
	if s.lacksDomains() {
		found.Summary = fmt.Sprintf("Topology spread asks for at least %s (minDomains), and with %d it allows no more replicas on %s.",
			show.Count(*s.MinDomains, unit), len(s.pods), nodeNames(g.nodes))
	}
	var counts []string
	for _, value := range slices.Sorted(maps.Keys(s.pods)) {
		counts = append(counts, fmt.Sprintf("%d in %s", s.pods[value], value))
	}
	found.Evidence = facts("Replicas by %s: %s.", s.TopologyKey, show.Some(counts, 2*fewFacts))
	found.Fix = slices.Concat([]string{
		"# A " + unit + " counts even if its nodes have no GPU or are tainted, unless a node selector or nodeTaintsPolicy: Honor leaves them out.",
		kubectl("get", "nodes", "-L", s.TopologyKey),
	}, q.change("Make room there, or raise maxSkew, or set whenUnsatisfiable: ScheduleAnyway"))
	return found
}
