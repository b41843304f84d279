package server

import (
	"bufio"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"syscall"

	"golang.org/x/time/rate"

	"github.com/gpuwitness/gpuwitness/internal/textfile"
)

const longestToken = 4 << 10

// A tokenFile holds the token that shows pod names in /metrics. It is read for
// each request, so that a Secret can come late or change.
type tokenFile struct {
	path      string
	log       *slog.Logger
	complaint rate.Sometimes
}

// admits reports whether a request bears the token.
func (f *tokenFile) admits(request *http.Request) bool {
	scheme, given, _ := strings.Cut(request.Header.Get("Authorization"), " ")
	if f.path == "" || !strings.EqualFold(scheme, "Bearer") {
		return false
	}
	err := f.check(given)
	if err != nil {
		f.complaint.Do(func() {
			f.log.Warn("a scrape with a token gets no pod names", "from", request.RemoteAddr, "error", err)
		})
	}
	return err == nil
}

func (f *tokenFile) check(given string) error {
	token, err := readToken(f.path)
	if err != nil {
		return fmt.Errorf("--metrics-token-file: %w", err)
	}
	// Prometheus sends the byte-order mark of its own copy of the file.
	given = strings.TrimSpace(strings.TrimPrefix(given, "\ufeff"))
	// Hashes are of one length, so the time does not tell the token's either.
	want, got := sha256.Sum256([]byte(token)), sha256.Sum256([]byte(given))
	if subtle.ConstantTimeCompare(want[:], got[:]) != 1 {
		return errors.New("its token is not the one in " + f.path)
	}
	return nil
}

func readToken(path string) (string, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a FIFO would wait for a writer
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(textfile.Decode(bufio.NewReader(file)), longestToken+1))
	token := strings.TrimSpace(string(text))
	switch {
	case err != nil:
		return "", err
	case token == "":
		return "", errors.New(path + " is empty")
	case len(text) > longestToken || strings.ContainsAny(token, "\r\n"):
		return "", fmt.Errorf("%s is not one line of at most %d bytes", path, longestToken)
	}
	return token, nil
}
