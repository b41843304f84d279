//go:build cgo

package driver

import (
	"math"
	"slices"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// migMode says whether MIG is on. It is off on a GPU that has none.
func (r *reader) migMode() model.Optional[bool] {
	mode, ok := try(r, "nvmlDeviceGetMigMode", func() (int, nvml.Return) {
		current, _, result := r.gpu.GetMigMode()
		return current, result
	})
	return known(ok && mode == nvml.DEVICE_MIG_ENABLE, ok || r.absent())
}

// instances returns as much of the MIG layout as can be read. A device whose UUID
// is among those from before is not asked for the rest.
func (r *reader) instances(before []model.Instance) (layout []model.Instance, incomplete bool) {
	slots, ok := try(r, "nvmlDeviceGetMaxMigDeviceCount", r.gpu.GetMaxMigDeviceCount)
	if !ok {
		return nil, true
	}
	for slot := range slots {
		mig, ok := try(r, "nvmlDeviceGetMigDeviceHandleByIndex", with(r.gpu.GetMigDeviceHandleByIndex, slot))
		if r.last == nvml.ERROR_NOT_FOUND {
			continue // an empty slot
		}
		var instance model.Instance
		if ok {
			instance, ok = r.instance(mig, before)
		}
		if ok {
			layout = append(layout, instance)
		} else {
			incomplete = true
		}
	}
	return layout, incomplete
}

func (r *reader) instance(mig nvml.Device, before []model.Instance) (model.Instance, bool) {
	uuid, ok := try(r, "nvmlDeviceGetUUID", mig.GetUUID)
	if !ok && !r.absent() {
		return model.Instance{}, false
	}
	if i := slices.IndexFunc(before, func(old model.Instance) bool { return old.UUID == uuid }); ok && i >= 0 {
		return before[i], true
	}
	gi := ask(r, "nvmlDeviceGetGpuInstanceId", mig.GetGpuInstanceId)
	ci := ask(r, "nvmlDeviceGetComputeInstanceId", mig.GetComputeInstanceId)
	if !gi.Known || !ci.Known {
		return model.Instance{}, false
	}
	instance := model.Instance{UUID: uuid, GPUInstance: gi.Value, ComputeInstance: ci.Value}

	// The rest may need privileges, and the layout is of use without it. But what is
	// missing only for now would take their GPU from the pods that go by it.
	isSettled := func() bool { return r.last == nvml.SUCCESS || r.last == nvml.ERROR_NO_PERMISSION || r.absent() }
	_, instance.Profile, _ = strings.Cut(ask(r, "nvmlDeviceGetName", mig.GetName).Value, " MIG ")
	if !isSettled() {
		return instance, false
	}
	if handle, ok := try(r, "nvmlDeviceGetGpuInstanceById", with(r.gpu.GetGpuInstanceById, gi.Value)); ok {
		info, ok := try(r, "nvmlGpuInstanceGetInfo", handle.GetInfo)
		instance.ProfileID, instance.Start = known(int(info.ProfileId), ok), known(int(info.Placement.Start), ok)
	}
	return instance, isSettled()
}

// users lists each process once, however many kinds of context it has.
// The list is incomplete if a call fails, or if the GPU supports none.
func (r *reader) users() (users []model.User, incomplete bool) {
	failuresBefore, hasList := r.failures, false
	add := func(symbol string, list func() ([]nvml.ProcessInfo, nvml.Return), mpsClient bool) {
		if hasOversizedV3(r.driverVersion) {
			symbol = strings.Replace(symbol, "_v3", "_v2", 1)
			list = func() ([]nvml.ProcessInfo, nvml.Return) { return listProcessesV2(symbol, r.gpu) }
		}
		processes, ok := try(r, symbol, list)
		hasList = hasList || ok
		earlier := len(users)
		for _, process := range processes {
			memory := known(process.UsedGpuMemory, process.UsedGpuMemory != math.MaxUint64)
			switch i := slices.IndexFunc(users, func(user model.User) bool { return user.PID == int(process.Pid) }); {
			case i < 0:
				users = append(users, model.User{PID: int(process.Pid), MemoryBytes: memory, MPSClient: mpsClient})
			case i >= earlier: // on a second MIG device; a second list only repeats the first
				users[i].MemoryBytes = sum(users[i].MemoryBytes, memory)
			}
		}
	}
	add("nvmlDeviceGetMPSComputeRunningProcesses_v3", r.gpu.GetMPSComputeRunningProcesses, true)
	add("nvmlDeviceGetComputeRunningProcesses_v3", r.gpu.GetComputeRunningProcesses, false)
	add("nvmlDeviceGetGraphicsRunningProcesses_v3", r.gpu.GetGraphicsRunningProcesses, false)
	return users, !hasList || r.failures > failuresBefore
}
