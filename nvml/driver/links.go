//go:build cgo

package driver

import (
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// pcieLimits returns the best that a GPU can do where it is plugged in.
func (r *reader) pcieLimits(sysRoot string, gpu model.PCI) model.PCIeLink {
	link := model.PCIeLink{
		MaxGeneration: ask(r, "nvmlDeviceGetMaxPcieLinkGeneration", r.gpu.GetMaxPcieLinkGeneration),
		MaxWidth:      ask(r, "nvmlDeviceGetMaxPcieLinkWidth", r.gpu.GetMaxPcieLinkWidth),
	}
	// NVML promises to allow for the slot. Where it does not, a card in a narrow
	// one would be degraded for good.
	if lanes, ok := slotWidth(sysRoot, gpu); ok {
		link.MaxWidth.Value = min(link.MaxWidth.Value, lanes)
	}
	return link
}

func slotWidth(sysRoot string, gpu model.PCI) (lanes int, ok bool) {
	device, err := filepath.EvalSymlinks(filepath.Join(sysRoot, "bus/pci/devices", gpu.BusID()))
	if err != nil {
		return 0, false
	}
	text, _ := os.ReadFile(filepath.Join(filepath.Dir(device), "max_link_width"))
	lanes, _ = strconv.Atoi(strings.TrimSpace(string(text)))
	return lanes, lanes > 0
}

func (r *reader) readPCIe(link *model.PCIeLink, utilization model.Optional[model.Utilization], hasUsers bool) {
	link.Busy = r.busy(utilization, hasUsers)
	link.Generation = ask(r, "nvmlDeviceGetCurrPcieLinkGeneration", r.gpu.GetCurrPcieLinkGeneration)
	link.Width = ask(r, "nvmlDeviceGetCurrPcieLinkWidth", r.gpu.GetCurrPcieLinkWidth)
	if link.Busy.Value && (link.Generation != link.MaxGeneration || link.Width != link.MaxWidth) {
		link.Busy = r.busy(r.utilization(), hasUsers) // the work may have ended in between
	}
}

// busy needs both signs. Data-centre GPUs idle in P0, and others do light work
// in a slow state on a slow link.
func (r *reader) busy(utilization model.Optional[model.Utilization], hasUsers bool) model.Optional[bool] {
	state, ok := try(r, "nvmlDeviceGetPerformanceState", r.gpu.GetPerformanceState)
	if !ok || state > nvml.PSTATE_2 {
		return known(false, ok)
	}
	if !utilization.Known { // as under MIG
		return known(true, hasUsers)
	}
	return model.Some(utilization.Value.GPU > 0)
}

// links reads the state of each NVLink, and the far end of those that are new.
func (r *reader) links(before []model.NVLink) (links []model.NVLink) {
	for index := range nvml.NVLINK_MAX_LINKS {
		state, ok := try(r, "nvmlDeviceGetNvLinkState", with(r.gpu.GetNvLinkState, index))
		if r.last == nvml.ERROR_INVALID_ARGUMENT {
			break // past the last
		}
		if !ok {
			continue
		}
		link := model.NVLink{Index: index}
		if i := slices.IndexFunc(before, func(old model.NVLink) bool { return old.Index == index }); i >= 0 {
			link = before[i]
		}
		wasTraced := link.Up && link.RemotePort.Known
		if link.Up = state == nvml.FEATURE_ENABLED; link.Up && !wasTraced {
			link.RemotePCI, link.RemotePort = r.farEnd(index)
		}
		links = append(links, link)
	}
	return links
}

// farEnd returns the device and port that a link leads to. The driver takes the
// port from the far device's own link number, which is what an SXid prints.
func (r *reader) farEnd(link int) (model.PCI, model.Optional[int]) {
	pci, ok := try(r, "nvmlDeviceGetNvLinkRemotePciInfo_v2", with(r.gpu.GetNvLinkRemotePciInfo, link))
	// A switch that is outside this machine, or hidden from it, has no address.
	if !ok || pci.Domain == math.MaxUint32 || pci.Domain|pci.Bus|pci.Device == 0 {
		return "", model.Optional[int]{}
	}
	port := r.fields(nvml.FieldValue{FieldId: nvml.FI_DEV_NVLINK_REMOTE_NVLINK_ID, ScopeId: uint32(link)})[0]
	return addressOf(pci), known(int(port.Value), port.Known && port.Value < math.MaxUint8)
}

// A GPU has either the first three, or from Blackwell on the others.
var linkErrorFields = [...]uint32{
	nvml.FI_DEV_NVLINK_ERROR_DL_REPLAY, nvml.FI_DEV_NVLINK_ERROR_DL_RECOVERY, nvml.FI_DEV_NVLINK_ERROR_DL_CRC,
	nvml.FI_DEV_NVLINK_COUNT_RCV_ERRORS, nvml.FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS,
}

// Drivers that have none of those fields have a call for each of these.
var linkErrorCounters = [...]nvml.NvLinkErrorCounter{
	nvml.NVLINK_ERROR_DL_REPLAY, nvml.NVLINK_ERROR_DL_RECOVERY, nvml.NVLINK_ERROR_DL_CRC_FLIT, nvml.NVLINK_ERROR_DL_CRC_DATA,
}

func (r *reader) countErrors(links []model.NVLink) {
	for i, link := range links {
		var fields []nvml.FieldValue
		for _, id := range linkErrorFields {
			fields = append(fields, nvml.FieldValue{FieldId: id, ScopeId: uint32(link.Index)})
		}
		if links[i].Errors = sum(r.fields(fields...)...); links[i].Errors.Known {
			continue
		}
		for _, counter := range linkErrorCounters {
			count := ask(r, "nvmlDeviceGetNvLinkErrorCounter", func() (uint64, nvml.Return) {
				return r.gpu.GetNvLinkErrorCounter(link.Index, counter)
			})
			links[i].Errors = sum(links[i].Errors, count)
		}
	}
}

func (r *reader) fabric() (state model.Optional[model.Fabric], trouble []string) {
	if info, ok := try(r, "nvmlDeviceGetGpuFabricInfoV", r.gpu.GetGpuFabricInfoV().V2); ok {
		// The mask comes with the fabric manager's answer.
		if info.State == nvml.GPU_FABRIC_STATE_COMPLETED {
			trouble = troubleIn(info.HealthMask)
		}
		return fabricOf(info.State, nvml.Return(info.Status)), trouble
	}
	if info, ok := try(r, "nvmlDeviceGetGpuFabricInfo", r.gpu.GetGpuFabricInfo); ok {
		return fabricOf(info.State, nvml.Return(info.Status)), nil
	}
	return state, nil
}

// troubleIn words the parts of a health mask for which the driver's own summary
// is not "healthy" (nvlinkGetFabricHealthSummary).
func troubleIn(mask uint32) (trouble []string) {
	const flagWidth = 0x3
	for _, flag := range []struct {
		shift, bad uint32
		words      string
	}{
		{nvml.GPU_FABRIC_HEALTH_MASK_SHIFT_DEGRADED_BW, nvml.GPU_FABRIC_HEALTH_MASK_DEGRADED_BW_TRUE, "bandwidth is degraded"},
		{nvml.GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_RECOVERY, nvml.GPU_FABRIC_HEALTH_MASK_ROUTE_RECOVERY_TRUE, "routes are being recovered"},
		{nvml.GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY, nvml.GPU_FABRIC_HEALTH_MASK_ROUTE_UNHEALTHY_TRUE, "a route is unhealthy"},
		{
			nvml.GPU_FABRIC_HEALTH_MASK_SHIFT_ACCESS_TIMEOUT_RECOVERY, nvml.GPU_FABRIC_HEALTH_MASK_ACCESS_TIMEOUT_RECOVERY_TRUE,
			"an access has timed out",
		},
		{
			nvml.GPU_FABRIC_HEALTH_MASK_SHIFT_PARTITION_ASSIGNED, nvml.GPU_FABRIC_HEALTH_MASK_PARTITION_ASSIGNED_FALSE,
			"no partition is assigned",
		},
	} {
		if mask>>flag.shift&flagWidth == flag.bad {
			trouble = append(trouble, flag.words)
		}
	}
	mistake := mask >> nvml.GPU_FABRIC_HEALTH_MASK_SHIFT_INCORRECT_CONFIGURATION & nvml.GPU_FABRIC_HEALTH_MASK_WIDTH_INCORRECT_CONFIGURATION
	if mistake > nvml.GPU_FABRIC_HEALTH_MASK_INCORRECT_CONFIGURATION_NONE {
		trouble = append(trouble, "the configuration is incorrect")
	}
	return trouble
}

func fabricOf(state uint8, status nvml.Return) model.Optional[model.Fabric] {
	switch {
	case state == nvml.GPU_FABRIC_STATE_NOT_STARTED:
		return model.Some(model.FabricNotStarted)
	case state == nvml.GPU_FABRIC_STATE_IN_PROGRESS:
		return model.Some(model.FabricInProgress)
	case state != nvml.GPU_FABRIC_STATE_COMPLETED || status == nvml.ERROR_NOT_SUPPORTED:
		return model.Optional[model.Fabric]{}
	case status == nvml.SUCCESS:
		return model.Some(model.FabricCompleted)
	default:
		return model.Some(model.FabricFailed)
	}
}
