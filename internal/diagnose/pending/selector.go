package pending

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// productLabels name a node's model of GPU.
var productLabels = []string{
	"nvidia.com/gpu.product", "cloud.google.com/gke-accelerator", "karpenter.k8s.aws/instance-gpu-name",
	"eks.amazonaws.com/instance-gpu-name", "k8s.amazonaws.com/accelerator",
}

// A labelRule is one thing that a selector requires of a node.
type labelRule struct {
	corev1.NodeSelectorRequirement
	selector *nodeaffinity.LazyErrorNodeSelector
}

// labelRulesOf returns a selector's terms. A node must meet all the requirements of one.
func labelRulesOf(selector *corev1.NodeSelector) [][]labelRule {
	if selector == nil {
		return nil
	}
	single := func(term corev1.NodeSelectorTerm) *nodeaffinity.LazyErrorNodeSelector {
		return nodeaffinity.NewLazyErrorNodeSelector(&corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{term}})
	}
	terms := make([][]labelRule, len(selector.NodeSelectorTerms))
	for i, term := range selector.NodeSelectorTerms {
		for j, requirement := range term.MatchExpressions {
			terms[i] = append(terms[i],
				labelRule{requirement, single(corev1.NodeSelectorTerm{MatchExpressions: term.MatchExpressions[j : j+1]})})
		}
		for j, requirement := range term.MatchFields {
			terms[i] = append(terms[i], labelRule{requirement, single(corev1.NodeSelectorTerm{MatchFields: term.MatchFields[j : j+1]})})
		}
	}
	return terms
}

// labelRules joins the pod's nodeSelector to each term of its required node affinity.
func (a *analyzer) labelRules() [][]labelRule {
	var labels []corev1.NodeSelectorRequirement
	for _, key := range slices.Sorted(maps.Keys(a.pod.Spec.NodeSelector)) {
		labels = append(labels,
			corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{a.pod.Spec.NodeSelector[key]}})
	}
	terms := []corev1.NodeSelectorTerm{{}}
	if affinity := a.pod.Spec.Affinity; affinity != nil && affinity.NodeAffinity != nil {
		if required := affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution; required != nil {
			terms = slices.Clone(required.NodeSelectorTerms)
		}
	}
	for i := range terms {
		terms[i].MatchExpressions = slices.Concat(labels, terms[i].MatchExpressions)
	}
	return labelRulesOf(&corev1.NodeSelector{NodeSelectorTerms: terms})
}

func (d labelRule) isMetBy(node *candidate) bool {
	isMet, _ := d.selector.Match(node.Node.Node)
	return isMet
}

func (d labelRule) String() string {
	switch {
	case d.Operator == corev1.NodeSelectorOpExists:
		return "the label " + d.Key
	case d.Operator == corev1.NodeSelectorOpDoesNotExist:
		return "no label " + d.Key
	case d.Operator == corev1.NodeSelectorOpIn && len(d.Values) == 1:
		return d.Key + "=" + d.Values[0]
	}
	return fmt.Sprintf("%s %s (%s)", d.Key, strings.ToLower(string(d.Operator)), strings.Join(d.Values, ", "))
}

// valueOn returns what the node has under the requirement's key.
func (d labelRule) valueOn(node *candidate) (string, bool) {
	if d.Key == metav1.ObjectNameField {
		return node.Name, true
	}
	value, has := node.Labels[d.Key]
	return value, has
}

// unmet returns what the node fails of the term that it comes closest to.
func unmet(terms [][]labelRule, node *candidate) []labelRule {
	var fewest []labelRule
	for _, term := range terms {
		if failed := where(term, func(d labelRule) bool { return !d.isMetBy(node) }); len(failed) > 0 && (fewest == nil || len(failed) < len(fewest)) {
			fewest = failed
		}
	}
	return fewest
}

func describeTerms(terms [][]labelRule) string {
	describe := func(term []labelRule) string { return strings.Join(show.Each(term, labelRule.String), " and ") }
	return strings.Join(show.Each(terms, describe), ", or ")
}

// mainMismatch returns the unmet requirement to name, and the nodes that come closest to matching.
// Of two that keep the pod from as many nodes, it is the one that fewer nodes meet.
func (a *analyzer) mainMismatch(terms [][]labelRule, nodes []*candidate) (labelRule, []*candidate) {
	fewest := len(unmet(terms, most(nodes, func(node *candidate) int64 { return -int64(len(unmet(terms, node))) })))
	closest := where(nodes, func(node *candidate) bool { return len(unmet(terms, node)) == fewest })
	suspects := map[string]labelRule{}
	for _, node := range closest {
		for _, d := range unmet(terms, node) {
			suspects[d.String()] = d
		}
	}
	if len(suspects) == 0 {
		return labelRule{}, nil
	}
	rarity := func(name string) int64 { return -int64(len(where(a.pool, suspects[name].isMetBy))) }
	mismatch := suspects[most(slices.Sorted(maps.Keys(suspects)), rarity)]
	return mismatch, where(closest, func(node *candidate) bool { return !mismatch.isMetBy(node) })
}

func (a *analyzer) explainSelector(g group) finding.Finding {
	terms := a.labelRules()
	mismatch, nodes := a.mainMismatch(terms, g.nodes)
	if len(nodes) == 0 {
		found := scheduler(causeSelector, "The pod's required node affinity has only empty terms, which match no node.")
		found.Fix = a.change("Fill in or remove nodeSelectorTerms")
		return found
	}
	values := map[string]bool{}
	for _, node := range nodes {
		if value, has := mismatch.valueOn(node); has {
			values[value] = true
		}
	}
	have := show.Some(slices.Sorted(maps.Keys(values)), fewFacts)
	found := scheduler(causeSelector, "The pod selects nodes with %s, but on %s that is %s.", mismatch, nodeNames(nodes), have)
	found.Fix = a.change("Correct the selector, or add a node that matches it")
	switch isProduct := slices.Contains(productLabels, mismatch.Key); {
	case len(values) == 0:
		found.Summary = fmt.Sprintf("The pod selects nodes with %s, and there is no such label on %s.", mismatch, nodeNames(nodes))
		found.Fix = append(found.Fix, labelFix(mismatch, nodes[0])...)
	case isProduct:
		found = scheduler(causeProduct, "The pod asks for the GPU model %s, but on %s the model is %s.", mismatch, nodeNames(nodes), have)
		found.Fix = a.change("The name must match to the letter, and sharing or MIG adds a suffix to it. Use a name that the nodes have")
	}
	found.Evidence = facts("The pod requires %s.", describeTerms(terms))
	if matching := where(a.nodes, func(node *candidate) bool { return node.isSelected && !a.hasGPUs(node) }); len(matching) > 0 && a.gpu != "" {
		found.Evidence = append(found.Evidence,
			facts("That matches %s, where no GPU is offered. If there should be one, the device plugin has not registered.",
				nodeNames(matching))...)
	}
	found.Fix = append([]string{kubectl("get", "nodes", "-L", mismatch.Key)}, found.Fix...)
	return found
}

func labelFix(d labelRule, node *candidate) []string {
	switch {
	case strings.HasPrefix(d.Key, "nvidia.com/"):
		return []string{"# GPU Feature Discovery writes the nvidia.com/ labels: check that it runs there.", podsOn(node)}
	case d.Operator == corev1.NodeSelectorOpIn && len(d.Values) > 0:
		return []string{"# Or, if the label is what is missing:", kubectl("label", "node", node.Name, d.Key+"="+d.Values[0])}
	}
	return nil
}
