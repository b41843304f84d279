package simnode

import (
	"errors"
	"maps"
	"strconv"
	"strings"
)

// A Return is one of NVML's result codes.
type Return int

// The results that a test may want a call to give.
const (
	NoPermission    Return = 4
	DriverNotLoaded Return = 9
	GPUIsLost       Return = 15
	ResetRequired   Return = 16
	VersionMismatch Return = 18
	UnknownError    Return = 999
)

// Names for Hang, Crash and Fail, which take any function of the library.
const (
	EveryCall = "*"
	InitCall  = "nvmlInit_v2"
	WaitCall  = "nvmlEventSetWait_v2"
)

const xidEvent = 0x8 // nvmlEventTypeXidCriticalError

func (n *Node) createDriver(geForce bool) error {
	errs := []error{
		replaceFile(n.path("sim", eventQueue), nil),
		replaceFile(n.path("sim", bellFile), make([]byte, 4)),
	}
	for _, gpu := range n.GPUs {
		s := state{
			"uuid":   gpu.UUID,
			"pci":    gpu.PCI,
			"bus.id": "0000" + strings.ToUpper(gpu.BusID()),
			"index":  strconv.Itoa(gpu.Index),
			"minor":  strconv.Itoa(gpu.Minor),
			"model":  gpu.Model,
			"serial": gpu.Serial,
			"vbios":  gpu.VBIOS,
			"events": strconv.Itoa(xidEvent),
		}
		maps.DeleteFunc(s, func(_, value string) bool { return value == "" })
		if geForce {
			s.setReadings(idleGeForce)
		} else {
			s.setReadings(idleH100)
			s.connectLinks(gpu.Index)
		}
		errs = append(errs, s.write(n.path("sim", gpuState(gpu.Index))))
	}
	driver := state{"version": DriverVersion, "count": strconv.Itoa(len(n.GPUs)), "geforce": strconv.FormatBool(geForce)}
	return errors.Join(append(errs, driver.write(n.path("sim", driverState)))...)
}

// Hang makes a function of the library block until Heal.
func (n *Node) Hang(function string) error { return n.set(driverState, "hang."+function, "1") }

// Crash makes a function of the library end the process that calls it.
func (n *Node) Crash(function string) error { return n.set(driverState, "crash."+function, "1") }

// Fail makes a function of the library give this result.
func (n *Node) Fail(function string, result Return) error {
	return n.set(driverState, "fail."+function, strconv.Itoa(int(result)))
}

// Heal undoes Hang, Crash and Fail.
func (n *Node) Heal() error { return n.tellLibrary(driverState, removeOrders) }

// FailGPU makes a function of the library give this result for one GPU.
func (n *Node) FailGPU(index int, function string, result Return) error {
	return n.SetGPU(index, "fail."+function, strconv.Itoa(int(result)))
}

// LoseGPU makes every call about a GPU answer that it is lost. It logs nothing.
func (n *Node) LoseGPU(index int) error { return n.FailGPU(index, EveryCall, GPUIsLost) }

// HealGPU undoes FailGPU and LoseGPU.
func (n *Node) HealGPU(index int) error { return n.changeGPU(index, removeOrders) }

// DisableEvents makes a GPU one that supports no events.
func (n *Node) DisableEvents(index int) error { return n.SetGPU(index, "events", "") }

// SetGPU changes one key of what the library says of a GPU. An empty value
// makes the reading one that is not supported.
func (n *Node) SetGPU(index int, key, value string) error {
	if _, err := n.gpu(index); err != nil {
		return err
	}
	return n.set(gpuState(index), key, value)
}

func (n *Node) changeGPU(index int, change func(state)) error {
	if _, err := n.gpu(index); err != nil {
		return err
	}
	return n.tellLibrary(gpuState(index), change)
}

func (n *Node) set(name, key, value string) error {
	return n.tellLibrary(name, func(s state) {
		if value == "" {
			delete(s, key)
		} else {
			s[key] = value
		}
	})
}

func removeOrders(s state) {
	maps.DeleteFunc(s, func(key, _ string) bool {
		order, _, _ := strings.Cut(key, ".")
		return order == "hang" || order == "crash" || order == "fail"
	})
}

func (n *Node) tellLibrary(name string, change func(state)) error {
	return n.update(name, func(s state) error { change(s); return nil })
}
