package scan

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// mostCandidates bounds the search for the original among incidents with one line.
const mostCandidates = 500

// An original is an incident, and the sections of the log that hold a copy of it.
type original struct {
	incident
	tellings []incident
}

// withoutCopies keeps one of each incident that a log holds several times, as a
// bug report does from syslog, the journal and dmesg.
func withoutCopies(incidents []incident, isBugReport bool) []incident {
	var originals []*original
	byLine := map[string][]*original{}
	for _, next := range incidents {
		lines := next.outerLines()
		var first *original
		for _, line := range lines {
			first = cmp.Or(first, findOriginal(byLine[line], next, isBugReport))
		}
		if first != nil {
			first.absorb(next)
			continue
		}
		first = &original{next, []incident{next}}
		originals = append(originals, first)
		for _, line := range lines {
			byLine[line] = append(byLine[line], first)
		}
	}
	kept := make([]incident, len(originals))
	for i, first := range originals {
		kept[i] = first.incident
	}
	return kept
}

// outerLines returns the first line and the last: a copy may have lost either end.
func (i incident) outerLines() []string {
	if len(i.Lines) == 0 {
		return nil
	}
	return slices.Compact([]string{i.Lines[0], i.Lines[len(i.Lines)-1]})
}

func findOriginal(candidates []*original, next incident, isBugReport bool) *original {
	for _, candidate := range slices.Backward(candidates[max(len(candidates)-mostCandidates, 0):]) {
		differs := func(told incident) bool { return !next.mayBeCopy(told, isBugReport) }
		if !slices.ContainsFunc(candidate.tellings, differs) {
			return candidate
		}
	}
	return nil
}

// absorb keeps the copy with more in it, and the better name and date of the two.
func (o *original) absorb(retold incident) {
	const mostTellings = 8 // more than a bug report has sections
	if len(o.tellings) < mostTellings {
		o.tellings = append(o.tellings, retold)
	}
	uuid := cmp.Or(o.GPU.UUID, retold.GPU.UUID)
	isFuller := retold.Count() > o.Count()
	if retold.first.form > o.first.form || isFuller && retold.first.form == o.first.form {
		o.first = retold.first
	}
	if isFuller {
		o.Incident = retold.Incident
	}
	o.GPU.UUID, o.host = uuid, cmp.Or(o.host, retold.host)
}

// mayBeCopy reports whether nothing shows two incidents with a line in common to
// be different ones.
func (i incident) mayBeCopy(told incident, isBugReport bool) bool {
	a, b := i.first, told.first
	switch {
	case i.host == told.host && a.section == b.section,
		i.GPU.PCI != told.GPU.PCI, i.nic != told.nic,
		i.GPU.UUID != told.GPU.UUID && i.GPU.UUID != "" && told.GPU.UUID != "",
		i.host != told.host && !isShortFor(i.host, told.host) && !isShortFor(told.host, i.host):
		return false
	case a.form != noDate && b.form != noDate:
		return i.isInStep(told, dateGap(a.stamp, b.stamp), time.Second)
	case a.uptime.Known && b.uptime.Known:
		// Two boots can fail alike, at the same uptime.
		return (isBugReport || !a.hasFormOf(b.stamp)) && i.isInStep(told, a.uptime.Value-b.uptime.Value, time.Millisecond)
	default:
		return isBugReport || a.isKnown() && b.isKnown()
	}
}

// isInStep reports whether an incident that began so much later than another
// began or ended with it.
func (i incident) isInStep(other incident, later, tolerance time.Duration) bool {
	endsLater := later + i.Last.Sub(i.First) - other.Last.Sub(other.First)
	return later.Abs() <= tolerance || endsLater.Abs() <= tolerance
}

func dateGap(a, b stamp) time.Duration {
	if a.form == b.form {
		return a.date.Sub(b.date)
	}
	return a.asPrinted().Sub(b.asPrinted())
}

// isShortFor reports whether a name is missing, or lacks only its domain.
func isShortFor(short, long string) bool { return short == "" || strings.HasPrefix(long, short+".") }
