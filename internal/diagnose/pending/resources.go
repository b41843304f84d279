package pending

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func (q *inquiry) checkResources(node *candidate) {
	var lacking []corev1.ResourceName
	for _, name := range q.needs.Names() {
		_, isListed := node.Allocatable[name]
		switch {
		case q.isHandledElsewhere(name), q.comesFromDRA(node, name):
		case name == q.gpu || model.IsGPUResource(name):
			q.checkGPUs(node, name)
		case !isListed && !strings.Contains(string(name), "/") && q.said.count(clauseInsufficient, name) == 0:
			// Every kubelet lists these, so the saved node was trimmed.
		case !q.offered[name]:
			node.block(unknownResource, name)
		case node.Allocatable[name] < q.needs[name]:
			node.block(tooSmall, name)
		case node.Free(name) < q.needs[name]:
			lacking = append(lacking, name)
		}
	}
	switch {
	case len(lacking) == 0 || node.has(busy) || node.has(notReady): // the pods that hold the GPUs hold the rest too
	case q.isStranded(node, lacking):
		node.block(stranded, "")
	default:
		for _, name := range lacking {
			node.block(short, name)
		}
	}
}

// isHandledElsewhere says that no node lists a resource and the scheduler does not
// mind: an extender shares it out, as HAMi's does, or DRA stands behind it.
func (q *inquiry) isHandledElsewhere(name corev1.ResourceName) bool {
	if q.offered[name] || q.said.count(clauseInsufficient, name) > 0 {
		return false
	}
	return q.said.mentions(clauseDRA) || q.hasOwnScheduler() && !model.IsGPUResource(name)
}

// isStranded says that the node has the GPUs, and would have the rest if its
// CPU-only pods were gone.
func (q *inquiry) isStranded(node *candidate, lacking []corev1.ResourceName) bool {
	if q.gpu == "" || node.Free(q.gpu) < q.needs[q.gpu] || !q.knowsGPUsAreFree() {
		return false
	}
	cpuOnly := node.CPUOnly()
	return !slices.ContainsFunc(lacking, func(name corev1.ResourceName) bool {
		return node.Allocatable[name]-node.Used[name]+heldBy(cpuOnly, name) < q.needs[name]
	})
}

// knowsGPUsAreFree says that no unseen pod holds a GPU that looks free. The
// scheduler would have counted its node as short of them.
func (q *inquiry) knowsGPUsAreFree() bool {
	return q.objects.HasAllPods || len(q.said.statements) > 0 && !q.said.isCut && q.unexplainedShortage(q.gpu) <= 0
}

// unexplainedShortage counts the nodes that the scheduler found short of a resource,
// beyond those that are short of it for all to see.
func (q *inquiry) unexplainedShortage(name corev1.ResourceName) int {
	if unexplained, isKnown := q.unexplained[name]; isKnown {
		return unexplained
	}
	unexplained := q.said.count(clauseInsufficient, name)
	for _, node := range q.nodes {
		if node.isSelected && len(node.untolerated) == 0 && node.Free(name) < q.needs[name] && !q.comesFromDRA(node, name) {
			unexplained--
		}
	}
	q.unexplained[name] = unexplained
	return unexplained
}

func heldBy(pods []capacity.Pod, name corev1.ResourceName) (sum int64) {
	for _, pod := range pods {
		sum += pod.Requests[name]
	}
	return sum
}

func shortageCause(name corev1.ResourceName) string {
	causes := map[corev1.ResourceName]string{corev1.ResourceCPU: causeLittleCPU, corev1.ResourceMemory: causeLittleMemory, corev1.ResourcePods: causeTooManyPods}
	return cmp.Or(causes[name], causeLittleOther)
}

func (q *inquiry) explainTooSmall(g group) finding.Finding {
	name := g.resource
	largest := most(g.nodes, func(node *candidate) int64 { return node.Allocatable[name] })
	found := scheduler(shortageCause(name), "The pod asks for %s, and the largest node that it may use, %s, offers %s in all, so waiting will not help.",
		amount(name, q.needs[name]), largest.Name, capacity.Format(name, largest.Allocatable[name]))
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		return facts("%s offers %s.", node.Name, amount(name, node.Allocatable[name]))
	})
	found.Fix = q.change("Ask for less %s, or add a larger node", name)
	return found
}

