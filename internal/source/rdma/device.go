package rdma

import (
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/source/sysfs"
)

// read follows Linux's Documentation/ABI/stable/sysfs-class-infiniband.
func (s *Source) read(names []string, now model.Uptime) model.NICReading {
	reading := model.NICReading{At: now, Previous: s.readAt}
	var management []string
	if len(names) > 0 {
		s.readVerbs()
		management = s.defaultInterfaces()
	}
	reading.HasDefaultRoute = len(management) > 0
	virtual := map[model.PCIFunction][]string{}
	for _, name := range names {
		if parent, isVirtual := s.parentOf(name); isVirtual {
			virtual[parent] = append(virtual[parent], name)
		} else {
			reading.NICs = append(reading.NICs, s.readDevice(name, management, now))
		}
	}
	for i, nic := range reading.NICs {
		if nic.PCI != "" {
			reading.NICs[i].Aliases = slices.Concat(nic.Aliases, virtual[nic.PCI])
		}
	}
	reading.Lent = s.lent(reading.NICs)
	return reading
}

// parentOf returns the physical function of a virtual function or a subfunction, whose port is that one's.
// In a virtual machine a virtual function shows no parent, and is watched as a NIC of its own.
func (s *Source) parentOf(name string) (parent model.PCIFunction, isVirtual bool) {
	device := filepath.Join(s.classDir(), name, "device")
	if sysfs.Exists(device, "physfn") {
		return sysfs.Address(sysfs.Target(device, "physfn")), true
	}
	if !strings.Contains(sysfs.Target(device), ".sf.") { // as in mlx5_core.sf.2
		return "", false
	}
	subfunction, _ := filepath.EvalSymlinks(device)
	return sysfs.Address(filepath.Base(filepath.Dir(subfunction))), true
}

func (s *Source) readDevice(name string, management []string, now model.Uptime) model.NICDevice {
	dir := filepath.Join(s.classDir(), name)
	nic := model.NICDevice{Name: plain.Line(name), PCI: sysfs.Address(sysfs.Target(dir, "device")), Product: sysfs.Text(dir, "board_id")}
	interfaces, err := sysfs.List(dir, "device/net")
	nic.IsInterfaceAway = err == nil && len(interfaces) == 0 // sysfs hides those of other namespaces
	nic.IsInterfaceOff = len(interfaces) > 0 && isSetDown(filepath.Join(dir, "device/net", interfaces[0]))
	ports, _ := sysfs.List(dir, "ports")
	for _, port := range ports {
		interfaces = append(interfaces, sysfs.Text(dir, "ports", port, "gid_attrs/ndevs/0")) // a bond's, or soft-RoCE's
	}
	nic.IsManagement = slices.ContainsFunc(interfaces, func(name string) bool { return slices.Contains(management, name) })
	for _, text := range ports {
		if number, err := strconv.Atoi(text); err == nil {
			nic.Ports = append(nic.Ports, s.readPort(s.portDir(name, number), number, !nic.IsManagement, now))
		}
	}
	files, _ := sysfs.List(dir, "device")
	for _, file := range files {
		if strings.HasPrefix(file, "virtfn") {
			nic.Aliases = append(nic.Aliases, sysfs.Target(dir, "device", file))
		}
	}
	return nic
}

func isSetDown(netdev string) bool {
	flags, err := strconv.ParseUint(sysfs.Text(netdev, "flags"), 0, 32)
	return err == nil && flags&syscall.IFF_UP == 0
}

func (s *Source) portDir(name string, number int) string {
	return filepath.Join(s.classDir(), name, "ports", strconv.Itoa(number))
}

func (s *Source) readPort(dir string, number int, isWatched bool, now model.Uptime) model.Port {
	port := model.Port{
		Number: number, State: stateName(sysfs.Text(dir, "state")), Physical: stateName(sysfs.Text(dir, "phys_state")),
		LinkLayer: plain.Line(sysfs.Text(dir, "link_layer")),
	}
	speed, _, _ := strings.Cut(sysfs.Text(dir, "rate"), " ") // "400 Gb/sec (4X NDR)"
	if gbps, err := strconv.ParseFloat(speed, 64); err == nil && gbps > 0 && gbps < 1e6 && port.IsUp() {
		port.Gbps = model.Some(gbps)
	}
	if isWatched && port.IsUp() {
		port.Counters = s.counters.read(dir, now)
	}
	return port
}

// stateName makes "active" of "4: ACTIVE". It is empty for any other shape.
func stateName(text string) string {
	_, name, _ := strings.Cut(text, ":")
	return plain.Line(strings.ToLower(strings.TrimSpace(name)))
}

// lent returns the devices on the bus that may be working out of sight.
func (s *Source) lent(present []model.NICDevice) (lent []model.PCIFunction) {
	bus := filepath.Join(s.SysRoot, "bus/pci")
	candidates, _ := sysfs.List(bus, "drivers/vfio-pci")
	if sysfs.Text(s.SysRoot, "module/ib_core/parameters/netns_mode") == "N" { // `rdma system set netns exclusive`
		all, _ := sysfs.List(bus, "devices")
		candidates = append(candidates, slices.DeleteFunc(all, func(name string) bool {
			return !sysfs.Exists(bus, "devices", name, "driver")
		})...)
	}
	for _, name := range candidates {
		address := sysfs.Address(name)
		if address != "" && !slices.ContainsFunc(present, func(nic model.NICDevice) bool { return nic.PCI == address }) {
			lent = append(lent, address)
		}
	}
	return lent
}
