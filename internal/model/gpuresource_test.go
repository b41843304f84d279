package model

import "testing"

func TestResourcesAreClassifiedByName(t *testing.T) {
	for want, names := range map[ResourceKind][]string{
		GPUResource: {
			"nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/pgpu", "nvidia.com/mig-1g.10gb", "volcano.sh/vgpu-number",
			"deviceclass.resource.kubernetes.io/gpu.nvidia.com", "deviceclass.resource.kubernetes.io/mig.nvidia.com",
		},
		RenamedGPUResource: {"nvidia.com/a100", "nvidia.com/GH100_H100_SXM5_80GB"},
		GPUShareResource:   {"nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores"},
		OtherResource: {
			"", "cpu", "amd.com/gpu", "nvidia.com/hostdev", "nvidia.com/gpu_rdma", "nvidia.com/ib0", "nvidia.com/priority",
			"volcano.sh/vgpu-memory", "deviceclass.resource.kubernetes.io/compute-domain-daemon.nvidia.com",
		},
	} {
		for _, name := range names {
			if got := KindOfResource(name); got != want {
				t.Errorf("KindOfResource(%q) = %d, want %d", name, got, want)
			}
			if got := IsGPUResource(name); got != (want == GPUResource || want == RenamedGPUResource) {
				t.Errorf("IsGPUResource(%q) = %t", name, got)
			}
		}
	}
}

func TestAFractionIsAskedForByAnnotation(t *testing.T) {
	for key, want := range map[string]bool{"gpu-fraction": true, "gpu-memory": true, "gpu-fraction-container-name": false} {
		if got := AsksForGPUFraction(map[string]string{key: "1"}); got != want {
			t.Errorf("with %s: %t, want %t", key, got, want)
		}
	}
	if got := GPUFractionContainer(nil, "main"); got != "main" {
		t.Errorf("by default the fraction goes to %q, want the first container", got)
	}
	if got := GPUFractionContainer(map[string]string{"gpu-fraction-container-name": "second"}, "main"); got != "second" {
		t.Errorf("the fraction goes to %q, want the container that is named", got)
	}
}
