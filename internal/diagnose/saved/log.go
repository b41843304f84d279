package saved

import (
	"fmt"
	"io"
	"strings"
)

// ReadLog returns the end of a saved log, which is where a crash shows.
func ReadLog(path string, stdin io.Reader) (string, error) {
	const kept = 1 << 20
	text, err := readText(path, stdin)
	if err != nil {
		return "", fmt.Errorf("cannot read the log %s: %w", Name(path), err)
	}
	// A log that was copied from a chat or a web page has no-break spaces.
	return strings.TrimSpace(strings.ReplaceAll(string(text[max(len(text)-kept, 0):]), "\u00a0", " ")), nil
}
