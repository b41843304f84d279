// Package xid reads the kernel's messages about GPUs, their driver and the way to them,
// and says what they mean.
package xid

import (
	"bytes"
	"cmp"
	"math"
	"regexp"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// The driver's messages start with one of these.
const (
	GPUPrefix    = "NVRM: "
	SwitchPrefix = "nvidia-nvswitch"
)

const (
	xidPrefix = "Xid ("
	// oldGPUPrefix heads the complaints of the earlier open kernel modules.
	oldGPUPrefix = "NVRM "
)

// A Parser reads the messages of one log, in order: some take their meaning from those before.
type Parser struct {
	// IsSaved marks a saved log, which may be an excerpt and has nothing else to go by. More
	// lines count there: the agent has counters for corrected PCIe errors, which a noisy
	// disk can log without end, and it can wait for the line that settles a doubt.
	IsSaved bool

	announced model.PCI // whose serial number may follow
	start     startParser
	bus       busParser
	trace     traceParser
}

// Parse returns the Fault, Announcement or DriverLoaded that a message holds, or
// nil. The message must start where the kernel's text does. Nothing later in a
// line is searched for a prefix, because other programs' names appear there.
func (p *Parser) Parse(message []byte) model.Observation {
	p.start.age()
	if p.IsSaved && versionMismatch.Match(message) { // any container can bring that about
		return newFault(model.VersionMismatch, "", trimmed(message))
	}
	if bytes.HasPrefix(message, []byte(GPUPrefix)) || bytes.HasPrefix(message, []byte(oldGPUPrefix)) {
		line := trimmed(message)
		text := strings.TrimPrefix(line, GPUPrefix)
		if rest, ok := strings.CutPrefix(text, xidPrefix); ok {
			return parseXid(line, rest)
		}
		return p.parseNotice(line, strings.TrimPrefix(text, oldGPUPrefix))
	}
	if bytes.HasPrefix(message, []byte(SwitchPrefix)) {
		if fault := parseSXid(trimmed(message)); fault != nil {
			return fault
		}
	}
	fault, ok := p.parseKernel(message)
	if !ok {
		return nil
	}
	fault.Line = cmp.Or(fault.Line, trimmed(message))
	return fault
}

func trimmed(message []byte) string { return strings.TrimRight(string(message), " \t\r\n") }

// parseXid reads "PCI:0000:3b:00 GPU-I:05): 31, pid=7, name=python, Ch 08".
func parseXid(line, text string) model.Observation {
	fault, text, ok := parseHead(model.Xid, line, text)
	if !ok {
		return nil
	}
	fault.PID, fault.Comm, fault.Detail = cutProcess(text)
	return fault
}

// cutProcess splits "pid=7, name=python, " from the driver's own words.
func cutProcess(text string) (pid int, comm, detail string) {
	rest, ok := strings.CutPrefix(text, "pid=")
	if !ok {
		return 0, "", text
	}
	pidText, detail, _ := strings.Cut(rest, ", ")
	if number, rest, ok := cutNumber(pidText); ok && rest == "" && number <= math.MaxInt32 {
		pid = int(number)
	}
	if rest, ok := strings.CutPrefix(detail, "name="); ok {
		comm, detail = cutComm(rest)
	}
	if comm == "<unknown>" && pid == 0 {
		comm = ""
	}
	return pid, comm, detail
}

// cutComm splits a thread's name from the driver's words, at the last ", " that a
// name can reach. The name may itself hold one, so the split is a best guess,
// and no verdict is ever decoded from the start of a fault's detail.
func cutComm(text string) (comm, detail string) {
	reach := text[:min(commReach(text)+len(", "), len(text))]
	end := strings.LastIndex(reach, ", ")
	if end < 0 {
		comm, detail, _ = strings.Cut(text, ", ")
		return strings.TrimSuffix(comm, ","), detail
	}
	// After a very short name, the first comma of "Ch 00000008, intr" is in reach too.
	comm, detail = text[:end], text[end+len(", "):]
	if name, channel, ok := strings.Cut(comm, ", Ch "); ok && len(channel) == len("00000008") && followsChannel(detail) {
		return name, text[len(name)+len(", "):]
	}
	return comm, detail
}

// commReach returns how much of text the longest name can fill. The kernel log
// spells an unprintable byte of it in four.
func commReach(text string) int {
	const longestComm = 15
	end := 0
	for range longestComm {
		if strings.HasPrefix(text[min(end, len(text)):], `\x`) {
			end += len(`\x1b`) - 1
		}
		end++
	}
	return end
}

// followsChannel reports whether the driver prints such words after a channel's number.
// Before any others, that number is the end of a thread's name.
func followsChannel(detail string) bool {
	word, _, _ := strings.Cut(detail, " ")
	return word == "intr" || word == "engmask" || word == "errorString"
}

// parseSXid reads "nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, …".
func parseSXid(line string) model.Observation {
	_, text, _ := cutNumber(strings.TrimPrefix(line, SwitchPrefix))
	text, ok := strings.CutPrefix(text, ": SXid (")
	if !ok {
		return nil
	}
	fault, text, ok := parseHead(model.SXid, line, text)
	if !ok {
		return nil
	}
	fault.Detail = text
	return fault
}

// parseHead reads the device and the code that Xids and SXids start with.
func parseHead(kind model.FaultKind, line, text string) (fault model.Fault, rest string, ok bool) {
	device, text, _ := strings.Cut(text, "): ")
	address, instances, _ := strings.Cut(strings.TrimPrefix(device, "PCI:"), " ")
	pci, isAddress := model.ParsePCI(address)
	code, text, isNumber := cutNumber(text)
	if !isAddress || !isNumber || code > math.MaxInt32 || text != "" && text[0] != ',' {
		return model.Fault{}, "", false
	}
	fault = newFault(kind, pci, line)
	fault.Code = int(code)
	fault.GPUInstance = numberAfter(instances, "GPU-I:")
	fault.ComputeInstance = numberAfter(instances, "GPU-CI:")
	return fault, strings.TrimLeft(text, ", "), true
}

func numberAfter(text, label string) model.Optional[int] {
	_, text, _ = strings.Cut(text, label)
	if number, _, ok := cutNumber(text); ok {
		return model.Some(int(number))
	}
	return model.Optional[int]{}
}

func newFault(kind model.FaultKind, pci model.PCI, line string) model.Fault {
	return model.Fault{Signal: model.Signal{Kind: kind}, Source: model.KernelLog, PCI: pci, Line: line}
}

const (
	address   = `([[:xdigit:]]{4,8}:[[:xdigit:]]{2}:[[:xdigit:]]{2}(?:\.[0-7])?)`
	function  = `([[:xdigit:]]{4,8}:[[:xdigit:]]{2}:[[:xdigit:]]{2}\.[0-7])`
	noAnswers = "fallen off the bus and is not responding"
)

var (
	announcement = regexp.MustCompile(`^GPU at (?:PCI:)?` + address + `: (GPU-[\w-]+)$`)
	boardSerial  = regexp.MustCompile(`^GPU Board Serial Number: (\w+)$`)
	lostSerial   = regexp.MustCompile(`^GPU ` + address + `: GPU serial number is (\w+)\.$`)
	offBus       = regexp.MustCompile(`^GPU (?:at )?` + address + `(?:: GPU)? has fallen off the bus`)
	removedInUse = regexp.MustCompile(`^Attempting to remove device ` + address + ` with non-zero usage count`)
	banner       = regexp.MustCompile(`^loading NVIDIA UNIX .*?Kernel Module(?: for \w+)? +(\d+(?:\.\d+)+)`)

	versionMismatch = regexp.MustCompile(`^(?:NVRM: API mismatch: the client |nvidia-nvswitch: Version mismatch, )`)

	// gpuInstance is the driver's own count, which is neither a minor number nor NVML's index.
	gpuInstance = regexp.MustCompile(`^GPU\d+ `)
	uvmOwnFatal = regexp.MustCompile(`^nvidia-uvm: \S+ \w+\[pid:\d+\] Encountered a global fatal error`)
)

const (
	failedCheck = `^\w+: (?:Check|Assertion) failed: `
	failedCall  = `^\w+: (?:GspRm(?:Alloc|Control|Free) failed: [\w=; ]+ status=|rpcSendMessage failed with status )`
)

// unaddressedLines are the driver's words for trouble that it does not tie to a GPU.
var unaddressedLines = []struct {
	pattern *regexp.Regexp
	kind    model.FaultKind
}{
	{regexp.MustCompile(failedCheck + `GPU lost from the bus \[NV_ERR_GPU_IS_LOST\]|` + failedCall + `0x0000000f(?:$| for fn )`), model.LossReported},
	{regexp.MustCompile(failedCheck + `Reset required \[NV_ERR_RESET_REQUIRED\]|` + failedCall + `0x00000062(?:$| for fn )`), model.ResetRequired},
	{regexp.MustCompile(`^\w+: uvm encountered global fatal error`), model.UVMFatal},
	{regexp.MustCompile(`^knvlink\w+: (?:Failed to update Rx Detect Link mask|Getting peer\d's postRxDetLinkMask failed)`), model.NVLinkDiscovery},
}

// parseNotice reads the driver's messages that are not Xids.
func (p *Parser) parseNotice(line, text string) model.Observation {
	announced := p.announced
	p.announced = ""
	if match := announcement.FindStringSubmatch(text); match != nil {
		p.announced = matchedPCI(match)
		return model.Announcement{PCI: p.announced, UUID: match[2]}
	}
	if match := boardSerial.FindStringSubmatch(text); match != nil && announced != "" {
		return model.Announcement{PCI: announced, Serial: match[1]}
	}
	if match := lostSerial.FindStringSubmatch(text); match != nil {
		return model.Announcement{PCI: matchedPCI(match), Serial: match[2]}
	}
	if match := offBus.FindStringSubmatch(text); match != nil {
		return newFault(model.OffBus, matchedPCI(match), line)
	}
	if match := removedInUse.FindStringSubmatch(text); match != nil && matchedPCI(match) != "" {
		return newFault(model.RemovedInUse, matchedPCI(match), line)
	}
	if match := banner.FindStringSubmatch(text); match != nil {
		p.start = startParser{unmapped: p.start.unmapped}
		return model.DriverLoaded{Version: match[1]}
	}
	text = text[len(gpuInstance.FindString(text)):]
	for _, known := range unaddressedLines {
		if known.pattern.MatchString(text) {
			return newFault(known.kind, "", line)
		}
	}
	if fault, ok := p.start.parse(text, p.IsSaved); ok {
		fault.Line = line
		return fault
	}
	return nil
}

// matchedPCI returns the address in a pattern's first group, if it took part.
func matchedPCI(match []string) model.PCI {
	pci, _ := model.ParsePCI(match[1])
	return pci
}
