package show

import (
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/plain"
)

const (
	// patience is how long work may take before it is worth a word.
	patience       = time.Second
	progressPeriod = 200 * time.Millisecond
)

// Progress keeps what describe says on one line of a terminal, once the work has
// proved long. Anywhere else it shows nothing. Stopping it wipes the line.
func Progress(stderr io.Writer, describe func() string) (stop func()) {
	width := terminalWidth(stderr)
	if width == 0 {
		return func() {}
	}
	return startProgress(stderr, func() string { return plain.Cut(plain.Line(describe()), width-1) })
}

func startProgress(terminal io.Writer, describe func() string) (stop func()) {
	const wipe = "\r\x1b[K"
	stopped := make(chan struct{})
	var drawing sync.WaitGroup
	drawing.Go(func() {
		for wait := patience; ; wait = progressPeriod {
			select {
			case <-time.After(wait):
				fmt.Fprint(terminal, wipe, describe())
			case <-stopped:
				if wait != patience {
					fmt.Fprint(terminal, wipe)
				}
				return
			}
		}
	})
	return sync.OnceFunc(func() {
		close(stopped)
		drawing.Wait()
	})
}
