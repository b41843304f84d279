package driver

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

static int list_processes(const char *symbol, void *device, unsigned int *count, void *infos) {
	int (*list)(void *, unsigned int *, void *) = dlsym(RTLD_DEFAULT, symbol);
	return list(device, count, infos);
}
*/
import "C"

import (
	"reflect"
	"unsafe"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// hasOversizedV3 reports whether a driver's _v3 lists of processes fill a larger
// structure than the binding gives them room for. NVIDIA took that back in 535.98.
func hasOversizedV3(driverVersion string) bool {
	branch, minor := parseVersion(driverVersion)
	return branch == 535 && minor >= 43 && minor < 98
}

// listProcessesV2 calls a _v2 list, which the library must have. The binding offers no
// way to: it always takes the newest version. Its structure is that of _v2.
func listProcessesV2(symbol string, device nvml.Device) ([]nvml.ProcessInfo, nvml.Return) {
	name := C.CString(symbol)
	defer C.free(unsafe.Pointer(name))
	handle := reflect.ValueOf(device).FieldByName("Handle").UnsafePointer()
	for room := 16; ; room *= 2 {
		processes, count := make([]nvml.ProcessInfo, room), C.uint(room)
		switch result := nvml.Return(C.list_processes(name, handle, &count, unsafe.Pointer(&processes[0]))); result {
		case nvml.SUCCESS:
			return processes[:count], result
		case nvml.ERROR_INSUFFICIENT_SIZE:
		default:
			return nil, result
		}
	}
}
