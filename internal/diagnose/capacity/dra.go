package capacity

import (
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/version"
)

// stableDRA is the release that made DRA generally available. From it on, the kubelet
// lists claims' devices by default, and a DeviceClass can stand behind a resource.
var stableDRA = version.MajorMinor(1, 34)

// HasStableDRA says that a node's kubelet is known to be of 1.34 or later.
func HasStableDRA(node *corev1.Node) bool {
	kubelet, err := version.ParseGeneric(node.Status.NodeInfo.KubeletVersion)
	return err == nil && kubelet.AtLeast(stableDRA)
}

// MayHideGPUsOf says that a container seems to have its GPUs from DRA, on a node whose
// kubelet does not tell the agent of those unless a feature gate is on. Beside a GPU
// resource, a claim is likely to be for something else, such as a network.
func MayHideGPUsOf(node *corev1.Node, container *corev1.Container) bool {
	resources := &container.Resources
	if len(resources.Claims) == 0 || hasGPU(resources.Limits) || hasGPU(resources.Requests) {
		return false
	}
	kubelet, err := version.ParseGeneric(node.Status.NodeInfo.KubeletVersion)
	return err == nil && kubelet.LessThan(stableDRA) && IsGPUNode(node)
}

// BackedByDRA returns the resources that the scheduler turns into claims, on each node
// that has none of them to allocate. A pod that got such a claim proves as much, for
// those who may not read the classes.
func BackedByDRA(classes []resourcev1.DeviceClass, pods []corev1.Pod) map[corev1.ResourceName]bool {
	backed := map[corev1.ResourceName]bool{}
	for i := range classes {
		backed[corev1.ResourceName(resourcev1.ResourceDeviceClassPrefix+classes[i].Name)] = true
		if name := classes[i].Spec.ExtendedResourceName; name != nil {
			backed[corev1.ResourceName(*name)] = true
		}
	}
	for i := range pods {
		if status := pods[i].Status.ExtendedResourceClaimStatus; status != nil {
			for _, mapping := range status.RequestMappings {
				backed[corev1.ResourceName(mapping.ResourceName)] = true
			}
		}
	}
	return backed
}

// UsesDRA says that a pod has a claim: its own, or the scheduler's for a resource.
func UsesDRA(pod *corev1.Pod) bool {
	return len(pod.Spec.ResourceClaims) > 0 || pod.Status.ExtendedResourceClaimStatus != nil
}
