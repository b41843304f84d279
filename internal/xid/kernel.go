package xid

import (
	"bytes"
	"regexp"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// The names under which drivers take NVIDIA's devices.
const (
	GPUDriver         = "nvidia"
	SwitchDriver      = "nvidia-nvswitch"
	PassthroughDriver = "vfio-pci" // for a virtual machine
)

// A DeviceLine is a message that the kernel headed with a PCI device: "pcieport 0000:00:01.2: text".
type DeviceLine struct {
	Driver  string
	Address model.PCIFunction
	Text    string
}

// A port's service adds its number to the address, and a NIC's driver the interface's name.
var deviceHead = regexp.MustCompile(`^([\w-]+) ` + function + `(?::pcie\d+| [\w.-]+)?: +`)

// ParseDeviceLine takes a message's head apart.
func ParseDeviceLine(message []byte) (DeviceLine, bool) {
	const domain = len("0000")
	if _, second, _ := bytes.Cut(message, []byte(" ")); len(second) <= domain+1 || second[domain] != ':' && second[domain+1] != ':' {
		return DeviceLine{}, false // most of a log, which no pattern need see
	}
	match := deviceHead.FindSubmatch(message)
	if match == nil {
		return DeviceLine{}, false
	}
	address, ok := model.ParsePCIFunction(string(match[2]))
	return DeviceLine{string(match[1]), address, string(bytes.TrimSpace(message[len(match[0]):]))}, ok
}

// parseKernel reads a message that is not the GPU driver's own.
//
// Some of the kernel's lines start with a process's name, which is up to 15 bytes of a
// tenant's choice, and go on to a file's name. So every pattern is tied to the start of
// the message, and asks for more there than a name can hold.
func (p *Parser) parseKernel(message []byte) (model.Fault, bool) {
	if device, ok := ParseDeviceLine(message); ok {
		return p.parseDeviceLine(device)
	}
	starts := func(prefix string) bool { return bytes.HasPrefix(message, []byte(prefix)) }
	switch {
	case starts("{"), starts(RecordPrefix):
		return p.bus.parseFirmwareRecord(string(message))
	case starts("DMAR:"), starts("AMD-Vi: "), starts("arm-smmu"):
		return parseIOMMU(string(message))
	case starts("nvidia-uvm: "):
		return indirect(model.UVMFatal), uvmOwnFatal.Match(message)
	}
	if bytes.Contains(message, []byte(": probe of ")) {
		if match := oldProbeFailure.FindSubmatch(message); match != nil {
			address, _ := model.ParsePCIFunction(string(match[2]))
			return p.start.probeFailed(DeviceLine{Driver: string(match[1]), Address: address})
		}
	}
	return p.trace.parse(message, p.IsSaved)
}

// Linux 6.9 moved the address to the head of this line.
var oldProbeFailure = regexp.MustCompile(`^([\w-]+): probe of ` + function + ` failed with error`)

func (p *Parser) parseDeviceLine(line DeviceLine) (model.Fault, bool) {
	if strings.HasPrefix(line.Text, "probe with driver "+line.Driver+" failed with error") {
		return p.start.probeFailed(line)
	}
	if line.Driver == GPUDriver && missingFirmware.MatchString(line.Text) {
		p.start.note(line.Address.Device(), noFirmware)
		return model.Fault{}, false
	}
	if fault, ok := p.bus.parse(line); ok {
		return fault, fault.Kind != model.AERCorrected || p.IsSaved
	}
	if amdEvent.MatchString(line.Text) {
		return parseAMDEvent(line)
	}
	return parseNIC(line)
}

func indirect(kind model.FaultKind) model.Fault {
	return model.Fault{Signal: model.Signal{Kind: kind}, Source: model.KernelLog}
}

// fault returns a fault of the device that the line is about.
func (l DeviceLine) fault(kind model.FaultKind, reason model.Reason) model.Fault {
	fault := indirect(kind)
	fault.Address, fault.Driver, fault.Reason = l.Address, l.Driver, reason
	return fault
}
