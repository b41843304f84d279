package display

import (
	"bytes"
	"io"
	"strings"
	"testing"
)

func TestProgressShowsOnlyOnATerminalAndForLargeInput(t *testing.T) {
	shownFor := func(size int64, onTerminal bool) string {
		var stderr strings.Builder
		meter := newProgress(bytes.NewReader(make([]byte, size)), &stderr)
		if meter.size = size; onTerminal {
			meter.terminal = &stderr
		}
		if _, err := io.Copy(io.Discard, meter); err != nil {
			t.Fatal(err)
		}
		meter.clear()
		return stderr.String()
	}
	if got := shownFor(2*progressStep, true); !strings.Contains(got, "16 of 32 MiB (50%)") {
		t.Errorf("a large file shows %q", got)
	}
	if got := shownFor(progressStep-1, true) + shownFor(2*progressStep, false); got != "" {
		t.Errorf("a small file or a pipe shows %q", got)
	}
}
