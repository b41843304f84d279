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
	obstacles   []obstacle
	// withholdsGoodGPUs says that the node offers no GPU, though only some have failed.
	withholdsGoodGPUs bool
}

func (c *candidate) block(k kind, resource corev1.ResourceName) {
	if next := (obstacle{k, resource}); !slices.Contains(c.obstacles, next) {
		c.obstacles = append(c.obstacles, next)
	}
}

func (c *candidate) has(k kind) bool {
	return slices.ContainsFunc(c.obstacles, func(o obstacle) bool { return o.kind == k })
}

// survey runs every filter on every node of the pool.
func (q *inquiry) survey() {
	q.indexNodes()
	q.gpu = q.wantedGPU()
	q.pool = q.choosePool()
	q.nodeEvents = nodeEventsIn(q.objects)
	q.neighbours, q.spreads, q.volumes = q.findNeighbours(), q.countSpreads(), q.boundVolumes()
	for _, node := range q.pool {
		if !node.isSelected {
			node.block(notSelected, "")
		}
		q.checkTaints(node)
		q.checkResources(node)
		q.checkPorts(node)
		q.checkVolumes(node)
		q.checkSpread(node)
		q.checkNeighbours(node)
	}
	q.doubtSilentNodes()
}

func (q *inquiry) indexNodes() {
	selector := nodeaffinity.GetRequiredNodeAffinity(q.pod)
	promised := q.promisedPods()
	q.offered = map[corev1.ResourceName]bool{}
	for _, node := range capacity.Index(q.objects.Nodes, q.objects.Pods) {
		for _, pod := range promised[node.Name] {
			node.Add(pod)
		}
		for _, amounts := range []capacity.Amounts{node.Capacity, node.Allocatable} {
			for name := range amounts {
				q.offered[name] = true
			}
		}
		isSelected, _ := selector.Match(node.Node) // a term that does not parse matches nothing
		q.nodes = append(q.nodes, &candidate{
			Node: node, isSelected: isSelected,
			untolerated: capacity.Untolerated(q.pod.Spec.Tolerations, taintsOf(node.Node)),
		})
	}
}

// promisedPods lists, by node, the waiting pods for which the scheduler keeps room
// that this pod may not take.
func (q *inquiry) promisedPods() map[string][]*corev1.Pod {
	promised := map[string][]*corev1.Pod{}
	for i := range q.objects.Pods {
		other := &q.objects.Pods[i]
		isSelf := other.Name == q.pod.Name && other.Namespace == q.pod.Namespace
		if node := other.Status.NominatedNodeName; node != "" && other.Spec.NodeName == "" && !isSelf && !capacity.IsFinished(other) &&
			schedulinghelpers.PodPriority(other) >= schedulinghelpers.PodPriority(q.pod) {
			promised[node] = append(promised[node], other)
		}
	}
	return promised
}

var soundsLikeGPU = regexp.MustCompile(`(?i)gpu|nvidia`)

// wantedGPU also takes a name that no node offers for a GPU's, if it sounds like one.
func (q *inquiry) wantedGPU() corev1.ResourceName {
	if names := q.needs.GPUNames(); len(names) > 0 {
		return names[0]
	}
	for _, name := range q.needs.Names() {
		if !q.offered[name] && soundsLikeGPU.MatchString(string(name)) && len(q.nodes) > 0 {
			return name
		}
	}
	for _, statement := range q.said.statements { // a saved pod may have lost its spec
		if name := corev1.ResourceName(statement.Resource); model.IsGPUResource(name) {
			q.needs[name] = 1
			return name
		}
	}
	return ""
}

func (q *inquiry) choosePool() []*candidate {
	gpuNodes := where(q.nodes, q.hasGPUs)
	isSelected := func(node *candidate) bool { return node.isSelected }
	// A claim may be for another device, on nodes of another sort.
	wantsGPUNode := q.gpu != "" || len(q.pod.Spec.ResourceClaims) > 0 && slices.ContainsFunc(gpuNodes, isSelected)
	if wantsGPUNode && len(gpuNodes) > 0 {
		return gpuNodes
	}
	return q.nodes
}

// hasGPUs takes fainter signs than capacity.IsGPUNode does, since a node whose
// plugin never ran has no others.
func (q *inquiry) hasGPUs(node *candidate) bool {
	if capacity.IsGPUNode(node.Node.Node) || isTrue(node.condition(api.NodePluginProblem)) ||
		slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return model.IsGPUResource(taint.Key) }) {
		return true
	}
	for key, value := range q.pod.Spec.NodeSelector {
		isGPULabel := !strings.HasPrefix(key, "gpuwitness.") && soundsLikeGPU.MatchString(key+value) && value != "false"
		if node.isSelected && isGPULabel {
			return true
		}
	}
	return false
}

// condition returns the node's condition of that type, or the zero one.
func (c *candidate) condition(name corev1.NodeConditionType) corev1.NodeCondition {
	for _, condition := range c.Status.Conditions {
		if condition.Type == name {
			return condition
		}
	}
	return corev1.NodeCondition{}
}

func isTrue(condition corev1.NodeCondition) bool { return condition.Status == corev1.ConditionTrue }

func where[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(item T) bool { return !keep(item) })
}

func byFewestObstacles(a, b *candidate) int { return cmp.Compare(len(a.obstacles), len(b.obstacles)) }