func (q *inquiry) explainShortage(g group) finding.Finding {
	name := g.resource
	roomiest := most(g.nodes, func(node *candidate) int64 { return node.Free(name) })
	left := capacity.Format(name, roomiest.Free(name))
	if !q.objects.HasAllPods {
		left = "at most " + left
	}
	found := scheduler(shortageCause(name), "The pod asks for %s, and other pods' requests leave %s on %s, the closest to fitting it.",
		amount(name, q.needs[name]), left, roomiest.Name)
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		return facts("%s: %s of %s requested, by %s.", node.Name, capacity.Format(name, node.Used[name]),
			amount(name, node.Allocatable[name]), holdings(node.Holders(name), name))
	})
	found.Fix = slices.Concat([]string{"# Requests count, whatever the pods really use. See who asks for what:", kubectl("describe", "node", roomiest.Name)},
		q.change("Lower their requests or this pod's, or add a node"))
	if name == corev1.ResourcePods {
		found.Summary = "There is no slot for another pod on " + nodeNames(g.nodes) + ": the kubelet allows " + strconv.FormatInt(roomiest.Allocatable[name], 10) + "."
		found.Fix = []string{"# Move pods away, or raise the kubelet's maxPods:", podsOn(roomiest)}
	}
	return found
}

func (q *inquiry) explainStranded(g group) finding.Finding {
	var free int64
	for _, node := range g.nodes {
		free += node.Free(q.gpu)
	}
	best := g.nodes[0]
	name, takers := q.takers(best)
	found := scheduler(causeStranded, "GPUs are stranded: %s free on %s, but pods that ask for no GPU took the %s that this pod needs: %s.",
		isOrAre(free), nodeNames(g.nodes), noun(name), podNames(takers))
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		name, takers := q.takers(node)
		return facts("%s has %s free, and %s left where the pod needs %s. CPU-only pods there: %s.", node.Name, amount(q.gpu, node.Free(q.gpu)),
			amount(name, node.Free(name)), capacity.Format(name, q.needs[name]), holdings(takers, name))
	})
	found.Fix = []string{"# Keep CPU-only pods off the GPU nodes, or they will come back. This says how they got there:", kubectl("gpuwitness", "audit")}
	if len(best.Spec.Taints) == 0 {
		found.Fix = append(found.Fix, "# Once the GPU pods, this one too, and the node's DaemonSets tolerate it:",
			kubectl("taint", "node", best.Name, string(capacity.GPU)+"=present:NoSchedule"))
	}
	found.Fix = append(found.Fix, "# Then move these, if they can be interrupted. A pod with no controller does not come back.")
	for _, pod := range firstFew(q.enoughOf(takers, best)) {
		found.Fix = append(found.Fix, kubectl("delete", "pod", "-n", pod.Namespace, pod.Name))
	}
	return found
}

// takers returns the first resource that a stranded node lacks, and the CPU-only
// pods that hold any that it lacks, those with most of the first first.
func (q *inquiry) takers(node *candidate) (corev1.ResourceName, []capacity.Pod) {
	lacking := where(q.needs.Names(), func(name corev1.ResourceName) bool {
		return node.Allocatable[name] >= q.needs[name] && node.Free(name) < q.needs[name]
	})
	takers := where(node.CPUOnly(), func(pod capacity.Pod) bool {
		return slices.ContainsFunc(lacking, func(name corev1.ResourceName) bool { return pod.Requests[name] > 0 })
	})
	slices.SortStableFunc(takers, func(a, b capacity.Pod) int { return cmp.Compare(b.Requests[lacking[0]], a.Requests[lacking[0]]) })
	return lacking[0], takers
}

// enoughOf returns as few of the pods, from the first, as must go for this one to fit.
func (q *inquiry) enoughOf(pods []capacity.Pod, node *candidate) []capacity.Pod {
	for n := range pods {
		if !slices.ContainsFunc(q.needs.Names(), func(name corev1.ResourceName) bool {
			return node.Allocatable[name] >= q.needs[name] && node.Allocatable[name]-node.Used[name]+heldBy(pods[:n], name) < q.needs[name]
		}) {
			return pods[:n]
		}
	}
	return pods
}
