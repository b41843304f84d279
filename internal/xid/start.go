package xid

import (
	"regexp"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// reasonLasts is for how many of the log's messages a reason waits for the failure that it explains.
const reasonLasts = 100

// A startParser reads why the driver could not take a GPU, or start it. The line that
// tells of the failure seldom says why, and those before it do: see nv_pci_probe,
// rm_is_supported_device and RmInitAdapter in the driver.
type startParser struct {
	reason  model.Reason
	subject model.PCI // of the reason; empty if its line names none
	left    int

	unmapped []model.PCI // GPUs with a BAR that has no address

	named   model.PCI // by a message of several lines
	settled model.PCI // whose failed probe needs no further fault
	// A GPU that the driver does not support, or that is another driver's, may be there on
	// purpose. It counts only if the driver then has no GPU at all.
	passedOver    model.Fault
	isPassthrough bool
}

var (
	initFailed   = regexp.MustCompile(`^(?:GPU ` + address + `: )?RmInitAdapter failed!(?: \((0x[[:xdigit:]]+):)?`)
	gpuNamed     = regexp.MustCompile(`^The NVIDIA v?GPU ` + address)
	namedGoesOn  = regexp.MustCompile(`^(?:\(PCI ID: |(?:installed )?in this (?:vGPU host )?system |` + noAnswers + `)`)
	invalidBAR   = regexp.MustCompile(`^(?:This PCI I/O region assigned to your NVIDIA device is invalid:.*)?BAR(\d) is \d+M @ \w+ \(PCI:` + address)
	ignoredVF    = regexp.MustCompile(`^(?:Ignoring|Aborting) probe for VF ` + address)
	legacyGPU    = regexp.MustCompile(`^ignoring the legacy GPU ` + address)
	alreadyBound = regexp.MustCompile(`^GPU ` + address + ` is already bound to ([\w-]+)`)
	noGPUTaken   = regexp.MustCompile(`^(?:None of the NVIDIA (?:devices|graphics adapters) were initialized|No NVIDIA (?:GPU found|devices probed|graphics adapter probed))`)

	missingFirmware = regexp.MustCompile(`^(?:Direct firmware load for nvidia/[\d.]+/gsp(?:_[a-z]{2}\d+x?)?\.bin failed|firmware: failed to load nvidia/[\d.]+/gsp(?:_[a-z]{2}\d+x?)?\.bin)`)
)

// reasonLines are the driver's words for why a start is about to fail.
var reasonLines = []struct {
	pattern *regexp.Regexp
	reason  model.Reason
}{
	{regexp.MustCompile(`^\w+: No firmware image found`), noFirmware},
	{regexp.MustCompile(`^\w+: GSP firmware [\w ]*version (?:mismatch|unknown or malformed)`), wrongFirmware},
	{regexp.MustCompile(`^\w+: unexpected WPR2 already up`), firmwareLeftRunning},
	{regexp.MustCompile(`^\w+: CPU does not support confidential compute`), confidentialMode},
	{regexp.MustCompile(`^Open nvidia.ko is only ready for use on Data Center GPUs`), needsProprietary},
	{regexp.MustCompile(`^(?:GPU \S+ )?GPU does not have the necessary power cables`), noPower},
	{regexp.MustCompile(`^(?:This is a 64-bit BAR mapped above|No address space to allocate resized BAR|Fatal Error while attempting to resize PCIe BARs)`), noAddressSpace},
	{regexp.MustCompile(`^(?:Can't find an IRQ for your|(?:GPU \S+ )?(?:No interrupts of any type|request_irq\(\) failed))`), noInterrupt},
	{regexp.MustCompile(`^request_mem_region failed for`), otherDriver},
}

func (s *startParser) note(subject model.PCI, reason model.Reason) {
	s.subject, s.reason, s.left = subject, reason, reasonLasts
}

// age passes one message.
func (s *startParser) age() { s.left = max(s.left-1, 0) }

func (s *startParser) takeReason(subject model.PCI) model.Reason {
	if s.left == 0 || s.subject != "" && subject != "" && s.subject != subject {
		if slices.Contains(s.unmapped, subject) {
			return noAddressSpace
		}
		return ""
	}
	s.left = 0
	return s.reason
}

// parse reads one of the driver's messages, without its prefix.
func (s *startParser) parse(text string, isSaved bool) (model.Fault, bool) {
	named := s.named
	s.named = ""
	if match := initFailed.FindStringSubmatch(text); match != nil {
		const firmwareFetchFailed = "0x61" // RM_INIT_FIRMWARE_FETCH_FAILED
		fault := newFault(model.InitFailed, matchedPCI(match), "")
		if fault.Reason = s.takeReason(fault.PCI); fault.Reason == "" && match[2] == firmwareFetchFailed {
			fault.Reason = noFirmware
		}
		return fault, true
	}
	if match := gpuNamed.FindStringSubmatch(text); match != nil {
		return s.parseVerdict(matchedPCI(match), text, isSaved)
	}
	if named != "" && namedGoesOn.MatchString(text) {
		return s.parseVerdict(named, text, isSaved)
	}
	if match := invalidBAR.FindStringSubmatch(text); match != nil {
		return s.parseInvalidBAR(match, isSaved)
	}
	if noGPUTaken.MatchString(text) {
		fault := s.passedOver
		s.passedOver = model.Fault{}
		return fault, fault.Kind != ""
	}
	s.noteCircumstance(text)
	return model.Fault{}, false
}

// parseInvalidBAR minds that some drivers go on without any BAR but the first, as a virtual GPU can.
func (s *startParser) parseInvalidBAR(match []string, isSaved bool) (model.Fault, bool) {
	const mostGPUs = 64
	subject, ok := model.ParsePCI(match[2])
	if ok && !slices.Contains(s.unmapped, subject) && len(s.unmapped) < mostGPUs {
		s.unmapped = append(s.unmapped, subject)
	}
	if !ok || match[1] != "0" && !isSaved {
		return model.Fault{}, false
	}
	return s.refuse(subject, noAddressSpace), true
}

func (s *startParser) noteCircumstance(text string) {
	if match := ignoredVF.FindStringSubmatch(text); match != nil {
		s.settled = matchedPCI(match)
	}
	if match := legacyGPU.FindStringSubmatch(text); match != nil {
		s.passedOver = s.refuse(matchedPCI(match), tooOld)
	}
	if match := alreadyBound.FindStringSubmatch(text); match != nil {
		s.isPassthrough = match[2] == PassthroughDriver || match[2] == "pci-stub"
		if !s.isPassthrough {
			s.passedOver = s.refuse(matchedPCI(match), otherDriver)
		}
	}
	if strings.HasPrefix(text, "The NVIDIA probe routine was not called for") && !s.isPassthrough && s.passedOver.Kind == "" {
		s.passedOver = s.refuse("", otherDriver)
	}
	for _, line := range reasonLines {
		if line.pattern.MatchString(text) {
			s.note("", line.reason)
		}
	}
}

// parseVerdict follows the message that starts "The NVIDIA GPU". It is one record in
// /dev/kmsg, and several lines in dmesg.
func (s *startParser) parseVerdict(subject model.PCI, text string, isSaved bool) (model.Fault, bool) {
	says := func(words string) bool { return strings.Contains(text, words) }
	switch {
	case subject == "":
		return model.Fault{}, false
	case says(noAnswers):
		s.settled = subject
		return newFault(model.OffBus, subject, ""), true
	case says("requires use of the NVIDIA open"):
		s.note(subject, needsOpen) // an initialisation fails for it too
		return s.refuse(subject, needsOpen), true
	case says("is not supported by open"), says("vGPU host system is not supported"):
		return s.refuseModel(subject, needsProprietary, isSaved)
	case says("is not supported by the"):
		return s.refuseModel(subject, unsupported, isSaved)
	default:
		s.named = subject
		return model.Fault{}, false
	}
}

// refuseModel passes over one GPU that the driver does not support, which may be a display card.
// More of them count at once: beside an NVSwitch, the driver does not say that it has taken none.
func (s *startParser) refuseModel(subject model.PCI, reason model.Reason, isSaved bool) (model.Fault, bool) {
	fault := s.refuse(subject, reason)
	if isSaved || s.passedOver.Reason == reason && s.passedOver.PCI != subject {
		return fault, true
	}
	s.passedOver = fault
	return model.Fault{}, false
}

func (s *startParser) refuse(subject model.PCI, reason model.Reason) model.Fault {
	fault := newFault(model.ProbeFailed, subject, "")
	fault.Reason, s.settled = reason, subject
	return fault
}

// probeFailed reads the kernel's word that a driver did not take a device.
func (s *startParser) probeFailed(line DeviceLine) (model.Fault, bool) {
	switch subject := line.Address.Device(); {
	case line.Driver == SwitchDriver, isNICDriver(line.Driver):
		return line.fault(model.ProbeFailed, ""), true
	case line.Driver != GPUDriver, subject == "":
		return model.Fault{}, false
	default:
		wasSettled := s.settled == subject
		fault := s.refuse(subject, s.takeReason(subject))
		s.settled = ""
		return fault, !wasSettled
	}
}
