package model

import (
	"cmp"
	"fmt"
	"time"
)

// FaultKind is the shape of a fault.
type FaultKind string

// The shapes in which the driver reports trouble. indirect.go has the others.
const (
	Xid        FaultKind = "xid"
	SXid       FaultKind = "sxid"        // from an NVSwitch
	OffBus     FaultKind = "off-bus"     // the GPU no longer answers on PCIe
	InitFailed FaultKind = "init-failed" // the driver could not start the GPU
	// Unavailable is NVML's event for a GPU that is of no use until it is reset.
	Unavailable FaultKind = "unavailable"
	Pretend     FaultKind = "drill" // an operator raised it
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
	case Pretend:
		return "Drill"
	case OffBus:
		return "Lost GPU"
	case Unavailable:
		return "Unavailable GPU"
	case InitFailed:
		return "Failed initialisation"
	default:
		return cmp.Or(indirectNames[s.Kind], fmt.Sprintf("%s %d", s.Kind, s.Code))
	}
}

// A Fault is one report from one source.
type Fault struct {
	Signal
	Source SourceName
	PCI    PCI // the GPU's, or for an SXid the switch's
	Window Window
	// Likely narrows a wide Window by the log's own clock, if that can be done.
	// It is good enough to name who was there, and never to fail a run.
	Likely Window
	// Earliest is the same from below, less all that the log's clock can have gained.
	// It is good enough to tell a process from a later one with the same pid.
	Earliest Uptime

	// Repeats counts the reports that were alike, and that a reader folded into this one.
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
	Record  LogRecord // of the last line that this stands for
	Reason  Reason

	// An indirect fault's line may be about any device, or a port above many. It then has
	// an Address in place of a PCI, until someone who knows the bus finds the Part that it concerns.
	Address PCIFunction
	Driver  string // that has the device at Address, if the line says
	Part    PCIKind
}

// Faults is every fault in a stretch of the kernel log. It is taken in whole, or the
// log's cursor could pass a line that was folded into a later fault.
type Faults []Fault

// A Drill is an operator's order to fail one container's current run as a fault
// would. With no target it only proves that Events arrive.
type Drill struct {
	Target ContainerRef
	Lasts  time.Duration
}

// A Process is a running program and the container that its cgroup puts it in.
type Process struct {
	PID     int
	Started Uptime
	PodUID  string // empty for a process of the host
	// ContainerID is empty for a sandbox, which acts for all of its pod's containers.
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

// A LogRecord is a record's place in the kernel log.
type LogRecord struct {
	Sequence uint64
	Stamp    time.Duration // on the log's own clock
}

// A LogGap says that the kernel overwrote records before they were read.
type LogGap struct {
	Before time.Duration // the stamp of the record that follows them
	By     Uptime        // when that was read
}

func (LogGap) observation() {}

// A LogPosition is how far the kernel log has been read, in this boot.
type LogPosition struct {
	Last  Optional[LogRecord]
	Empty Uptime // when the log was last known to hold nothing newer
	Lost  uint64 // records that the kernel overwrote unread

	// A record with the stamp AnchorStamp was logged within Anchor, which relates
	// the two clocks. Anchor is empty until a record has been read promptly.
	AnchorStamp time.Duration
	Anchor      Window
}
