package kmsg

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/pace"
)

// A bell rings when a descriptor is readable, once for each time that it is armed.
//
// Go's own poller would wake a thread for every line of a storm, while the reader is still busy.
type bell struct {
	fd        int
	isInotify bool // fd is the bell's own, and its events only have to be taken away
	stop      int  // an eventfd

	armed, rung, stopped chan struct{}
}

// newBell never rings if fd is -1, or if the process has no descriptor to spare.
func newBell(fd int, isInotify bool) *bell {
	b := &bell{fd: fd, isInotify: isInotify, armed: make(chan struct{}, 1), rung: make(chan struct{}, 1), stopped: make(chan struct{})}
	var err error
	if b.stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err != nil {
		b.stop = -1
		close(b.stopped)
		return b
	}
	go b.run()
	return b
}

func (b *bell) run() {
	defer close(b.stopped)
	events := make([]byte, 4096)
	for range b.armed {
		// poll ignores a descriptor of -1. If it is interrupted, a ring too many does no harm.
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(b.fd), Events: unix.POLLIN}, {Fd: int32(b.stop), Events: unix.POLLIN}}, -1)
		if b.isInotify {
			_, _ = unix.Read(b.fd, events)
		}
		pace.Nudge(b.rung)
	}
}

// arm returns the channel on which the bell will ring.
func (b *bell) arm() <-chan struct{} {
	pace.Nudge(b.armed)
	return b.rung
}

func (b *bell) close() {
	close(b.armed)
	_, _ = unix.Write(b.stop, binary.NativeEndian.AppendUint64(nil, 1))
	<-b.stopped
	_ = unix.Close(b.stop)
	if b.isInotify {
		_ = unix.Close(b.fd)
	}
}
