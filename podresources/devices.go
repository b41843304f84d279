package podresources

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	api "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// claimsIn returns the GPU devices of every container.
func claimsIn(pods []*api.PodResources) (claims []model.Claim) {
	for _, pod := range pods {
		for _, container := range pod.GetContainers() {
			ref := model.ContainerRef{Namespace: pod.GetNamespace(), Pod: pod.GetName(), Container: container.GetName()}
			ids := append(pluginDevices(container.GetDevices()), draDevices(container.GetDynamicResources())...)
			// The kubelet ranges over a map, and a new order would pass for a change.
			slices.SortFunc(ids, func(a, b model.DeviceID) int {
				return cmp.Or(cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.ID, b.ID))
			})
			for _, id := range ids {
				claims = append(claims, model.Claim{Container: ref, Device: id})
			}
		}
	}
	return claims
}

func pluginDevices(entries []*api.ContainerDevices) (ids []model.DeviceID) {
	seen := map[model.DeviceID]bool{} // a device is listed once for each NUMA node
	for _, entry := range entries {
		for _, text := range entry.GetDeviceIds() {
			if id, isGPU := parsePluginID(entry.GetResourceName(), text); isGPU && !seen[id] {
				seen[id] = true
				ids = append(ids, id)
			}
		}
	}
	return ids
}

const uuidShape = `[[:xdigit:]]{8}(?:-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}`

var (
	migID    = regexp.MustCompile(`^MIG-` + uuidShape + `$`)
	oldMIGID = regexp.MustCompile(`^MIG-(GPU-` + uuidShape + `)/(\d+)/(\d+)$`)
	gkeID    = regexp.MustCompile(`^nvidia(\d+)(?:/gi(\d+))?(/vgpu\d+)?$`)
)

// parsePluginID goes by the ID's shape, since the resource can have any name.
func parsePluginID(resource, text string) (id model.DeviceID, isGPU bool) {
	name, _, isReplica := strings.Cut(text, "::") // for time-slicing or MPS
	stem := withoutNumber(name)
	if isMemoryOrCoreID(stem) {
		return id, false
	}
	id = model.DeviceID{Resource: resource, ID: text, Replica: isReplica}
	if match := oldMIGID.FindStringSubmatch(name); match != nil {
		id.UUID, id.GPUInstance, id.ComputeInstance = match[1], number(match[2]), number(match[3])
		return id, true
	}
	if match := gkeID.FindStringSubmatch(name); match != nil {
		id.Minor, id.GPUInstance, id.Replica = number(match[1]), number(match[2]), isReplica || match[3] != ""
		return id, true
	}
	switch {
	case model.IsGPUUUID(name):
		id.UUID = name
	case migID.MatchString(name):
		id.InstanceUUID = name
	case model.IsGPUUUID(stem): // HAMi's and Volcano's
		id.Annotated, id.Replica = true, true
	case strings.HasPrefix(name, "GPU-"), strings.HasPrefix(name, "MIG-"):
		id.Replica = true // another plugin's share, of a GPU that it may not name
	default:
		return id, model.KindOfResource(resource) == model.GPUResource
	}
	return id, true
}

// withoutNumber cuts a last "-N" off an ID. It is empty for one that has none.
func withoutNumber(name string) string {
	stem, hasNumber := strings.CutSuffix(strings.TrimRight(name, "0123456789"), "-")
	if !hasNumber {
		return ""
	}
	return stem
}

// isMemoryOrCoreID recognises the IDs that Volcano makes for each MiB of a GPU and each percent
// of its cores. There are tens of thousands of them, and none is a device.
func isMemoryOrCoreID(stem string) bool {
	isOfGPU := strings.HasPrefix(stem, "GPU-") || strings.HasPrefix(stem, "MIG-")
	return isOfGPU && (strings.HasSuffix(stem, "-memory") || strings.HasSuffix(stem, "-core"))
}

var (
	draWhole  = regexp.MustCompile(`^gpu-(\d+)$`)
	draMIG    = regexp.MustCompile(`^gpu-(\d+)-mig-\d+g[\w.+-]*-(\d+)-(\d+)$`)
	draOldMIG = regexp.MustCompile(`^gpu-(\d+)-mig-(\d+)-(\d+)-\d+$`)
	draCDI    = regexp.MustCompile(`^k8s\.gpu\.nvidia\.com/(?:claim=[[:xdigit:]-]{36}-|device=)(gpu-.*)$`)
)

func draDevices(claims []*api.DynamicResource) (ids []model.DeviceID) {
	seen := map[string]bool{}
	for _, claim := range claims {
		for _, resource := range claim.GetClaimResources() {
			for _, name := range draDeviceNames(resource) {
				if !seen[name] {
					seen[name] = true
					ids = append(ids, parseDRAName(name))
				}
			}
		}
	}
	return ids
}

// draDeviceNames falls back on CDI names, which is all that kubelets before 1.31 give.
func draDeviceNames(resource *api.ClaimResource) (names []string) {
	if resource.GetDriverName() == model.DRADriver && resource.GetDeviceName() != "" {
		return []string{resource.GetDeviceName()}
	}
	for _, device := range resource.GetCdiDevices() {
		if match := draCDI.FindStringSubmatch(device.GetName()); match != nil {
			names = append(names, match[1])
		}
	}
	return names
}

func parseDRAName(name string) model.DeviceID {
	id := model.DeviceID{Resource: model.DRADriver, ID: name, Replica: true} // pods can share a claim
	if match := draWhole.FindStringSubmatch(name); match != nil {
		id.Minor = number(match[1])
	}
	for _, shape := range []*regexp.Regexp{draMIG, draOldMIG} {
		if match := shape.FindStringSubmatch(name); match != nil {
			id.Minor, id.ProfileID, id.Start = number(match[1]), number(match[2]), number(match[3])
		}
	}
	return id
}

func number(digits string) model.Optional[int] {
	if n, err := strconv.Atoi(digits); err == nil {
		return model.Some(n)
	}
	return model.Optional[int]{}
}
