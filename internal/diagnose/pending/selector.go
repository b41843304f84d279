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

// A demand is one thing that a selector requires of a node.
type demand struct {
	corev1.NodeSelectorRequirement
	selector *nodeaffinity.LazyErrorNodeSelector
}

// demandsOf returns a selector's terms. A node must meet all the demands of one.
func demandsOf(selector *corev1.NodeSelector) [][]demand {
	if selector == nil {
		return nil
	}
	single := func(term corev1.NodeSelectorTerm) *nodeaffinity.LazyErrorNodeSelector {
		return nodeaffinity.NewLazyErrorNodeSelector(&corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{term}})
	}
	terms := make([][]demand, len(selector.NodeSelectorTerms))
	for i, term := range selector.NodeSelectorTerms {
		for j, requirement := range term.MatchExpressions {
			terms[i] = append(terms[i], demand{requirement, single(corev1.NodeSelectorTerm{MatchExpressions: term.MatchExpressions[j : j+1]})})
		}
		for j, requirement := range term.MatchFields {
			terms[i] = append(terms[i], demand{requirement, single(corev1.NodeSelectorTerm{MatchFields: term.MatchFields[j : j+1]})})
		}
	}
	return terms
}

// demands joins the pod's nodeSelector to each term of its required node affinity.
func (q *inquiry) demands() [][]demand {
	var labels []corev1.NodeSelectorRequirement
	for _, key := range slices.Sorted(maps.Keys(q.pod.Spec.NodeSelector)) {
		labels = append(labels, corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{q.pod.Spec.NodeSelector[key]}})
	}
	terms := []corev1.NodeSelectorTerm{{}}
	if affinity := q.pod.Spec.Affinity; affinity != nil && affinity.NodeAffinity != nil && affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution != nil {
		terms = slices.Clone(affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms)
	}
	for i := range terms {
		terms[i].MatchExpressions = slices.Concat(labels, terms[i].MatchExpressions)
	}
	return demandsOf(&corev1.NodeSelector{NodeSelectorTerms: terms})
}

func (d demand) isMetBy(node *candidate) bool {
	isMet, _ := d.selector.Match(node.Node.Node)
	return isMet
}

func (d demand) String() string {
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

// valueOn returns what the node has under the demand's key.
func (d demand) valueOn(node *candidate) (string, bool) {
	if d.Key == metav1.ObjectNameField {
		return node.Name, true
	}
	value, has := node.Labels[d.Key]
	return value, has
}

// unmet returns what the node fails of the term that it comes closest to.
func unmet(terms [][]demand, node *candidate) []demand {
	var fewest []demand
	for _, term := range terms {
		if failed := where(term, func(d demand) bool { return !d.isMetBy(node) }); len(failed) > 0 && (fewest == nil || len(failed) < len(fewest)) {
			fewest = failed
		}
	}
	return fewest
}

func describeTerms(terms [][]demand) string {
	var alternatives []string
	for _, term := range terms {
		var parts []string
		for _, d := range term {
			parts = append(parts, d.String())
		}
		alternatives = append(alternatives, strings.Join(parts, " and "))
	}
	return strings.Join(alternatives, ", or ")
}

// blame returns the demand to name, and the nodes that fail no more than it takes.
// Of two that keep the pod from as many nodes, it is the one that fewer nodes meet.
func (q *inquiry) blame(terms [][]demand, nodes []*candidate) (demand, []*candidate) {
	fewest := len(unmet(terms, most(nodes, func(node *candidate) int64 { return -int64(len(unmet(terms, node))) })))
	closest := where(nodes, func(node *candidate) bool { return len(unmet(terms, node)) == fewest })
	suspects := map[string]demand{}
	for _, node := range closest {
		for _, d := range unmet(terms, node) {
			suspects[d.String()] = d
		}
	}
	if len(suspects) == 0 {
		return demand{}, nil
	}
	blamed := suspects[most(slices.Sorted(maps.Keys(suspects)), func(name string) int64 { return -int64(len(where(q.pool, suspects[name].isMetBy))) })]
	return blamed, where(closest, func(node *candidate) bool { return !blamed.isMetBy(node) })
}

func (q *inquiry) explainSelector(g group) finding.Finding {
	terms := q.demands()
	blamed, nodes := q.blame(terms, g.nodes)
	if len(nodes) == 0 {
		found := scheduler(causeSelector, "The pod's required node affinity has only empty terms, which match no node.")
		found.Fix = q.change("Fill in or remove nodeSelectorTerms")
		return found
	}
	values := map[string]bool{}
	for _, node := range nodes {
		if value, has := blamed.valueOn(node); has {
			values[value] = true
		}
	}
	have := show.Some(slices.Sorted(maps.Keys(values)), fewFacts)
	found := scheduler(causeSelector, "The pod selects nodes with %s, but on %s that is %s.", blamed, nodeNames(nodes), have)
	found.Fix = q.change("Correct the selector, or add a node that matches it")
	switch isProduct := slices.Contains(productLabels, blamed.Key); {
	case len(values) == 0:
		found.Summary = fmt.Sprintf("The pod selects nodes with %s, and there is no such label on %s.", blamed, nodeNames(nodes))
		found.Fix = append(found.Fix, labelFix(blamed, nodes[0])...)
	case isProduct:
		found = scheduler(causeProduct, "The pod asks for the GPU model %s, but on %s the model is %s.", blamed, nodeNames(nodes), have)
		found.Fix = q.change("The name must match to the letter, and sharing or MIG adds a suffix to it. Use a name that the nodes have")
	}
	found.Evidence = facts("The pod requires %s.", describeTerms(terms))
	if matching := where(q.nodes, func(node *candidate) bool { return node.isSelected && !q.hasGPUs(node) }); len(matching) > 0 && q.gpu != "" {
		found.Evidence = append(found.Evidence, facts("That matches %s, where no GPU is offered. If there should be one, the device plugin has not registered.", nodeNames(matching))...)
	}
	found.Fix = append([]string{kubectl("get", "nodes", "-L", blamed.Key)}, found.Fix...)
	return found
}

func labelFix(d demand, node *candidate) []string {
	switch {
	case strings.HasPrefix(d.Key, "nvidia.com/"):
		return []string{"# GPU Feature Discovery writes the nvidia.com/ labels: check that it runs there.", podsOn(node)}
	case d.Operator == corev1.NodeSelectorOpIn && len(d.Values) > 0:
		return []string{"# Or, if the label is what is missing:", kubectl("label", "node", node.Name, d.Key+"="+d.Values[0])}
	}
	return nil
}
