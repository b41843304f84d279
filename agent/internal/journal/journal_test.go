package journal

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

func TestNewJournalIsEmptyAndPrivate(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	j, contents := Open(dir)
	defer j.Close()
	wantStatus(t, j, true)
	wantEqual(t, contents, Contents{Reports: map[string]record.Report{}})
	must(t, j.Commit(changes()))
	for path, want := range map[string]os.FileMode{dir: 0o700, filepath.Join(dir, "journal.db"): 0o600, filepath.Join(dir, "journal.db.spare"): 0o600} {
		info, err := os.Stat(path)
		must(t, err)
		wantEqual(t, info.Mode().Perm(), want)
	}
}

func TestRestartFindsTheLatestOfEverything(t *testing.T) {
	j, _ := start(t, newDisk(t))
	must(t, j.Commit(changes(appFault(1), appFault(2))))
	later := stateAt(noon.Add(time.Minute))
	must(t, j.Commit(record.Changes{State: later, Incidents: []record.Incident{gpuFailure(3), gpuFailure(1)}}))
	must(t, j.SetReports(map[string]record.Report{"a": {Count: 1}, "b": {Count: 1}}, nil))
	must(t, j.SetReports(map[string]record.Report{"a": {Count: 2, At: noon}}, []string{"b", "never written"}))

	_, contents := restart(t, j)
	wantEqual(t, contents, Contents{
		State:     &later,
		Incidents: []record.Incident{gpuFailure(1), appFault(2), gpuFailure(3)},
		Reports:   map[string]record.Report{"a": {Count: 2, At: noon}},
	})
}

func TestOpenReturnsTheNewestThousandAndIncidentsTheRest(t *testing.T) {
	d := newDisk(t)
	d.limit = maxFileBytes
	j, _ := start(t, d)
	must(t, j.Commit(changes(series(1, 1200, appFault)...)))
	j, contents := restart(t, j)
	wantEqual(t, contents.Incidents, series(201, 1200, appFault))
	for _, before := range []uint64{0, 1, 2, incidentsPerRead, incidentsPerRead + 1, incidentsPerRead + 2, 201, 1200, 1201} {
		wantEqual(t, serialsBelow(t, j, before), countdown(max(before, 1)-1, 1))
	}
}

func TestReaderThatStallsBlocksNoCommit(t *testing.T) {
	j, _ := start(t, newDisk(t))
	must(t, j.Commit(changes(appFault(1), appFault(2))))
	for range j.Incidents(math.MaxUint64) {
		must(t, j.Commit(changes(series(3, 300, appFault)...)))
		break
	}
	wantEqual(t, allSerials(t, j), countdown(300, 1))
}

func TestWritersAndReadersShareAJournal(t *testing.T) {
	j, _ := start(t, newDisk(t))
	var wg sync.WaitGroup
	for _, step := range []func(n uint64) error{
		func(n uint64) error { return j.Commit(changes(appFault(n + 1))) },
		func(n uint64) error { return j.SetReports(map[string]record.Report{"a": {Count: int(n)}}, nil) },
		func(uint64) (failure error) {
			for _, err := range j.Incidents(math.MaxUint64) {
				failure = errors.Join(failure, err)
			}
			if works, detail := j.Status(); !works {
				return errors.New(detail)
			}
			return failure
		},
	} {
		wg.Go(func() {
			for n := range uint64(30) {
				if err := step(n); err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	_, contents := restart(t, j)
	wantEqual(t, contents.Incidents, series(1, 30, appFault))
	wantEqual(t, contents.Reports["a"].Count, 29)
}

func TestRecordThatCannotBeStoredHoldsUpNoOther(t *testing.T) {
	j, _ := start(t, newDisk(t))
	beyondJSON := appFault(1)
	beyondJSON.Last = noon.AddDate(10_000, 0, 0)
	if j.Commit(changes(beyondJSON, appFault(2))) == nil || j.SetReports(map[string]record.Report{"": {}, "a": {}}, nil) == nil {
		t.Fatal("a record was left out in silence")
	}
	_, contents := restart(t, j)
	wantEqual(t, contents.Incidents, []record.Incident{appFault(2)})
	wantEqual(t, contents.Reports, map[string]record.Report{"a": {}})
}

func TestClosedJournalRefusesWork(t *testing.T) {
	j, _ := start(t, newDisk(t))
	must(t, j.Close())
	must(t, j.Close())
	errs := []error{j.Commit(changes()), j.SetReports(nil, nil)}
	for _, err := range j.Incidents(1) {
		errs = append(errs, err)
	}
	if len(errs) != 3 || slices.ContainsFunc(errs, func(err error) bool { return !errors.Is(err, errClosed) }) {
		t.Fatalf("got %v, want three times %v", errs, errClosed)
	}
}
