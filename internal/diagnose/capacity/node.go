package capacity

import (
	"cmp"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A Node is a node with the pods that hold its resources. What it calls used and
// free is true only if it was made from all of the cluster's pods.
type Node struct {
	*corev1.Node
	// Capacity has unhealthy devices too. Allocatable is what the node offers.
	Capacity, Allocatable, Used Amounts
	// Pods are those that are bound here and have not finished.
	Pods []Pod
}

// A Pod is a pod with its requests.
type Pod struct {
	*corev1.Pod
	Requests Amounts
}

// Index joins pods to their nodes, in one pass, and sorts the nodes by name. The
// result points into both arguments.
func Index(nodes []corev1.Node, pods []corev1.Pod) []*Node {
	byName := make(map[string]*Node, len(nodes))
	index := make([]*Node, 0, len(nodes))
	for i := range nodes {
		node := &nodes[i]
		if byName[node.Name] != nil {
			continue
		}
		byName[node.Name] = &Node{
			Node: node, Capacity: AmountsOf(node.Status.Capacity), Allocatable: AmountsOf(node.Status.Allocatable), Used: Amounts{},
		}
		index = append(index, byName[node.Name])
	}
	for i := range pods {
		if node := byName[pods[i].Spec.NodeName]; node != nil && !IsFinished(&pods[i]) {
			node.Add(&pods[i])
		}
	}
	slices.SortFunc(index, func(a, b *Node) int { return cmp.Compare(a.Name, b.Name) })
	return index
}

// Add counts a pod's requests against the node.
func (n *Node) Add(pod *corev1.Pod) {
	requests := Requests(pod)
	n.Pods = append(n.Pods, Pod{pod, requests})
	for name, amount := range requests {
		n.Used[name] += amount
	}
}

// IsFinished says that a pod holds nothing. One that is terminating still does.
func IsFinished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// IsNodeService says that a pod belongs on its node whatever the node is for: a
// DaemonSet's pod, or a static one.
func IsNodeService(pod *corev1.Pod) bool {
	_, isMirror := pod.Annotations[corev1.MirrorPodAnnotationKey]
	return isMirror || slices.ContainsFunc(pod.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.Kind == "DaemonSet" })
}

// Free is how much of a resource a new pod could have. Pods keep devices that are
// no longer offered, so more can be used than is allocatable.
func (n *Node) Free(name corev1.ResourceName) int64 {
	return max(n.Allocatable[name]-n.Used[name], 0)
}

// FreeGPUs adds up what is free of every GPU resource.
func (n *Node) FreeGPUs() int64 {
	var free int64
	for _, name := range n.Allocatable.GPUNames() {
		free += n.Free(name)
	}
	return free
}

// LabelledGPUs is how many whole GPUs the node's label counts, or 0.
func (n *Node) LabelledGPUs() int64 {
	count, _ := strconv.ParseInt(n.Labels["nvidia.com/gpu.count"], 10, 32)
	return max(count, 0)
}

// Holders lists the pods that hold some of a resource, those with most first.
func (n *Node) Holders(name corev1.ResourceName) []Pod {
	holders := slices.DeleteFunc(slices.Clone(n.Pods), func(pod Pod) bool { return pod.Requests[name] <= 0 })
	slices.SortFunc(holders, func(a, b Pod) int {
		return cmp.Or(cmp.Compare(b.Requests[name], a.Requests[name]), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return holders
}

// HeldBy adds up what pods request of a resource.
func HeldBy(pods []Pod, name corev1.ResourceName) (sum int64) {
	for _, pod := range pods {
		sum += pod.Requests[name]
	}
	return sum
}

// CPUOnly lists the pods that ask for no GPU and could run on another node.
func (n *Node) CPUOnly() []Pod {
	return slices.DeleteFunc(slices.Clone(n.Pods), func(pod Pod) bool { return !IsCPUOnly(pod.Pod) })
}

// IsCPUOnly says that a pod asks for no GPU and could run on another node.
func IsCPUOnly(pod *corev1.Pod) bool { return !AsksForGPU(pod) && !IsNodeService(pod) }

// Stranded counts the free GPUs that lack their share of CPU or memory because
// CPU-only pods took it. A GPU's share is an even part of what the node's own
// services leave, and a GPU with half of its share is still taken for usable.
func (n *Node) Stranded() int64 {
	free, offered := n.FreeGPUs(), n.Allocatable.GPUs()
	if free == 0 {
		return 0
	}
	services := slices.DeleteFunc(slices.Clone(n.Pods), func(pod Pod) bool { return !IsNodeService(pod.Pod) })
	var stranded int64
	for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory} {
		least := max((n.Allocatable[name]-HeldBy(services, name))/offered/2, 1)
		usable := min(n.Free(name)/least, free)
		usableWithoutThem := min(max(n.Allocatable[name]-n.Used[name]+HeldBy(n.CPUOnly(), name), 0)/least, free)
		stranded = max(stranded, usableWithoutThem-usable)
	}
	return stranded
}
