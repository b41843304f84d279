package podresources

import (
	"slices"
	"testing"

	api "k8s.io/kubelet/pkg/apis/podresources/v1"
)

func TestEachAllocatorsNameForANICIsUnderstood(t *testing.T) {
	plugin := func(resource string, ids ...string) *api.ContainerResources {
		return &api.ContainerResources{Devices: []*api.ContainerDevices{{ResourceName: resource, DeviceIds: ids}}}
	}
	dra := func(name string) *api.ContainerResources {
		return &api.ContainerResources{DynamicResources: []*api.DynamicResource{{ClaimResources: []*api.ClaimResource{{DeviceName: name}}}}}
	}
	for name, test := range map[string]struct {
		container *api.ContainerResources
		want      []string
	}{
		"SR-IOV":                {plugin("nvidia.com/rail0", "0000:8A:00.2"), []string{"0000:8a:00.2"}},
		"a shared pool":         {plugin("rdma/hca_shared_devices_a", "7", "63"), []string{""}},
		"EFA":                   {plugin("vpc.amazonaws.com/efa", "rdmap16s27"), []string{"rdmap16s27"}},
		"DRANET":                {dra("pci-0000-8a-00-0"), []string{"0000:8a:00.0"}},
		"a GPU by its index":    {plugin("nvidia.com/gpu", "0"), nil},
		"a GPU from DRA":        {dra("gpu-0"), nil},
		"a name with efa in it": {plugin("example.com/default", "0"), nil},
	} {
		if got := nicsOf(test.container); !slices.Equal(got, test.want) {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}
