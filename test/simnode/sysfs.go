package simnode

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Sysfs is the root of a stand-in for /sys, to which tests add PCI devices and RDMA NICs. The files are as Linux
// writes them, in drivers/pci/pci-sysfs.c, drivers/pci/pcie/aer.c and drivers/infiniband/core/sysfs.c.
type Sysfs string

// Sysfs returns the node's own, which starts with no PCI device.
func (n *Node) Sysfs() Sysfs { return Sysfs(n.SysRoot()) }

// Files holds the text of files, by their paths below some directory.
type Files map[string]string

// Set writes files below a directory of the tree.
func (s Sysfs) Set(dir string, files Files) (err error) {
	for name, text := range files {
		err = errors.Join(err, replaceFile(filepath.Join(string(s), dir, name), []byte(text+"\n")))
	}
	return err
}

// Link makes a link in the tree, unless it is there.
func (s Sysfs) Link(name, target string) error {
	name = filepath.Join(string(s), name)
	relative, err := filepath.Rel(filepath.Dir(name), filepath.Join(string(s), target))
	if err = errors.Join(err, os.MkdirAll(filepath.Dir(name), 0o755), os.Symlink(relative, name)); errors.Is(err, os.ErrExist) {
		return nil
	}
	return err
}

// PCIDir is the directory of the device or port with an address.
func PCIDir(address string) string { return "bus/pci/devices/" + address }

// AER returns a device's three files of error counts.
func AER(corrected, nonFatal, fatal int) Files {
	return Files{
		"aer_dev_correctable": fmt.Sprintf("RxErr 0\nBadTLP %[1]d\nBadDLLP 0\nTOTAL_ERR_COR %[1]d", corrected),
		"aer_dev_nonfatal":    fmt.Sprintf("Undefined 0\nDLP 0\nTLP %[1]d\nTOTAL_ERR_NONFATAL %[1]d", nonFatal),
		"aer_dev_fatal":       fmt.Sprintf("Undefined 0\nDLP %[1]d\nTLP 0\nTOTAL_ERR_FATAL %[1]d", fatal),
	}
}

// The identities of some devices.
var (
	AsGPU    = Files{"vendor": "0x10de", "device": "0x2330", "class": "0x030200"}
	AsSwitch = Files{"vendor": "0x10de", "device": "0x22a3", "class": "0x068000"}
	AsNVMe   = Files{"vendor": "0x144d", "device": "0xa80a", "class": "0x010802"}
	asNIC    = Files{"vendor": "0x15b3", "device": "0x1021", "class": "0x020700"}
	asPort   = Files{"vendor": "0x8086", "device": "0x352a", "class": "0x060400"}
)

// AddPCI adds a device with a sound link of 16 lanes. Its path is the addresses from the root port down to it.
func (s Sysfs) AddPCI(identity Files, path ...string) (err error) {
	link := Files{"current_link_speed": "32.0 GT/s PCIe", "current_link_width": "16", "max_link_width": "16"}
	for i, address := range path {
		dir, is := pciPath(path[:i+1]), asPort
		if i == len(path)-1 {
			is = identity
		}
		err = errors.Join(err, s.Set(dir, is), s.Set(dir, link), s.Set(dir, AER(0, 0, 0)), s.Link(PCIDir(address), dir))
	}
	return err
}

func pciPath(path []string) string { return "devices/pci0000:00/" + strings.Join(path, "/") }

// A NIC is a ConnectX-7 with one InfiniBand port, which starts active.
type NIC struct {
	Name      string
	Path      []string // as for AddPCI
	Interface string   // by default "ib-" and its name
	// Parent is the address of a virtual function's physical one.
	Parent string
}

// PortDir is the directory of a NIC's port.
func PortDir(name string) string { return "class/infiniband/" + name + "/ports/1" }

// The states of a port. One that is down shows a rate all the same.
var (
	PortUp   = Files{"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)"}
	PortDown = Files{"state": "1: DOWN", "phys_state": "2: Polling", "rate": "10 Gb/sec (4X SDR)"}
)

// AddNIC adds a NIC. Its verbs device is /dev/infiniband/uverbs- and its name.
func (s Sysfs) AddNIC(nic NIC) error {
	device := pciPath(nic.Path)
	dir, port := device+"/infiniband/"+nic.Name, Files{"link_layer": "InfiniBand", "hw_counters/local_ack_timeout_err": "0"}
	for _, counter := range []string{"link_downed", "symbol_error", "port_rcv_errors", "port_xmit_data"} {
		port["counters/"+counter] = "0"
	}
	err := errors.Join(
		s.AddPCI(asNIC, nic.Path...), s.Set(dir, Files{"board_id": "MT_0000000838"}), s.Set(dir+"/ports/1", port), s.Set(dir+"/ports/1", PortUp),
		s.Set(device+"/net/"+cmp.Or(nic.Interface, "ib-"+nic.Name), Files{"operstate": "up"}),
		s.Set("class/infiniband_verbs/uverbs-"+nic.Name, Files{"ibdev": nic.Name}), s.Link(dir+"/device", device),
	)
	if nic.Parent != "" {
		err = errors.Join(err, s.Link(device+"/physfn", PCIDir(nic.Parent)))
	}
	return errors.Join(err, s.Link("class/infiniband/"+nic.Name, dir))
}

// OpenNIC has a process hold a NIC's verbs device open.
func (n *Node) OpenNIC(pid int, name string) error {
	descriptor := n.procFile(pid, "fd/37")
	return errors.Join(os.MkdirAll(filepath.Dir(descriptor), 0o755), os.Symlink("/dev/infiniband/uverbs-"+name, descriptor))
}
