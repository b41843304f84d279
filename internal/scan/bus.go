package scan

import (
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// mostAddresses bounds each thing that is remembered of a host's bus.
const mostAddresses = 4096

// A bus is what a log has shown of a host's PCI devices. The agent has sysfs for that.
type bus struct {
	kinds  map[model.PCIFunction]model.PCIKind
	ports  map[model.PCIFunction]bool
	ranges map[model.PCIFunction]busRange            // of each port that the boot's messages list
	below  map[model.PCIFunction][]model.PCIFunction // what other messages put below a port

	troubled model.PCIFunction // the port whose error the kernel is handling
	recorded model.PCIFunction // the device of the firmware's latest record
}

// A busRange is the numbers of the buses below a port.
type busRange struct{ first, last uint64 }

func newBus() bus {
	return bus{
		kinds: map[model.PCIFunction]model.PCIKind{}, ranges: map[model.PCIFunction]busRange{},
		ports: map[model.PCIFunction]bool{}, below: map[model.PCIFunction][]model.PCIFunction{},
	}
}

var (
	listedDevice = regexp.MustCompile(`^\[([[:xdigit:]]{4}):[[:xdigit:]]{4}\] type \d+ class 0x([[:xdigit:]]{4})`)
	listedBridge = regexp.MustCompile(`^PCI bridge to \[bus ([[:xdigit:]]{2})(?:-([[:xdigit:]]{2}))?\]`)
	limitingPort = regexp.MustCompile(`available PCIe bandwidth, limited by .* link at (\S+)`)
	recordedID   = regexp.MustCompile(`^(?:\{\d+\})?\[Hardware Error\]: +(?:device_id: (\S+)|vendor_id: 0x(\w{4})|secondary_bus: 0x(\w\w))`)
)

const nvidiaVendor = "10de"

var portDrivers = []string{"pcieport", "pciehp", "dpc"}

// kindsByID goes by a device's vendor and class.
var kindsByID = map[[2]string]model.PCIKind{
	{nvidiaVendor, "0300"}: model.PCIGPU, {nvidiaVendor, "0302"}: model.PCIGPU, {nvidiaVendor, "0680"}: model.PCISwitch,
	{"15b3", "0200"}: model.PCINIC, {"15b3", "0207"}: model.PCINIC,
}

func (b *bus) learn(line xid.DeviceLine) {
	if kind, ok := line.Kind(); ok {
		b.add(line.Address, kind)
	}
	if slices.Contains(portDrivers, line.Driver) && len(b.ports) < mostAddresses {
		b.ports[line.Address] = true
	}
	if line.Driver == xid.PassthroughDriver {
		delete(b.kinds, line.Address)
	}
	if match := listedDevice.FindStringSubmatch(line.Text); match != nil {
		delete(b.kinds, line.Address) // in an earlier boot, another device may have been there
		b.add(line.Address, kindsByID[[2]string{match[1], match[2]}])
	}
	if match := listedBridge.FindStringSubmatch(line.Text); match != nil && len(b.ranges) < mostAddresses {
		b.ranges[line.Address] = busRange{busNumber(match[1]), max(busNumber(match[1]), busNumber(match[2]))}
	}
	if strings.Contains(line.Text, "PCIe bandwidth") {
		if match := limitingPort.FindStringSubmatch(line.Text); match != nil {
			b.connect(model.PCIFunction(match[1]), line.Address)
		}
	}
	if source, ok := line.ErrorSource(); ok {
		b.connect(line.Address, source)
	}
	if line.IsCaughtInRecovery() {
		b.connect(b.troubled, line.Address)
	}
}

// learnFromRecord reads the fields of a firmware's error record that say what its device is.
func (b *bus) learnFromRecord(message []byte) {
	match := recordedID.FindSubmatch(message)
	if match == nil {
		return
	}
	address, vendor, secondary := string(match[1]), string(match[2]), busNumber(string(match[3]))
	_, isPort := b.ranges[b.recorded]
	switch {
	case address != "":
		b.recorded, _ = model.ParsePCIFunction(address)
	case secondary != 0 && !isPort && len(b.ranges) < mostAddresses:
		b.ranges[b.recorded] = busRange{secondary, secondary}
	case vendor == nvidiaVendor && !isPort && b.kinds[b.recorded] == "" && strings.HasSuffix(string(b.recorded), ":00.0"):
		b.add(b.recorded, model.PCIGPU)
	}
}

// learnFromFault notes the device that one of NVIDIA's own lines names, or the port that is in trouble.
func (b *bus) learnFromFault(fault model.Fault) {
	switch {
	case fault.Address != "":
		if kind, ok := (xid.DeviceLine{Driver: fault.Driver}).Kind(); ok {
			b.add(fault.Address, kind)
		}
		if severity, ok := xid.SeverityOf(fault.Kind); ok && severity > model.PCIeCorrected {
			b.troubled = fault.Address
		}
	case fault.Kind == model.SXid:
		b.add(model.PCIFunction(fault.PCI.BusID()), model.PCISwitch)
	default:
		b.addGPU(fault.PCI)
	}
}

func (b *bus) addGPU(pci model.PCI) { b.add(model.PCIFunction(pci.BusID()), model.PCIGPU) }

func (b *bus) add(address model.PCIFunction, kind model.PCIKind) {
	if address != "" && kind != "" && len(b.kinds) < mostAddresses {
		b.kinds[address] = kind
	}
}

func (b *bus) connect(port, device model.PCIFunction) {
	const mostBelow = 64
	known := b.below[port]
	if port != "" && port != device && !slices.Contains(known, device) && len(known) < mostBelow && len(b.below) < mostAddresses {
		b.below[port] = append(known, device)
	}
}

// knows reports whether the log has said anything of what is at an address, or below it.
func (b *bus) knows(address model.PCIFunction) bool {
	_, isListed := b.ranges[address]
	return isListed || b.kinds[address] != "" || len(b.below[address]) > 0
}

// behind returns the device at an address, or else those below the port with that address.
func (b *bus) behind(address model.PCIFunction) (devices []model.PCIDevice) {
	if kind := b.kinds[address]; kind != "" {
		return []model.PCIDevice{{Kind: kind, Address: address}}
	}
	if !b.knows(address) {
		return nil
	}
	for _, device := range slices.Sorted(maps.Keys(b.kinds)) {
		if b.isAbove(address, device) {
			devices = append(devices, model.PCIDevice{Kind: b.kinds[device], Address: device})
		}
	}
	return devices
}

func (b *bus) isAbove(port, device model.PCIFunction) bool {
	portDomain, _, _ := strings.Cut(string(port), ":")
	domain, rest, _ := strings.Cut(string(device), ":")
	number, _, _ := strings.Cut(rest, ":")
	buses, isListed := b.ranges[port]
	isInRange := isListed && domain == portDomain && buses.first <= busNumber(number) && busNumber(number) <= buses.last
	return isInRange || slices.Contains(b.below[port], device)
}

// busNumber reads digits that a pattern has already checked, or none.
func busNumber(digits string) uint64 {
	number, _ := strconv.ParseUint(digits, 16, 8)
	return number
}
