package model

import (
	"fmt"
	"strconv"
	"strings"
)

// PCI is a device's address as Xid lines spell it, "0000:3b:00": lower case,
// and without the function. The empty address is unknown.
type PCI string

// ParsePCI reads an address in the spelling of the kernel, the driver or NVML.
func ParsePCI(text string) (PCI, bool) {
	text, function, hasFunction := strings.Cut(text, ".")
	if hasFunction && (len(function) != 1 || function[0] < '0' || function[0] > '7') {
		return "", false
	}
	domainText, rest, _ := strings.Cut(text, ":")
	busText, deviceText, _ := strings.Cut(rest, ":")
	domain, domainErr := strconv.ParseUint(domainText, 16, 32)
	bus, busErr := strconv.ParseUint(busText, 16, 8)
	device, deviceErr := strconv.ParseUint(deviceText, 16, 8)
	if domainErr != nil || busErr != nil || deviceErr != nil {
		return "", false
	}
	if len(text) == len("0000:3b:00") && len(domainText) == 4 && len(busText) == 2 {
		return PCI(strings.ToLower(text)), true
	}
	return PCI(fmt.Sprintf("%04x:%02x:%02x", domain, bus, device)), true
}

// BusID returns the address as lspci prints it. A GPU is always function 0.
func (p PCI) BusID() string {
	if p == "" {
		return ""
	}
	return string(p) + ".0"
}
