package kmsg

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

const (
	// linesInFull is how many lines of one gist are passed on, for people to read,
	// before the rest of that second's become a count.
	linesInFull = 5
	// Each report costs a snapshot and a write to the journal, so such counts wait
	// for a lull, but no longer than countFor. A count is dated by its first line, so
	// waiting can only spare a run.
	lull     = 20 * time.Millisecond
	countFor = 250 * time.Millisecond
	// These bound what a storm that does not repeat itself can hold in memory.
	mostGists    = 256
	longestBatch = 64
)

// A batch collects faults until they are reported. In a storm, it parses and passes on a
// few lines of each kind, and only counts the others.
type batch struct {
	parser xid.Parser
	report func(model.Observation)
	faults model.Faults

	kinds    map[string]*kind // by gist
	repeated []*kind          // those with lines that faults does not count yet
	ordered  *kind            // the last, if no other may be counted past it
	gist     []byte

	firstCounted, lastCounted model.Uptime // when the lines in repeated were read
}

// A kind is the lines with one gist, within a second of the first.
type kind struct {
	fault   model.Fault
	stamp   time.Duration
	lines   int
	repeats int
}

// A sighting is where and when a line was read.
type sighting struct {
	read           model.Uptime
	stamp          time.Duration
	record         model.LogRecord
	window, likely model.Window
	earliest       model.Uptime
	historic       bool
}

func (b *batch) add(message []byte, at sighting) {
	var isOrdered bool
	b.gist, isOrdered = xid.AppendGist(b.gist[:0], message)
	k := b.kinds[string(b.gist)]
	isKnown := k != nil && k.fault.Historic == at.historic && (at.stamp-k.stamp).Abs() <= promptly && (b.ordered == nil || b.ordered == k)
	if isKnown && k.lines >= linesInFull {
		b.count(k, at)
		return
	}
	switch seen := b.parser.Parse(message).(type) {
	case nil:
	case model.Fault:
		if b.settle(); !isKnown { // what was counted came first
			k = b.newKind(at.stamp, isOrdered)
		}
		seen.Window, seen.Likely, seen.Historic, seen.Record = at.window, at.likely, at.historic, at.record
		seen.Earliest = at.earliest
		k.fault, k.lines = seen, k.lines+1
		if b.faults = append(b.faults, seen); len(b.faults) >= longestBatch {
			b.flush()
		}
	case model.DriverLoaded:
		seen.At = at.window.By
		b.reportInOrder(seen)
	default:
		b.reportInOrder(seen)
	}
}

func (b *batch) count(k *kind, at sighting) {
	if b.lastCounted = at.read; len(b.repeated) == 0 {
		b.firstCounted = at.read
	}
	if k.repeats++; k.repeats == 1 {
		k.fault.Window, k.fault.Likely, k.fault.Earliest = at.window, at.likely, at.earliest
		b.repeated = append(b.repeated, k)
	}
	k.fault.Record = at.record
}

func (b *batch) newKind(stamp time.Duration, isOrdered bool) *kind {
	if isOrdered || b.ordered != nil || len(b.kinds) >= mostGists || b.kinds[string(b.gist)] != nil {
		b.forgetKinds()
	}
	k := &kind{stamp: stamp}
	if b.kinds[string(b.gist)] = k; isOrdered {
		b.ordered = k
	}
	return k
}

// forgetKinds keeps what has been counted ahead of all that follows.
func (b *batch) forgetKinds() {
	b.settle()
	clear(b.kinds)
	b.ordered = nil
}

func (b *batch) reportInOrder(seen model.Observation) {
	b.forgetKinds()
	b.flush()
	b.report(seen)
}

func (b *batch) settle() {
	for _, k := range b.repeated {
		counted := k.fault
		counted.Repeats, k.repeats = k.repeats-1, 0
		b.faults = append(b.faults, counted)
	}
	b.repeated = b.repeated[:0]
}

// patience returns how long the batch may wait. Only counts ever may: a line of
// a new kind can bring a verdict.
func (b *batch) patience(now model.Uptime) time.Duration {
	if len(b.faults) > 0 || len(b.repeated) == 0 {
		return 0
	}
	return min(b.lastCounted+lull, b.firstCounted+countFor) - now
}

// flush reports every line so far.
func (b *batch) flush() {
	if b.settle(); len(b.faults) > 0 {
		b.report(b.faults)
		b.faults = nil
	}
}
