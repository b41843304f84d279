package watch

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// HAMi's and Volcano's schedulers choose a pod's GPUs, and write them on the pod. Their
// device plugins hand out those, whichever IDs the kubelet picked.
const (
	hamiAnnotation    = "hami.io/vgpu-devices-allocated"
	volcanoAnnotation = "volcano.sh/vgpu-ids-new"
)

// annotatedGrants reads the GPUs that such a scheduler gave each container:
// "uuid,type,memory,cores", with ":" after each device and ";" between containers.
func annotatedGrants(pod *corev1.Pod) map[string][]string {
	annotation := cmp.Or(pod.Annotations[hamiAnnotation], pod.Annotations[volcanoAnnotation])
	if slices.ContainsFunc(pod.Spec.Containers, asksVolcano) {
		annotation = pod.Annotations[volcanoAnnotation]
	}
	if annotation == "" {
		return nil
	}
	entries := strings.Split(strings.TrimSuffix(annotation, ";"), ";")
	containers := pod.Spec.Containers
	if len(entries) != len(containers) {
		containers = slices.Concat(pod.Spec.InitContainers, containers)
	}
	if len(entries) != len(containers) {
		// Some versions leave out the containers that have no GPU.
		containers = slices.DeleteFunc(containers, func(c corev1.Container) bool { return !asksForGPU(c) })
		entries = slices.DeleteFunc(entries, func(entry string) bool { return !strings.Contains(entry, "GPU-") })
	}
	if len(entries) != len(containers) {
		return nil
	}
	grants := map[string][]string{}
	for i, entry := range entries {
		for device := range strings.SplitSeq(entry, ":") {
			if end := strings.IndexAny(device, ",["); end > 0 && model.IsGPUUUID(device[:end]) {
				grants[containers[i].Name] = append(grants[containers[i].Name], device[:end])
			}
		}
	}
	return grants
}

func asksVolcano(container corev1.Container) bool {
	_, asks := container.Resources.Limits[model.ResourceVolcanoVGPU]
	return asks
}

func asksForGPU(container corev1.Container) bool {
	for name := range container.Resources.Limits {
		if kind := model.KindOfResource(name); kind == model.GPUResource || kind == model.GPUShareResource {
			return true
		}
	}
	return false
}
