package journal

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

const day = 24 * time.Hour

var noon = time.Date(2026, 3, 14, 12, 0, 0, 0, time.UTC)

// newDisk returns a place for a journal, with a limit that is quick to reach.
func newDisk(tb testing.TB) disk {
	tb.Helper()
	return disk{path: filepath.Join(tb.TempDir(), fileName), limit: 2 << 20, openFile: os.OpenFile, rename: os.Rename}
}

func start(tb testing.TB, d disk) (*Journal, Contents) {
	tb.Helper()
	j, contents := open(d)
	tb.Cleanup(func() { _ = j.Close() })
	return j, contents
}

// restart closes a journal, and opens its file again, which must be sound.
func restart(tb testing.TB, j *Journal) (*Journal, Contents) {
	tb.Helper()
	must(tb, j.Close())
	j, contents := start(tb, j.disk)
	wantStatus(tb, j, true)
	return j, contents
}

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// stateAt returns the state of a node whose clock has long been steady.
func stateAt(now time.Time) record.State {
	return record.State{BootID: "boot", Saved: record.Moment{Boot: 100 * day, Wall: now}}
}

// appFault returns an incident that is noise, of about 1.5 KB.
func appFault(serial uint64) record.Incident {
	return record.Incident{
		Serial: serial, ID: fmt.Sprint("incident-", serial), First: noon, Last: noon, State: "healthy",
		Lines: []string{strings.Repeat("NVRM: Xid (PCI:0000:3b:00): 13, Graphics Exception ", 25)},
	}
}

func gpuFailure(serial uint64) record.Incident {
	incident := appFault(serial)
	incident.State = "failed"
	return incident
}

func series(first, last uint64, build func(uint64) record.Incident) (incidents []record.Incident) {
	for serial := first; serial <= last; serial++ {
		incidents = append(incidents, build(serial))
	}
	return incidents
}

func changes(incidents ...record.Incident) record.Changes {
	return record.Changes{State: stateAt(noon), Incidents: incidents}
}

func serialsBelow(tb testing.TB, j *Journal, before uint64) (serials []uint64) {
	tb.Helper()
	for incident, err := range j.Incidents(before) {
		must(tb, err)
		serials = append(serials, incident.Serial)
	}
	return serials
}

func allSerials(tb testing.TB, j *Journal) []uint64 {
	tb.Helper()
	return serialsBelow(tb, j, math.MaxUint64)
}

func countdown(from, to uint64) (serials []uint64) {
	for serial := from; serial >= to; serial-- {
		serials = append(serials, serial)
	}
	return serials
}

func wantEqual[T any](tb testing.TB, got, want T) {
	tb.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		tb.Fatalf("(-want +got):\n%s", diff)
	}
}

// wantStatus checks that the detail has each phrase, or is empty if none is given.
func wantStatus(tb testing.TB, j *Journal, wantWorks bool, phrases ...string) {
	tb.Helper()
	works, detail := j.Status()
	if works != wantWorks || len(phrases) == 0 && detail != "" {
		tb.Fatalf("Status() = %v, %q; want %v with %q", works, detail, wantWorks, phrases)
	}
	for _, phrase := range phrases {
		if !strings.Contains(detail, phrase) {
			tb.Fatalf("the detail %q lacks %q", detail, phrase)
		}
	}
}

func readFile(tb testing.TB, path string) []byte {
	tb.Helper()
	data, err := os.ReadFile(path)
	must(tb, err)
	return data
}

func fileSize(tb testing.TB, path string) int {
	tb.Helper()
	info, err := os.Stat(path)
	must(tb, err)
	return int(info.Size())
}
