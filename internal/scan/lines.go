package scan

import (
	"bufio"
	"bytes"
	"cmp"
	"io"
	"regexp"
	"slices"
)

const (
	// longestLine is the most that is read of one line, or of one JSON object.
	longestLine = 256 << 10
	// lookBack is how much skipped text is sure to stay in view.
	lookBack = 16 << 10
	// lineEnds has NUL since a crash leaves a run of them in a log, and the next boot writes after it.
	lineEnds = "\n\r\x00"

	bootBanner     = "Linux version "
	journalHeading = "journalctl -b -" // as nvidia-bug-report.sh heads each boot's journal
)

// clues are what a line must hold to be worth reading. Each is short enough to
// survive the colours that grep puts around its match.
var clues = [][]byte{
	[]byte("VRM"), []byte("Xid"), []byte(bootBanner), []byte(journalHeading),
	// These start at a rare byte where they can, which makes them faster to search for.
	[]byte("ware Error]"), []byte("FO: task"), []byte("D stack:"), []byte("UG: "), []byte("+0x"), []byte("global fatal"), []byte("Version mismatch"),
	[]byte("UG at "), []byte("FO: rcu"), []byte("general protection"), []byte("Unable to handle"),
}

func hasClue(text []byte, clues [][]byte) bool {
	return slices.ContainsFunc(clues, func(clue []byte) bool { return bytes.Contains(text, clue) }) || hasAddress(text)
}

// hasAddress looks for the end of a PCI address, ":00.1" or "0x00.1". A time has more digits after its point.
func hasAddress(text []byte) bool {
	for point := 0; ; point++ {
		next := bytes.IndexByte(text[point:], '.')
		if next < 0 {
			return false
		}
		point += next
		followsDevice := point >= len(":00") && (text[point-len(":00")] == ':' || text[point-len("x00")] == 'x')
		if followsDevice && isDigitAt(text, point+1) && !isDigitAt(text, point+2) {
			return true
		}
	}
}

func isDigitAt(text []byte, i int) bool { return i < len(text) && '0' <= text[i] && text[i] <= '9' }

// A line is one that holds a clue. It is valid until the next is found.
type line struct {
	text   []byte
	number int
	// skipped is the text since the last such line, as far as it is still in view.
	skipped []byte
}

// A finder splits a log into lines. It makes each entry of journalctl's JSON a line
// of its own, however that was laid out.
//
// encoding/json cannot find the entries: they may lie among other text, or in an
// array that is cut short or has a comma too many.
type finder struct {
	visit            func(line) (isTaken bool) // one that is not counts as skipped
	current, skipped []byte
	present          [][]byte // the clues in the text that is being added
	isJSONLine       bool     // the current line has had the start of an object
	isObject         bool     // the piece that split last returned is a whole object
	passed           [256]int // how many of each line end
}

// findLines visits the lines that hold a clue, in order.
func findLines(text io.Reader, visit func(line) bool) error {
	f := finder{visit: visit}
	pieces := bufio.NewScanner(text)
	pieces.Buffer(nil, 2*longestLine)
	pieces.Split(f.split)
	for pieces.Scan() {
		if f.isObject {
			f.addObject(pieces.Bytes())
		} else {
			f.addText(pieces.Bytes())
		}
	}
	if pieces.Err() == nil { // or the last line may be cut, and half of "79" is another code
		f.endLine(clues)
	}
	return pieces.Err()
}

// split is a bufio.SplitFunc, whose pieces are JSON objects and the text between them.
func (f *finder) split(data []byte, atEOF bool) (int, []byte, error) {
	if len(data) == 0 {
		return 0, nil, nil
	}
	f.isObject = false
	if data[0] == '{' && f.mayBeJSON() {
		f.isJSONLine = true
		length, isCutShort := flatObjectLength(data[:min(len(data), longestLine)])
		if isCutShort && !atEOF && len(data) < longestLine {
			return 0, nil, nil
		}
		if length > 0 {
			f.isObject = true
			return length, data[:length], nil
		}
	}
	if next := bytes.IndexByte(data[1:], '{'); next >= 0 {
		data = data[:1+next]
	}
	return len(data), data, nil
}

// jsonLead matches what may come before JSON in a line: an array's punctuation,
// json-seq's separator, and a label such as json-sse's "data:", grep's or pdsh's.
// Anything more is a logger's envelope, and then the JSON is some program's words.
var jsonLead = regexp.MustCompile(`^([^\s\[\]{]+: ?){0,2}[\s\x1e\x{a0}\x{feff}\[\],]*$`)

func (f *finder) mayBeJSON() bool {
	const longestLead = 512
	return f.isJSONLine || len(f.current) < longestLead && jsonLead.Match(f.current)
}

func (f *finder) addObject(object []byte) {
	if text, isEntry := entryAsLine(object); isEntry {
		f.endLine(clues)
		f.addText(text)
		f.endLine(clues)
		isText := func(b byte) bool { return b != '\n' && b != '\r' }
		f.addText(slices.DeleteFunc(bytes.Clone(object), isText)) // so that later lines keep their numbers
	} else {
		f.addText(object)
	}
	f.isJSONLine = true
}

func (f *finder) addText(text []byte) {
	// Most clues are nowhere in most of a log, and one search of it all is faster than one of each line.
	f.present = f.present[:0]
	for _, clue := range clues {
		if bytes.Contains(text, clue) {
			f.present = append(f.present, clue)
		}
	}
	possible := clues // in the first line, which began in earlier text
	hasOnlyLFs := bytes.IndexByte(text, '\r') < 0 && bytes.IndexByte(text, 0) < 0
	for {
		var end int
		if hasOnlyLFs {
			end = bytes.IndexByte(text, '\n') // several times faster
		} else {
			end = bytes.IndexAny(text, lineEnds)
		}
		if end < 0 {
			f.extendLine(text)
			return
		}
		f.extendLine(text[:end])
		f.endLine(possible)
		possible = f.present
		f.skipped = append(f.skipped, text[end])
		f.passed[text[end]]++
		text = text[end+1:]
	}
}

func (f *finder) extendLine(text []byte) {
	room := longestLine - len(f.current)
	f.current = append(f.current, text[:min(len(text), room)]...)
}

func (f *finder) endLine(possible [][]byte) {
	number := 1 + cmp.Or(f.passed['\n'], f.passed['\r']) // CRs count only in a log that has no LFs
	if hasClue(f.current, possible) && f.visit(line{text: f.current, number: number, skipped: f.skipped}) {
		f.skipped = f.skipped[:0]
	} else {
		f.skipped = append(f.skipped, f.current...)
	}
	if len(f.skipped) > lookBack+longestLine {
		f.skipped = slices.Delete(f.skipped, 0, len(f.skipped)-lookBack)
	}
	f.current, f.isJSONLine = f.current[:0], false
}
