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

// IgnoresPID reports whether a fault is sure to hit every holder, whatever came
// before it and whichever driver logged it.
func (p Policy) IgnoresPID(fault model.Fault) bool {
	mayTurnOutMilder := fault.Code == ContextSwitchTimeout || fault.Code == ChannelRemoved || NeedsLine(fault.Signal)
	return !mayTurnOutMilder && p.Diagnose(fault, "").Reach >= model.ReachesHolders
}

// AfterException turns the diagnosis of an Xid 109 into that of one which
// follows an Xid 13, and so belongs to that application's fault.
func AfterException(timeout model.Diagnosis) model.Diagnosis {
	d := entry{application, timeout.Name, "An application's faulting GPU kernel could not be switched out."}.diagnosis(timeout.Signal)
	d.Weight--
	return d
}

// MayFollowPeer reports whether a signal is one that a link raises when the GPU
// at its other end is lost.
func MayFollowPeer(signal model.Signal) bool {
	return signal.Kind == model.SXid || signal.Kind == model.Xid && (signal.Code == NVLinkError || signal.Code == linkDown.code)
}

// FromPeer turns a diagnosis into that of a link which only lost its other end.
func FromPeer(link model.Diagnosis) model.Diagnosis {
	return entry{harmless, link.Name, "A link went down because the GPU at its other end was lost."}.replace(link)
}

// Unplaced turns the diagnosis of a fatal SXid into that of one whose GPU cannot
// be told.
func Unplaced(link model.Diagnosis) model.Diagnosis {
	return entry{switchOnly, link.Name, link.Meaning}.replace(link)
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
	case model.InitFailed:
		return weight
	}
	switch signal.Code {
	case ChannelRemoved:
		return int(e.reach)
	case RecoveryChanged, 171, 172: // commentary on another fault
		return step / 2
	case 43, 64, 95, ContextSwitchTimeout, 119:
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
		return failedInit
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
		return decodeResetFlags(known, fault.Detail)
	case code == RecoveryChanged:
		return decodeRecovery(known, fault.Detail)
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

func decodeNVLink(known entry, detail string) entry {
	detail = strings.ToLower(detail)
	words := detail[max(strings.LastIndex(detail, "nvlink:"), 0):]
	if strings.HasPrefix(words, "nvlink: non-fatal") || strings.HasPrefix(words, "nvlink: nonfatal") {
		return entry{notable, known.name, "An NVLink had an error that the driver calls non-fatal."}
	}
	return known
}

func decodeResetFlags(known entry, detail string) entry {
	switch {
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

func decodeRecovery(known entry, detail string) entry {
	match := recoveryChange.FindStringSubmatch(detail)
	if match == nil {
		return known
	}
	recovery := recoveryEntry(model.Recovery(hex(match[1])))
	recovery.name = known.name
	return recovery
}

// EndsRecovery reports whether a diagnosis is the driver's word that a GPU
// needs no recovery any more.
func EndsRecovery(d model.Diagnosis) bool {
	return d.Kind == model.Xid && d.Code == RecoveryChanged && d.Meaning == recoveryEntry(model.RecoveryNone).meaning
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

// NamesChannel reports whether a fault's line speaks of a channel. Its pid is
// then that channel's owner. On other lines it may be whoever was calling the
// driver at the time.
func NamesChannel(fault model.Fault) bool {
	text := fault.Detail
	return hasWord(text, "channel") || hasWord(text, "Ch") || hasWord(text, "ChID") || hasWord(text, "Channel")
}

// hasWord is a pattern's \bword\b, at a speed that suits every line of a storm.
func hasWord(text, word string) bool {
	isInWord := func(i int) bool {
		return 0 <= i && i < len(text) && (text[i] == '_' || '0' <= text[i] && text[i] <= '9' || 'a' <= text[i]|0x20 && text[i]|0x20 <= 'z')
	}
	for from := 0; ; from++ {
		i := strings.Index(text[from:], word)
		if i < 0 {
			return false
		}
		if from += i; !isInWord(from-1) && !isInWord(from+len(word)) {
			return true
		}
	}
}

// hex reads digits that a pattern has already checked.
func hex(digits string) uint32 {
	number, _ := strconv.ParseUint(digits, 16, 32)
	return uint32(number)
}
