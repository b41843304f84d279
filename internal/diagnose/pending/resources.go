package pending

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func (a *analyzer) checkResources(node *candidate) {
	var lacking []corev1.ResourceName
	for _, name := range a.needs.Names() {
		_, isListed := node.Allocatable[name]
		switch {
		case a.isHandledElsewhere(name), a.comesFromDRA(node, name):
		case name == a.gpu || model.IsGPUResource(name):
			a.checkGPUs(node, name)
		case !isListed && !strings.Contains(string(name), "/") && a.attempt.count(clauseInsufficient, name) == 0:
			// Every kubelet lists these, so the saved node was trimmed.
		case !a.offered[name]:
			node.reject(unknownResource, name)
		case node.Allocatable[name] < a.needs[name]:
			node.reject(tooSmall, name)
		case node.Free(name) < a.needs[name]:
			lacking = append(lacking, name)
		}
	}
	switch {
	case len(lacking) == 0 || node.has(gpusInUse) || node.has(notReady): // the pods that hold the GPUs hold the rest too
	case a.isStranded(node, lacking):
		node.reject(stranded, "")
	default:
		for _, name := range lacking {
			node.reject(short, name)
		}
	}
}

// isHandledElsewhere says that no node lists a resource and the scheduler does not
// mind: an extender shares it out, as HAMi's does, or DRA stands behind it.
func (a *analyzer) isHandledElsewhere(name corev1.ResourceName) bool {
	if a.offered[name] || a.attempt.count(clauseInsufficient, name) > 0 {
		return false
	}
	return a.attempt.mentions(clauseDRA) || a.hasOwnScheduler() && !model.IsGPUResource(name)
}

// isStranded says that the node has the GPUs, and would have the rest if its
// CPU-only pods were gone.
func (a *analyzer) isStranded(node *candidate, lacking []corev1.ResourceName) bool {
	if a.gpu == "" || node.Free(a.gpu) < a.needs[a.gpu] || !a.knowsGPUsAreFree() {
		return false
	}
	cpuOnly := node.CPUOnly()
	return !slices.ContainsFunc(lacking, func(name corev1.ResourceName) bool {
		return node.Allocatable[name]-node.Used[name]+capacity.HeldBy(cpuOnly, name) < a.needs[name]
	})
}

// knowsGPUsAreFree says that no unseen pod holds a GPU that looks free. The
// scheduler would have counted its node as short of them.
func (a *analyzer) knowsGPUsAreFree() bool {
	isWholeMessage := len(a.attempt.clauses) > 0 && !a.attempt.isCut
	return a.objects.HasAllPods || isWholeMessage && a.unexplainedShortage(a.gpu) <= 0
}

// unexplainedShortage counts the nodes that the scheduler found short of a resource,
// beyond those that the pods which could be read already explain.
func (a *analyzer) unexplainedShortage(name corev1.ResourceName) int {
	if unexplained, isKnown := a.unexplained[name]; isKnown {
		return unexplained
	}
	unexplained := a.attempt.count(clauseInsufficient, name)
	for _, node := range a.nodes {
		reachesResourceFilter := node.isSelected && len(node.untolerated) == 0
		if reachesResourceFilter && node.Free(name) < a.needs[name] && !a.comesFromDRA(node, name) {
			unexplained--
		}
	}
	a.unexplained[name] = unexplained
	return unexplained
}

func shortageCause(name corev1.ResourceName) string {
	causes := map[corev1.ResourceName]string{
		corev1.ResourceCPU: causeLittleCPU, corev1.ResourceMemory: causeLittleMemory, corev1.ResourcePods: "too-many-pods",
	}
	return cmp.Or(causes[name], "insufficient-resource")
}

func (a *analyzer) explainTooSmall(g group) finding.Finding {
	name := g.resource
	largest := most(g.nodes, func(node *candidate) int64 { return node.Allocatable[name] })
	found := scheduler(shortageCause(name),
		"The pod asks for %s, and the largest node that it may use, %s, offers %s in all, so waiting will not help.",
		amount(name, a.needs[name]), largest.Name, capacity.Format(name, largest.Allocatable[name]))
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		return facts("%s offers %s.", node.Name, amount(name, node.Allocatable[name]))
	})
	found.Fix = a.change("Ask for less %s, or add a larger node", name)
	return found
}

