package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/clock"
)

const (
	// pipeRecords is what the largest ordinary pipe holds, at a page each.
	pipeRecords = 256
	pipeBytes   = mebibyte
	// refillPause is short enough that no reader empties the pipe meanwhile.
	refillPause = 20 * time.Microsecond
)

// A feed stands in for /dev/kmsg. It is a FIFO in packet mode, which like the
// device gives one record for each read, however large the reader's buffer.
type feed struct {
	fd       int
	sequence int
}

func openFeed(fifo string) (*feed, error) {
	fd, err := unix.Open(fifo, unix.O_RDWR|unix.O_CLOEXEC, 0) // so that no reader ever sees its end
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", fifo, err)
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_DIRECT|unix.O_NONBLOCK); err != nil {
		return nil, errors.Join(fmt.Errorf("put %s in packet mode: %w", fifo, err), unix.Close(fd))
	}
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, pipeBytes) // a smaller one shows in the feeder's own speed
	return &feed{fd: fd}, nil
}

func (f *feed) close() { _ = unix.Close(f.fd) }

// record gives a message the next sequence number and the present time.
func (f *feed) record(message string) []byte {
	f.sequence++
	return fmt.Appendf(nil, "4,%d,%d,-;%s\n", f.sequence, clock.Uptime().Microseconds(), message)
}

// write waits for room by pausing. A writer that blocked would be woken by each
// read, at the reader's cost.
func (f *feed) write(ctx context.Context, record []byte) error {
	return whenRoom(ctx, func() error {
		_, err := unix.Write(f.fd, record)
		return err
	})
}

func whenRoom(ctx context.Context, try func() error) error {
	interval := unix.NsecToTimespec(refillPause.Nanoseconds())
	for deadline := time.Now().Add(patience); ctx.Err() == nil; {
		if err := try(); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			return err
		}
		if time.Now().After(deadline) {
			return errors.New("the kernel log is no longer read")
		}
		_ = unix.Nanosleep(&interval, nil) // time.Sleep takes a millisecond
	}
	return ctx.Err()
}

// A backlog is records that are ready to be fed. Writing one costs more than
// reading it, so they wait in pipes, from which one call moves hundreds.
type backlog struct {
	feed     *feed
	pipes    []int
	unstaged [][]byte // for which the system gave no more pipes
}

func (f *feed) stage(messages []string) *backlog {
	records := make([][]byte, len(messages))
	for i, message := range messages {
		records[i] = f.record(message)
	}
	b := &backlog{feed: f}
	for len(records) > 0 {
		batch := records[:min(pipeRecords, len(records))]
		pipe, err := fillPipe(batch)
		if err != nil {
			break
		}
		b.pipes, records = append(b.pipes, pipe), records[len(batch):]
	}
	b.unstaged = records
	return b
}

// fillPipe returns the reading end of a pipe that holds the records.
func fillPipe(records [][]byte) (int, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_DIRECT|unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
		return 0, err
	}
	defer unix.Close(ends[1])
	_, err := unix.FcntlInt(uintptr(ends[1]), unix.F_SETPIPE_SZ, pipeBytes)
	for i := 0; i < len(records) && err == nil; i++ {
		_, err = unix.Write(ends[1], records[i])
	}
	if err != nil {
		return 0, errors.Join(err, unix.Close(ends[0]))
	}
	return ends[0], nil
}

// release feeds the records as fast as they are read. It must be called, once.
func (b *backlog) release(ctx context.Context) (err error) {
	for _, pipe := range b.pipes {
		for moved := int64(1); moved > 0 && err == nil; {
			err = whenRoom(ctx, func() (err error) {
				moved, err = unix.Splice(pipe, nil, b.feed.fd, nil, pipeBytes, unix.SPLICE_F_NONBLOCK)
				return err
			})
		}
		_ = unix.Close(pipe)
	}
	for i := 0; i < len(b.unstaged) && err == nil; i++ {
		err = b.feed.write(ctx, b.unstaged[i])
	}
	return err
}
