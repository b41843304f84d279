package health

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// bootGrace is how long after a reboot a NIC may take to appear and come up. Its driver may be built in a container first.
const bootGrace = 10 * time.Minute

// moveGrace is how long a RoCE port may take to come up once its interface has moved into or out of a pod.
const moveGrace = time.Minute

// A nic is everything remembered of one RDMA device.
type nic struct {
	model.NICDevice // as last read
	history         map[int]*portHistory
	problems        problemSet
	// wasSeen is for this boot, and isPresent for the latest reading.
	wasSeen, isPresent bool
	// isLent marks one that is absent, and may be at work where it cannot be seen.
	isLent bool
	// isAccepted is an operator's word that it is meant to differ from its like.
	isAccepted bool
	// isMovable marks one whose interface has been in a pod. settlesAt ends the grace of its latest move.
	isMovable bool
	settlesAt model.Uptime
}

func newNIC(device model.NICDevice) *nic {
	return &nic{NICDevice: device, history: map[int]*portHistory{}, problems: problemSet{}}
}

// is goes by the address, since names change.
func (n *nic) is(device model.NICDevice) bool {
	return n.PCI == device.PCI && (n.PCI != "" || n.Name == device.Name)
}

// isChangingHands reports whether a port that is down is so on purpose. The kernel sets
// an interface down to move it to another namespace, and leaves it down when it comes back.
func (n *nic) isChangingHands(at model.Uptime) bool {
	isRoCE := slices.ContainsFunc(n.Ports, func(port model.Port) bool { return port.LinkLayer == "Ethernet" })
	return isRoCE && (at < n.settlesAt || n.isMovable && n.IsInterfaceOff)
}

func (n *nic) wasEverUp() bool {
	for _, port := range n.history {
		if port.wasUp {
			return true
		}
	}
	return false
}

// nicAt returns the NIC at an address if it is in use, which the management NIC is never taken to be.
func (t *Tracker) nicAt(address model.PCIFunction) *nic {
	if i := slices.IndexFunc(t.nics, func(n *nic) bool { return n.PCI == address && n.wasEverUp() }); i >= 0 && address != "" {
		return t.nics[i]
	}
	return nil
}

func (t *Tracker) observeNICs(reading model.NICReading) {
	t.hasReadNICs = true
	for _, n := range t.nics {
		n.isPresent, n.isLent = false, slices.Contains(reading.Lent, n.PCI)
	}
	for _, device := range reading.NICs {
		i := slices.IndexFunc(t.nics, func(n *nic) bool { return n.is(device) && !n.isPresent })
		if i < 0 {
			i, t.nics, t.changed = len(t.nics), append(t.nics, newNIC(device)), true
		}
		t.observeNIC(t.nics[i], device, reading)
	}
	t.forgetNICs()
	slices.SortFunc(t.nics, func(a, b *nic) int { return cmp.Or(cmp.Compare(a.PCI, b.PCI), cmp.Compare(a.Name, b.Name)) })
}

func (t *Tracker) observeNIC(n *nic, device model.NICDevice, reading model.NICReading) {
	// The default route goes down with its NIC, which must not make that a compute NIC.
	hasRouteMoved := reading.HasDefaultRoute && slices.ContainsFunc(device.Ports, model.Port.IsUp)
	device.IsManagement = device.IsManagement || n.IsManagement && !hasRouteMoved
	isAnotherCard := n.Product != "" && device.Product != "" && n.Product != device.Product
	t.changed = t.changed || !n.wasSeen || n.Name != device.Name || n.IsManagement != device.IsManagement
	if device.IsInterfaceAway != n.IsInterfaceAway {
		n.isMovable, n.settlesAt, t.changed = true, reading.At+moveGrace, true
	}
	n.NICDevice, n.wasSeen, n.isPresent = device, true, true
	if n.IsManagement || isAnotherCard {
		clear(n.history)
		clear(n.problems)
	}
	if !n.IsManagement {
		for _, port := range device.Ports {
			t.observePort(n, port, model.Window{After: cmp.Or(reading.Previous, reading.At), By: reading.At})
		}
	}
}

// forgetNICs drops the absent ones that nobody would miss. After a reboot, as many
// NICs of a model as there were before are the same ones at new addresses.
func (t *Tracker) forgetNICs() {
	seen := map[string]int{}
	for _, n := range t.nics {
		if n.wasSeen {
			seen[n.Product]++
		}
	}
	t.nics = slices.DeleteFunc(t.nics, func(n *nic) bool {
		return !n.isPresent && (!n.wasEverUp() || !n.wasSeen && seen[n.Product] >= t.rememberedNICs[n.Product])
	})
}

// checkNICs judges the latest reading, and ends the problems of errors that have not come again.
func (t *Tracker) checkNICs() {
	canSee := t.hasReadNICs && t.sources[model.RDMA].State != model.SourceDown
	for _, n := range t.nics {
		t.expire(n.problems, aerChecks[:]...)
		t.expire(n.problems, nicFatal)
		if canSee && !n.IsManagement {
			t.expire(n.problems, nicFlapping, nicErrors, nicRetries)
			t.checkNIC(n)
		}
	}
}

