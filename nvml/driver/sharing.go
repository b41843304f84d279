//go:build cgo

package driver

import (
	"math"
	"slices"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// instances returns the MIG layout. While a call fails, the one from before
// stands: without it, pods would lose their GPU. Unless afresh, a device whose
// UUID was there before is not asked for the rest.
func (r *reader) instances(before []model.Instance, afresh bool) (layout []model.Instance) {
	r.unsure = false
	for _, mig := range r.migDevices() {
		uuid := ask(r, fnUUID, mig.GetUUID).Value
		i := slices.IndexFunc(before, func(old model.Instance) bool { return old.UUID == uuid })
		if i >= 0 && uuid != "" && !afresh {
			layout = append(layout, before[i])
		} else if instance, ok := r.instance(mig, uuid); ok {
			layout = append(layout, instance)
		}
	}
	if r.unsure || r.lost {
		return before
	}
	return layout
}

func (r *reader) migDevices() (devices []nvml.Device) {
	mode := ask(r, fnMIGMode, func() (int, nvml.Return) {
		current, _, result := r.gpu.GetMigMode()
		return current, result
	})
	if mode.Value != nvml.DEVICE_MIG_ENABLE {
		return nil
	}
	for slot := range ask(r, fnMIGSlots, r.gpu.GetMaxMigDeviceCount).Value {
		if mig, ok := try(r, fnMIGHandle, with(r.gpu.GetMigDeviceHandleByIndex, slot)); ok {
			devices = append(devices, mig)
		}
	}
	return devices
}

func (r *reader) instance(mig nvml.Device, uuid string) (model.Instance, bool) {
	gi, ci := ask(r, fnGPUInstanceID, mig.GetGpuInstanceId), ask(r, fnComputeID, mig.GetComputeInstanceId)
	if !gi.Known || !ci.Known {
		return model.Instance{}, false
	}
	instance := model.Instance{UUID: uuid, GPUInstance: gi.Value, ComputeInstance: ci.Value}

	// The rest needs privileges, and the layout is of use without it.
	extra := &reader{lib: r.lib}
	_, instance.Profile, _ = strings.Cut(ask(extra, fnName, mig.GetName).Value, " MIG ")
	if handle, ok := try(extra, fnGPUInstance, with(r.gpu.GetGpuInstanceById, gi.Value)); ok {
		info, ok := try(extra, fnGPUInstanceInfo, handle.GetInfo)
		instance.ProfileID, instance.Start = known(int(info.ProfileId), ok), known(int(info.Placement.Start), ok)
	}
	return instance, true
}

// users lists each process once, however many kinds of context it has.
func (r *reader) users() (users []model.User) {
	add := func(f function, list func() ([]nvml.ProcessInfo, nvml.Return), mpsClient bool) {
		processes, _ := try(r, f, list)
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
	add(fnMPSUsers, r.gpu.GetMPSComputeRunningProcesses, true)
	add(fnComputeUsers, r.gpu.GetComputeRunningProcesses, false)
	add(fnGraphicsUsers, r.gpu.GetGraphicsRunningProcesses, false)
	return users
}
