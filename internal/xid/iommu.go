package xid

import (
	"regexp"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Intel's and older AMD kernels leave the domain out.
const requester = `((?:[[:xdigit:]]{4}:)?[[:xdigit:]]{2}:[[:xdigit:]]{2}\.[0-7])`

var (
	// See dmar_fault_do_one in Linux. Some releases put "0x" before the bus and the device.
	intelFault = regexp.MustCompile(`^DMAR: ?(?:DMAR:)?\[DMA (?:Read|Write)[^\]]*\] Request device \[` + requester + `\]`)
	// Arm's driver names the device from Linux 6.14. A fault in a process's own address
	// space, whose ssid is not zero, is how that process's bad pointer shows.
	armFault = regexp.MustCompile(`^arm-smmu-v3 \S+ event: F_\w+ client: ` + requester + ` sid: \w+ ssid: (?:0x)?0\b`)

	amdEvent  = regexp.MustCompile(`^(?:AMD-Vi: )?Event logged \[(?:IO_PAGE_FAULT|INVALID_DEVICE_REQUEST|ILLEGAL_DEV_TABLE_ENTRY) `)
	amdDevice = regexp.MustCompile(`\[\w+ device=` + requester)
)

// parseIOMMU reads the lines that an IOMMU logs under its own name.
func parseIOMMU(text string) (model.Fault, bool) {
	if amdEvent.MatchString(text) {
		return parseAMDEvent(DeviceLine{Text: text})
	}
	match := intelFault.FindStringSubmatch(strings.ReplaceAll(text, "0x", ""))
	if match == nil {
		match = armFault.FindStringSubmatch(text)
	}
	if match == nil {
		return model.Fault{}, false
	}
	return DeviceLine{Address: requesterAt(match[1])}.fault(model.IOMMUFault, ""), true
}

// parseAMDEvent reads an event that is headed by the device, or else names it.
func parseAMDEvent(line DeviceLine) (model.Fault, bool) {
	if match := amdDevice.FindStringSubmatch(line.Text); match != nil {
		line = DeviceLine{Address: requesterAt(match[1])}
	}
	return line.fault(model.IOMMUFault, ""), line.Address != ""
}

func requesterAt(text string) model.PCIFunction {
	if strings.Count(text, ":") == 1 {
		text = "0000:" + text
	}
	address, _ := model.ParsePCIFunction(text)
	return address
}
