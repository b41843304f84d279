package agent

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// lockStateDir keeps a second agent off the node, where it would report every
// fault again. If the directory is unusable, the agent runs without the lock.
func lockStateDir(dir string) (unlock func(), err error) {
	err = os.MkdirAll(dir, 0o700)
	if errors.Is(err, unix.ENOTDIR) {
		return nil, fmt.Errorf("--state-dir %s is not a directory: name one", dir)
	}
	var locked *os.File
	if err == nil {
		locked, err = os.Open(dir)
	}
	if err != nil {
		return func() {}, nil //nolint:nilerr // the journal reports it, and the agent works from memory
	}
	if err := unix.Flock(int(locked.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		_ = locked.Close()
		return nil, fmt.Errorf("another agent is using --state-dir %s: stop it, or give this one its own", dir)
	}
	return func() { _ = locked.Close() }, nil
}
