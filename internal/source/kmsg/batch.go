package kmsg

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// linesInFull is how many lines of one group are passed on, for people to read,
	// before the rest of that second's become a count.
	linesInFull = 5
	// Each report costs a snapshot and a write to the journal, so such counts wait
	// for a lull, but no longer than countFor. A count is dated by its first line, so
	// waiting never makes it hit a run that began later.
	lull     = 20 * time.Millisecond
	countFor = 250 * time.Millisecond
	// These bound what a storm that does not repeat itself can hold in memory.
	mostGroups   = 256
	longestBatch = 64
)

// A batch collects faults until they are reported. In a storm, it passes on a few
// lines of each group, and only counts the others.
type batch struct {
	parsers []Parser
	report  func(model.Observation)
	faults  model.Faults

	groups   map[groupKey]*group
	repeated []*group // those with lines that faults does not count yet
	ordered  *group   // the latest group, if its place among the others matters

	firstCounted, lastCounted model.Uptime // when the lines in repeated were read
}

// A groupKey is all of a fault that a verdict can depend on, apart from its time.
type groupKey struct {
	model.Signal
	pci                          model.PCI
	gpuInstance, computeInstance model.Optional[int]
	pid                          int
	comm                         string
	historic                     bool
	text                         string // see Parser.GroupKey
}

// A group is the lines with one key, within a second of the first.
type group struct {
	fault   model.Fault
	stamp   time.Duration
	lines   int
	repeats int
}

// An arrival is where and when a line was read.
type arrival struct {
	read           model.Uptime
	stamp          time.Duration
	record         model.LogRecord
	window, likely model.Window
	earliest       model.Uptime
	historic       bool
}

// add gives a message to the first parser that finds something in it.
func (b *batch) add(message []byte, at arrival) {
	for _, parser := range b.parsers {
		switch seen := parser.Parse(message).(type) {
		case nil:
			continue
		case model.Fault:
			b.addFault(parser, seen, at)
		case model.DriverLoaded:
			seen.At = at.window.By
			b.reportInOrder(seen)
		default:
			b.reportInOrder(seen)
		}
		return
	}
}

func (b *batch) addFault(parser Parser, fault model.Fault, at arrival) {
	fault.Window, fault.Likely, fault.Earliest = at.window, at.likely, at.earliest
	fault.Historic, fault.Record = at.historic, at.record
	text, isOrdered := parser.GroupKey(fault)
	key := groupKey{fault.Signal, fault.PCI, fault.GPUInstance, fault.ComputeInstance, fault.PID, fault.Comm, fault.Historic, text}

	g := b.groups[key]
	isRecent := g != nil && (at.stamp-g.stamp).Abs() <= time.Second
	mayJoin := isRecent && (b.ordered == nil || b.ordered == g)
	if mayJoin && g.lines >= linesInFull {
		b.count(g, at)
		return
	}
	b.appendCounts() // their lines came before this one
	if !mayJoin {
		g = b.newGroup(key, at.stamp, isOrdered)
	}
	g.fault, g.lines = fault, g.lines+1
	if b.faults = append(b.faults, fault); len(b.faults) >= longestBatch {
		b.flush()
	}
}

func (b *batch) count(g *group, at arrival) {
	if b.lastCounted = at.read; len(b.repeated) == 0 {
		b.firstCounted = at.read
	}
	if g.repeats++; g.repeats == 1 {
		g.fault.Window, g.fault.Likely, g.fault.Earliest = at.window, at.likely, at.earliest
		b.repeated = append(b.repeated, g)
	}
	g.fault.Record = at.record
}

func (b *batch) newGroup(key groupKey, stamp time.Duration, isOrdered bool) *group {
	orderMatters, hasExpired := isOrdered || b.ordered != nil, b.groups[key] != nil
	if orderMatters || hasExpired || len(b.groups) >= mostGroups {
		b.closeGroups()
	}
	g := &group{stamp: stamp}
	if b.groups[key] = g; isOrdered {
		b.ordered = g
	}
	return g
}

// closeGroups keeps later lines from being counted with earlier ones.
func (b *batch) closeGroups() {
	b.appendCounts()
	clear(b.groups)
	b.ordered = nil
}

func (b *batch) reportInOrder(seen model.Observation) {
	b.closeGroups()
	b.flush()
	b.report(seen)
}

// appendCounts adds to faults one fault for the repeats of each group.
func (b *batch) appendCounts() {
	for _, g := range b.repeated {
		counted := g.fault
		counted.Repeats, g.repeats = g.repeats-1, 0
		b.faults = append(b.faults, counted)
	}
	b.repeated = b.repeated[:0]
}

// mayWait reports whether the batch need not be reported yet. Only counts ever may
// wait: a line of a new group can bring a verdict.
func (b *batch) mayWait(now model.Uptime) bool {
	return len(b.faults) == 0 && len(b.repeated) > 0 && now < min(b.lastCounted+lull, b.firstCounted+countFor)
}

// flush reports every line so far.
func (b *batch) flush() {
	if b.appendCounts(); len(b.faults) > 0 {
		b.report(b.faults)
		b.faults = nil
	}
}
