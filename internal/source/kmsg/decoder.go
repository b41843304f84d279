package kmsg

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

const (
	// promptly is how soon after the last heartbeat a record must be read for that to date it.
	promptly = 1250 * time.Millisecond
	// The log's clock is taken to gain at most one part in this many on the boot
	// clock, which is the most that NTP corrects. It may fall behind by any amount.
	clockAccuracy = 2000
)

// A Parser finds one driver's messages in the kernel log. It is given them in order.
type Parser interface {
	// Parse returns what a message says, or nil. It must not keep the message.
	Parse(message []byte) model.Observation
	// GroupKey returns the part of a fault's text that matters. In a storm, faults that agree in
	// that and in their other fields are counted together, but never across one that isOrdered.
	GroupKey(fault model.Fault) (key string, isOrdered bool)
}

// A Decoder dates a log's records and reports what they say. It does no I/O and
// reads no clock.
type Decoder struct {
	batch
	at    model.LogPosition // its Empty is zero until the history has been read
	empty model.Uptime      // when the log last held nothing new
	past  Past
}

// Past says what to make of the records that a log holds at the first look.
type Past int

const (
	// History is counted, and fails no run.
	History Past = iota
	// Evidence is judged again, because an earlier agent's verdicts were lost.
	Evidence
)

// NewDecoder returns a Decoder that goes on from a position in this boot's log.
func NewDecoder(from model.LogPosition, past Past, report func(model.Observation), parsers ...Parser) *Decoder {
	b := batch{parsers: parsers, report: report, groups: map[groupKey]*group{}}
	return &Decoder{batch: b, at: from, empty: from.Empty, past: past}
}

// Decode takes a record that had been read by now. isOld marks one that was in the
// log at the first look.
func (d *Decoder) Decode(record xid.Record, now model.Uptime, isOld bool) {
	last := d.at.Last
	if last.Known && record.Sequence <= last.Value.Sequence && record.Stamp <= last.Value.Stamp {
		return // it was read before
	}
	if last.Known && record.Sequence > last.Value.Sequence+1 {
		d.at.Lost += record.Sequence - last.Value.Sequence - 1
		d.reportInOrder(model.LogGap{Before: max(record.Stamp, last.Value.Stamp), By: now})
	}
	d.at.Last = model.Some(model.LogRecord{Sequence: record.Sequence, Stamp: max(record.Stamp, last.Value.Stamp)})
	if !record.FromKernel {
		return
	}
	at := arrival{read: now, stamp: record.Stamp, record: d.at.Last.Value, window: model.Window{After: d.empty, By: now}}
	switch {
	case isOld && d.past == History:
		at.historic, at.window = true, model.Window{By: min(record.Stamp, now)} // good enough to show, never to judge by
	case isOld:
		at.window.After, at.likely = d.earliest(record.Stamp, now), d.estimate(record.Stamp, model.Window{By: now})
	case now-d.empty <= promptly:
		d.at.AnchorStamp, d.at.Anchor = record.Stamp, at.window
	default:
		at.likely, at.earliest = d.estimate(record.Stamp, at.window), d.earliest(record.Stamp, now)
	}
	d.add(record.Message, at)
}

// earliest dates a record from below by its stamp, allowing for drift. A stamp from
// the future shows a clock that cannot be trusted at all.
func (d *Decoder) earliest(stamp time.Duration, now model.Uptime) model.Uptime {
	elapsed := stamp - d.at.AnchorStamp
	if at := d.at.Anchor.After + elapsed - elapsed.Abs()/clockAccuracy; at <= now {
		return at
	}
	return 0
}

// estimate dates a record that was read late by its own stamp, or returns the
// empty window if the log's clock is plainly off.
func (d *Decoder) estimate(stamp time.Duration, window model.Window) model.Window {
	// With no anchor, the two clocks are taken to have agreed since the boot.
	elapsed := stamp - d.at.AnchorStamp
	likely := model.Window{After: max(d.at.Anchor.After+elapsed, window.After), By: min(d.at.Anchor.By+elapsed, window.By)}
	if likely.After > likely.By {
		return model.Window{}
	}
	return likely
}

// Emptied notes that the log held nothing more at a time.
func (d *Decoder) Emptied(at model.Uptime) { d.empty = at }

// Flush reports every record so far, and returns the position past them.
func (d *Decoder) Flush() model.LogPosition {
	d.flush()
	d.at.Empty = d.empty
	return d.at
}
