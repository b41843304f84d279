package podresources

import (
	"fmt"
	"slices"
	"testing"

	api "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const uuid = "GPU-0a1b2c3d-1111-2222-3333-444455556666"

const mig = "MIG-0a1b2c3d-7777-2222-3333-444455556666"

func claimsOf(container *api.ContainerResources) []model.Claim {
	return claimsIn([]*api.PodResources{{Containers: []*api.ContainerResources{container}}})
}

func TestEverySpellingOfAPluginsID(t *testing.T) {
	some := model.Some[int]
	for _, want := range []model.DeviceID{
		{Resource: "nvidia.com/gpu", ID: uuid, UUID: uuid},
		{Resource: "nvidia.com/gpu.shared", ID: uuid + "::3", UUID: uuid, Replica: true},
		{Resource: "example.com/h100", ID: uuid, UUID: uuid},
		{Resource: "nvidia.com/mig-1g.10gb", ID: mig + "::1", InstanceUUID: mig, Replica: true},
		{Resource: "nvidia.com/gpu", ID: "MIG-" + uuid + "/7/0", UUID: uuid, GPUInstance: some(7), ComputeInstance: some(0)},
		{Resource: "nvidia.com/gpu", ID: "nvidia3", Minor: some(3)},
		{Resource: "nvidia.com/gpu", ID: "nvidia0/vgpu2", Minor: some(0), Replica: true},
		{Resource: "nvidia.com/gpu", ID: "nvidia1/gi9/vgpu0", Minor: some(1), GPUInstance: some(9), Replica: true},
		{Resource: "nvidia.com/gpu", ID: uuid + "-4", Annotated: true, Replica: true},
		{Resource: "volcano.sh/vgpu-number", ID: uuid + "-0", Annotated: true, Replica: true},
		{Resource: "example.com/gpu-mem", ID: uuid + "-_-7", Replica: true},
		{Resource: "nvidia.com/gpu", ID: uuid[:20], Replica: true},
		{Resource: "nvidia.com/gpu", ID: "MIG-GPU-x/7/0", Replica: true},
		{Resource: "nvidia.com/gpu", ID: "0"}, // an index is never guessed at
	} {
		entry := &api.ContainerDevices{ResourceName: want.Resource, DeviceIds: []string{want.ID}}
		got := claimsOf(&api.ContainerResources{Devices: []*api.ContainerDevices{entry, entry}}) // on two NUMA nodes
		if len(got) != 1 || got[0].Device != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}

func TestEverySpellingOfADRADevice(t *testing.T) {
	some := model.Some[int]
	for _, want := range []model.DeviceID{
		{ID: "gpu-2", Minor: some(2)},
		{ID: "gpu-1-mig-1g10gb-19-4", Minor: some(1), ProfileID: some(19), Start: some(4)},
		{ID: "gpu-1-mig-19-4-1", Minor: some(1), ProfileID: some(19), Start: some(4)},
		{ID: "gpu-vfio-0"},
	} {
		want.Resource, want.Replica = model.DRADriver, true
		for _, resource := range []*api.ClaimResource{
			{DriverName: model.DRADriver, DeviceName: want.ID},
			{CdiDevices: []*api.CDIDevice{{Name: "k8s.gpu.nvidia.com/device=common"}, {Name: "k8s.gpu.nvidia.com/claim=" + uuid[4:] + "-" + want.ID}}},
		} {
			got := claimsOf(&api.ContainerResources{DynamicResources: []*api.DynamicResource{{ClaimResources: []*api.ClaimResource{resource}}}})
			if len(got) != 1 || got[0].Device != want {
				t.Errorf("got %+v, want %+v", got, want)
			}
		}
	}
}

func TestOtherDevicesAreNotGPUs(t *testing.T) {
	got := claimsOf(&api.ContainerResources{
		Devices: []*api.ContainerDevices{
			{ResourceName: "nvidia.com/hostdev", DeviceIds: []string{"0000:5e:00.2"}},
			{ResourceName: "amd.com/gpu", DeviceIds: []string{"0000:19:00.0"}},
		},
		DynamicResources: []*api.DynamicResource{{ClaimResources: []*api.ClaimResource{{DriverName: "gpu.example.com", DeviceName: "gpu-0"}}}},
	})
	if len(got) != 0 {
		t.Errorf("got %+v", got)
	}
}

// The shapes are those of apiDevices, in volcano-vgpu-device-plugin's pkg/plugin/server.go.
func TestVolcanosMemoryAndCoresAreNotGPUs(t *testing.T) {
	memory := &api.ContainerDevices{ResourceName: "volcano.sh/vgpu-memory"}
	for i := range 56_000 {
		memory.DeviceIds = append(memory.DeviceIds, fmt.Sprintf("%s-memory-%d", uuid, i))
	}
	got := pluginDevices([]*api.ContainerDevices{
		memory,
		{ResourceName: "nvidia.com/gpucores", DeviceIds: []string{uuid + "-core-99"}},
		{ResourceName: "volcano.sh/vgpu-number", DeviceIds: []string{uuid + "-3"}},
	})
	if len(got) != 1 || got[0].ID != uuid+"-3" {
		t.Errorf("got %d devices, want only the one of vgpu-number", len(got))
	}
}

func TestTheKubeletsOrderOfDevicesIsNoChange(t *testing.T) {
	listed := func(ids ...string) []model.Claim {
		return claimsOf(&api.ContainerResources{Devices: []*api.ContainerDevices{{ResourceName: "nvidia.com/gpu", DeviceIds: ids}}})
	}
	if first, second := listed("nvidia0", "nvidia1"), listed("nvidia1", "nvidia0"); len(first) != 2 || !slices.Equal(first, second) {
		t.Errorf("the same devices gave %+v, and then %+v", first, second)
	}
}
