package xid

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Diagnose says what a fault means. The driver's version may be empty.
func (p Policy) Diagnose(fault model.Fault, driverVersion string) model.Diagnosis {
	known := decode(fault, driverVersion)
	if override, ok := p.overrides[fault.Signal]; ok {
		known = override.apply(fault.Signal, known)
	}
	diagnosis := known.diagnosis(fault.Signal)
	if fault.Kind == model.SXid {
		diagnosis.Switch = fault.PCI
	}
	return diagnosis
}

// NeedsLine reports whether a signal's verdict depends on words that only the
// kernel log has.
func NeedsLine(signal model.Signal) bool {
	code := signal.Code
	return signal.Kind == model.Xid &&
		(code == NVLinkError || code == RecoveryChanged || isNVLink5(code))
}

// GroupKey returns all of a fault's text that a verdict can depend on, so that the
// lines of a storm can be counted together. Most of an Xid's detail, such as an
// address or a channel's number, is only for people.
//
// isOrdered marks a fault whose meaning depends on its place among the others.
func (*Parser) GroupKey(fault model.Fault) (key string, isOrdered bool) {
	switch {
	case fault.Kind.IsIndirect():
		return string(fault.Address) + fault.Driver + string(fault.Reason), false
	case fault.Kind != model.Xid, NeedsLine(fault.Signal), fault.Code == ContextSwitchTimeout:
		return fault.Line, true
	case fault.Code == ContainedECC:
		return fault.Line, false
	}
	cause, hasCause := CausedBy(fault)
	return fmt.Sprint(NamesChannel(fault), MayBeContained(fault), hasCause, cause), false
}

func (e entry) replace(old model.Diagnosis) model.Diagnosis {
	replaced := e.diagnosis(old.Signal)
	replaced.Switch = old.Switch
	return replaced
}

func (e entry) diagnosis(signal model.Signal) model.Diagnosis {
	return model.Diagnosis{
		Signal: signal, Name: e.name, Meaning: e.meaning,
		Reach: e.reach, State: e.state, Action: e.action,
		Weight: weigh(signal, e.effect),
	}
}

// weigh ranks the candidates for a root cause: first by the harm they do, and
// among equals a cause before the symptoms that it is known to bring.
func weigh(signal model.Signal, e effect) int {
	const step = 10
	weight := step * (1 + int(e.reach))
	if e.reach == model.ReachesNobody {
		weight += int(e.state)
	}
	switch signal.Kind {
	case model.SXid:
		return weight - 1
	case model.OffBus:
		return weight + 1
	case model.Unavailable:
		return weight - 2
	case model.Xid:
	default:
		return weight + weighIndirect(signal.Kind)
	}
	switch signal.Code {
	case DoubleBitECC:
		if e.reach == model.ReachesProcess {
			return weight + 1 // the Xid 94 that it brings reaches as far
		}
	case ChannelRemoved:
		return int(e.reach)
	case RecoveryChanged, 171, 172: // commentary on another fault
		return step / 2
	case 43, 64, UncontainedECC, ContextSwitchTimeout, FirmwareTimeout:
		return weight - 1
	case FellOffBus:
		return weight + 2
	}
	return weight
}

func decode(fault model.Fault, driverVersion string) entry {
	switch fault.Kind {
	case model.SXid:
		return decodeSXid(fault)
	case model.OffBus:
		return lostGPU
	case model.InitFailed:
		return decodeInit(fault)
	case model.Unavailable:
		return unavailable
	case model.Xid:
	default:
		if fault.Kind.IsIndirect() {
			return decodeIndirect(fault)
		}
		return unknownXid // its number is no Xid
	}
	known, ok := catalog[fault.Code]
	switch code := fault.Code; {
	case !ok:
		return unknownXid
	case code == ChannelRemoved:
		return decodeRemoval(known, fault)
	case code == NVLinkError:
		return decodeNVLink(known, fault.Detail)
	case code == ContainedECC:
		return decodeContained(known, fault.Detail)
	case code == RecoveryChanged:
		return decodeRecovery(known, fault)
	case isNVLink5(code):
		return decodeNVLink5(known, fault, driverVersion)
	}
	return known
}

// What follows reads each detail from its end. Its start may be the tail of a
// thread's name, which the workload chooses.

