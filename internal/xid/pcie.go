package xid

import (
	"regexp"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A busParser reads the lines of Linux's drivers/pci. One error takes several, and
// this remembers enough of them to count it once.
type busParser struct {
	// told is the error that a port or the firmware has announced, and whose details are to come.
	told busError
	// isResetTold says that a fault already stands for the link's reset, and
	// isFailureTold that one stands for the failure to recover.
	isResetTold, isFailureTold bool
	emptied                    model.PCIFunction // the port whose slot is known to be going down

	recordKind model.FaultKind // of the section of a firmware's record that is being read
}

type busError struct {
	device model.PCI
	kind   model.FaultKind
}

// Linux 6.8 changed "Corrected" to "Correctable".
const severity = `(Correct(?:ed|able)|Uncorrect(?:ed|able) \((?:Non-)?Fatal\))`

var (
	errorReceived = regexp.MustCompile(`^(?:Multiple )?` + severity + ` error (?:message )?received(?::| from) ` + function)
	errorDetails  = regexp.MustCompile(`^PCIe Bus Error: (?:severity=)?` + severity)
	cannotRecover = regexp.MustCompile(`^(?:can't recover \(|device has no AER-aware driver)`)
	notRecovered  = regexp.MustCompile(`^[Dd]evice recovery failed`)
	linkReset     = regexp.MustCompile(`^(?:(?:Root|Downstream) Port link has been reset|subordinate device reset failed)`)
	containment   = regexp.MustCompile(`^DPC:? containment event`)
	slotEvent     = regexp.MustCompile(`^(?:pciehp: )?[Ss]lot\([^)]*\): (.*?)(?: event)?$`)
	inaccessible  = regexp.MustCompile(`^(?:(?:Unable to|can't) change power state from \w+ to \w+(?:, device| \(config space) inaccessible` +
		`|not ready \d+ms after [\w -]+; giving up)`)
)

func severityKind(words string) model.FaultKind {
	switch {
	case strings.HasPrefix(words, "Correct"):
		return model.AERCorrected
	case strings.HasSuffix(words, "(Fatal)"):
		return model.AERFatal
	default:
		return model.AERNonFatal
	}
}

// ErrorSource returns the device that a root port names as the source of an error, and so is below it.
func (l DeviceLine) ErrorSource() (model.PCIFunction, bool) {
	match := errorReceived.FindStringSubmatch(strings.TrimPrefix(l.Text, "AER: "))
	if match == nil {
		return "", false
	}
	source, ok := model.ParsePCIFunction(match[2])
	return source, ok && !strings.HasSuffix(match[2], ":00:00.0") // some ports do not record the source
}

// IsCaughtInRecovery reports whether the device is below the port whose error the kernel is handling.
func (l DeviceLine) IsCaughtInRecovery() bool {
	return cannotRecover.MatchString(strings.TrimPrefix(l.Text, "AER: "))
}

// IsLinkUp reports whether a hot-plug slot has its link back.
func (l DeviceLine) IsLinkUp() bool {
	match := slotEvent.FindStringSubmatch(l.Text)
	return match != nil && match[1] == "Link Up"
}

func (b *busParser) parse(line DeviceLine) (model.Fault, bool) {
	text := strings.TrimPrefix(line.Text, "AER: ")
	if source, ok := line.ErrorSource(); ok {
		return b.announce(source, severityKind(errorReceived.FindStringSubmatch(text)[1])), true
	}
	if match := errorDetails.FindStringSubmatch(text); match != nil {
		kind := severityKind(match[1])
		wasTold := b.told == busError{line.Address.Device(), kind}
		b.begin(kind)
		return line.fault(kind, ""), !wasTold
	}
	if match := slotEvent.FindStringSubmatch(text); match != nil {
		return line.fault(model.LinkDown, ""), b.isSurprise(line.Address, match[1])
	}
	switch {
	case containment.MatchString(text):
		b.begin(model.DPC)
		return line.fault(model.DPC, ""), true
	case linkReset.MatchString(text):
		wasTold := b.isResetTold
		b.isResetTold = false
		return line.fault(model.AERFatal, ""), !wasTold // the kernel resets a link for no other reason
	case line.IsCaughtInRecovery():
		isNVIDIA := line.Driver == GPUDriver || line.Driver == SwitchDriver
		b.isFailureTold = b.isFailureTold || isNVIDIA
		return line.fault(model.AERUnrecovered, ""), isNVIDIA
	case notRecovered.MatchString(text):
		wasTold := b.isFailureTold
		b.isFailureTold = false
		return line.fault(model.AERUnrecovered, ""), !wasTold
	default:
		return line.fault(model.LinkDown, noAnswer), inaccessible.MatchString(text)
	}
}

func (b *busParser) begin(kind model.FaultKind) {
	b.told = busError{}
	b.isResetTold = b.isResetTold || kind == model.AERFatal || kind == model.DPC
}

func (b *busParser) announce(source model.PCIFunction, kind model.FaultKind) model.Fault {
	b.isResetTold, b.isFailureTold = false, false
	b.begin(kind)
	b.told = busError{source.Device(), kind}
	return DeviceLine{Address: source}.fault(kind, "")
}

// isSurprise reports whether a slot's event is the first word of a loss that nobody asked for.
func (b *busParser) isSurprise(port model.PCIFunction, event string) bool {
	switch event {
	case "Link Down", "Card not present", "Power fault":
		wasKnown := b.emptied == port
		b.emptied = port
		return !wasKnown
	case "Powering off due to button press", "Button press: will power off in 5 sec":
		b.emptied = port
	case "Link Up", "Card present", "Button cancel", "Button press: canceling request to power off":
		b.emptied = ""
	}
	return false
}

// RecordPrefix heads each line of a firmware's record, after its number if it has one.
const RecordPrefix = "[Hardware Error]: "

// Where the firmware handles errors first, it hands Linux a record of each (APEI, or
// GHES), which takes a line for each field: see cper_print_pcie there.
var (
	recordField   = regexp.MustCompile(`^(?:\{\d+\})?\[Hardware Error\]: +(.*\S)`)
	recordSection = regexp.MustCompile(`^(?:event severity:|Error \d+, type:) (\w+)$`)
	recordDevice  = regexp.MustCompile(`^device_id: ` + function + `$`)
	recordKinds   = map[string]model.FaultKind{"corrected": model.AERCorrected, "recoverable": model.AERNonFatal, "fatal": model.AERFatal}
)

func (b *busParser) parseFirmwareRecord(text string) (model.Fault, bool) {
	field := recordField.FindStringSubmatch(text)
	if field == nil {
		return model.Fault{}, false
	}
	if match := recordSection.FindStringSubmatch(field[1]); match != nil {
		b.recordKind = recordKinds[match[1]]
	}
	match := recordDevice.FindStringSubmatch(field[1])
	if match == nil || b.recordKind == "" {
		return model.Fault{}, false
	}
	source, ok := model.ParsePCIFunction(match[1])
	return b.announce(source, b.recordKind), ok
}
