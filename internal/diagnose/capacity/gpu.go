// Package capacity reads nodes and pods as the scheduler does: what counts as a GPU, what
// a pod asks for, what state each node is in, and what it has left. It does no I/O.
package capacity

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// GPU is the resource that NVIDIA's device plugin offers by default.
const GPU corev1.ResourceName = model.ResourceGPU

// ContainerAsksForGPU says whether a container has a GPU resource or a DRA claim.
func ContainerAsksForGPU(container *corev1.Container) bool {
	resources := &container.Resources
	return len(resources.Claims) > 0 || hasGPU(resources.Limits) || hasGPU(resources.Requests)
}

// GetsGPU is ContainerAsksForGPU, or else says that the container gets the fraction of
// a GPU that its pod's annotations ask for.
func GetsGPU(pod *corev1.Pod, container *corev1.Container) bool {
	if model.AsksForGPUFraction(pod.Annotations) && len(pod.Spec.Containers) > 0 &&
		container.Name == model.GPUFractionContainer(pod.Annotations, pod.Spec.Containers[0].Name) {
		return true
	}
	return ContainerAsksForGPU(container)
}

// AsksForGPU says whether a pod has a GPU resource in any container, a fraction of a GPU,
// or a DRA claim. A pod does not say what its claims are for, so all of them count.
func AsksForGPU(pod *corev1.Pod) bool {
	asks := func(container corev1.Container) bool { return ContainerAsksForGPU(&container) }
	return model.AsksForGPUFraction(pod.Annotations) || len(pod.Spec.ResourceClaims) > 0 ||
		slices.ContainsFunc(pod.Spec.Containers, asks) || slices.ContainsFunc(pod.Spec.InitContainers, asks)
}

// IsSidecar says that an init container goes on running, and so can have probes.
func IsSidecar(container *corev1.Container) bool {
	return container.RestartPolicy != nil && *container.RestartPolicy == corev1.ContainerRestartPolicyAlways
}

// LongRunning lists a pod's containers, and then its sidecars. The list may be the pod's own, so do not change it.
func LongRunning(pod *corev1.Pod) []corev1.Container {
	containers := slices.Clip(pod.Spec.Containers)
	for i := range pod.Spec.InitContainers {
		if IsSidecar(&pod.Spec.InitContainers[i]) {
			containers = append(containers, pod.Spec.InitContainers[i])
		}
	}
	return containers
}

func hasGPU(list corev1.ResourceList) bool {
	for name, quantity := range list {
		if quantity.Sign() > 0 && model.IsGPUResource(name) {
			return true
		}
	}
	return false
}

// gpuLabels mark a node with GPUs, as in the affinity of the agent's DaemonSet.
// An empty value stands for any.
var gpuLabels = map[string]string{
	"gpuwitness.io/enabled":                            "true",
	"nvidia.com/gpu.present":                           "true",
	"feature.node.kubernetes.io/pci-10de.present":      "true",
	"feature.node.kubernetes.io/pci-0302_10de.present": "true",
	"feature.node.kubernetes.io/pci-0300_10de.present": "true",
	"cloud.google.com/gke-accelerator":                 "",
	"karpenter.k8s.aws/instance-gpu-manufacturer":      "nvidia",
	"eks.amazonaws.com/instance-gpu-manufacturer":      "nvidia",
	"kubernetes.azure.com/accelerator":                 "nvidia",
}

// IsGPUNode says whether a node has GPUs, offered or not. A GPU resource of zero
// counts: it is what a dead device plugin leaves behind.
func IsGPUNode(node *corev1.Node) bool {
	for name := range node.Status.Capacity {
		if model.IsGPUResource(name) {
			return true
		}
	}
	for key, want := range gpuLabels {
		if value, has := node.Labels[key]; has && (want == "" || value == want) {
			return true
		}
	}
	return hasGPU(node.Status.Allocatable) || node.Labels["nvidia.com/gpu.product"] != ""
}
