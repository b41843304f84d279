//go:build cgo

package driver

import (
	"fmt"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// olderVersions holds what the binding calls in place of a symbol that the library lacks.
var olderVersions = map[string][]string{
	"nvmlInit_v2":                                {"nvmlInit"},
	"nvmlDeviceGetCount_v2":                      {"nvmlDeviceGetCount"},
	"nvmlDeviceGetHandleByIndex_v2":              {"nvmlDeviceGetHandleByIndex"},
	"nvmlDeviceGetPciInfo_v3":                    {"nvmlDeviceGetPciInfo_v2", "nvmlDeviceGetPciInfo"},
	"nvmlEventSetWait_v2":                        {"nvmlEventSetWait"},
	"nvmlDeviceGetNvLinkRemotePciInfo_v2":        {"nvmlDeviceGetNvLinkRemotePciInfo"},
	"nvmlDeviceGetComputeRunningProcesses_v3":    {"nvmlDeviceGetComputeRunningProcesses_v2", "nvmlDeviceGetComputeRunningProcesses"},
	"nvmlDeviceGetGraphicsRunningProcesses_v3":   {"nvmlDeviceGetGraphicsRunningProcesses_v2", "nvmlDeviceGetGraphicsRunningProcesses"},
	"nvmlDeviceGetMPSComputeRunningProcesses_v3": {"nvmlDeviceGetMPSComputeRunningProcesses_v2", "nvmlDeviceGetMPSComputeRunningProcesses"},
}

// anyVersion reports whether lookUp finds a symbol, or an older version of it.
func anyVersion(symbol string, lookUp func(string) error) bool {
	isFound := func(version string) bool { return lookUp(version) == nil }
	return isFound(symbol) || slices.ContainsFunc(olderVersions[symbol], isFound)
}

// A library is NVML, loaded. Symbols are bound lazily and calling one that is
// missing ends the process, so every call is preceded by has or made by call.
type library struct{ nvml.Interface }

func openLibrary(path string) (library, error) {
	// The binding hides why a load failed, and calls nvmlInit unchecked.
	loaded := dl.New(path, dl.RTLD_LAZY|dl.RTLD_GLOBAL)
	if err := loaded.Open(); err != nil {
		return library{}, fmt.Errorf("cannot load NVML (%w): point --nvml-library at the driver's libnvidia-ml.so.1", err)
	}
	for _, needed := range []string{"nvmlInit_v2", "nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetPciInfo_v3"} {
		if !anyVersion(needed, loaded.Lookup) {
			return library{}, fmt.Errorf("%s has no %s: point --nvml-library at the driver's libnvidia-ml.so.1", path, needed)
		}
	}

	lib := library{nvml.New(nvml.WithLibraryPath(path))}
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
	state, _ := call(lib, "nvmlSystemGetConfComputeState", lib.SystemGetConfComputeState)
	return state.CcFeature == nvml.CC_SYSTEM_FEATURE_ENABLED
}

func (lib library) has(symbol string) bool { return anyVersion(symbol, lib.Extensions().LookupSymbol) }

// call calls get, which is the binding's name for a symbol, if the library has that.
func call[T any](lib library, symbol string, get func() (T, nvml.Return)) (T, nvml.Return) {
	if !lib.has(symbol) {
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
	if !lib.has("nvmlErrorString") {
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
