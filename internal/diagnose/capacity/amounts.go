package capacity

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	podresource "k8s.io/component-helpers/resource"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Amounts holds resources in the scheduler's units: thousandths of a CPU, and
// whole units (bytes, devices, pods) of everything else.
type Amounts map[corev1.ResourceName]int64

// AmountsOf converts a list of quantities.
func AmountsOf(list corev1.ResourceList) Amounts {
	amounts := make(Amounts, len(list))
	for name, quantity := range list {
		if name == corev1.ResourceCPU {
			amounts[name] = quantity.MilliValue()
		} else {
			amounts[name] = quantity.Value()
		}
	}
	return amounts
}

// GPUs adds up every GPU resource.
func (a Amounts) GPUs() int64 {
	var sum int64
	for name, amount := range a {
		if model.IsGPUResource(name) {
			sum += amount
		}
	}
	return sum
}

// GPUNames lists the GPU resources that are above zero, in order.
func (a Amounts) GPUNames() []corev1.ResourceName {
	return slices.DeleteFunc(a.Names(), func(name corev1.ResourceName) bool { return !model.IsGPUResource(name) })
}

// Names lists the resources that are above zero, in order.
func (a Amounts) Names() []corev1.ResourceName {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(a)), func(name corev1.ResourceName) bool { return a[name] <= 0 })
}

// Format writes an amount for people: "500m" or "3.5" of CPU, "7.8Gi" of memory.
func Format(name corev1.ResourceName, amount int64) string {
	switch {
	case name == corev1.ResourceCPU && amount > 1000:
		return strconv.FormatFloat(float64(amount)/1000, 'f', -1, 64)
	case name == corev1.ResourceCPU:
		return resource.NewMilliQuantity(amount, resource.DecimalSI).String()
	case name == corev1.ResourceMemory, name == corev1.ResourceEphemeralStorage, strings.HasPrefix(string(name), corev1.ResourceHugePagesPrefix):
		return formatBytes(amount)
	}
	return strconv.FormatInt(amount, 10)
}

func formatBytes(bytes int64) string {
	size, unit := float64(bytes), ""
	for _, larger := range []string{"Ki", "Mi", "Gi", "Ti", "Pi"} {
		if size < 1024 {
			break
		}
		size, unit = size/1024, larger
	}
	return strings.TrimSuffix(strconv.FormatFloat(size, 'f', 1, 64), ".0") + unit
}

// Requests is what the scheduler sets aside for a pod, with its init containers,
// sidecars and overhead, and one of "pods".
func Requests(pod *corev1.Pod) Amounts {
	// A manifest that has not been through an API server may have only limits.
	defaulted := *pod
	defaulted.Spec.Containers = withDefaultRequests(pod.Spec.Containers)
	defaulted.Spec.InitContainers = withDefaultRequests(pod.Spec.InitContainers)
	options := podresource.PodResourcesOptions{UseStatusResources: mayBeResizing(&defaulted)} // which triples the work
	requests := AmountsOf(podresource.PodRequests(&defaulted, options))
	requests[corev1.ResourcePods] = 1
	return requests
}

func withDefaultRequests(containers []corev1.Container) []corev1.Container {
	if !slices.ContainsFunc(containers, lacksRequest) {
		return containers
	}
	containers = slices.Clone(containers)
	for i := range containers {
		resources := &containers[i].Resources
		requests := corev1.ResourceList{}
		maps.Copy(requests, resources.Limits)
		maps.Copy(requests, resources.Requests)
		resources.Requests = requests
	}
	return containers
}

func lacksRequest(container corev1.Container) bool {
	for name := range container.Resources.Limits {
		if _, has := container.Resources.Requests[name]; !has {
			return true
		}
	}
	return false
}

// mayBeResizing is false if the kubelet tells of no other requests than those in the spec.
func mayBeResizing(pod *corev1.Pod) bool {
	differ := func(containers []corev1.Container, statuses []corev1.ContainerStatus) bool {
		return slices.ContainsFunc(statuses, func(status corev1.ContainerStatus) bool {
			i := slices.IndexFunc(containers, func(c corev1.Container) bool { return c.Name == status.Name })
			isOther := func(told corev1.ResourceList) bool {
				return i >= 0 && told != nil && !maps.EqualFunc(told, containers[i].Resources.Requests, resource.Quantity.Equal)
			}
			return isOther(status.AllocatedResources) || status.Resources != nil && isOther(status.Resources.Requests)
		})
	}
	return podresource.IsPodResizeInfeasible(pod) ||
		differ(pod.Spec.Containers, pod.Status.ContainerStatuses) || differ(pod.Spec.InitContainers, pod.Status.InitContainerStatuses)
}
