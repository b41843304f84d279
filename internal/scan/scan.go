// Package scan finds the faults and incidents in a saved log, with the agent's
// own parser and verdicts.
package scan

import (
	"bytes"
	"cmp"
	"fmt"
	"hash/fnv"
	"io"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// Options says how to judge a log.
type Options struct {
	Policy xid.Policy
	// DriverVersion, if set, overrules the version in the log.
	DriverVersion string
	// OnFault, if set, gets each fault as it is found. It gets no indirect one, since only
	// later lines may tell whether that is about a GPU.
	OnFault func(model.Fault)
}

// A Result is what a log holds.
type Result struct {
	Incidents []Incident // newest first
	// Foreign counts the lines that read like a fault and are not the kernel's own.
	Foreign, FirstForeignLine int
	// Unrelated counts the PCIe and IOMMU errors of devices that the log does not show to matter.
	Unrelated, FirstUnrelatedLine int
}

// An Incident is one of a log's. Its First and Last are zero unless the log gives
// the year.
type Incident struct {
	model.Incident
	NIC    model.PCIFunction // set in place of the GPU
	Host   string            // empty if the log names none
	Line   int               // of its first fault
	When   string            // as much as the log says of the time; may be empty
	Lasted time.Duration
}

// Read scans text that Open returned. With an error, it returns what came before.
func Read(text io.Reader, options Options) (Result, error) {
	s := scanner{Options: options, hosts: map[string]*host{}}
	err := findLines(text, s.readLine)
	s.result.Incidents = s.incidents()
	return s.result, err
}

type scanner struct {
	Options
	hosts       map[string]*host
	minute      stamp // the last that dmesg -H printed
	previous    envelope
	faults      int
	isBugReport bool
	result      Result
}

func (s *scanner) readLine(l line) (isEntry bool) {
	found, ok := readEntry(l.text)
	if !ok {
		s.readHeading(l.text)
		return false
	}
	if continuesLast(l, found) {
		found.envelope = envelope{stamp: s.previous.stamp, host: s.previous.host, foreign: s.previous.foreign}
		found.sinceLast.Value = 0
	} else {
		found.stamp = s.completeStamp(found.stamp, l.skipped)
	}
	s.previous = found.envelope
	if found.foreign {
		s.passOver(found, l.number)
	} else {
		s.readMessage(found, l.number)
	}
	return true
}

// completeStamp fills in a stamp from the lines that were skipped before it. With dmesg -H
// and dmesg --time-format delta, most lines only say how long after the one before they came.
func (s *scanner) completeStamp(at stamp, skipped []byte) stamp {
	if at.form == toTheMinute {
		s.minute = at
	}
	if !at.sinceLast.Known || at.isKnown() {
		return at
	}
	for text := range bytes.FieldsFuncSeq(skipped, func(r rune) bool { return r == '\n' || r == '\r' }) {
		head, _, _ := bytes.Cut(withoutDecoration(text), []byte("]"))
		var earlier stamp
		if _, inside, ok := bytes.Cut(head, []byte("[")); ok && earlier.readBracket(string(inside)) {
			at.sinceLast.Value = min(at.sinceLast.Value+earlier.sinceLast.Value, longestGap)
		}
		if earlier.form == toTheMinute {
			s.minute = earlier
		}
	}
	if s.minute.isKnown() {
		return s.minute
	}
	return at
}

// continuesLast reports whether a line is a later one of the message before it,
// which dmesg and journalctl indent in place of an envelope.
func continuesLast(l line, found entry) bool {
	const longestNewline = len("\r\n")
	return found.envelope == envelope{} && len(l.skipped) <= longestNewline && bytes.HasPrefix(l.text, []byte("    "))
}

func (s *scanner) readHeading(text []byte) {
	if bytes.HasPrefix(bytes.TrimSpace(text), []byte(journalHeading)) {
		s.isBugReport = true
		for _, h := range s.hosts {
			h.startSection()
		}
	}
}

func (s *scanner) passOver(found entry, number int) {
	if _, isFault := new(xid.Parser).Parse(found.message).(model.Fault); isFault {
		s.result.Foreign++
		s.result.FirstForeignLine = cmp.Or(s.result.FirstForeignLine, number)
	}
}

func (s *scanner) readMessage(found entry, number int) {
	h := s.hostNamed(found.host)
	h.pending = min(h.pending+found.sinceLast.Value, longestGap)
	if bytes.HasPrefix(found.message, []byte(bootBanner)) {
		h.startAfresh()
		h.parser = xid.Parser{IsSaved: true}
		return
	}
	h.learn(found.message)
	seen := h.parser.Parse(found.message)
	if seen == nil {
		return
	}
	h.advance(found.stamp)
	switch seen := seen.(type) {
	case model.Fault:
		seen.Repeats = max(found.repeats-1, 0)
		s.faults++
		h.observeFault(seen, mark{stamp: found.stamp, line: number, ordinal: s.faults})
		if s.OnFault != nil && !seen.Kind.IsIndirect() {
			s.OnFault(seen)
		}
	case model.Announcement:
		h.observeAnnouncement(seen)
	case model.DriverLoaded:
		h.startAfresh()
		h.version = cmp.Or(s.DriverVersion, seen.Version)
	}
}

func (s *scanner) hostNamed(name string) *host {
	h := s.hosts[name]
	if h == nil {
		h = &host{name: name, policy: s.Policy, version: s.DriverVersion, named: map[model.PCI]string{}}
		h.bus, h.parser = newBus(), xid.Parser{IsSaved: true}
		s.hosts[name] = h
	}
	return h
}

func (s *scanner) incidents() []Incident {
	var all []incident
	for _, h := range s.hosts {
		h.endStretch()
		all = append(all, h.incidents...)
		if h.unrelated > 0 {
			s.result.Unrelated += h.unrelated
			s.result.FirstUnrelatedLine = min(cmp.Or(s.result.FirstUnrelatedLine, h.firstUnrelated), h.firstUnrelated)
		}
	}
	slices.SortFunc(all, func(a, b incident) int { return cmp.Compare(a.first.ordinal, b.first.ordinal) })
	all = withoutCopies(all, s.isBugReport)
	sortByDate(all)
	described := make([]Incident, 0, len(all))
	for _, found := range slices.Backward(all) {
		described = append(described, found.describe())
	}
	return described
}

// sortByDate leaves the log's own order where its dates cannot tell a better one.
func sortByDate(incidents []incident) {
	if len(incidents) == 0 {
		return
	}
	poorest := slices.MinFunc(incidents, func(a, b incident) int { return cmp.Compare(a.first.form, b.first.form) }).first.form
	asPrinted := func(a, b incident) int { return a.first.asPrinted().Compare(b.first.asPrinted()) }
	earliest, latest := slices.MinFunc(incidents, asPrinted), slices.MaxFunc(incidents, asPrinted)
	const halfAYear = 183 * 24 * time.Hour // dates further apart may lie either side of a New Year
	switch {
	case poorest >= withYear:
		slices.SortStableFunc(incidents, func(a, b incident) int { return a.first.date.Compare(b.first.date) })
	case poorest > monthUnknown && latest.first.asPrinted().Sub(earliest.first.asPrinted()) < halfAYear:
		slices.SortStableFunc(incidents, asPrinted)
	}
}

func (i incident) describe() Incident {
	const longestHost = 255
	described := Incident{
		Incident: *i.Incident,
		Host:     plain.Cut(plain.Line(i.host), longestHost),
		NIC:      i.nic,
		Line:     i.first.line,
		When:     i.first.String(),
		Lasted:   i.Last.Sub(i.First).Truncate(time.Microsecond),
	}
	hash := fnv.New64a()
	fmt.Fprint(hash, string(i.GPU.PCI)+string(i.nic), described.When, i.first.ordinal)
	described.ID = fmt.Sprintf("%016x", hash.Sum64())[4:]
	described.Historic = false // the word is for what came before an agent
	described.First, described.Last = time.Time{}, time.Time{}
	if i.first.form >= withYear {
		described.First, described.Last = i.first.date, i.first.date.Add(described.Lasted)
	}
	return described
}
