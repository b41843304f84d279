package splice

import (
	"fmt"
	"iter"
	"strings"
)

// largestDocument bounds memory, since a parsed document takes over a hundred
// times its own size. The API server takes no object of more than 3 MiB.
const largestDocument = 4 << 20

// A part is a stretch of a text that can be parsed by itself: one document.
type part struct {
	text        string
	linesBefore int
}

// parts cuts a text where each document ends. As in kubectl, an alias therefore
// cannot refer to another document.
func parts(text string, ends []int) iter.Seq[part] {
	return func(yield func(part) bool) {
		from, lines := 0, 0
		for _, end := range ends {
			next := part{text[from:end], lines}
			if !yield(next) {
				return
			}
			from, lines = end, lines+countBreaks(next.text)
		}
	}
}

func countBreaks(text string) int {
	breaks := -strings.Count(text, "\r\n")
	for _, r := range lineBreaks {
		breaks += strings.Count(text, string(r))
	}
	return breaks
}

// yamlEnds returns the offset at which each document ends. No value can hold a
// line that starts with the marker "---".
func yamlEnds(text string) (ends []int) {
	offset, afterDirective := 0, false
	for line := range strings.Lines(text) {
		isMarker := startsWithWord(line, "---")
		isDirective := startsWithWord(line, "%YAML") || startsWithWord(line, "%TAG")
		if isMarker || isDirective {
			// Directives belong to the marker that follows them.
			if offset > 0 && !afterDirective {
				ends = append(ends, offset)
			}
			afterDirective = isDirective
		}
		offset += len(line)
	}
	return append(ends, len(text))
}

func startsWithWord(line, word string) bool {
	rest, ok := strings.CutPrefix(line, word)
	return ok && strings.IndexAny(rest, " \t\r\n") == 0
}

func checkSizes(all iter.Seq[part]) error {
	for p := range all {
		if len(p.text) > largestDocument {
			blank := p.text[:len(p.text)-len(strings.TrimLeft(p.text, " \t\r\n"))]
			return fmt.Errorf("line %d: this document is over the limit of %d MiB: if it is a List, pass its items one after another, "+
				"as `kubectl get -o json … | jq '.items[]'` writes them", p.linesBefore+countBreaks(blank)+1, largestDocument>>20)
		}
	}
	return nil
}
