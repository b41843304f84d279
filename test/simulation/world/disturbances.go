package world

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A disturbance is a time in which the agent could not see all that it usually does.
type disturbance struct {
	kind     string // a source's name, or one of these
	from, to model.Uptime
}

const (
	absence     = "absence"
	overrun     = "overrun"
	lostJournal = "lost journal"
	clockStep   = "clock step"
	reset       = "reset"
)

func (n *node) disturb(kind string, lasts time.Duration) {
	n.disturbances = append(n.disturbances, disturbance{kind, n.now, n.now + lasts})
	n.keepBusy(lasts)
}

// wasDisturbed reports whether one of some kinds, or with none given of any, touched a span of time.
func (n *node) wasDisturbed(from, to model.Uptime, kinds ...string) bool {
	return slices.ContainsFunc(n.disturbances, func(d disturbance) bool {
		return d.from <= to && from <= d.to && (len(kinds) == 0 || slices.Contains(kinds, d.kind))
	})
}

func (n *node) outageLength() time.Duration {
	return n.upTo(pick(n.dice, []time.Duration{time.Second, 6 * time.Second, 40 * time.Second}))
}

func (n *node) freezeAgent() {
	if !n.isAwake() {
		return
	}
	lasts := n.outageLength()
	n.say("the agent freezes for %s", lasts)
	n.readEvents()
	n.frozenTill = n.now + lasts
	n.disturb(absence, lasts+pollPeriod)
	n.after(lasts, n.readPods)
}

func (n *node) restartAgent() {
	if n.life == 0 {
		return
	}
	lasts, crashes := n.outageLength(), n.chance(50) || !n.isAwake()
	// Without the journal, only the log can say what has been acted on.
	journalLost := n.Log && n.loses == 0 && !n.wasDisturbed(0, n.now, overrun) && n.chance(15)
	n.say("the agent stops; it crashes: %t", crashes)
	n.agent.Stop(crashes)
	n.life = 0
	n.disturb(absence, lasts)
	if journalLost {
		n.disturb(lostJournal, lasts)
	}
	n.after(lasts, func() { n.startAgent(journalLost) })
}

// overrunLog has the kernel overwrite some of the next records before they are read.
func (n *node) overrunLog() {
	skip, count := n.IntN(3), 1+n.IntN(10)
	pick(n.dice, []func(){n.engineException, n.containedMemoryError, n.pageFault, n.wholeGPUFault, n.noise})()
	// What has just been logged is still unread, so some of it can go too.
	unread := slices.IndexFunc(n.ring[n.read:], func(r record) bool { return r.told != nil && r.told.fault.at == n.now })
	if from := n.read + unread + skip; unread >= 0 && from < len(n.ring) {
		to := min(from+count, len(n.ring))
		n.say("the kernel overwrites %d of those records, after the first %d", to-from, skip)
		n.ring, count = slices.Delete(n.ring, from, to), count-(to-from)
	}
	n.loses = count
	n.disturb(overrun, time.Second)
	// An overrun is a flood, so the record that shows the gap comes at once.
	n.after(n.upTo(time.Second), func() {
		n.loses = 0
		n.printk(kernel, "audit: backlog limit exceeded", nil)
	})
}

func (n *node) stallSource() {
	source := pick(n.dice, []model.SourceName{model.KernelLog, model.NVML, model.PodResources, model.Kubernetes, model.Kubernetes})
	lasts := n.outageLength()
	n.say("%s stalls for %s", source, lasts)
	if source == model.NVML {
		n.readEvents()
	}
	n.stalledTill[source] = max(n.stalledTill[source], n.now+lasts)
	n.disturb(string(source), lasts+pollPeriod)
	n.after(lasts, n.readPods)
	// A reader of the log that is behind does not know it. The others time out, and a watch breaks at once.
	noticed := map[model.SourceName]time.Duration{model.NVML: 30 * time.Second, model.PodResources: 5 * time.Second}[source] + n.upTo(time.Second)
	if source != model.KernelLog && noticed < lasts {
		n.after(noticed, func() {
			n.setUp(source, false)
			if source == model.NVML {
				n.events = nil
			}
		})
	}
}

// restartDCGM has it read the whole kernel log again, and stamp what it finds anew.
func (n *node) restartDCGM() {
	if !n.Log || !n.isUp[model.KernelLog] {
		return // the reader of its samples tells these by their stamps, and is tested apart
	}
	for _, e := range n.samples[:n.sampled] {
		if e.Code == 79 || e.Code == 119 || e.Code == 120 {
			n.sample(e)
		}
	}
}

func (n *node) stepWallClock() {
	if n.wallStepped {
		return
	}
	step := n.upTo(pick(n.dice, []time.Duration{5 * time.Second, time.Hour}))
	step = pick(n.dice, []time.Duration{-step, step})
	n.say("the wall clock steps by %s", step)
	n.booted, n.wallStepped = n.booted.Add(step), true
	n.disturb(clockStep, 0)
}