func (a *analyzer) explainShortage(g group) finding.Finding {
	name := g.resource
	roomiest := most(g.nodes, func(node *candidate) int64 { return node.Free(name) })
	left := capacity.Format(name, roomiest.Free(name))
	if !a.objects.HasAllPods {
		left = "at most " + left
	}
	found := scheduler(shortageCause(name), "The pod asks for %s, and other pods' requests leave %s on %s, the closest to fitting it.",
		amount(name, a.needs[name]), left, roomiest.Name)
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		return facts("%s: %s of %s requested, by %s.", node.Name, capacity.Format(name, node.Used[name]),
			amount(name, node.Allocatable[name]), holdings(node.Holders(name), name))
	})
	found.Fix = slices.Concat([]string{
		"# Requests count, whatever the pods really use. See who asks for what:", kubectl("describe", "node", roomiest.Name),
	},
		a.change("Lower their requests or this pod's, or add a node"))
	if name == corev1.ResourcePods {
		found.Summary = fmt.Sprintf("There is no slot for another pod on %s: the kubelet allows %d.", nodeNames(g.nodes),
			roomiest.Allocatable[name])
		found.Fix = []string{"# Move pods away, or raise the kubelet's maxPods:", podsOn(roomiest)}
	}
	return found
}

func (a *analyzer) explainStranded(g group) finding.Finding {
	var free int64
	for _, node := range g.nodes {
		free += node.Free(a.gpu)
	}
	best := g.nodes[0]
	name, holders := a.cpuOnlyHolders(best)
	found := scheduler("gpus-stranded", "GPUs are stranded: %s free on %s, but pods that ask for no GPU took the %s that this pod needs: %s.",
		isOrAre(free), nodeNames(g.nodes), noun(name), podNames(holders))
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		name, holders := a.cpuOnlyHolders(node)
		return facts("%s has %s free, and %s left where the pod needs %s. CPU-only pods there: %s.", node.Name, amount(a.gpu, node.Free(a.gpu)),
			amount(name, node.Free(name)), capacity.Format(name, a.needs[name]), holdings(holders, name))
	})
	found.Fix = []string{
		"# Keep CPU-only pods off the GPU nodes, or they will come back. This says how they got there:", kubectl("gpuwitness", "audit"),
	}
	if len(best.Spec.Taints) == 0 {
		found.Fix = append(found.Fix, "# Once the GPU pods, this one too, and the node's DaemonSets tolerate it:",
			kubectl("taint", "node", best.Name, string(capacity.GPU)+"=present:NoSchedule"))
	}
	found.Fix = append(found.Fix, "# Then move these, if they can be interrupted. A pod with no controller does not come back.")
	for _, pod := range firstFew(a.enoughOf(holders, best)) {
		found.Fix = append(found.Fix, kubectl("delete", "pod", "-n", pod.Namespace, pod.Name))
	}
	return found
}

// cpuOnlyHolders returns the first resource that a stranded node lacks, and the CPU-only
// pods that hold any that it lacks, sorted by how much of the first they hold.
func (a *analyzer) cpuOnlyHolders(node *candidate) (corev1.ResourceName, []capacity.Pod) {
	lacking := where(a.needs.Names(), func(name corev1.ResourceName) bool {
		return node.Allocatable[name] >= a.needs[name] && node.Free(name) < a.needs[name]
	})
	holders := where(node.CPUOnly(), func(pod capacity.Pod) bool {
		return slices.ContainsFunc(lacking, func(name corev1.ResourceName) bool { return pod.Requests[name] > 0 })
	})
	slices.SortStableFunc(holders, func(a, b capacity.Pod) int { return cmp.Compare(b.Requests[lacking[0]], a.Requests[lacking[0]]) })
	return lacking[0], holders
}

// enoughOf returns as few of the pods, from the first, as must go for this one to fit.
func (a *analyzer) enoughOf(pods []capacity.Pod, node *candidate) []capacity.Pod {
	for n := range pods {
		if !slices.ContainsFunc(a.needs.Names(), func(name corev1.ResourceName) bool {
			freeWithoutThem := node.Allocatable[name] - node.Used[name] + capacity.HeldBy(pods[:n], name)
			return node.Allocatable[name] >= a.needs[name] && freeWithoutThem < a.needs[name]
		}) {
			return pods[:n]
		}
	}
	return pods
}
