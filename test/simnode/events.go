package simnode

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
)

// What follows an Xid here is taken from NVIDIA's open kernel modules, 595.45.04.

// An Event is one of NVML's event types.
type Event uint64

// The events that the simulated driver raises.
const (
	XidEvent            Event = 0x8
	NonFatalPoisonEvent Event = 0x1000
	FatalPoisonEvent    Event = 0x2000
	UnavailableEvent    Event = 0x4000
	RecoveryActionEvent Event = 0x8000
)

const (
	fallenOffBus    = 79
	containedError  = 94
	uncontained     = 95
	gspTimeout      = 119
	gspError        = 120
	recoveryChanged = 154
	memoryTimeout   = 175

	fatalTimeouts   = 3 // in a row (kernel_gsp.c, _kgspIsTimeoutFatal)
	defaultChannels = 3
	timeoutsKey     = "timeouts"
	branchKey       = "driver.branch"
)

// tearsNothingDown lists the Xids that end no channel. The kernel module raises
// NVML's Xid event when it ends one (krcErrorSendEventNotifications_KERNEL).
var tearsNothingDown = []int{63, 64, 92, gspTimeout, recoveryChanged, memoryTimeout}

// An aftermath is what the driver does about an Xid, apart from logging it.
type aftermath struct {
	xidEvents  int
	otherEvent Event // comes before those
	needsReset bool  // the recovery action has just changed to a reset
}

// suffer changes a GPU as an Xid does, and returns what the driver has to tell.
func (s state) suffer(xid Xid) aftermath {
	told := aftermath{xidEvents: 1}
	channels := cmp.Or(xid.Channels, defaultChannels)
	switch xid.Code {
	case fallenOffBus: // osinit.c, osHandleGpuLost; kernel_rc.c, krcRcAndNotifyAllChannels
		told = aftermath{xidEvents: channels, otherEvent: UnavailableEvent}
	case gspError: // kernel_gsp_tu102.c
		told = aftermath{xidEvents: channels, needsReset: s.markForReset()}
	case gspTimeout, memoryTimeout: // kernel_gsp.c, _kgspHandleFatalTimeout
		branch, _ := strconv.Atoi(s[branchKey])
		isFatal := s.next(timeoutsKey) == fatalTimeouts || xid.Code == memoryTimeout
		if isFatal || branch < fatalOnlyBranch { // which raise it in _kgspLogXid119
			told.otherEvent = UnavailableEvent
		}
		told.needsReset = isFatal && branch >= resetBranch && s.markForReset()
	case containedError: // kern_gpu_error_cont_ga100.c
		told.otherEvent = NonFatalPoisonEvent
	case uncontained:
		told.otherEvent = FatalPoisonEvent
	}
	if xid.NoChannel || slices.Contains(tearsNothingDown, xid.Code) {
		told.xidEvents = 0
	}
	return told
}

// markForReset reports whether the GPU has a recovery action, and that has changed.
func (s state) markForReset() bool {
	if s[string(Recovery)] != "0" {
		return false
	}
	s[string(Recovery)] = "1"
	return true
}

// RaiseEvent gives NVML an event that carries no data. It logs nothing.
func (n *Node) RaiseEvent(index int, event Event) error {
	if _, err := n.gpu(index); err != nil {
		return err
	}
	return n.queue(event, Xid{GPU: index})
}

// ShareEvents hands every GPU's events to the set in which this GPU is registered.
// NVIDIA's mock NVML (k8s-test-infra) likewise gives them to any set that waits.
func (n *Node) ShareEvents(index int) error {
	return n.set(driverState, "events.to", strconv.Itoa(index))
}

func (n *Node) queueAftermath(xid Xid, told aftermath) error {
	var errs []error
	if told.otherEvent != 0 {
		errs = append(errs, n.RaiseEvent(xid.GPU, told.otherEvent))
	}
	for range told.xidEvents {
		errs = append(errs, n.queue(XidEvent, xid))
	}
	if told.needsReset { // gpu.c, where it logs Xid 154
		errs = append(errs, n.RaiseEvent(xid.GPU, RecoveryActionEvent))
	}
	return errors.Join(errs...)
}

func (n *Node) queue(event Event, xid Xid) error {
	instance := cmp.Or(xid.MIG, &Instance{NoInstance, NoInstance})
	line := fmt.Sprintln(xid.GPU, event, xid.Code, instance.GPUInstance, instance.ComputeInstance)
	if err := appendFile(n.path("sim", eventQueue), line); err != nil {
		return err
	}
	return n.ringBell()
}
