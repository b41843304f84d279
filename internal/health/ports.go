package health

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A port that loses its link so many times, within this time, is flapping.
const (
	manyDrops  = 3
	dropWindow = time.Hour
)

// A portHistory is what is remembered of one port. Only one that was once up is missed, since many are not connected.
type portHistory struct {
	wasUp, wasUpThisBoot bool
	bestGbps             float64

	isUp   bool
	downed model.Optional[uint64] // the port's own count of lost links, when it was last up
	drops  rises

	counts map[string]uint64 // when it was last read, if it has been up since
	errors map[string]*rises
}

// observePort is given the times of the last reading and of this one.
func (t *Tracker) observePort(n *nic, port model.Port, between model.Window) {
	if port.State == "" {
		return
	}
	at := between.By
	known := n.history[port.Number]
	if known == nil {
		known = &portHistory{}
		n.history[port.Number] = known
	}
	wasUp := known.isUp
	t.changed = t.changed || wasUp != port.IsUp() || port.Gbps.Value > known.bestGbps
	known.isUp, known.bestGbps = port.IsUp(), max(known.bestGbps, port.Gbps.Value)
	if !port.IsUp() {
		if known.counts = nil; wasUp && !n.isChangingHands(at) { // errors that come with an outage are part of it
			t.noteDrops(n, port, 1, at)
		}
		return
	}
	known.wasUp, known.wasUpThisBoot = true, true

	downed := countOf(port.Counters, model.LinkDowned)
	unseen := growth(known.downed, downed)
	if !wasUp && unseen > 0 {
		unseen-- // that is the outage which has just ended
	}
	if known.downed = downed; unseen > 0 && !n.isChangingHands(at) {
		known.counts = nil
		if isFlapping := t.noteDrops(n, port, unseen, at); !isFlapping {
			t.reportOnNIC(n, nicErrors, fmt.Sprintf("lost the link on port %d for a moment.", port.Number), checkCable, at)
		}
	}
	t.judgeCounters(n, port, between)
}

func countOf(counts map[string]uint64, name string) model.Optional[uint64] {
	count, isKnown := counts[name]
	return model.Optional[uint64]{Value: count, Known: isKnown}
}

func (t *Tracker) noteDrops(n *nic, port model.Port, count uint64, at model.Uptime) (isFlapping bool) {
	if n.history[port.Number].drops.add(at, count, dropWindow) < manyDrops {
		return false
	}
	t.reportOnNIC(n, nicFlapping, fmt.Sprintf("is flapping: port %d has lost its link %d or more times within an hour.", port.Number, manyDrops), checkCable, at)
	return true
}

func (t *Tracker) judgeCounters(n *nic, port model.Port, between model.Window) {
	known, at := n.history[port.Number], between.By
	if known.errors == nil {
		known.errors = map[string]*rises{}
	}
	for _, counter := range slices.Backward(model.PortCounters) { // so that the first in the list has the last word
		by := growth(countOf(known.counts, counter.Name), countOf(port.Counters, counter.Name))
		if by == 0 || counter.Name == model.LinkDowned {
			continue
		}
		known.errors[counter.Name] = cmp.Or(known.errors[counter.Name], new(rises))
		if known.errors[counter.Name].addSpread(between, by, counter.Within) <= counter.Limit {
			continue
		}
		if counter.IsRemote {
			t.reportOnNIC(n, nicRetries, fmt.Sprintf("is losing or resending packets on port %d: %s is rising.", port.Number, counter.Name),
				"The cause may be a peer that died, or a switch on the way: look at the job's other nodes first.", at)
		} else {
			t.reportOnNIC(n, nicErrors, fmt.Sprintf("has errors on the link of port %d: %s is rising.", port.Number, counter.Name), checkCable, at)
		}
	}
	known.counts = port.Counters
}

// forgetCounts keeps all that was counted while the agent could not read from passing for a sudden rise.
func (t *Tracker) forgetCounts() {
	for _, n := range t.nics {
		for _, known := range n.history {
			known.counts = nil
		}
	}
}

// A card is the NICs at one address, which differ in their function.
type card struct {
	portsUp  int
	bestGbps float64
}

// shortfall finds a card that was already broken when the agent first saw it. That can be told only
// where a node has one card of a model for each GPU, or for each two, and so none to spare.
func (t *Tracker) shortfall(n *nic) string {
	const fewestAlike = 4
	isMeantToDiffer := n.isAccepted || n.isMovable
	if isMeantToDiffer || !n.isPresent || n.Product == "" || n.PCI == "" || n.problems.has(nicPortDown) || n.problems.has(nicSlow) {
		return ""
	}
	cards := map[model.PCI]card{}
	for _, other := range t.nics {
		if other.Product == n.Product && other.isPresent {
			cards[other.PCI.Device()] = cards[other.PCI.Device()].with(other.Ports)
		}
	}
	if len(cards) < fewestAlike || len(t.gpus) != len(cards) && len(t.gpus) != 2*len(cards) {
		return ""
	}
	own, fuller, faster := cards[n.PCI.Device()], 0, 0
	for _, other := range cards {
		if other.portsUp > own.portsUp {
			fuller++
		}
		if other.bestGbps > own.bestGbps {
			faster++
		}
	}
	isUp := slices.ContainsFunc(n.Ports, model.Port.IsUp)
	switch {
	case fuller == len(cards)-1 && !n.wasEverUp():
		return fmt.Sprintf("has never been seen up, unlike the %d other cards of its model.", fuller)
	case faster == len(cards)-1 && isUp && own.bestGbps > 0:
		return fmt.Sprintf("runs at %g Gb/s, slower than the %d other cards of its model.", own.bestGbps, faster)
	default:
		return ""
	}
}

func (c card) with(ports []model.Port) card {
	for _, port := range ports {
		if port.IsUp() {
			c.portsUp, c.bestGbps = c.portsUp+1, max(c.bestGbps, port.Gbps.Value)
		}
	}
	return c
}
