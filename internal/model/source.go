package model

import "context"

// A Source reports observations until ctx ends or the source breaks.
//
// It reports SourceOK once it works. The caller shows a returned error as the
// source's state and calls Watch again, so the error should name both the
// cause and the cure. report may block, and is safe for concurrent use.
type Source interface {
	Watch(ctx context.Context, report func(Observation)) error
}

// An Observation is one thing that a source saw. The sender gives up all that
// it refers to.
type Observation interface{ observation() }

func (SourceStatus) observation() {}
func (Attachment) observation()   {}
func (Fault) observation()        {}
func (Faults) observation()       {}
func (Announcement) observation() {}
func (DriverLoaded) observation() {}
func (LogPosition) observation()  {}
func (Drill) observation()        {}
func (Clear) observation()        {}
func (PodList) observation()      {}
func (Inventory) observation()    {}
func (SameUsers) observation()    {}
func (Allocations) observation()  {}
func (Pod) observation()          {}
func (PodGone) observation()      {}
func (Node) observation()         {}

// SourceName says where an observation came from.
type SourceName string

// The agent's sources.
const (
	KernelLog    SourceName = "kmsg"
	NVML         SourceName = "nvml"
	DCGM         SourceName = "dcgm"
	PodResources SourceName = "podresources"
	Kubernetes   SourceName = "kubernetes"
	PCIe         SourceName = "pcie"
	RDMA         SourceName = "rdma"

	// DriverFiles is what the kernel module shows under /proc and /sys. It
	// names the GPUs when no library can, and has no status of its own.
	DriverFiles SourceName = "driver-files"
	// Journal reports nothing but its own status.
	Journal SourceName = "journal"
)

// SourceState says whether a source works.
type SourceState string

// The states of a source. One that hangs is down.
const (
	SourceOK   SourceState = "ok"
	SourceDown SourceState = "down"
	SourceOff  SourceState = "off"
)

// SourceStatus is a source's state and, for people, the reason for it.
type SourceStatus struct {
	Source SourceName
	State  SourceState
	Detail string
	// Starting marks a source that has yet to answer, after the agent's start or a release.
	Starting bool
	// Released marks a source that is off for now, because the agent has let go of
	// the driver on purpose. To be blind for that is no cause for alarm.
	Released bool
	// Requested says that a person or the GPU Operator asked for that. The agent also
	// lets go by itself, while a reset is due.
	Requested bool
}

// Attachment says what hangs on the agent's hold on the driver, whenever that changes.
type Attachment struct {
	// Fragile says that to let go could leave a GPU unusable until it is reset, as a
	// confidential one without persistence mode is once its last client has gone.
	Fragile bool
}
