// Package kmsg follows the kernel log.
package kmsg

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// heartbeat is how often an idle log is checked to be empty. The last such check
// is all that dates a fault from below, since the agent may have been frozen.
var heartbeat = pace.Periods{Alert: 250 * time.Millisecond, Calm: time.Second}

const (
	// longestRecord is eight times what the kernel writes. Longer lines are cut.
	longestRecord = 64 << 10
	// recordRoom is what the device wants of a buffer, before it gives a record.
	recordRoom = 8 << 10
)

// Log is the source that follows /dev/kmsg, or a file or FIFO of records in its
// format. It remembers its place from one Watch to the next.
type Log struct {
	Pace *pace.Pace

	path    string
	past    Past
	parsers []Parser

	reported atomic.Pointer[model.LogPosition] // all before it has been reported
}

// New returns a source that goes on from a position in this boot's log. From the
// zero position, past says what to make of all that the log holds already.
func New(path string, from model.LogPosition, past Past, parsers ...Parser) *Log {
	l := &Log{path: path, past: past, parsers: parsers}
	l.reported.Store(&from)
	return l
}

// Position returns a place in the log before which every fault has been reported.
func (l *Log) Position() model.LogPosition { return *l.reported.Load() }

// Watch reports the log's faults until it breaks or ctx ends.
func (l *Log) Watch(ctx context.Context, report func(model.Observation)) error {
	began := clock.Uptime()
	file, err := openLog(l.path)
	if err != nil {
		return err
	}
	defer file.close()

	from := l.Position()
	decoder := NewDecoder(from, l.past, report, l.parsers...)
	r := &logReader{Log: l, Decoder: decoder, file: file, buffer: make([]byte, 0, longestRecord+recordRoom)}
	if from.Empty == 0 {
		r.Emptied(began)
		r.history = file.backlog
	}
	defer r.reportAll()
	for ctx.Err() == nil {
		caughtUp, err := r.read()
		if err != nil {
			return fmt.Errorf("read the kernel log %s: %w", l.path, err)
		}
		periods := heartbeat
		if r.mayWait(clock.Uptime()) {
			periods = pace.Periods{Alert: lull, Calm: lull}
		} else {
			r.reportAll()
		}
		if !caughtUp {
			continue
		}
		r.reportStatus()
		wasWritten := l.Pace.Wait(ctx, periods, file.bell.arm())
		if err := file.checkStillThere(wasWritten); err != nil {
			if errors.Is(err, errReplaced) {
				r.readLastWords()
			}
			return err
		}
	}
	return nil
}

// A logReader turns one open log into observations.
type logReader struct {
	*Log
	*Decoder
	file *logFile

	buffer   []byte // starts with the part of a line that is still to be finished
	overlong bool   // the rest of the current line is to be dropped
	history  int64  // bytes still to come that were there before the agent

	sawRecord, sawOther bool
	status              model.SourceStatus
}

// reportAll reports every line so far, and moves the position past them.
func (r *logReader) reportAll() {
	position := r.Flush()
	if r.history > 0 {
		position.Empty = 0 // whoever goes on from here is still in the history
	}
	r.reported.Store(&position)
}

// read handles a buffer of records, and reports whether that emptied the log.
func (r *logReader) read() (caughtUp bool, err error) {
	before, held := clock.Uptime(), len(r.buffer)
	caughtUp, err = r.fill()
	if len(r.buffer) > held {
		r.splitLines(clock.Uptime())
	}
	if caughtUp {
		r.Emptied(before)
		r.history = 0
	}
	return caughtUp, err
}

// readLastWords empties a file that has been replaced. That dates nothing, since the new one may hold lines.
func (r *logReader) readLastWords() {
	for isDone := false; !isDone; {
		caughtUp, err := r.fill()
		r.splitLines(clock.Uptime())
		isDone = caughtUp || err != nil
	}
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

func (r *logReader) splitLines(now model.Uptime) {
	for rest := r.buffer; ; {
		line, after, isWhole := bytes.Cut(rest, []byte("\n"))
		if !isWhole && len(rest) < longestRecord {
			r.buffer = append(r.buffer[:0], rest...)
			return
		}
		if !r.overlong {
			r.handleLine(line, now)
		}
		r.overlong = !isWhole
		r.history = max(r.history-int64(len(rest)-len(after)), 0)
		rest = after
	}
}

func (r *logReader) handleLine(line []byte, now model.Uptime) {
	if !r.sawRecord {
		line = bytes.TrimPrefix(line, []byte("\ufeff")) // an editor may have saved the file
	}
	record, ok := xid.ParseRecord(line)
	if !ok {
		// A record's KEY=value lines start with a space.
		r.sawOther = r.sawOther || len(bytes.TrimSpace(line)) > 0 && line[0] != ' '
		return
	}
	r.sawRecord = true
	r.Decode(record, now, r.history > 0)
}

func (r *logReader) reportStatus() {
	status := model.SourceStatus{Source: model.KernelLog, State: model.SourceOK}
	switch {
	case r.sawOther && !r.sawRecord:
		status.State = model.SourceDown
		status.Detail = r.path + ` does not hold /dev/kmsg records ("4,17,5021,-;text"): ` +
			`point --kmsg at /dev/kmsg, or read other logs with "gpuwitness scan"`
	case r.at.Lost > 0:
		status.Detail = fmt.Sprintf("the kernel overwrote %d records before they were read, and any faults in them are lost; "+
			"raise log_buf_len", r.at.Lost)
	}
	if status != r.status {
		r.status = status
		r.reportAll()
		r.report(status)
	}
}