// CausedBy returns the earlier Xid that an Xid 45 blames.
func CausedBy(fault model.Fault) (code int, ok bool) {
	if fault.Signal != (model.Signal{Kind: model.Xid, Code: ChannelRemoved}) {
		return 0, false
	}
	words := strings.TrimRight(fault.Detail, "0123456789")
	if !strings.HasSuffix(words, " caused by previous Xid ") {
		return 0, false
	}
	code, err := strconv.Atoi(fault.Detail[len(words):])
	return code, err == nil
}

// decodeRemoval tells a channel that trouble in the hardware took away from one
// that was merely cleaned up.
func decodeRemoval(known entry, fault model.Fault) entry {
	cause, ok := CausedBy(fault)
	if ok && catalog[cause].effect != application {
		known.effect = contained
		known.meaning = fmt.Sprintf("The driver ended a process's work on the GPU because of an earlier Xid %d, whose own line says what the GPU needs.", cause)
	}
	return known
}

// Blackwell logs a dead GSP under the code of a contained error, and ends every
// channel: see kgspServiceFatalHwError_GB100 in the driver.
var deadFirmware = regexp.MustCompile(`GSP-RISCV instance \d+ .*fatal error(?: \(mask: 0x[[:xdigit:]]+\))?$`)

func decodeContained(known entry, detail string) entry {
	switch {
	case deadFirmware.MatchString(detail):
		return entry{needsReset, "fatal GSP error", "The processor of the GPU's firmware failed, and all work on the GPU is lost."}
	case strings.HasSuffix(detail, " RST: Yes, D-RST: No"), strings.HasSuffix(detail, " RST: Yes, D-RST: Yes"):
		known.state, known.action = model.Failed, model.ResetGPU
		known.meaning = "One application read memory that could not be corrected, and the driver asks for a reset."
	case strings.HasSuffix(detail, " D-RST: Yes"):
		known.state, known.action = model.Draining, model.ResetWhenIdle
	}
	return known
}

// Drivers differ in the action's name, so only its number is read.
var recoveryChange = regexp.MustCompile(` to 0x([[:xdigit:]]{1,4}) \([^()]*\)$`)

// RecoveryAsked returns the recovery action that an Xid 154 changes to.
func RecoveryAsked(fault model.Fault) model.Optional[model.Recovery] {
	if fault.Signal != (model.Signal{Kind: model.Xid, Code: RecoveryChanged}) {
		return model.Optional[model.Recovery]{}
	}
	match := recoveryChange.FindStringSubmatch(fault.Detail)
	if match == nil {
		return model.Optional[model.Recovery]{}
	}
	return model.Some(model.Recovery(hex(match[1])))
}

func decodeRecovery(known entry, fault model.Fault) entry {
	asked := RecoveryAsked(fault)
	if !asked.Known {
		return known
	}
	recovery := recoveryEntry(asked.Value)
	recovery.name = known.name
	return recovery
}

// DiagnoseRecovery says what the driver's recovery action means, as NVML reads it.
func DiagnoseRecovery(recovery model.Recovery) model.Diagnosis {
	return recoveryEntry(recovery).diagnosis(model.Signal{Kind: model.Xid, Code: RecoveryChanged})
}

// recoveryEntry never fails a run or a GPU: an error on one GPU makes the driver
// ask for a reboot on its healthy neighbours too.
func recoveryEntry(recovery model.Recovery) entry {
	asks := func(action model.Action, what string) entry {
		return entry{effect: effect{model.ReachesNobody, model.Draining, action}, meaning: "The driver asks " + what + "."}
	}
	switch recovery {
	case model.RecoveryNone:
		return entry{effect: harmless, meaning: "The driver no longer asks for any recovery."}
	case model.RecoveryReset:
		return asks(model.ResetGPU, "for a reset of the GPU")
	case model.RecoveryBusReset:
		return asks(model.ResetGPU, "for a reset of the GPU's PCIe bus")
	case model.RecoveryReboot, model.RecoverySystemReboot:
		return asks(model.RebootNode, "for a reboot of the node")
	case model.RecoveryDrainP2P:
		return asks(model.ResetWhenIdle, "that peer-to-peer traffic be drained")
	case model.RecoveryDrainAndReset:
		return asks(model.ResetWhenIdle, "that the GPU be drained, then reset")
	case model.RecoveryIMEXDomain:
		return asks(model.Inspect, "that the IMEX domain be recovered")
	default:
		return asks(model.Inspect, fmt.Sprintf("for recovery action %d, which gpuwitness does not know", recovery))
	}
}

// hex reads digits that a pattern has already checked.
func hex(digits string) uint32 {
	number, _ := strconv.ParseUint(digits, 16, 32)
	return uint32(number)
}
