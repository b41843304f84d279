package pending

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// A domain is the nodes that share a label's value: one host, or one zone.
type domain struct{ key, value string }

// A term is a required rule of pod affinity or anti-affinity.
type term struct {
	topologyKey string
	pods        labels.Selector
	namespaces  []string
	// labelled selects more namespaces.
	labelled labels.Selector
}

// A podAffinityState says where the pods are that this one must join or avoid.
type podAffinityState struct {
	wants, avoids []term
	// wanted has the domains with a pod that meets all of wants.
	wanted map[domain]bool
	// avoided has the pods that this one must avoid, and avoidedBy those that must avoid it.
	avoided, avoidedBy map[domain][]capacity.Pod
	// antiAffinityKeys has the topology keys of both.
	antiAffinityKeys map[string]bool
	// mayBeFirst says that the pod matches its own affinity and no other pod does yet.
	mayBeFirst bool
}

func termsOf(pod *corev1.Pod, rules []corev1.PodAffinityTerm) []term {
	terms := make([]term, len(rules))
	for i, rule := range rules {
		terms[i] = term{rule.TopologyKey, selectorOf(rule.LabelSelector), rule.Namespaces, selectorOf(rule.NamespaceSelector)}
		if len(rule.Namespaces) == 0 && rule.NamespaceSelector == nil {
			terms[i].namespaces = []string{pod.Namespace}
		}
	}
	return terms
}

func antiAffinityOf(pod *corev1.Pod) []term {
	if affinity := pod.Spec.Affinity; affinity != nil && affinity.PodAntiAffinity != nil {
		return termsOf(pod, affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution)
	}
	return nil
}

func selectorOf(selector *metav1.LabelSelector) labels.Selector {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	if err != nil {
		return labels.Nothing()
	}
	return parsed
}

// matches takes the labels of the namespaces that could be read.
func (t term) matches(pod *corev1.Pod, namespaces map[string]labels.Set) bool {
	if !t.pods.Matches(labels.Set(pod.Labels)) {
		return false
	}
	return slices.Contains(t.namespaces, pod.Namespace) ||
		t.labelled.Matches(labels.Merge(namespaces[pod.Namespace], labels.Set{corev1.LabelMetadataName: pod.Namespace}))
}

func (t term) String() string {
	if t.pods.Empty() {
		return "any pod"
	}
	return "a pod labelled " + t.pods.String()
}

func (a *analyzer) indexPodAffinity() podAffinityState {
	namespaces := map[string]labels.Set{}
	for _, namespace := range a.objects.Namespaces {
		namespaces[namespace.Name] = namespace.Labels
	}
	n := podAffinityState{
		avoids: antiAffinityOf(a.pod), wanted: map[domain]bool{}, antiAffinityKeys: map[string]bool{},
		avoided: map[domain][]capacity.Pod{}, avoidedBy: map[domain][]capacity.Pod{},
	}
	if affinity := a.pod.Spec.Affinity; affinity != nil && affinity.PodAffinity != nil {
		n.wants = termsOf(a.pod, affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution)
	}
	isWanted := func(pod *corev1.Pod) bool {
		return !slices.ContainsFunc(n.wants, func(t term) bool { return !t.matches(pod, namespaces) })
	}
	for _, node := range a.nodes {
		for _, other := range node.Pods {
			for _, t := range n.wants {
				if at, isLabelled := node.domain(t.topologyKey); isLabelled && isWanted(other.Pod) {
					n.wanted[at] = true
				}
			}
			note := func(conflicts map[domain][]capacity.Pod, terms []term, target *corev1.Pod) {
				for _, t := range terms {
					if at, isLabelled := node.domain(t.topologyKey); isLabelled && t.matches(target, namespaces) {
						conflicts[at], n.antiAffinityKeys[at.key] = append(conflicts[at], other), true
					}
				}
			}
			note(n.avoided, n.avoids, other.Pod)
			note(n.avoidedBy, antiAffinityOf(other.Pod), a.pod)
		}
	}
	n.mayBeFirst = len(n.wanted) == 0 && isWanted(a.pod)
	return n
}

func (c *candidate) domain(key string) (domain, bool) {
	value, has := c.Labels[key]
	return domain{key, value}, has
}

// firstConflict returns the first of the node's domains that has pods in the map.
func (n podAffinityState) firstConflict(node *candidate, pods map[domain][]capacity.Pod) (domain, []capacity.Pod) {
	for _, key := range slices.Sorted(maps.Keys(n.antiAffinityKeys)) {
		if at, isLabelled := node.domain(key); isLabelled && len(pods[at]) > 0 {
			return at, pods[at]
		}
	}
	return domain{}, nil
}

