package scan

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"regexp"
	"strings"
)

const (
	// longestObject is the most that is held back while an entry's end is sought.
	longestObject = blockSize
	longestLead   = 512
)

// jsonLead matches what may come before JSON in a line: an array's punctuation,
// json-seq's separator, and a label such as json-sse's "data:", grep's or pdsh's.
// Anything more is a logger's envelope, and then the JSON is some program's words.
var jsonLead = regexp.MustCompile(`^([^\s\[\]{]+: ?){0,2}[\s\x1e\x{a0}\x{feff}\[\],]*$`)

// A flattener makes each entry of journalctl's JSON a line of its own, however it
// was laid out, and passes all other text as it is. It puts NULs around an entry,
// which end a line without being counted, and the entry's own line breaks after
// it, so every line keeps its number.
//
// encoding/json cannot find the entries: they may lie among other text, or in an
// array that is cut short or has a comma too many.
type flattener struct {
	pieces *bufio.Scanner
	unread []byte

	lead       []byte // the start of the current line
	isJSONLine bool
	flat       []byte // kept for its memory
}

func flatten(text io.Reader) io.Reader {
	f := &flattener{pieces: bufio.NewScanner(text)}
	f.pieces.Buffer(make([]byte, 64<<10), 2*longestObject)
	f.pieces.Split(f.split)
	return f
}

func (f *flattener) Read(buffer []byte) (int, error) {
	if len(f.unread) == 0 {
		if !f.pieces.Scan() {
			return 0, cmp.Or(f.pieces.Err(), io.EOF)
		}
		f.unread = f.pieces.Bytes()
	}
	n := copy(buffer, f.unread)
	f.unread = f.unread[n:]
	return n, nil
}

// split is a bufio.SplitFunc, whose pieces are entries and the text between them.
func (f *flattener) split(data []byte, atEOF bool) (int, []byte, error) {
	if len(data) == 0 {
		return 0, nil, nil
	}
	if data[0] == '{' && f.mayBeJSON() {
		f.isJSONLine = true
		length, isCutShort := flatObjectLength(data[:min(len(data), longestObject)])
		if isCutShort && !atEOF && len(data) < longestObject {
			return 0, nil, nil
		}
		if length > 0 {
			return length, f.asLine(data[:length]), nil
		}
	}
	text := data[:indexFrom(data, 1, []byte("{"))]
	f.pass(text)
	return len(text), text, nil
}

func (f *flattener) mayBeJSON() bool {
	return f.isJSONLine || len(f.lead) == 0 || len(f.lead) < longestLead && jsonLead.Match(f.lead)
}

// pass notes how the line starts in which text ends.
func (f *flattener) pass(text []byte) {
	start := lineStart(text, 0, len(text))
	if start > 0 {
		f.lead, f.isJSONLine = f.lead[:0], false
	}
	f.lead = append(f.lead, text[start:min(len(text), start+longestLead-len(f.lead))]...)
}

// flatObjectLength measures the object that text starts with. It returns 0 unless
// that could be an entry, which holds no other object.
func flatObjectLength(text []byte) (length int, isCutShort bool) {
	const (
		decoration     = "\u00a0\x1b;mK"
		betweenStrings = ":, \t\r\n[]0123456789+-.eE" + "null" + "true" + "false" + decoration
	)
	inString := false
	for i := 1; i < len(text); i++ {
		switch b := text[i]; {
		case b == '"':
			inString = !inString
		case inString && b == '\\':
			i++
		case inString && endsLine(b):
			return 0, false
		case inString:
		case b == '}':
			return i + 1, false
		case strings.IndexByte(betweenStrings, b) < 0:
			return 0, false
		}
	}
	return 0, true
}

// hasByteArray finds a message in which no clue would be seen.
func hasByteArray(object []byte) bool {
	for rest, found := object, true; found; {
		_, rest, found = bytes.Cut(rest, []byte(`"MESSAGE"`))
		if bytes.HasPrefix(bytes.TrimLeft(rest, ": \t\r\n"), []byte("[")) {
			return true
		}
	}
	return false
}

// asLine returns any other object unchanged, and an entry that is of no interest.
func (f *flattener) asLine(object []byte) []byte {
	text := withoutDecoration(object)
	if !hasClue(text) && !hasByteArray(text) {
		return object
	}
	fields := bytes.TrimRight(text[:len(text)-1], ", \t\r\n")
	f.flat = append(append(f.flat[:0], fields...), '}')
	journal, ok := parseJournalEntry(f.flat)
	if !ok {
		return object
	}
	line, _ := json.Marshal(journal) // strings cannot fail
	f.flat = append(append(append(f.flat[:0], 0), line...), 0)
	for _, b := range object {
		if endsLine(b) {
			f.flat = append(f.flat, b)
		}
	}
	return f.flat
}
