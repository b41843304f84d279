package model

import (
	"cmp"
	"regexp"
	"strings"
)

// Resources that count GPUs.
const (
	ResourceGPU         = "nvidia.com/gpu" // the default of NVIDIA's device plugin
	ResourceVolcanoVGPU = "volcano.sh/vgpu-number"

	// Every DeviceClass can be asked for as a resource. These two are NVIDIA's for GPUs.
	resourceGPUClass = "deviceclass.resource.kubernetes.io/gpu.nvidia.com"
	resourceMIGClass = "deviceclass.resource.kubernetes.io/mig.nvidia.com"
)

// A ResourceKind is what a resource's name says about GPUs.
type ResourceKind int

const (
	// OtherResource is no NVIDIA GPU: memory, a network card, another maker's GPU.
	OtherResource ResourceKind = iota
	// GPUResource counts GPUs, and its name says so: whole, shared, MIG or from a DeviceClass.
	GPUResource
	// RenamedGPUResource is any unfamiliar name under nvidia.com/, such as nvidia.com/a100.
	// A network card can be given such a name too, so it is no ground for blaming a pod.
	RenamedGPUResource
	// GPUShareResource is HAMi's measure of a part of one GPU: its memory or its cores.
	GPUShareResource
)

// These match the part after "nvidia.com/".
var (
	gpuShareName    = regexp.MustCompile(`(?i)^v?gpu[-_.]?(mem|core)`)
	otherDeviceName = regexp.MustCompile(`(?i)^priority$|hostdev|host_dev|rdma|roce|sriov|mlnx|mellanox|infiniband|nvswitch|imex|^bf_|^ib([-_0-9]|$)`)
)

// KindOfResource classifies a resource by its name.
func KindOfResource[Name ~string](name Name) ResourceKind {
	switch name {
	case ResourceGPU, ResourceVolcanoVGPU, resourceGPUClass, resourceMIGClass:
		return GPUResource
	}
	rest, isNVIDIA := strings.CutPrefix(string(name), "nvidia.com/")
	switch {
	case !isNVIDIA || otherDeviceName.MatchString(rest):
		return OtherResource
	case gpuShareName.MatchString(rest):
		return GPUShareResource
	case strings.Contains(rest, "gpu") || strings.HasPrefix(rest, "mig-"):
		return GPUResource
	}
	return RenamedGPUResource
}

// IsGPUResource reports whether a resource counts GPUs, under a usual name or another.
func IsGPUResource[Name ~string](name Name) bool {
	kind := KindOfResource(name)
	return kind == GPUResource || kind == RenamedGPUResource
}

// AsksForGPUFraction reports whether a pod's annotations ask the KAI scheduler for a
// part of a GPU. Such a pod requests no GPU resource: another pod holds it.
func AsksForGPUFraction(annotations map[string]string) bool {
	return annotations["gpu-fraction"] != "" || annotations["gpu-memory"] != ""
}

// GPUFractionContainer names the container that gets that part. By default it is the first.
func GPUFractionContainer(annotations map[string]string, first string) string {
	return cmp.Or(annotations["gpu-fraction-container-name"], first)
}
