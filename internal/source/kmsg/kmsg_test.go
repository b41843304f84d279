package kmsg

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// A followedLog is a Log on a file of the test's, watched again after each failure.
type followedLog struct {
	t      *testing.T
	path   string
	seen   chan model.Observation
	failed chan error
	from   model.LogPosition
}

func newFollowedLog(t *testing.T) *followedLog {
	t.Helper()
	t.Parallel()
	return &followedLog{t, filepath.Join(t.TempDir(), "kmsg"), make(chan model.Observation, 1000), make(chan error, 1), model.LogPosition{}}
}

func (l *followedLog) follow() {
	ctx, stop := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	source := New(l.path, l.from, History, new(xid.Parser))
	wg.Go(func() {
		for ctx.Err() == nil {
			if err := source.Watch(ctx, l.take); err != nil {
				select {
				case l.failed <- err:
				case <-ctx.Done():
				}
			}
		}
	})
	l.t.Cleanup(func() { stop(); wg.Wait() })
}

func (l *followedLog) take(seen model.Observation) {
	faults, ok := seen.(model.Faults)
	if !ok {
		l.seen <- seen
	}
	for _, fault := range faults {
		l.seen <- fault
	}
}

func (l *followedLog) write(text string) {
	l.t.Helper()
	file, err := os.OpenFile(l.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err == nil {
		_, err = file.WriteString(text)
		_ = file.Close()
	}
	if err != nil {
		l.t.Fatal(err)
	}
}

func nextInLog[Wanted model.Observation](l *followedLog) Wanted {
	l.t.Helper()
	for {
		select {
		case seen := <-l.seen:
			if wanted, ok := seen.(Wanted); ok {
				return wanted
			}
		case <-time.After(time.Minute):
			l.t.Fatalf("no %T came", *new(Wanted))
		}
	}
}

func (l *followedLog) wantFault(code int, historic bool) model.Fault {
	l.t.Helper()
	fault := nextInLog[model.Fault](l)
	if fault.Code != code || fault.Historic != historic {
		l.t.Fatalf("got %+v, want Xid %d, historic: %t", fault, code, historic)
	}
	return fault
}

func xidRecord(sequence, code int) string {
	return fmt.Sprintf("4,%d,%d,-;NVRM: Xid (PCI:0000:3b:00): %d, Ch 00000008\n", sequence, 1000*sequence, code)
}

func TestLogHoldsHistoryAndThenNews(t *testing.T) {
	l := newFollowedLog(t)
	l.write(xidRecord(1, 48))
	l.follow()
	l.wantFault(48, true)
	nextInLog[model.SourceStatus](l)

	l.write(xidRecord(2, 31))
	written := clock.Uptime()
	if window := l.wantFault(31, false).Window; window.After == 0 || window.After > written || window.By < window.After {
		t.Errorf("a fault written by %v has the window %+v", written, window)
	}
}

func TestFIFOOutlivesItsWriters(t *testing.T) {
	l := newFollowedLog(t)
	if err := unix.Mkfifo(l.path, 0o600); err != nil {
		t.Fatal(err)
	}
	l.follow()
	nextInLog[model.SourceStatus](l)
	for sequence := range 3 {
		l.write(xidRecord(sequence, 31))
		l.wantFault(31, false)
	}
}

func TestLogIsReadHoweverItWasWritten(t *testing.T) {
	l := newFollowedLog(t)
	l.write("")
	l.follow()
	nextInLog[model.SourceStatus](l)

	l.write("\ufeff" + strings.Replace(xidRecord(1, 13), "\n", "\r\n\r\n SUBSYSTEM=pci\n", 1) + xidRecord(2, 31)[:30])
	if line := l.wantFault(13, false).Line; !strings.HasSuffix(line, "00000008") {
		t.Errorf("the line is %q", line)
	}
	l.write(xidRecord(2, 31)[30:])
	l.wantFault(31, false)

	// What follows the limit must not be taken for a record, wherever the cut falls.
	const header = "4,3,3000,-;"
	l.write(header + strings.Repeat("x", longestRecord-len(header)) + xidRecord(4, 79))
	l.write("12" + xidRecord(4, 79)[1:] + xidRecord(5, 43))
	l.wantFault(43, false)
}

func TestRepeatedLinesKeepTheirCount(t *testing.T) {
	l := newFollowedLog(t)
	l.write("")
	l.follow()
	nextInLog[model.SourceStatus](l)
	var storm strings.Builder
	const lines = 5000
	for sequence := range lines {
		storm.WriteString(xidRecord(sequence, 45))
	}
	l.write(storm.String() + xidRecord(lines, 79))

	counted := 0
	for fault := nextInLog[model.Fault](l); fault.Code == 45; fault = nextInLog[model.Fault](l) {
		counted += 1 + fault.Repeats
	}
	if counted != lines {
		t.Errorf("counted %d of %d lines", counted, lines)
	}
}

func TestReplacedLogIsNotCountedAgain(t *testing.T) {
	l := newFollowedLog(t)
	l.write(xidRecord(1, 48))
	l.follow()
	l.wantFault(48, true)

	if err := os.WriteFile(l.path+".new", []byte(xidRecord(1, 48)+xidRecord(2, 31)), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := os.Rename(l.path+".new", l.path); err != nil {
		t.Fatal(err)
	}
	l.wantFault(31, false)
	if err := <-l.failed; !strings.Contains(err.Error(), "replaced") {
		t.Errorf("the source failed with %v", err)
	}
}

func TestAReplacedLogIsReadToItsEndAndDatesNoLineOfTheNext(t *testing.T) {
	l := newFollowedLog(t)
	l.write("")
	source := New(l.path, l.from, History, new(xid.Parser))
	var replaced model.Uptime
	err := source.Watch(t.Context(), func(seen model.Observation) {
		if _, isUp := seen.(model.SourceStatus); isUp {
			l.write(xidRecord(1, 48))
			if err := os.Remove(l.path); err != nil {
				t.Fatal(err)
			}
			replaced = clock.Uptime()
		}
		l.take(seen)
	})
	l.wantFault(48, false)
	if empty := source.Position().Empty; !errors.Is(err, errReplaced) || empty > replaced {
		t.Errorf("Watch = %v, and the log that went at %v counts as empty at %v", err, replaced, empty)
	}
}

func TestOverrunIsReported(t *testing.T) {
	l := newFollowedLog(t)
	l.write(xidRecord(1, 45) + xidRecord(9, 45))
	l.follow()
	if status := nextInLog[model.SourceStatus](l); status.State != model.SourceOK || !strings.Contains(status.Detail, "overwrote 7 records") {
		t.Errorf("got %+v", status)
	}
}

func TestLogInAnotherFormatIsNotTakenForAQuietOne(t *testing.T) {
	l := newFollowedLog(t)
	l.write("Mar  1 12:00:00 node kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n")
	l.follow()
	if status := nextInLog[model.SourceStatus](l); status.State != model.SourceDown || !strings.Contains(status.Detail, "gpuwitness scan") {
		t.Errorf("got %+v", status)
	}
}

func TestWrongLogPathSaysWhatToChange(t *testing.T) {
	for _, path := range []string{t.TempDir(), os.DevNull, filepath.Join(t.TempDir(), "missing")} {
		err := New(path, model.LogPosition{}, History).Watch(t.Context(), func(model.Observation) {})
		if err == nil || !strings.Contains(err.Error(), path) || !strings.Contains(err.Error(), "--kmsg") {
			t.Errorf("%s: got %v", path, err)
		}
	}
}

func TestResumedLogReportsWhatWasMissed(t *testing.T) {
	l := newFollowedLog(t)
	// The log's clock is an hour ahead, and the agent has been away for a while.
	const drift = time.Hour
	left := clock.Uptime() - 4*time.Second
	l.from = model.LogPosition{
		Last: model.Some(model.LogRecord{Sequence: 1, Stamp: left + drift}), Empty: left,
		AnchorStamp: left + drift, Anchor: model.Window{After: left, By: left},
	}
	for sequence, stamp := range []time.Duration{1: left + drift, 2: left + drift + 2*time.Second, 3: left + 2*drift} {
		l.write(fmt.Sprintf("4,%d,%d,-;NVRM: Xid (PCI:0000:3b:00): %d, Ch 08\n", sequence, stamp.Microseconds(), 30+sequence))
	}
	l.follow()

	dated, undated := l.wantFault(32, false), l.wantFault(33, false)
	if dated.Window.After != left || (dated.Likely.By-left-2*time.Second).Abs() > time.Microsecond {
		t.Errorf("away since %v, a fault 2 s later has the window %+v and is likely in %+v", left, dated.Window, dated.Likely)
	}
	if undated.Window.After != left || undated.Likely != (model.Window{}) {
		t.Errorf("after the log's clock jumped, a fault is likely in %+v", undated.Likely)
	}
}

// The agent saves its position when it takes in the status. Without the end of
// the history in it, faults during the next restart would be history too.
func TestHistoryEndsBeforeTheLogIsCalledOK(t *testing.T) {
	l := newFollowedLog(t)
	var storm strings.Builder
	for sequence := range 5000 { // more than one buffer, so that only counts are left at the end
		storm.WriteString(strings.Replace(xidRecord(sequence, 13), fmt.Sprintf(",%d,-", 1000*sequence), ",1000,-", 1))
	}
	l.write(storm.String())

	source := New(l.path, model.LogPosition{}, History, new(xid.Parser))
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var at model.LogPosition
	err := source.Watch(ctx, func(seen model.Observation) {
		if _, ok := seen.(model.SourceStatus); ok {
			at = source.Position()
			stop()
		}
	})
	if err != nil || at.Empty == 0 || at.Last.Value.Sequence != 4999 {
		t.Errorf("the position was %+v, and the error %v", at, err)
	}
}
