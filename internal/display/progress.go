package display

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/term"
)

// progressStep is how much is read between updates. A smaller input shows none.
const progressStep = 16 << 20

// A progress is a reader that shows on a terminal how far it has got.
type progress struct {
	input      io.Reader
	terminal   io.Writer // nil if there is none
	read, size int64     // the size of a pipe is 0
}

func newProgress(input io.Reader, stderr io.Writer) *progress {
	p := &progress{input: input}
	if file, ok := stderr.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		p.terminal = file
	}
	if file, ok := input.(*os.File); ok {
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
			p.size = info.Size()
		}
	}
	return p
}

func (p *progress) Read(buffer []byte) (int, error) {
	n, err := p.input.Read(buffer)
	before := p.read
	p.read += int64(n)
	switch {
	case p.terminal == nil || p.read/progressStep == before/progressStep:
	case p.size >= p.read:
		fmt.Fprintf(p.terminal, "\rRead %d of %d MiB (%d%%)\r", p.read>>20, p.size>>20, 100*p.read/p.size)
	default:
		fmt.Fprintf(p.terminal, "\rRead %d MiB\r", p.read>>20)
	}
	return n, err
}

func (p *progress) clear() {
	if p.terminal != nil && p.read >= progressStep {
		fmt.Fprint(p.terminal, "\r\x1b[K")
	}
}
