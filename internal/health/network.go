package health

import (
	"maps"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

// network is what is known of the way that a job's data takes: the PCI bus and the NICs.
type network struct {
	topology model.Topology
	bus      map[model.PCIFunction]*busDevice
	nics     []*nic
	// These are false until the source's first reading, whatever the journal knew.
	hasReadBus, hasReadNICs bool

	rememberedNICs map[string]int // how many of each model the journal knew
	bootGraceEnds  model.Uptime

	nicClaims model.NICClaims
	nicUsers  model.NICUsers
}

func newNetwork() network {
	return network{bus: map[model.PCIFunction]*busDevice{}, rememberedNICs: map[string]int{}}
}

func (w *network) saveNetwork(state *record.State) {
	state.NICs, state.BootGraceEnds = record.Each(w.nics, (*nic).save), w.bootGraceEnds
	for _, address := range slices.Sorted(maps.Keys(w.bus)) {
		if known := w.bus[address]; known.Address != "" {
			state.Bus = append(state.Bus, record.BusDevice{
				Kind: string(known.Kind), Address: string(address), Product: known.Product, Widest: slices.Clone(known.widest), Seen: known.wasSeen,
				Ports: record.Each(known.Ports, func(port model.PCIFunction) string { return string(port) }),
			})
		}
	}
}

func (n *nic) save() record.NIC {
	saved := record.NIC{
		Name: n.Name, PCI: string(n.PCI), Product: n.Product, Management: n.IsManagement,
		Seen: n.wasSeen, Accepted: n.isAccepted, Movable: n.isMovable, Away: n.IsInterfaceAway, Problems: n.problems.save(),
	}
	for _, number := range slices.Sorted(maps.Keys(n.history)) {
		if port := n.history[number]; port.wasUp {
			saved.Ports = append(saved.Ports, record.Port{
				Number: number, BestGbps: port.bestGbps, Seen: port.wasUpThisBoot, Up: port.isUp, Downed: port.downed.Pointer(),
				Drops: record.Each(port.drops, func(drop rise) record.Rise { return record.Rise{At: drop.when.By, By: drop.by} }),
			})
		}
	}
	return saved
}

// restoreNetwork carries over a reboot which ports were up, how fast, and how wide each link was.
func (w *network) restoreNetwork(state record.State, now model.Uptime, isSameBoot bool) {
	w.bootGraceEnds = state.BootGraceEnds
	if !isSameBoot {
		w.bootGraceEnds = now + bootGrace
	}
	for _, saved := range state.Bus {
		if !isSameBoot && !saved.Seen {
			continue // it has been away for a whole boot
		}
		device := model.PCIDevice{
			Kind: model.PCIKind(saved.Kind), Address: model.PCIFunction(saved.Address),
			Ports: record.Each(saved.Ports, func(port string) model.PCIFunction { return model.PCIFunction(port) }),
		}
		wasSeen := isSameBoot && saved.Seen
		w.bus[device.Address] = &busDevice{BusDevice: model.BusDevice{PCIDevice: device, Product: saved.Product}, widest: saved.Widest, wasSeen: wasSeen}
		if wasSeen {
			w.topology = append(w.topology, device)
		}
	}
	for _, saved := range state.NICs {
		if isSameBoot || saved.PCI != "" { // a device in software does not outlive its boot
			w.nics = append(w.nics, restoreNIC(saved, state.Saved, isSameBoot))
			w.rememberedNICs[saved.Product]++
		}
	}
}

func restoreNIC(saved record.NIC, at record.Moment, isSameBoot bool) *nic {
	n := newNIC(model.NICDevice{Name: saved.Name, PCI: model.PCIFunction(saved.PCI), Product: saved.Product, IsManagement: saved.Management})
	n.wasSeen, n.isAccepted = isSameBoot && saved.Seen, saved.Accepted
	n.isMovable, n.IsInterfaceAway = saved.Movable, isSameBoot && saved.Away
	n.problems.restore(saved.Problems, at.Wall, isSameBoot)
	for _, port := range saved.Ports {
		known := &portHistory{wasUp: true, bestGbps: port.BestGbps}
		if isSameBoot {
			known.wasUpThisBoot, known.isUp, known.downed = port.Seen, port.Up, model.OptionalOf(port.Downed)
			known.drops = record.Each(port.Drops, func(drop record.Rise) rise { return rise{model.Window{After: drop.At, By: drop.At}, drop.By} })
		}
		n.history[port.Number] = known
	}
	return n
}
