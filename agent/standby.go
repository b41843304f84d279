package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// takeOverPeriod is short, since probes get no answer between one agent and the next.
const takeOverPeriod = 100 * time.Millisecond

var errAnotherAgent = errors.New("another agent is using")

// claimNode takes the state directory and the port. With --standby it waits for whoever
// has them, so that an upgrade can pull and start the new agent before the old one stops.
func claimNode(ctx context.Context, config Config) (listener net.Listener, unlock func(), err error) {
	for isFirst := true; ; isFirst = false {
		if unlock, err = lockStateDir(config.StateDir); err == nil {
			if listener, err = listen(ctx, config.Listen); err == nil {
				return listener, unlock, nil
			}
			unlock()
		}
		if isTaken := errors.Is(err, errAnotherAgent) || errors.Is(err, unix.EADDRINUSE); !isTaken || !config.Standby {
			return nil, nil, err
		}
		if isFirst {
			config.Log.Info("waiting to take over from another agent", "stateDir", config.StateDir, "listen", config.Listen)
		}
		select {
		case <-ctx.Done():
			return nil, nil, ctx.Err()
		case <-time.After(takeOverPeriod):
		}
	}
}

func listen(ctx context.Context, address string) (net.Listener, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--listen %s: %w: give a free address, such as :9479 or 127.0.0.1:9480", address, cmp.Or(errors.Unwrap(err), err))
	}
	return listener, nil
}

// lockStateDir keeps a second agent off the node, where it would report every
// fault again. If the directory is unusable, the agent runs without the lock.
func lockStateDir(dir string) (unlock func(), err error) {
	if err := os.MkdirAll(dir, 0o700); errors.Is(err, unix.ENOTDIR) {
		return nil, fmt.Errorf("--state-dir %s is not a directory: name one", dir)
	}
	locked, err := os.Open(dir)
	if err != nil {
		return func() {}, nil //nolint:nilerr // the journal reports it, and the agent works from memory
	}
	if err := unix.Flock(int(locked.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		_ = locked.Close()
		return nil, fmt.Errorf("%w --state-dir %s: stop it, or give this one its own", errAnotherAgent, dir)
	}
	return func() { _ = locked.Close() }, nil
}
