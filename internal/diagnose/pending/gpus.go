package pending

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// checkGPUs tells apart all that the scheduler calls "Insufficient nvidia.com/gpu".
func (a *analyzer) checkGPUs(node *candidate, name corev1.ResourceName) {
	need, size := a.needs[name], node.size(name)
	switch {
	case node.Free(name) >= need:
		return
	case !a.hasGPUs(node):
		node.reject(noGPUs, "")
		return
	case a.offersAnotherName(node, name):
		node.reject(unknownResource, name)
		return
	case size > 0 && size+a.failedGPUs(node) < need:
		node.reject(tooFewGPUs, name)
	case size >= need && size-node.Used[name] < need && !node.has(notReady):
		node.reject(gpusInUse, name)
	}
	// Lost GPUs are a cause only if the pod would fit with them, or cannot without.
	offered := node.Allocatable[name]
	lossMatters := !node.has(tooFewGPUs) && (offered < need || !node.has(gpusInUse))
	if !node.has(notReady) && (offered == 0 || lossMatters) {
		a.checkPlugin(node, name)
	}
}

// size is how many of a GPU resource the node has, healthy or not. It is 0 if
// nothing tells.
func (c *candidate) size(name corev1.ResourceName) int64 {
	size := max(c.Capacity[name], c.Allocatable[name])
	if size > 0 || name != capacity.GPU {
		return size
	}
	replicas, _ := strconv.ParseInt(c.Labels["nvidia.com/gpu.replicas"], 10, 32)
	return c.LabelledGPUs() * max(replicas, 1)
}

// offersAnotherName says that the node would not offer the resource even with a
// working plugin.
func (a *analyzer) offersAnotherName(node *candidate, name corev1.ResourceName) bool {
	if node.Capacity[name] > 0 || node.Allocatable[name] > 0 {
		return false
	}
	if node.Allocatable.GPUs() > 0 {
		return true
	}
	if _, wasOffered := node.Capacity[name]; wasOffered {
		return false
	}
	for other := range node.Capacity {
		if model.IsGPUResource(other) {
			return true
		}
	}
	// Where no node offers whole GPUs, a MIG name may be right, and the plugin missing.
	isPlausibleMIG := strings.HasPrefix(string(name), "nvidia.com/mig-") && !a.offered[capacity.GPU]
	return name != capacity.GPU && !a.offered[name] && !isPlausibleMIG
}

// rejectNodesOfUnknownSize assumes that a node with an unknown number of GPUs is too small,
// if all the others are. Otherwise one dead plugin would be blamed for a request that
// no node could meet.
func (a *analyzer) rejectNodesOfUnknownSize() {
	selected := where(a.pool, func(node *candidate) bool {
		return node.isSelected && !node.has(unknownResource) && !a.comesFromDRA(node, a.gpu)
	})
	sized := where(selected, func(node *candidate) bool { return node.size(a.gpu) > 0 })
	if len(sized) > 0 && !slices.ContainsFunc(sized, func(node *candidate) bool { return !node.has(tooFewGPUs) }) {
		for _, node := range selected {
			node.reject(tooFewGPUs, a.gpu)
		}
	}
}

func (a *analyzer) explainNoGPUs(g group) finding.Finding {
	if a.hasAutoscaler() {
		found := scheduler(causeNoGPUNodes, "The cluster has no GPU node now, so the pod waits for the autoscaler to add one.")
		found.Fix = []string{"# Check that a node group has GPUs, room to grow, and labels and taints that suit the pod:", a.podEvents()}
		return found
	}
	found := newFinding(model.LayerDevicePlugin, "no-gpus-offered",
		"No node offers %s, or is labelled as having GPUs: the device plugin has never registered, or the cluster has no GPU node.", a.gpu)
	found.Evidence = append(facts("No GPU resource is in the capacity of %s.", nodeNames(g.nodes)), pluginEvidence(g.nodes[0])...)
	found.Fix = slices.Concat([]string{"# If nvidia-smi works on a node, install NVIDIA's device plugin or the GPU Operator."},
		pluginFix(g.nodes[0]))
	return found
}

