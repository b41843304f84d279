package nvml

import (
	"bytes"
	"context"
	"errors"
	"fmt"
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
	// longestRecord is eight times what the kernel writes. Longer lines are cut.
	longestRecord = 64 << 10
)

// KernelLog is the source that follows /dev/kmsg, or a file or FIFO of records
// in its format. It remembers its place from one Watch to the next.
type KernelLog struct {
	Path string

	opened bool         // what the first open finds is history
	empty  model.Uptime // when the log was last known to hold nothing new
	last   model.Optional[position]
	lost   uint64
}

// A position is a record's place in the log.
type position struct {
	sequence uint64
	stamp    time.Duration
}

// Watch reports the log's faults until it breaks or ctx ends.
func (k *KernelLog) Watch(ctx context.Context, report func(model.Observation)) error {
	began := clock.Uptime()
	file, err := openLog(k.Path)
	if err != nil {
		return err
	}
	defer file.close()

	r := &logReader{KernelLog: k, file: file, report: report, buffer: make([]byte, 0, longestRecord)}
	if !k.opened {
		k.opened, k.empty, r.history = true, began, file.backlog
	}
	for ctx.Err() == nil {
		caughtUp, err := r.read()
		if err != nil {
			return fmt.Errorf("read the kernel log %s: %w", k.Path, err)
		}
		if !caughtUp {
			continue
		}
		r.reportStatus()
		if err := file.wait(logHeartbeat); err != nil {
			return err
		}
	}
	return nil
}

// A logReader turns one open log into observations.
type logReader struct {
	*KernelLog
	file   *logFile
	report func(model.Observation)
	parser xid.Parser

	buffer   []byte // starts with the part of a line that is still to be finished
	overlong bool   // the rest of the current line is to be dropped
	history  int64  // bytes still to come that were there before the agent

	fault        model.Optional[model.Fault] // held back, in case its line repeats
	faultMessage []byte

	sawRecord, sawOther bool
	status              model.SourceStatus
}

// read handles what one read returns, and reports whether that emptied the log.
func (r *logReader) read() (caughtUp bool, err error) {
	before := clock.Uptime()
	space := r.buffer[len(r.buffer):cap(r.buffer)]
	n, err := unix.Read(r.file.fd, space)
	switch {
	case errors.Is(err, unix.EINTR), errors.Is(err, unix.EPIPE): // the next sequence number tells the loss
		return false, nil
	case errors.Is(err, unix.EAGAIN), err == nil && n == 0:
		r.empty, r.history = before, 0
		return true, nil
	case err != nil:
		return false, err
	}

	r.splitLines(n, model.Window{After: r.empty, By: clock.Uptime()})
	r.flush()
	if !r.file.isDevice && n < len(space) { // the device gives one record at a time
		r.empty = before
		return true, nil
	}
	return false, nil
}

func (r *logReader) splitLines(read int, window model.Window) {
	rest := r.buffer[:len(r.buffer)+read]
	for {
		line, after, isWhole := bytes.Cut(rest, []byte("\n"))
		if !isWhole && len(rest) < cap(r.buffer) {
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
	historic := r.history > 0
	if r.fault.Known && !historic && !r.fault.Value.Historic && bytes.Equal(record.Message, r.faultMessage) {
		r.fault.Value.Repeats++
		return
	}
	if historic {
		window = model.Window{By: min(record.Stamp, window.By)} // good enough to show, never to judge by
	}
	seen := r.parser.Parse(record.Message)
	if seen == nil {
		return
	}
	r.flush()
	switch seen := seen.(type) {
	case model.Fault:
		seen.Window, seen.Historic = window, historic
		r.fault, r.faultMessage = model.Some(seen), append(r.faultMessage[:0], record.Message...)
	case model.DriverLoaded:
		seen.At = window.By
		r.report(seen)
	default:
		r.report(seen)
	}
}

// advanceTo moves past a record, and reports false if it was read before.
func (r *logReader) advanceTo(record xid.Record) bool {
	last := r.last.Value
	if r.last.Known && record.Sequence <= last.sequence && record.Stamp <= last.stamp {
		return false
	}
	if r.last.Known && record.Sequence > last.sequence+1 {
		r.lost += record.Sequence - last.sequence - 1
	}
	r.last = model.Some(position{record.Sequence, record.Stamp})
	return true
}

func (r *logReader) flush() {
	if r.fault.Known {
		r.report(r.fault.Value)
		r.fault = model.Optional[model.Fault]{}
	}
}

func (r *logReader) reportStatus() {
	status := model.SourceStatus{Source: model.KernelLog, State: model.SourceOK}
	switch {
	case r.sawOther && !r.sawRecord:
		status.State = model.SourceDown
		status.Detail = r.Path + ` does not hold /dev/kmsg records ("4,17,5021,-;text"): point --kmsg at /dev/kmsg, or read other logs with "gpuwitness scan"`
	case r.lost > 0:
		status.Detail = fmt.Sprintf("the kernel overwrote %d records before they were read, and any faults in them are lost; raise log_buf_len", r.lost)
	}
	if status != r.status {
		r.status = status
		r.report(status)
	}
}
