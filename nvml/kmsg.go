package nvml

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

const (
	// logHeartbeat is how often an idle log is checked to be empty. The last such
	// check is all that dates a fault from below, if the agent is frozen.
	logHeartbeat = 250 * time.Millisecond
	// promptly is how soon a record must be read for that to date it.
	promptly = time.Second
	// longestRecord is eight times what the kernel writes. Longer lines are cut.
	longestRecord = 64 << 10
	// recordRoom is what the device wants of a buffer, before it gives a record.
	recordRoom = 8 << 10
)

// KernelLog is the source that follows /dev/kmsg, or a file or FIFO of records
// in its format. It remembers its place from one Watch to the next.
type KernelLog struct {
	path string
	at   model.LogPosition // its Empty is zero until the history has been read

	mu       sync.Mutex
	reported model.LogPosition // all before it has been reported
}

// NewKernelLog returns a source that goes on from a position in this boot's log.
// From the zero position, what the log holds already is history.
func NewKernelLog(path string, from model.LogPosition) *KernelLog {
	return &KernelLog{path: path, at: from, reported: from}
}

// Position returns a place in the log before which every fault has been reported.
func (k *KernelLog) Position() model.LogPosition {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.reported
}

func (k *KernelLog) publishPosition() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.reported = k.at
}

// Watch reports the log's faults until it breaks or ctx ends.
func (k *KernelLog) Watch(ctx context.Context, report func(model.Observation)) error {
	began := clock.Uptime()
	file, err := openLog(k.path)
	if err != nil {
		return err
	}
	defer file.close()

	r := &logReader{KernelLog: k, file: file, buffer: make([]byte, 0, longestRecord+recordRoom)}
	r.batch = batch{report: report, kinds: map[string]*kind{}}
	if r.empty = k.at.Empty; r.empty == 0 {
		r.empty, r.history = began, file.backlog
	}
	defer r.reportAll()
	for ctx.Err() == nil {
		caughtUp, err := r.read()
		if err != nil {
			return fmt.Errorf("read the kernel log %s: %w", k.path, err)
		}
		patience := r.patience(clock.Uptime())
		if patience <= 0 {
			r.reportAll()
			patience = logHeartbeat
		}
		if !caughtUp {
			giveWay()
			continue
		}
		r.reportStatus()
		if err := file.wait(patience); err != nil {
			return err
		}
	}
	return nil
}

// giveWay lets probes be answered in a storm. Go looks at the network only every
// 10 ms until a goroutine yields, and Linux may have queued the thread that would
// answer behind this one.
func giveWay() {
	runtime.Gosched()
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // it cannot fail
}

// A logReader turns one open log into observations.
type logReader struct {
	*KernelLog
	file *logFile
	batch

	buffer   []byte       // starts with the part of a line that is still to be finished
	overlong bool         // the rest of the current line is to be dropped
	empty    model.Uptime // when the log last held nothing new
	history  int64        // bytes still to come that were there before the agent

	sawRecord, sawOther bool
	status              model.SourceStatus
}

// reportAll reports every line so far, and moves the position past them.
func (r *logReader) reportAll() {
	r.flush()
	if r.history == 0 {
		r.at.Empty = r.empty
	}
	r.publishPosition()
}

// read handles a buffer of records, and reports whether that emptied the log.
func (r *logReader) read() (caughtUp bool, err error) {
	before, held := clock.Uptime(), len(r.buffer)
	caughtUp, err = r.fill()
	if len(r.buffer) > held {
		r.splitLines(model.Window{After: r.empty, By: clock.Uptime()})
	}
	if caughtUp {
		r.empty, r.history = before, 0
	}
	return caughtUp, err
}

// fill reads until the buffer is full or the log is empty. The device gives one
// record at a time.
func (r *logReader) fill() (caughtUp bool, err error) {
	for cap(r.buffer)-len(r.buffer) >= recordRoom {
		n, err := unix.Read(r.file.fd, r.buffer[len(r.buffer):cap(r.buffer)])
		switch {
		case err == nil && n > 0:
			r.buffer = r.buffer[:len(r.buffer)+n]
		case err == nil, errors.Is(err, unix.EAGAIN):
			return true, nil
		case errors.Is(err, unix.EINTR), errors.Is(err, unix.EPIPE): // the next sequence number tells the loss
		default:
			return false, err
		}
	}
	return false, nil
}

func (r *logReader) splitLines(window model.Window) {
	for rest := r.buffer; ; {
		line, after, isWhole := bytes.Cut(rest, []byte("\n"))
		if !isWhole && len(rest) < longestRecord {
			r.buffer = append(r.buffer[:0], rest...)
			return
		}
		if !r.overlong {
			r.handleLine(line, window)
		}
		r.overlong = !isWhole
		r.history = max(r.history-int64(len(rest)-len(after)), 0)
		rest = after
	}
}

func (r *logReader) handleLine(line []byte, window model.Window) {
	line = bytes.TrimPrefix(line, []byte("\ufeff"))
	record, ok := xid.ParseRecord(line)
	if !ok {
		// A record's KEY=value lines start with a space.
		r.sawOther = r.sawOther || len(bytes.TrimSpace(line)) > 0 && line[0] != ' '
		return
	}
	r.sawRecord = true
	if !r.advanceTo(record) || !record.FromKernel {
		return
	}
	at := sighting{read: window.By, stamp: record.Stamp, record: r.at.Last.Value, window: window, historic: r.history > 0}
	switch {
	case at.historic:
		at.window = model.Window{By: min(record.Stamp, window.By)} // good enough to show, never to judge by
	case window.By-window.After <= promptly:
		r.at.AnchorStamp, r.at.Anchor = record.Stamp, window
	default:
		at.likely = r.estimate(record.Stamp, window)
	}
	if xid.IsFromDriver(record.Message) {
		r.add(record.Message, at)
	}
}

// estimate dates a record that was read late by its own stamp, or returns the
// empty window if the log's clock is plainly off.
func (r *logReader) estimate(stamp time.Duration, window model.Window) model.Window {
	// With no anchor, the two clocks are taken to have agreed since the boot.
	elapsed := stamp - r.at.AnchorStamp
	likely := model.Window{After: max(r.at.Anchor.After+elapsed, window.After), By: min(r.at.Anchor.By+elapsed, window.By)}
	if likely.After > likely.By {
		return model.Window{}
	}
	return likely
}

// advanceTo moves past a record, and reports false if it was read before.
func (r *logReader) advanceTo(record xid.Record) bool {
	last := r.at.Last.Value
	if r.at.Last.Known && record.Sequence <= last.Sequence && record.Stamp <= last.Stamp {
		return false
	}
	if r.at.Last.Known && record.Sequence > last.Sequence+1 {
		r.at.Lost += record.Sequence - last.Sequence - 1
	}
	r.at.Last = model.Some(model.LogRecord{Sequence: record.Sequence, Stamp: max(record.Stamp, last.Stamp)})
	return true
}

func (r *logReader) reportStatus() {
	status := model.SourceStatus{Source: model.KernelLog, State: model.SourceOK}
	switch {
	case r.sawOther && !r.sawRecord:
		status.State = model.SourceDown
		status.Detail = r.path + ` does not hold /dev/kmsg records ("4,17,5021,-;text"): point --kmsg at /dev/kmsg, or read other logs with "gpuwitness scan"`
	case r.at.Lost > 0:
		status.Detail = fmt.Sprintf("the kernel overwrote %d records before they were read, and any faults in them are lost; raise log_buf_len", r.at.Lost)
	}
	if status != r.status {
		r.status = status
		r.reportAll()
		r.report(status)
	}
}
