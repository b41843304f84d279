package podresources

import (
	"regexp"
	"slices"
	"strings"

	api "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var (
	// rdmaResource matches the usual names of pools, such as rdma/hca_shared_devices_a.
	rdmaResource = regexp.MustCompile(`(?i)rdma|roce|infiniband|hca|mlnx|mellanox|(^|[/_-])(ib|efa)([_\d-]|$)`)
	// draPCIDevice matches DRANET's names, such as pci-0000-8a-00-0.
	draPCIDevice = regexp.MustCompile(`^(?:pci-)?([[:xdigit:]]{4,})-([[:xdigit:]]{2})-([[:xdigit:]]{2})-([0-7])$`)
)

// nicClaimsIn returns each container's devices that may be RDMA NICs.
func nicClaimsIn(pods []*api.PodResources) (claims model.NICClaims) {
	for _, pod := range pods {
		for _, container := range pod.GetContainers() {
			ref := model.ContainerRef{Namespace: pod.GetNamespace(), Pod: pod.GetName(), Container: container.GetName()}
			for _, device := range nicsOf(container) {
				claims = append(claims, model.NICClaim{Container: ref, Device: device})
			}
		}
	}
	// The kubelet lists pods in any order.
	slices.SortStableFunc(claims, func(a, b model.NICClaim) int { return strings.Compare(a.Container.String(), b.Container.String()) })
	return claims
}

func nicsOf(container *api.ContainerResources) (devices []string) {
	for _, entry := range container.GetDevices() {
		isRDMA := rdmaResource.MatchString(entry.GetResourceName())
		for _, id := range entry.GetDeviceIds() {
			switch address, isAddress := model.ParsePCIFunction(id); {
			case isAddress: // the SR-IOV plugin's
				devices = append(devices, string(address))
			case isRDMA && number(id).Known: // the shared plugin's, which gives each holder its whole pool
				devices = append(devices, "")
			case isRDMA:
				devices = append(devices, id)
			}
		}
	}
	for _, claim := range container.GetDynamicResources() {
		for _, resource := range claim.GetClaimResources() {
			if name := resource.GetDeviceName(); draPCIDevice.MatchString(name) {
				devices = append(devices, strings.ToLower(draPCIDevice.ReplaceAllString(name, "$1:$2:$3.$4")))
			}
		}
	}
	slices.Sort(devices)
	return slices.Compact(devices)
}
