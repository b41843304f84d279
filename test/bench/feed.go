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
	// The largest ordinary pipe holds 256 records, at a page each.
	pipeBytes    = mebibyte
	chunksInFeed = 4
	chunkRecords = 256 / chunksInFeed
	// shortestPause is short enough that no reader empties the pipe meanwhile.
	shortestPause = 20 * time.Microsecond
)

// A feed stands in for /dev/kmsg. It is a FIFO in packet mode, which like the
// device gives one record for each read, however large the reader's buffer.
type feed struct {
	fd       int
	sequence int
	staged   []chunk
}

func openFeed(fifo string) (*feed, error) {
	fd, err := unix.Open(fifo, unix.O_RDWR|unix.O_CLOEXEC, 0) // so that no reader ever sees its end
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", fifo, err)
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_DIRECT|unix.O_NONBLOCK); err != nil {
		return nil, errors.Join(fmt.Errorf("put %s in packet mode: %w", fifo, err), unix.Close(fd))
	}
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, pipeBytes) // lend says so if this fails
	return &feed{fd: fd}, nil
}

func (f *feed) close() {
	f.dropStaged()
	_ = unix.Close(f.fd)
}

// record gives a message the next sequence number and the present time.
func (f *feed) record(message string) []byte {
	f.sequence++
	return fmt.Appendf(nil, "4,%d,%d,-;%s\n", f.sequence, clock.Uptime().Microseconds(), message)
}

// write waits for room by pausing. A writer that blocked would be woken by each
// read, at the reader's cost.
func (f *feed) write(ctx context.Context, record []byte) error {
	return whenRoom(ctx, shortestPause, func() error {
		_, err := unix.Write(f.fd, record)
		return err
	})
}

func whenRoom(ctx context.Context, pause time.Duration, try func() error) error {
	interval := unix.NsecToTimespec(pause.Nanoseconds())
	for ctx.Err() == nil {
		if err := try(); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			return err
		}
		_ = unix.Nanosleep(&interval, nil) // time.Sleep takes a millisecond
	}
	return fmt.Errorf("wait for the kernel log to be read: %w", ctx.Err())
}

// A backlog is records that are ready to be fed. Writing one costs more than
// reading it, so they wait in pipes, from which one call lends the feed many.
// They stay in those pipes too, or the reader would pay for freeing a page for each.
type backlog struct {
	feed     *feed
	chunks   []chunk
	unstaged [][]byte // for which the system gave no more pipes
}

// A chunk is the reading end of a pipe that holds some records.
type chunk struct{ pipe, bytes int }

// stage drops the feed's last backlog, and makes another.
func (f *feed) stage(messages []string) *backlog {
	f.dropStaged()
	records := make([][]byte, len(messages))
	for i, message := range messages {
		records[i] = f.record(message)
	}
	for len(records) > 0 {
		some := records[:min(chunkRecords, len(records))]
		filled, err := newChunk(some)
		if err != nil {
			break
		}
		f.staged, records = append(f.staged, filled), records[len(some):]
	}
	return &backlog{f, f.staged, records}
}

func (f *feed) dropStaged() {
	for _, c := range f.staged {
		_ = unix.Close(c.pipe)
	}
	f.staged = nil
}

func newChunk(records [][]byte) (chunk, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_DIRECT|unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
		return chunk{}, err
	}
	defer unix.Close(ends[1])
	c := chunk{pipe: ends[0]}
	_, err := unix.FcntlInt(uintptr(ends[1]), unix.F_SETPIPE_SZ, pipeBytes/chunksInFeed)
	for i := 0; i < len(records) && err == nil; i++ {
		_, err = unix.Write(ends[1], records[i])
		c.bytes += len(records[i])
	}
	if err != nil {
		return chunk{}, errors.Join(err, unix.Close(c.pipe))
	}
	return c, nil
}

// release feeds the records as fast as they are read.
func (b *backlog) release(ctx context.Context) (err error) {
	began := time.Now()
	for i := 0; i < len(b.chunks) && err == nil; i++ {
		// Looking more often than the reader makes room would only take its processor.
		pause := min(max(time.Since(began)/time.Duration(i+1), shortestPause), time.Millisecond)
		err = whenRoom(ctx, pause, func() error { return b.lend(i) })
	}
	for i := 0; i < len(b.unstaged) && err == nil; i++ {
		err = b.feed.write(ctx, b.unstaged[i])
	}
	return err
}

// lend gives the feed a whole chunk, or nothing.
func (b *backlog) lend(i int) error {
	unread, err := unix.IoctlGetInt(b.feed.fd, unix.TIOCINQ)
	if err != nil {
		return err
	}
	for _, earlier := range b.chunks[max(i-(chunksInFeed-1), 0):i] {
		unread -= earlier.bytes
	}
	if unread > 0 {
		return unix.EAGAIN
	}
	lent, err := unix.Tee(b.chunks[i].pipe, b.feed.fd, b.chunks[i].bytes, unix.SPLICE_F_NONBLOCK)
	if err == nil && int(lent) != b.chunks[i].bytes {
		return errors.New("the feed's FIFO holds less than 1 MiB")
	}
	return err
}