func (a *analyzer) checkPodAffinity(node *candidate) {
	n := a.affinity
	// That a wanted pod is not here says little, unless all are known or the scheduler agrees.
	canTell := a.objects.HasAllPods || a.attempt.mentions(clauseAffinity)
	for _, t := range n.wants {
		at, isLabelled := node.domain(t.topologyKey)
		lacksPeer := canTell && !n.wanted[at] && !n.mayBeFirst
		if !isLabelled || lacksPeer {
			node.reject(affinityUnmet, "")
		}
	}
	_, avoided := n.firstConflict(node, n.avoided)
	_, avoidedBy := n.firstConflict(node, n.avoidedBy)
	if len(avoided)+len(avoidedBy) > 0 {
		node.reject(antiAffinityUnmet, "")
	}
}

// unitOf names a topology key's domain for people.
func unitOf(key string) string {
	switch key {
	case corev1.LabelHostname:
		return "node"
	case corev1.LabelTopologyZone:
		return "zone"
	}
	return key + " domain"
}

func placeOf(node *candidate, at domain) string {
	if at.key == corev1.LabelHostname {
		return node.Name
	}
	return fmt.Sprintf("The %s of %s", unitOf(at.key), node.Name)
}

func (a *analyzer) explainAffinity(g group) finding.Finding {
	n := a.affinity
	rule := n.wants[0]
	found := scheduler(causeAffinity, "The pod must share a %s with %s, and there is none that does for %s.", unitOf(rule.topologyKey), rule,
		nodeNames(g.nodes))
	for _, t := range n.wants {
		scope := "the namespaces that it selects"
		if len(t.namespaces) > 0 {
			scope = "the namespace " + strings.Join(t.namespaces, " or ")
		}
		found.Evidence = append(found.Evidence,
			facts("Its required pod affinity asks for %s, in %s, with the same %s.", t, scope, t.topologyKey)...)
		if _, isLabelled := g.nodes[0].domain(t.topologyKey); !isLabelled {
			found.Evidence = append(found.Evidence, facts("%s has no label %s.", g.nodes[0].Name, t.topologyKey)...)
		}
	}
	places := show.Each(slices.Collect(maps.Keys(n.wanted)), func(at domain) string { return at.key + "=" + at.value })
	slices.Sort(places)
	if len(places) > 0 {
		found.Summary = fmt.Sprintf("The pod must share a %s with %s, which runs only at %s, away from %s.", unitOf(rule.topologyKey), rule,
			show.Some(places, fewNames), nodeNames(g.nodes))
	} else if a.objects.HasAllPods && !n.mayBeFirst {
		found.Summary = fmt.Sprintf("The pod's required affinity says to share a %s with %s, and no such pod is on one.",
			unitOf(rule.topologyKey), rule)
	}
	found.Fix = slices.Concat([]string{kubectl("get", "pods", "-A", "-o", "wide", "-l", rule.pods.String())},
		a.change("Start that pod where this one can run, or correct the rule, or make it preferred"))
	return found
}

func (a *analyzer) explainAntiAffinity(g group) finding.Finding {
	n := a.affinity
	found := scheduler(causeAntiAffinity, "Required anti-affinity keeps the pod off %s.", nodeNames(g.nodes))
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		if at, pods := n.firstConflict(node, n.avoided); len(pods) > 0 {
			return facts("%s has %s.", placeOf(node, at), podNames(pods))
		}
		at, pods := n.firstConflict(node, n.avoidedBy)
		return facts("%s has %s, whose own rule shuns this pod.", placeOf(node, at), podNames(pods))
	})
	at, avoided := n.firstConflict(g.nodes[0], n.avoided)
	if len(avoided) == 0 {
		_, avoidedBy := n.firstConflict(g.nodes[0], n.avoidedBy)
		found.Summary = fmt.Sprintf("The required anti-affinity of %s keeps this pod off %s.", podNames(avoidedBy), nodeNames(g.nodes))
		found.Fix = []string{
			"# Change that rule or this pod's labels, or add a node:",
			kubectl("get", "pod", "-n", avoidedBy[0].Namespace, avoidedBy[0].Name, "-o", "jsonpath={.spec.affinity.podAntiAffinity}"),
		}
		return found
	}
	found.Summary = fmt.Sprintf("The pod's required anti-affinity keeps it off %s, away from %s.", nodeNames(g.nodes), podNames(avoided))
	found.Fix = a.change("Add a %s, or make the rule preferred, or use topologySpreadConstraints", unitOf(at.key))
	if slices.ContainsFunc(n.avoids, func(t term) bool { return t.topologyKey == at.key && t.matches(a.pod, nil) }) {
		taken := map[domain]bool{}
		for _, node := range g.nodes {
			if at, _ := node.domain(at.key); len(n.avoided[at]) > 0 {
				taken[at] = true
			}
		}
		found.Summary = fmt.Sprintf("Required anti-affinity allows one replica a %s, and there is one already in each %s that could take this pod: that is a ceiling of %s.",
			unitOf(at.key), unitOf(at.key), show.Count(len(taken), "replica"))
		found.Fix = append(found.Fix, "# At the ceiling, a rolling update needs maxSurge: 0 and maxUnavailable: 1.")
	}
	return found
}
