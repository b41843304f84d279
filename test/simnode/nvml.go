package simnode

import (
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
)

// A Return is one of NVML's result codes.
type Return int

// The results that a test may want a call to give.
const (
	NotSupported    Return = 3
	NoPermission    Return = 4
	DriverNotLoaded Return = 9
	Timeout         Return = 10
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

// The first drivers that do each thing, by the open kernel modules' history.
const (
	recoveryBranch  = 565 // has a recovery action, and events for that and for an unavailable GPU
	resetBranch     = 580 // marks a GPU for reset at the third timeout
	fatalOnlyBranch = 595 // calls a GPU unavailable only then, and not at every timeout
)

func branchOf(version string) (int, error) {
	major, _, _ := strings.Cut(version, ".")
	branch, err := strconv.Atoi(major)
	if err != nil {
		return 0, fmt.Errorf("a driver's version is like %s, not %q", DriverVersion, version)
	}
	return branch, nil
}

func (n *Node) createDriver(geForce bool, version string) error {
	branch, err := branchOf(version)
	if err != nil {
		return err
	}
	hasRecovery := branch >= recoveryBranch
	events := XidEvent | NonFatalPoisonEvent | FatalPoisonEvent
	if hasRecovery {
		events |= UnavailableEvent | RecoveryActionEvent
	}
	errs := []error{
		replaceFile(n.path("sim", eventQueue), nil),
		replaceFile(n.path("sim", bellFile), make([]byte, 4)),
	}
	for _, gpu := range n.GPUs {
		s := state{
			"uuid":    gpu.UUID,
			"pci":     gpu.PCI,
			"bus.id":  "0000" + strings.ToUpper(gpu.BusID()),
			"index":   strconv.Itoa(gpu.Index),
			"minor":   strconv.Itoa(gpu.Minor),
			"model":   gpu.Model,
			"serial":  gpu.Serial,
			branchKey: strconv.Itoa(branch),
			"vbios":   gpu.VBIOS,
			"events":  fmt.Sprint(events),
		}
		maps.DeleteFunc(s, func(_, value string) bool { return value == "" })
		if geForce {
			s.setReadings(idleGeForce)
		} else {
			s.setReadings(idleH100)
			s.connectLinks(gpu.Index)
		}
		if !hasRecovery {
			delete(s, string(Recovery))
		}
		errs = append(errs, s.write(n.path("sim", gpuState(gpu.Index))))
	}
	driver := state{"version": version, "count": strconv.Itoa(len(n.GPUs)), "geforce": strconv.FormatBool(geForce)}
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

// HangGPU makes a function of the library block for one GPU.
func (n *Node) HangGPU(index int, function string) error {
	return n.SetGPU(index, "hang."+function, "1")
}

// HealGPU undoes FailGPU, HangGPU and LoseGPU. The GPU's firmware answers again,
// which ends a row of Xids 119.
func (n *Node) HealGPU(index int) error {
	return n.changeGPU(index, func(s state) {
		removeOrders(s)
		delete(s, timeoutsKey)
	})
}

// ResetGPU is HealGPU, and also takes back the recovery action.
func (n *Node) ResetGPU(index int) error {
	return errors.Join(n.HealGPU(index), n.changeGPU(index, func(s state) {
		if s[string(Recovery)] != "" {
			s[string(Recovery)] = "0"
		}
	}))
}

// SetConfidential turns confidential computing on for the whole node.
func (n *Node) SetConfidential() error { return n.set(driverState, "confidential", "1") }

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
