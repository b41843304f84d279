// Package pcie reads the error counters and link widths of each GPU, NVSwitch and
// RDMA NIC, and of the ports above them.
//
// procfs's sysfs package reads every device of the machine at each call, which is why it is not used.
package pcie

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/internal/source/sysfs"
)

// A calm node is read seldom, since the kernel logs most errors too, and a line makes it alert.
var periods = pace.Periods{Alert: 4 * time.Second, Calm: time.Minute}

// A Source reports a model.BusReading whenever one differs from the last.
type Source struct {
	Pace *pace.Pace

	sysRoot string
	nudged  chan struct{}

	mu   sync.Mutex
	gpus map[model.PCIFunction]bool // as the driver names them

	// identities holds what never changes, of every device on the bus.
	identities map[model.PCIFunction]identity
	last       *model.BusReading
}

type identity struct {
	kind    model.PCIKind // empty unless it is one of NVIDIA's GPUs or switches
	product string
}

// New returns the source for the sysfs at sysRoot.
func New(sysRoot string) *Source {
	return &Source{sysRoot: sysRoot, nudged: make(chan struct{}, 1), gpus: map[model.PCIFunction]bool{}}
}

// Include has the source watch a GPU that the driver lists, whatever its IDs on the bus. It never blocks.
func (s *Source) Include(gpu model.PCI) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if address := model.PCIFunction(gpu.BusID()); !s.gpus[address] {
		s.gpus[address] = true
		pace.Nudge(s.nudged)
	}
}

// Watch polls until ctx ends. What it cannot read shows in its status.
func (s *Source) Watch(ctx context.Context, report func(model.Observation)) error {
	sysfs.Poll(ctx, model.PCIe, s.look, func() { s.Pace.Wait(ctx, periods, s.nudged) }, report)
	return nil
}

func (s *Source) look() sysfs.Look {
	reading := model.BusReading{At: clock.Uptime()}
	names, err := sysfs.List(s.devicesDir())
	if err != nil {
		return sysfs.Unreadable(err, s.last != nil, "PCIe errors and link widths")
	}
	links := linkReader{}
	for _, device := range s.find(names) {
		reading.Devices = append(reading.Devices, links.read(filepath.Join(s.devicesDir(), string(device.Address)), device))
	}
	look := s.describe(reading.Devices)
	if s.last == nil || !reflect.DeepEqual(s.last.Devices, reading.Devices) {
		s.last, look.News = &reading, []model.Observation{reading}
	}
	return look
}

func (s *Source) devicesDir() string { return filepath.Join(s.sysRoot, "bus/pci/devices") }

// find picks the devices to watch from all that are on the bus.
func (s *Source) find(names []string) (found []model.BusDevice) {
	s.mu.Lock()
	gpus := maps.Clone(s.gpus)
	s.mu.Unlock()
	nics, identities := s.nics(), map[model.PCIFunction]identity{}
	for _, name := range names {
		address := sysfs.Address(name)
		id, isKnown := s.identities[address]
		if !isKnown {
			id = identify(filepath.Join(s.devicesDir(), name))
		}
		identities[address] = id
		switch {
		case gpus[address]:
			id.kind = model.PCIGPU
		case slices.Contains(nics, address):
			id.kind = model.PCINIC
		}
		if id.kind != "" && address != "" {
			found = append(found, model.BusDevice{PCIDevice: model.PCIDevice{Kind: id.kind, Address: address}, Product: id.product})
		}
	}
	s.identities = identities
	return found
}

// identify goes by the classes that NVIDIA's modules claim, in nv-pci-table.c and linux_nvswitch.c.
func identify(dir string) identity {
	const nvidia, display, otherBridge = "0x10de", "0x03", "0x0680"
	vendor, class := strings.ToLower(sysfs.Text(dir, "vendor")), sysfs.Text(dir, "class")
	id := identity{product: vendor + ":" + sysfs.Text(dir, "device")}
	switch {
	case vendor == nvidia && strings.HasPrefix(class, display):
		id.kind = model.PCIGPU
	case vendor == nvidia && strings.HasPrefix(class, otherBridge):
		id.kind = model.PCISwitch
	}
	return id
}

// nics leaves out virtual functions, which have no link of their own.
func (s *Source) nics() (addresses []model.PCIFunction) {
	class := filepath.Join(s.sysRoot, "class/infiniband")
	names, _ := sysfs.List(class) // the rdma source says why there are none
	for _, name := range names {
		if !sysfs.Exists(class, name, "device/physfn") {
			addresses = append(addresses, sysfs.Address(sysfs.Target(class, name, "device")))
		}
	}
	return addresses
}

// describe says what the source cannot see.
func (s *Source) describe(devices []model.BusDevice) sysfs.Look {
	if len(devices) == 0 {
		return sysfs.Look{State: model.SourceOff, Detail: s.devicesDir() + " has no GPU and no RDMA NIC, so no PCIe link is watched"}
	}
	uncounted := 0
	for _, device := range devices {
		if !slices.ContainsFunc(device.Links, func(link model.BusLink) bool { return link.Errors != model.AERCounts{} }) {
			uncounted++
		}
	}
	look := sysfs.Look{State: model.SourceOK}
	if uncounted > 0 {
		look.Detail = fmt.Sprintf("the kernel keeps no AER counters for %d of %d devices, as is usual in a virtual machine, "+
			"so their PCIe errors are seen only if it logs them", uncounted, len(devices))
	}
	return look
}
