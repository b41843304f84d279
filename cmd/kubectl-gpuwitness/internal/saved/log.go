package saved

import (
	"bytes"
	"fmt"
	"io"
)

// ReadLog returns the end of a saved log, which is where a crash shows.
func ReadLog(path string, stdin io.Reader) (string, error) {
	const kept = 1 << 20
	text, err := readText(path, stdin)
	if err != nil {
		return "", fmt.Errorf("cannot read the log %s: %w", Name(path), err)
	}
	return string(bytes.TrimSpace(text[max(len(text)-kept, 0):])), nil
}
