package pending

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A candidate is a node, with all that keeps the pod off it.
type candidate struct {
	*capacity.Node
	isSelected bool
	// untolerated has the node's taints that the pod does not tolerate.
	untolerated []corev1.Taint
	failures    []filterFailure
	// withholdsGoodGPUs says that the node offers no GPU, though only some have failed.
	withholdsGoodGPUs bool
}

func (c *candidate) reject(k failureKind, resource corev1.ResourceName) {
	if next := (filterFailure{k, resource}); !slices.Contains(c.failures, next) {
		c.failures = append(c.failures, next)
	}
}

func (c *candidate) has(k failureKind) bool {
	return slices.ContainsFunc(c.failures, func(o filterFailure) bool { return o.kind == k })
}

// runFilters runs every filter on every node of the pool.
func (a *analyzer) runFilters() {
	a.indexNodes()
	a.gpu = a.wantedGPU()
	a.pool = a.choosePool()
	a.nodeEvents = a.objects.NodeEvents()
	a.affinity, a.spreads, a.volumes = a.indexPodAffinity(), a.countSpreads(), a.boundVolumes()
	for _, node := range a.pool {
		if !node.isSelected {
			node.reject(notSelected, "")
		}
		a.checkTaints(node)
		a.checkResources(node)
		a.checkPorts(node)
		a.checkVolumes(node)
		a.checkSpread(node)
		a.checkPodAffinity(node)
	}
	a.rejectNodesOfUnknownSize()
}

func (a *analyzer) indexNodes() {
	selector := nodeaffinity.GetRequiredNodeAffinity(a.pod)
	nominated := a.nominatedPods()
	a.offered = map[corev1.ResourceName]bool{}
	for _, node := range capacity.Index(a.objects.Nodes, a.objects.Pods) {
		for _, pod := range nominated[node.Name] {
			node.Add(pod)
		}
		for _, amounts := range []capacity.Amounts{node.Capacity, node.Allocatable} {
			for name := range amounts {
				a.offered[name] = true
			}
		}
		isSelected, _ := selector.Match(node.Node) // a term that does not parse matches nothing
		a.nodes = append(a.nodes, &candidate{
			Node: node, isSelected: isSelected,
			untolerated: capacity.Untolerated(a.pod.Spec.Tolerations, taintsOf(node.Node)),
		})
	}
}

// nominatedPods lists, by node, the waiting pods for which the scheduler keeps room
// that this pod may not take.
func (a *analyzer) nominatedPods() map[string][]*corev1.Pod {
	nominated := map[string][]*corev1.Pod{}
	for i := range a.objects.Pods {
		other := &a.objects.Pods[i]
		isSelf := other.Name == a.pod.Name && other.Namespace == a.pod.Namespace
		isWaiting := other.Spec.NodeName == "" && !capacity.IsFinished(other)
		goesFirst := !isSelf && schedulinghelpers.PodPriority(other) >= schedulinghelpers.PodPriority(a.pod)
		if node := other.Status.NominatedNodeName; node != "" && isWaiting && goesFirst {
			nominated[node] = append(nominated[node], other)
		}
	}
	return nominated
}

var looksLikeGPU = regexp.MustCompile(`(?i)gpu|nvidia`)

// wantedGPU returns the pod's GPU resource. A name that no node offers counts if it looks like a GPU's.
func (a *analyzer) wantedGPU() corev1.ResourceName {
	if names := a.needs.GPUNames(); len(names) > 0 {
		return names[0]
	}
	for _, name := range a.needs.Names() {
		if !a.offered[name] && looksLikeGPU.MatchString(string(name)) && len(a.nodes) > 0 {
			return name
		}
	}
	for _, clause := range a.attempt.clauses { // a saved pod may have lost its spec
		if name := corev1.ResourceName(clause.Resource); model.IsGPUResource(name) {
			a.needs[name] = 1
			return name
		}
	}
	return ""
}

func (a *analyzer) choosePool() []*candidate {
	gpuNodes := where(a.nodes, a.hasGPUs)
	isSelected := func(node *candidate) bool { return node.isSelected }
	// A claim may be for another device, on nodes of another sort.
	wantsGPUNode := a.gpu != "" || len(a.pod.Spec.ResourceClaims) > 0 && slices.ContainsFunc(gpuNodes, isSelected)
	if wantsGPUNode && len(gpuNodes) > 0 {
		return gpuNodes
	}
	return a.nodes
}

// hasGPUs accepts weaker signs than capacity.IsGPUNode does, since a node whose
// plugin never ran has no others.
func (a *analyzer) hasGPUs(node *candidate) bool {
	if capacity.IsGPUNode(node.Node.Node) || node.Is(api.NodePluginProblem) ||
		slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return model.IsGPUResource(taint.Key) }) {
		return true
	}
	for key, value := range a.pod.Spec.NodeSelector {
		isGPULabel := !strings.HasPrefix(key, "gpuwitness.") && looksLikeGPU.MatchString(key+value) && value != "false"
		if node.isSelected && isGPULabel {
			return true
		}
	}
	return false
}

func where[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(item T) bool { return !keep(item) })
}

func byFewestFailures(a, b *candidate) int { return cmp.Compare(len(a.failures), len(b.failures)) }
