// Package await lets the suites that run on a real cluster wait for a condition.
package await

import (
	"errors"
	"testing"
	"time"
)

// A Poller checks every Period, for as long as its Patience lasts.
type Poller struct{ Patience, Period time.Duration }

// WaitFor polls until check passes, or fails the test with check's last error.
func (p Poller) WaitFor(tb testing.TB, what string, check func() error) {
	tb.Helper()
	deadline := time.Now().Add(p.Patience)
	for {
		err := check()
		if err == nil {
			return
		}
		if errors.As(err, &hopelessError{}) || time.Now().After(deadline) {
			tb.Fatalf("waiting for %s: %v", what, err)
		}
		time.Sleep(p.Period)
	}
}

// Hopeless marks a failed check that waiting cannot cure.
func Hopeless(err error) error { return hopelessError{err} }

type hopelessError struct{ error }
