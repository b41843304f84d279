package scan

import (
	"bytes"
	"errors"
	"io"
	"slices"
)

const (
	// blockSize keeps a block in the CPU's cache while each clue is searched for.
	// It is also the longest line that is read to its end.
	blockSize = 256 << 10
	// lookBack is how much of the block before stays in view.
	lookBack = 16 << 10

	bootBanner     = "Linux version "
	journalHeading = "journalctl -b -" // as nvidia-bug-report.sh heads each boot's journal
)

// clues are what a line must hold to be worth reading. Each starts with a rare
// letter, which lets bytes.Index run at the speed of memchr, and is short enough
// to survive the colours that grep puts around its match.
var clues = [...][]byte{[]byte("VRM"), []byte("Xid"), []byte(bootBanner), []byte(journalHeading)}

func hasClue(text []byte) bool {
	return slices.ContainsFunc(clues[:], func(clue []byte) bool { return bytes.Contains(text, clue) })
}

// A line is one that holds a clue. It is valid until the next is found.
type line struct {
	text   []byte
	number int
	// skipped is the text since the last such line, as far as it is still in view.
	skipped []byte
}

// A finder searches whole blocks, since splitting every line of a log would take
// ten times as long.
type finder struct {
	visit   func(line)
	buffer  []byte
	next    int // where in the buffer the search goes on
	visited int // where the last line that was visited ends

	newline  []byte // what is counted as a line's end
	lines    int    // that end before next
	overlong bool   // the buffer starts in the midst of a line that was cut
}

// findLines visits the lines that hold a clue, in order. A line ends at LF, CR or
// NUL: a crash leaves a run of NULs in a log, and the next boot writes after it.
func findLines(text io.Reader, visit func(line)) error {
	f := finder{visit: visit}
	for {
		err := f.fill(text)
		if f.newline == nil {
			f.newline = newlineOf(f.buffer)
		}
		if f.overlong {
			f.next = lineEnd(f.buffer, f.next)
		}
		end := lineStart(f.buffer, f.next, len(f.buffer))
		switch {
		case errors.Is(err, io.EOF):
			f.search(f.buffer)
			return nil
		case err != nil:
			f.search(f.buffer[:end]) // half of "79" would be another code
			return err
		}
		if f.overlong = end == f.next; f.overlong {
			end = len(f.buffer)
		}
		f.search(f.buffer[:end])
		f.slide()
	}
}

// fill is not io.ReadFull, which would hide a gzip stream's early end in its own.
func (f *finder) fill(text io.Reader) error {
	const full = lookBack + blockSize
	for len(f.buffer) < full {
		f.buffer = slices.Grow(f.buffer, bytes.MinRead) // a short log needs no whole block
		n, err := text.Read(f.buffer[len(f.buffer):min(cap(f.buffer), full)])
		f.buffer = f.buffer[:len(f.buffer)+n]
		if err != nil {
			return err
		}
	}
	return nil
}

func (f *finder) search(block []byte) {
	var found [len(clues)]int
	for i := range found {
		found[i] = -1
	}
	for {
		for i, clue := range clues {
			if found[i] < f.next {
				found[i] = indexFrom(block, f.next, clue)
			}
		}
		first := slices.Min(found[:])
		f.lines += bytes.Count(block[f.next:first], f.newline)
		if first == len(block) {
			f.next = first
			return
		}
		start, end := lineStart(block, f.next, first), lineEnd(block, first)
		f.visit(line{text: block[start:end], number: f.lines + 1, skipped: block[f.visited:start]})
		f.next, f.visited = end, end
	}
}

func (f *finder) slide() {
	dropped := max(f.next-lookBack, 0)
	f.buffer = f.buffer[:copy(f.buffer, f.buffer[dropped:])]
	f.next, f.visited = f.next-dropped, max(f.visited-dropped, 0)
}

func newlineOf(head []byte) []byte {
	if bytes.IndexByte(head, '\n') < 0 && bytes.IndexByte(head, '\r') >= 0 {
		return []byte("\r")
	}
	return []byte("\n")
}

// indexFrom returns the length of text if the clue is not in it.
func indexFrom(text []byte, from int, clue []byte) int {
	if i := bytes.Index(text[from:], clue); i >= 0 {
		return from + i
	}
	return len(text)
}

func endsLine(b byte) bool { return b <= '\r' && (b == '\n' || b == '\r' || b == 0) }

func lineStart(text []byte, earliest, at int) int {
	for at > earliest && !endsLine(text[at-1]) {
		at--
	}
	return at
}

func lineEnd(text []byte, at int) int {
	for at < len(text) && !endsLine(text[at]) {
		at++
	}
	return at
}
