package scan

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

const (
	// quiet is the gap after which the tracker closes every incident.
	quiet = time.Minute
	// longestGap keeps sums of gaps from overflowing.
	longestGap = time.Hour
	// marksPerSnapshot bounds what is held for faults that open no incident.
	marksPerSnapshot = 256
)

// A host is one machine's part of a log.
//
// The tracker needs one clock that never runs backwards, which a log does not
// have. So each stretch of faults gets a tracker of its own, on a clock that only
// adds up the gaps between its lines.
type host struct {
	name    string
	policy  xid.Policy
	parser  xid.Parser
	version string
	bus     bus
	// hasFailedGPU says that an incident since the driver loaded explains why it refuses calls.
	hasFailedGPU              bool
	unrelated, firstUnrelated int                  // how many faults were of other devices, and the line of the first
	named                     map[model.PCI]string // the UUIDs that the driver announced

	last    stamp
	pending time.Duration // the gaps of the lines since the last observation
	section int           // goes up where the log starts again

	tracker *health.Tracker // nil between stretches
	clock   model.Uptime
	judged  model.Uptime // the tracker's time, which is behind while faults are held
	held    []heldFault
	ofNICs  []incident
	marks   []mark // of the faults since the last snapshot
	opening []mark // of the stretch's incidents

	incidents []incident
}

// A mark is where in the log a fault is.
type mark struct {
	stamp
	line    int
	ordinal int // among the log's faults
	section int
	clock   model.Uptime
}

// An incident is the tracker's, placed in the log.
type incident struct {
	*model.Incident
	host  string
	first mark
	nic   model.PCIFunction
}

func (h *host) now() model.Moment {
	return model.Moment{Boot: h.judged, Wall: time.Time{}.Add(h.judged)}
}

// advance moves on to a line's time. Lines without one belong to the line before.
func (h *host) advance(to stamp) {
	gap := h.pending
	h.pending = 0
	if to.isKnown() && h.last.isKnown() {
		var isLater bool
		if gap, isLater = to.gapAfter(h.last); !isLater || !to.hasFormOf(h.last) {
			h.startSection()
		}
	}
	if to.isKnown() {
		h.last = to
	}
	if gap > quiet {
		h.endStretch()
	}
	h.clock += max(min(gap, quiet), time.Nanosecond) // so that a reading names one fault
}

func (h *host) startSection() {
	h.startAfresh()
	h.section++
}

func (h *host) observeFault(fault model.Fault, at mark) {
	if h.tracker == nil {
		h.startStretch()
	}
	at.clock, at.section = h.clock, h.section
	h.bus.learnFromFault(fault)
	if len(h.held) == 0 && !fault.Kind.IsIndirect() {
		h.judge(fault, at)
	} else if h.held = append(h.held, heldFault{fault, at}); len(h.held) >= mostHeld {
		h.release()
	}
}

func (h *host) judge(fault model.Fault, at mark) {
	h.marks, h.judged = append(h.marks, at), at.clock
	fault.Window, fault.Record.Stamp = model.Window{After: at.clock, By: at.clock}, at.clock
	fault.Historic = true // or the tracker would search for a container to charge
	h.tracker.Observe(h.now(), fault)
	if len(h.marks) >= max(marksPerSnapshot, len(h.opening)) { // a snapshot lists every incident
		h.snapshot()
	}
}

func (h *host) observeAnnouncement(announced model.Announcement) {
	h.bus.addGPU(announced.PCI)
	if announced.UUID == "" {
		return
	}
	if known := h.named[announced.PCI]; known != "" && known != announced.UUID {
		h.endStretch() // what came before was another GPU's
	}
	h.named[announced.PCI] = announced.UUID
}

func (h *host) startStretch() {
	h.clock, h.judged = 0, 0
	h.tracker = health.NewTracker(health.Config{Policy: h.policy}, h.now())
	h.tracker.Observe(h.now(), model.DriverLoaded{Version: h.version})
}

// snapshot returns the stretch's incidents, having found the line that opened each.
func (h *host) snapshot() []*model.Incident {
	h.tracker.Advance(h.now())
	incidents := h.tracker.Snapshot().Incidents
	for _, opened := range incidents[len(h.opening):] {
		at := opened.First.Sub(time.Time{})
		i, _ := slices.BinarySearchFunc(h.marks, at, func(m mark, at model.Uptime) int { return cmp.Compare(m.clock, at) })
		h.opening = append(h.opening, h.marks[min(i, len(h.marks)-1)])
	}
	h.marks = h.marks[:0]
	return incidents
}

func (h *host) endStretch() {
	if h.tracker == nil {
		return
	}
	h.release()
	h.judged = h.clock
	h.tracker.Observe(h.now(), model.LogPosition{Empty: h.clock + quiet}) // no more lines belong to these faults
	for i, published := range h.snapshot() {
		found := *published
		if !found.GPU.Switch {
			found.GPU.UUID = h.named[found.GPU.PCI]
		}
		h.incidents = append(h.incidents, incident{Incident: &found, host: h.name, first: h.opening[i]})
		h.hasFailedGPU = h.hasFailedGPU || found.GPU.PCI != "" && found.State >= model.Draining && found.Cause.Kind != model.ProbeFailed
	}
	h.incidents = append(h.incidents, h.ofNICs...)
	h.tracker, h.opening, h.ofNICs = nil, h.opening[:0], nil
}

// startAfresh follows a boot, or a load of the driver, which resets every GPU.
func (h *host) startAfresh() {
	h.endStretch()
	h.hasFailedGPU = false
}

// learn notes what a message shows of the host's devices.
func (h *host) learn(message []byte) {
	if line, ok := xid.ParseDeviceLine(message); ok {
		if h.bus.learn(line); line.IsLinkUp() {
			h.noteLinkUp(line.Address)
		}
	} else if bytes.Contains(message, []byte(xid.RecordPrefix)) {
		h.bus.learnFromRecord(message)
	}
}