func (a *analyzer) explainUnknownResource(g group) finding.Finding {
	name, instead := g.resource, capacity.Amounts{}
	for _, node := range g.nodes {
		for other, count := range node.Allocatable {
			if model.IsGPUResource(other) {
				instead[other] += count
			}
		}
	}
	names := show.Each(instead.Names(), func(other corev1.ResourceName) string { return string(other) })
	found := scheduler("wrong-resource-name",
		"The pod asks for %s, which no node offers: the name is wrong, or its device plugin is not running.", name)
	found.Fix = slices.Concat([]string{kubectl("get", "node", g.nodes[0].Name, "-o", "jsonpath={.status.allocatable}")},
		a.change("Ask for a resource that is listed there"))
	if len(names) > 0 && (name == a.gpu || model.IsGPUResource(name)) {
		found.Summary = fmt.Sprintf("The pod asks for %s, but the GPUs on %s are offered as %s.", name, nodeNames(g.nodes),
			show.Some(names, fewFacts))
		found.Fix = a.change("Ask for %s in place of %s", strings.Join(firstFew(names), " or "), name)
		found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
			describe := func(other corev1.ResourceName) string { return amount(other, node.Allocatable[other]) }
			offers := show.Each(node.Allocatable.GPUNames(), describe)
			return facts("%s offers %s.", node.Name, cmp.Or(strings.Join(offers, ", "), "no GPU"))
		})
	}
	return found
}

func (a *analyzer) explainTooFewGPUs(g group) finding.Finding {
	name := g.resource
	largest := most(g.nodes, func(node *candidate) int64 { return node.size(name) })
	found := scheduler(causeTooLarge,
		"The pod asks for %s, more than any node that it may use has: the largest, %s, has %d, and a pod cannot span nodes.",
		amount(name, a.needs[name]), largest.Name, largest.size(name))
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		if node.size(name) == 0 {
			return facts("%s offers none, and does not say how many it has.", node.Name)
		}
		return facts("%s has %s.", node.Name, amount(name, node.size(name)))
	})
	if asking := where(a.pod.Spec.Containers, func(c corev1.Container) bool { return capacity.ContainerAsksForGPU(&c) }); len(asking) > 1 {
		found.Evidence = append(found.Evidence, facts("The requests of %d containers add up: they cannot share a GPU.", len(asking))...)
	}
	found.Fix = a.change("Ask for at most %d and split the work over several pods, or add a larger node", largest.size(name))
	return found
}

func (a *analyzer) explainGPUsInUse(g group) finding.Finding {
	name, need := g.resource, a.needs[g.resource]
	var free int64
	var holders []capacity.Pod
	for _, node := range g.nodes {
		holders = append(holders, node.Holders(name)...)
		if len(node.failures) == len(g.nodes[0].failures) { // not what a cordon, say, would still withhold
			free += node.Free(name)
		}
	}
	slices.SortStableFunc(holders, func(a, b capacity.Pod) int { return cmp.Compare(b.Requests[name], a.Requests[name]) })
	roomiest := most(g.nodes, func(node *candidate) int64 { return node.Free(name) })
	found := scheduler(causeInUse, "The GPUs on %s are all in use, by %s.", nodeNames(g.nodes), holdings(holders, name))
	found.Fix = []string{"# Wait for one of them to finish, or ask its owner. A higher priorityClassName would preempt them."}
	switch {
	case free >= need:
		found = scheduler(causeFragmented,
			"The free GPUs are fragmented: %s free across %s, but the pod needs %d on one node, and the most is %d, on %s.",
			isOrAre(free), show.Count(len(where(g.nodes, func(node *candidate) bool { return node.Free(name) > 0 })),
				"node"), need, roomiest.Free(name), roomiest.Name)
		if !a.objects.HasAllPods {
			found.Summary += " Pods that could not be read may hold more."
		}
		found.Fix = []string{
			fmt.Sprintf("# Free %d more on %s by moving pods that can be interrupted, or ask for %d.", need-roomiest.Free(name),
				roomiest.Name, roomiest.Free(name)),
			"# The scheduler's MostAllocated scoring packs small pods together, which keeps whole nodes free.",
		}
	case roomiest.Free(name) > 0:
		found.Summary = fmt.Sprintf("The pod needs %d GPUs on one node, and too many on %s are in use, by %s.", need, nodeNames(g.nodes),
			holdings(holders, name))
	}
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		return facts("%s: %d of %s held, by %s.", node.Name, node.Used[name], amount(name, node.size(name)), holdings(node.Holders(name), name))
	})
	found.Fix = append(found.Fix, podsOn(roomiest))
	if i := slices.IndexFunc(holders, func(pod capacity.Pod) bool { return idleness(pod) != "" }); i >= 0 {
		found.Fix = append(found.Fix, "# A pod that is not running holds its GPUs too:",
			kubectl("gpuwitness", "why", "-n", holders[i].Namespace, holders[i].Name))
	}
	return found
}

// idleness says why a pod that holds resources is not using them, if it is not.
func idleness(pod capacity.Pod) string {
	switch {
	case pod.DeletionTimestamp != nil:
		return "terminating"
	case pod.Spec.NodeName == "":
		return "pending"
	}
	for _, status := range pod.Status.ContainerStatuses {
		if waiting := status.State.Waiting; waiting != nil && strings.HasSuffix(waiting.Reason, "BackOff") {
			return waiting.Reason
		}
	}
	return ""
}
