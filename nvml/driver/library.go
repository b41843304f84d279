//go:build cgo

package driver

import (
	"fmt"
	"slices"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// A function lists the symbols among which the binding chooses for one call.
type function []string

var (
	fnInit          = function{"nvmlInit_v2", "nvmlInit"}
	fnErrorString   = function{"nvmlErrorString"}
	fnDriverVersion = function{"nvmlSystemGetDriverVersion"}
	fnCount         = function{"nvmlDeviceGetCount_v2", "nvmlDeviceGetCount"}
	fnHandle        = function{"nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetHandleByIndex"}
	fnPCI           = function{"nvmlDeviceGetPciInfo_v3", "nvmlDeviceGetPciInfo_v2", "nvmlDeviceGetPciInfo"}
	fnUUID          = function{"nvmlDeviceGetUUID"}
	fnMinor         = function{"nvmlDeviceGetMinorNumber"}
	fnName          = function{"nvmlDeviceGetName"}
	fnSerial        = function{"nvmlDeviceGetSerial"}
	fnVBIOS         = function{"nvmlDeviceGetVbiosVersion"}
	fnEventTypes    = function{"nvmlDeviceGetSupportedEventTypes"}
	fnEventSet      = function{"nvmlEventSetCreate"}
	fnRegister      = function{"nvmlDeviceRegisterEvents"}
	fnWait          = function{"nvmlEventSetWait_v2", "nvmlEventSetWait"}
	fnFree          = function{"nvmlEventSetFree"}

	fnConfidential    = function{"nvmlSystemGetConfComputeState"}
	fnPersistence     = function{"nvmlDeviceGetPersistenceMode"}
	fnFields          = function{"nvmlDeviceGetFieldValues"}
	fnTemperature     = function{"nvmlDeviceGetTemperature"}
	fnTemperatureV    = function{"nvmlDeviceGetTemperatureV"}
	fnPower           = function{"nvmlDeviceGetPowerUsage"}
	fnPowerLimit      = function{"nvmlDeviceGetEnforcedPowerLimit"}
	fnMemory          = function{"nvmlDeviceGetMemoryInfo"}
	fnMemoryV2        = function{"nvmlDeviceGetMemoryInfo_v2"}
	fnClockEvents     = function{"nvmlDeviceGetCurrentClocksEventReasons"}
	fnThrottle        = function{"nvmlDeviceGetCurrentClocksThrottleReasons"}
	fnUtilization     = function{"nvmlDeviceGetUtilizationRates"}
	fnPState          = function{"nvmlDeviceGetPerformanceState"}
	fnGeneration      = function{"nvmlDeviceGetCurrPcieLinkGeneration"}
	fnMaxGeneration   = function{"nvmlDeviceGetMaxPcieLinkGeneration"}
	fnWidth           = function{"nvmlDeviceGetCurrPcieLinkWidth"}
	fnMaxWidth        = function{"nvmlDeviceGetMaxPcieLinkWidth"}
	fnReplays         = function{"nvmlDeviceGetPcieReplayCounter"}
	fnECC             = function{"nvmlDeviceGetTotalEccErrors"}
	fnSRAM            = function{"nvmlDeviceGetSramEccErrorStatus"}
	fnRows            = function{"nvmlDeviceGetRemappedRows"}
	fnPages           = function{"nvmlDeviceGetRetiredPages"}
	fnPagesPending    = function{"nvmlDeviceGetRetiredPagesPendingStatus"}
	fnFabric          = function{"nvmlDeviceGetGpuFabricInfo"}
	fnFabricV         = function{"nvmlDeviceGetGpuFabricInfoV"}
	fnLinkState       = function{"nvmlDeviceGetNvLinkState"}
	fnLinkErrors      = function{"nvmlDeviceGetNvLinkErrorCounter"}
	fnLinkRemote      = function{"nvmlDeviceGetNvLinkRemotePciInfo_v2", "nvmlDeviceGetNvLinkRemotePciInfo"}
	fnMIGMode         = function{"nvmlDeviceGetMigMode"}
	fnMIGSlots        = function{"nvmlDeviceGetMaxMigDeviceCount"}
	fnMIGHandle       = function{"nvmlDeviceGetMigDeviceHandleByIndex"}
	fnGPUInstanceID   = function{"nvmlDeviceGetGpuInstanceId"}
	fnComputeID       = function{"nvmlDeviceGetComputeInstanceId"}
	fnGPUInstance     = function{"nvmlDeviceGetGpuInstanceById"}
	fnGPUInstanceInfo = function{"nvmlGpuInstanceGetInfo"}
	fnComputeUsers    = threeVersions("nvmlDeviceGetComputeRunningProcesses")
	fnGraphicsUsers   = threeVersions("nvmlDeviceGetGraphicsRunningProcesses")
	fnMPSUsers        = threeVersions("nvmlDeviceGetMPSComputeRunningProcesses")
)

func threeVersions(symbol string) function { return function{symbol + "_v3", symbol + "_v2", symbol} }

// A library is NVML, loaded. Symbols are bound lazily and calling one that is
// missing ends the process, so every call is preceded by has or made by call.
type library struct {
	nvml.Interface
	found *sync.Map // by a function's first symbol, whether the library has it
}

func openLibrary(path string) (library, error) {
	// The binding hides why a load failed, and calls nvmlInit unchecked.
	loaded := dl.New(path, dl.RTLD_LAZY|dl.RTLD_GLOBAL)
	if err := loaded.Open(); err != nil {
		return library{}, fmt.Errorf("cannot load NVML (%w): point --nvml-library at the driver's libnvidia-ml.so.1", err)
	}
	for _, needed := range []function{fnInit, fnCount, fnHandle, fnPCI} {
		if !slices.ContainsFunc(needed, func(symbol string) bool { return loaded.Lookup(symbol) == nil }) {
			return library{}, fmt.Errorf("%s has no %s: point --nvml-library at the driver's libnvidia-ml.so.1", path, needed[0])
		}
	}

	lib := library{nvml.New(nvml.WithLibraryPath(path)), new(sync.Map)}
	switch result := lib.Init(); result {
	case nvml.SUCCESS:
		return lib, nil
	case nvml.ERROR_LIB_RM_VERSION_MISMATCH:
		return library{}, fmt.Errorf("%s does not match the loaded kernel module's version: "+
			"point --driver-root at the running driver, or reboot to finish an upgrade", path)
	default:
		return library{}, fmt.Errorf("NVML cannot start: %s", lib.advise(result))
	}
}

func (lib library) isConfidential() bool {
	state, _ := call(lib, fnConfidential, lib.SystemGetConfComputeState)
	return state.CcFeature == nvml.CC_SYSTEM_FEATURE_ENABLED
}

// has remembers its answers, since looking a symbol up costs more than most calls.
func (lib library) has(f function) bool {
	found, ok := lib.found.Load(f[0])
	if !ok {
		found = slices.ContainsFunc(f, func(symbol string) bool { return lib.Extensions().LookupSymbol(symbol) == nil })
		lib.found.Store(f[0], found)
	}
	return found == true
}

// call calls get, which is the binding's name for f, if the library has f.
func call[T any](lib library, f function, get func() (T, nvml.Return)) (T, nvml.Return) {
	if !lib.has(f) {
		var nothing T
		return nothing, nvml.ERROR_FUNCTION_NOT_FOUND
	}
	return get()
}

// with gives one of the binding's calls its argument.
func with[A, T any](get func(A) (T, nvml.Return), argument A) func() (T, nvml.Return) {
	return func() (T, nvml.Return) { return get(argument) }
}

// describe is Return.Error, which is itself a call into the library.
func (lib library) describe(result nvml.Return) string {
	if !lib.has(fnErrorString) {
		return fmt.Sprintf("NVML error %d", int32(result))
	}
	return result.Error()
}

// advise gives the cause and the cure of a result that leaves NVML of no use.
func (lib library) advise(result nvml.Return) string {
	switch result {
	case nvml.ERROR_DRIVER_NOT_LOADED:
		return "the NVIDIA driver is not loaded, or /dev/nvidiactl is out of reach: check that nvidia-smi works on the node, and that the agent is privileged"
	case nvml.ERROR_NO_PERMISSION, nvml.ERROR_OPERATING_SYSTEM:
		return "no permission to open /dev/nvidia*: run the agent privileged"
	default:
		return lib.describe(result) + ": check that nvidia-smi works on the node, and that the agent is privileged"
	}
}
