package simnode

import (
	"fmt"
	"strconv"
)

// Each H100 has Links NVLinks, dealt in turn to the node's four NVSwitches.
const (
	Links    = 18
	switches = 4
)

// A Port is one link of an NVSwitch.
type Port struct{ Switch, Number int }

// PortOf returns the other end of a GPU's link.
func PortOf(gpu, link int) Port {
	const mostPerSwitch = (Links + switches - 1) / switches
	return Port{Switch: link % switches, Number: gpu*mostPerSwitch + link/switches}
}

// PCI returns the address of the port's switch, without the function.
func (p Port) PCI() string { return fmt.Sprintf("0000:%02x:00", 0x05+p.Switch) }

func (s state) connectLinks(gpu int) {
	s["link.count"] = strconv.Itoa(Links)
	for link := range Links {
		port := PortOf(gpu, link)
		s[partKey("link", link, "up")] = "1"
		s[partKey("link", link, "errors")] = "0"
		s[partKey("link", link, "pci")] = port.PCI()
		s[partKey("link", link, "port")] = strconv.Itoa(port.Number)
	}
}

// LinkUp is the reading that says whether one of a GPU's NVLinks is up.
func LinkUp(link int) Reading { return Reading(partKey("link", link, "up")) }

// LinkErrors is the reading that counts one NVLink's errors.
func LinkErrors(link int) Reading { return Reading(partKey("link", link, "errors")) }

// An SXid is an NVSwitch's fault.
type SXid struct {
	Port  Port
	Code  int
	Fatal bool
}

// RaiseSXid logs the three lines that the driver prints for one SXid.
func (n *Node) RaiseSXid(sxid SXid) error {
	word, severity := "Non-fatal", 0
	if sxid.Fatal {
		word, severity = "Fatal", 1
	}
	port := sxid.Port
	prefix := fmt.Sprintf("nvidia-nvswitch%d: SXid (PCI:%s.0): %05d, ", port.Switch, port.PCI(), sxid.Code)
	return n.Log(
		prefix+fmt.Sprintf("%s, Link %02d port error (First)", word, port.Number),
		prefix+fmt.Sprintf("Severity %d Engine instance %02d Sub-engine instance 00", severity, port.Number),
		prefix+"Data {0x10000000, 0x10000000, 0x00000000, 0x00000000}",
	)
}
