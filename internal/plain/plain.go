// Package plain keeps text that a workload or a log chose from acting as
// anything but text.
package plain

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Line returns text as one printable line. Control characters, direction marks
// and bytes that are not UTF-8 become escapes.
func Line(text string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, unprintable) {
		return text
	}
	var line strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if unprintable(r) || r == utf8.RuneError && size == 1 {
			for _, b := range []byte(text[:size]) {
				fmt.Fprintf(&line, `\x%02x`, b)
			}
		} else {
			line.WriteRune(r)
		}
		text = text[size:]
	}
	return line.String()
}

func unprintable(r rune) bool { return !unicode.IsPrint(r) }

// Cut shortens text to at most limit bytes, at a character's edge, and marks
// the cut.
func Cut(text string, limit int) string {
	const mark = "..."
	if len(text) <= limit {
		return text
	}
	end := max(limit-len(mark), 0)
	for end > 0 && !utf8.RuneStart(text[end]) {
		end--
	}
	return text[:end] + mark
}