func (t *Tracker) checkNIC(n *nic) {
	tell := func(check model.Check, what, advice string) { t.reportOnNIC(n, check, what, advice, t.now.Boot) }
	isBooting := t.now.Boot < t.bootGraceEnds
	switch {
	case n.isPresent || n.isLent:
		tell(nicMissing, "", "")
	case n.wasSeen || !isBooting:
		tell(nicMissing, "has vanished.", "Look for its driver's errors in the kernel log. "+ifMeant(n))
	}
	if n.isPresent && !n.IsReadable() {
		return
	}
	var down, slow []string
	isWaiting := !n.wasSeen && !n.isLent && !n.problems.has(nicMissing)
	for _, port := range n.Ports {
		switch known := n.history[port.Number]; {
		case !n.isPresent || known == nil || !known.wasUp:
		case !port.IsUp() && (!known.wasUpThisBoot && isBooting || n.isChangingHands(t.now.Boot)):
			isWaiting = true
		case !port.IsUp():
			down = append(down, fmt.Sprintf("port %d %s", port.Number, describeOutage(port)))
		case port.Gbps.Known && port.Gbps.Value < known.bestGbps:
			slow = append(slow, fmt.Sprintf("port %d at %g Gb/s instead of %g", port.Number, port.Gbps.Value, known.bestGbps))
		}
	}
	if isWaiting && len(down) == 0 {
		return
	}
	tell(nicPortDown, clauses("has", down), checkCable+" "+ifMeant(n))
	tell(nicSlow, clauses("runs", slow), checkCable+" "+ifMeant(n))
	tell(nicUnlike, t.shortfall(n), checkCable+" "+ifMeant(n))
}

const checkCable = "Check the cable, the transceivers and the switch's port."

func ifMeant(n *nic) string {
	return "If this is intended, run `kubectl gpuwitness clear NODE " + n.Name + "`."
}

func clauses(verb string, parts []string) string {
	if len(parts) == 0 {
		return ""
	}
	return verb + " " + strings.Join(parts, " and ") + "."
}

func describeOutage(port model.Port) string {
	if port.State == "init" || port.State == "armed" {
		return "down: its link is up, but no subnet manager has made it active"
	}
	return fmt.Sprintf("down (physical state: %s)", cmp.Or(port.Physical, "unknown"))
}

// reportOnNIC fails the check unless what is empty.
func (t *Tracker) reportOnNIC(n *nic, check model.Check, what, advice string, at model.Uptime) {
	result := resultOf(check, what != "", "")
	if result.Failing {
		result.Message, result.Reason = fmt.Sprintf("%s %s %s", n.NICDevice, what, advice), check.Event
	}
	t.report(n.problems, result, at)
}

// noteNICError takes a line of a NIC's driver from the kernel log. What is a clause, such as "its firmware has stopped".
func (t *Tracker) noteNICError(address model.PCIFunction, isFatal bool, what string, at model.Uptime) {
	switch n := t.nicAt(address); {
	case n == nil:
	case isFatal:
		t.reportOnNIC(n, nicFatal, "has had a fatal error: "+what+".", "Reboot the node, and have the card replaced if it happens again.", at)
	default:
		t.reportOnNIC(n, nicErrors, "has a warning from its driver: "+what+".", "Have the card and its cable inspected.", at)
	}
}

// clearNIC takes an operator's word that a NIC is as it should be now.
func (t *Tracker) clearNIC(name string) {
	t.nics = slices.DeleteFunc(t.nics, func(n *nic) bool {
		if n.Name != name {
			return false
		}
		t.acceptBus(n.PCI)
		clear(n.problems)
		clear(n.history)
		n.isAccepted = true
		for _, port := range n.Ports {
			t.observePort(n, port, model.Window{After: t.now.Boot, By: t.now.Boot})
		}
		return !n.isPresent
	})
}

func (t *Tracker) describeNICs() (described []model.NIC) {
	for _, n := range t.nics {
		if n.IsManagement {
			continue
		}
		one := model.NIC{NICDevice: n.NICDevice, IsUnused: !n.wasEverUp(), Holders: t.holdersOf(n)}
		for _, known := range n.problems.raised() {
			one.State, one.Reasons = max(one.State, known.State), append(one.Reasons, known.Message)
		}
		if why := t.whyNICUnseen(n); why != "" && one.State == model.Healthy {
			one.State, one.Reasons = model.Unseen, []string{fmt.Sprintf("%s %s.", n.NICDevice, why)}
		}
		if !n.isPresent {
			one.Ports = nil
		}
		described = append(described, one)
	}
	return described
}

func (t *Tracker) whyNICUnseen(n *nic) string {
	switch {
	case !t.hasReadNICs || t.sources[model.RDMA].State == model.SourceDown || n.isPresent && !n.IsReadable():
		return "cannot be read now"
	case !n.isPresent && n.isLent:
		return "is in a pod's own RDMA namespace or in a virtual machine, where it cannot be watched"
	case !n.isPresent:
		return "is not listed now"
	case !n.wasEverUp() || slices.ContainsFunc(n.Ports, model.Port.IsUp):
		return ""
	case n.isChangingHands(t.now.Boot):
		return "is down because its interface has been moved into or out of a pod"
	default:
		return "has not come up since the node rebooted"
	}
}
