package xid

import (
	"regexp"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// The catalog judges one line. Each function here rewrites its diagnosis for what
// happened around that line.

// AfterException is an Xid 109 that follows an Xid 13, and so belongs to that
// application's fault.
func AfterException(timeout model.Diagnosis) model.Diagnosis {
	d := entry{application, timeout.Name, "An application's faulting GPU kernel could not be switched out."}.replace(timeout)
	d.Weight--
	return d
}

// Collateral is the loss of a channel to another application's fault.
func Collateral(loss model.Diagnosis) model.Diagnosis {
	d := entry{contained, loss.Name, "The driver ended this process's work on the GPU because of another application's fault."}.replace(loss)
	d.Weight = 0
	return d
}

// Unexplained is a fault whose reach depends on lines that were not read.
func Unexplained(fault model.Diagnosis) model.Diagnosis {
	unsure := suspect
	if fault.Code == ContextSwitchTimeout {
		unsure.reach = model.ReachesProcess // one channel is lost in any case
	}
	return entry{unsure, fault.Name, fault.Meaning + " The kernel log's lines that tell how far it reached are missing."}.replace(fault)
}

// A double-bit error elsewhere than in the framebuffer names the cache or register file.
var notFramebuffer = regexp.MustCompile(`has been detected on GPU in the (?:[^f]|f[^r])`)

// MayBeContained reports whether a fault is a double-bit error that the driver may
// confine to the process which reads that memory.
func MayBeContained(fault model.Fault) bool {
	return fault.Signal == model.Signal{Kind: model.Xid, Code: DoubleBitECC} && !notFramebuffer.MatchString(fault.Detail)
}

// Contained is such an error, if the driver does.
func Contained(doubleBit model.Diagnosis) model.Diagnosis {
	return entry{effect{model.ReachesProcess, model.Draining, model.ResetWhenIdle}, doubleBit.Name, doubleBit.Meaning}.replace(doubleBit)
}

// ShowsContainment reports whether a fault is one that the driver logs beside a
// double-bit error which it has contained.
func ShowsContainment(fault model.Fault) bool {
	return fault.Kind == model.Xid && (fault.Code == RepairRecorded || fault.Code == ContainedECC) ||
		RecoveryAsked(fault) == model.Some(model.RecoveryDrainAndReset)
}

// SlowFirmware is an Xid 119 after which the GPU may well go on.
func SlowFirmware(timeout model.Diagnosis) model.Diagnosis {
	return entry{wearing, timeout.Name, "The GPU's firmware was too slow to answer a call."}.replace(timeout)
}

// LogsFatalTimeouts reports whether a driver asks for a reset, with an Xid 154, when
// it gives up on the firmware. See _kgspHandleFatalTimeout there.
func LogsFatalTimeouts(driverVersion string) bool {
	major, _, _ := cutNumber(driverVersion)
	return major >= 580
}

// MarkedForReset is a fault after which the driver gave the whole GPU up.
func MarkedForReset(fault model.Diagnosis) model.Diagnosis {
	return entry{needsReset, fault.Name, unavailable.meaning}.replace(fault)
}

// MayFollowPeer reports whether a signal is one that a link raises when the GPU
// at its other end is lost.
func MayFollowPeer(signal model.Signal) bool {
	return signal.Kind == model.SXid || signal.Kind == model.Xid && (signal.Code == NVLinkError || signal.Code == linkDown.code)
}

// FromPeer is the fault of a link which only lost its other end.
func FromPeer(link model.Diagnosis) model.Diagnosis {
	return entry{harmless, link.Name, "A link went down because the GPU at its other end was lost."}.replace(link)
}

// Unplaced is a fatal SXid whose GPU cannot be told.
func Unplaced(link model.Diagnosis) model.Diagnosis {
	return entry{switchOnly, link.Name, link.Meaning}.replace(link)
}

// An Outage is how dead a fault leaves a GPU.
type Outage int

// The outages, least first.
const (
	StillRuns    Outage = iota // new work may start on it
	FirmwareDead               // nothing runs until it is reset
	OffTheBus
)

// OutageOf says how dead a diagnosis leaves its GPU.
func OutageOf(d model.Diagnosis) Outage {
	switch {
	case d.Reach < model.ReachesHolders:
		return StillRuns
	case d.Kind == model.OffBus, d.Kind == model.Xid && d.Code == FellOffBus:
		return OffTheBus
	case d.Kind == model.Unavailable:
		return FirmwareDead
	case d.Kind != model.Xid:
		return StillRuns
	}
	switch d.Code {
	case ContainedECC, FirmwareTimeout, FirmwareCrash, MemorySubsystemError:
		return FirmwareDead
	default:
		return StillRuns
	}
}
