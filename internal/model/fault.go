package model

import "fmt"

// FaultKind is the shape of a fault.
type FaultKind string

// The shapes in which the driver reports trouble.
const (
	Xid        FaultKind = "xid"
	SXid       FaultKind = "sxid"        // from an NVSwitch
	OffBus     FaultKind = "off-bus"     // the GPU no longer answers on PCIe
	InitFailed FaultKind = "init-failed" // the driver could not start the GPU
)

// A Signal is what a fault says, apart from where and when.
type Signal struct {
	Kind FaultKind
	Code int // of an Xid or SXid
}

func (s Signal) String() string {
	switch s.Kind {
	case Xid:
		return fmt.Sprintf("Xid %d", s.Code)
	case SXid:
		return fmt.Sprintf("SXid %d", s.Code)
	case OffBus:
		return "Lost GPU"
	default:
		return "Failed initialisation"
	}
}

// Optional is a value that may be missing, as most of a GPU's readings can be.
type Optional[T comparable] struct {
	Value T
	Known bool
}

// Some returns an Optional that holds value.
func Some[T comparable](value T) Optional[T] { return Optional[T]{Value: value, Known: true} }

// A Fault is one report from one source.
type Fault struct {
	Signal
	Source SourceName
	PCI    PCI // the GPU's, or for an SXid the switch's
	Window Window

	// Repeats counts the identical reports that a reader folded into this one.
	Repeats int
	// Historic marks what was already in the log when the agent first read it.
	Historic bool

	GPUInstance, ComputeInstance Optional[int] // under MIG

	// Only the kernel log has what follows.

	PID     int      // 0 if the line names none
	Comm    string   // chosen by the workload: show it, never decide by it
	Process *Process // what PID turned out to be; nil if it was gone
	Detail  string   // the driver's own words
	Line    string
}

// A Process is a running program and the container that its cgroup puts it in.
type Process struct {
	PID         int
	Started     Uptime
	PodUID      string // empty for a process of the host
	ContainerID string
}

// An Announcement is the driver naming the GPU at an address, which it does
// once, before that GPU's first Xid.
type Announcement struct {
	PCI    PCI
	UUID   string
	Serial string
}

// DriverLoaded is the banner that the kernel module prints when it loads.
type DriverLoaded struct {
	Version string
	At      Uptime
}
