package model

import (
	"fmt"
	"slices"
	"strings"
)

// A NICReading is every RDMA device of the node, but for virtual functions of another.
type NICReading struct {
	At Uptime
	// Previous is when the counters were read before, with or without a report. It is zero at first.
	Previous Uptime
	NICs     []NICDevice
	// HasDefaultRoute is false while the node has none, as when the management NIC is down.
	HasDefaultRoute bool
	// Lent holds the devices that are on the bus, but may have gone to a pod's
	// own RDMA namespace or to a virtual machine, where they cannot be seen.
	Lent []PCIFunction
}

func (NICReading) observation() {}

// A NICDevice is an RDMA device as sysfs describes it.
type NICDevice struct {
	Name    string      // "mlx5_0", which may change at a reboot
	PCI     PCIFunction // empty for a device in software, such as soft-RoCE
	Product string      // what cards of one model share
	// IsManagement marks the NIC that carries the node's default route.
	IsManagement bool
	// IsInterfaceAway says that its network interface is in another namespace, such as a pod's.
	// IsInterfaceOff says that it is here, and has been set down.
	IsInterfaceAway, IsInterfaceOff bool
	// Aliases are the addresses and names of its virtual functions.
	Aliases []string
	Ports   []Port
}

// A Port is one of a NIC's ports. One whose State is empty could not be read.
type Port struct {
	Number    int
	State     string // "active", "down", "init" or "armed"
	Physical  string // "linkup", "polling", "disabled", …
	LinkLayer string // "InfiniBand", "Ethernet", or for EFA "Unknown"
	Gbps      Optional[float64]
	// Counters holds those of PortCounters that could be read, by name. A port that is not up has none.
	Counters map[string]uint64
}

// IsUp reports whether the port can carry a job's data.
func (p Port) IsUp() bool { return strings.HasPrefix(p.State, "active") }

// IsReadable reports whether the state of every port could be read.
func (d NICDevice) IsReadable() bool {
	return len(d.Ports) > 0 && !slices.ContainsFunc(d.Ports, func(port Port) bool { return port.State == "" })
}

// NICUsers is the processes of pods that had an RDMA device open at a time.
type NICUsers struct {
	At     Uptime
	ByName map[string][]Process
}

func (NICUsers) observation() {}

// A NICClaim is a device that the kubelet gave to a container, and that may be a NIC.
type NICClaim struct {
	Container ContainerRef
	// Device is a PCI address or an RDMA device's name. It is empty for a share of all the NICs in a pool.
	Device string
}

// NICClaims is all of the node's claims.
type NICClaims []NICClaim

func (NICClaims) observation() {}

// A NIC is a device, its health and who holds it.
type NIC struct {
	NICDevice
	State   State
	Reasons []string
	// IsUnused marks a NIC none of whose ports has ever been seen up.
	IsUnused bool
	Holders  []ContainerRef
}

// Matches reports whether text is the NIC's name or its PCI address.
func (d NICDevice) Matches(text string) bool {
	address, isAddress := ParsePCIFunction(text)
	return isAddress && address == d.PCI || strings.EqualFold(text, d.Name)
}

func (d NICDevice) String() string {
	if d.PCI == "" {
		return "NIC " + d.Name
	}
	return fmt.Sprintf("NIC %s (PCI %s)", d.Name, d.PCI)
}
