package agent

import (
	"context"
	"maps"
	"math"
	"slices"
	"sync"

	"golang.org/x/time/rate"

	"github.com/gpuwitness/gpuwitness/agent/internal/journal"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

// A journalWriter writes the journal on a goroutine of its own, so that a slow
// disk does not hold up verdicts.
type journalWriter struct {
	journal *journal.Journal
	changes chan record.Changes // one at a time; closed to stop
	written chan struct{}
	stopped chan struct{}

	mu        sync.Mutex
	reports   map[string]record.Report
	forgotten map[string]bool
}

func startJournalWriter(j *journal.Journal) *journalWriter {
	w := &journalWriter{
		journal: j, changes: make(chan record.Changes, 1), written: make(chan struct{}, 2), stopped: make(chan struct{}),
		reports: map[string]record.Report{}, forgotten: map[string]bool{},
	}
	go w.run()
	return w
}

// run leaves errors to the journal, which tries again and shows them in its status.
func (w *journalWriter) run() {
	defer close(w.stopped)
	defer w.journal.Close()
	pace := rate.NewLimiter(10, 10) // a storm is written in batches
	for changes := range w.changes {
		_ = pace.Wait(context.Background())
		_ = w.journal.Commit(changes)
		w.written <- struct{}{}
		w.writeReports()
	}
}

// writeReports runs after the commit, since losing a report only means that its Event is written again.
func (w *journalWriter) writeReports() {
	w.mu.Lock()
	reports, forgotten := w.reports, slices.Collect(maps.Keys(w.forgotten))
	w.reports, w.forgotten = map[string]record.Report{}, map[string]bool{}
	w.mu.Unlock()
	if len(reports)+len(forgotten) > 0 {
		_ = w.journal.SetReports(reports, forgotten)
	}
}

// Remember notes that an Event was written.
func (w *journalWriter) Remember(key string, report record.Report) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reports[key] = report
	delete(w.forgotten, key)
}

// Forget drops the note of an Event that will not be written again.
func (w *journalWriter) Forget(key string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.forgotten[key] = true
	delete(w.reports, key)
}

func (w *journalWriter) status() model.SourceStatus {
	works, detail := w.journal.Status()
	if !works {
		return model.SourceStatus{Source: model.Journal, State: model.SourceDown, Detail: detail}
	}
	return model.SourceStatus{Source: model.Journal, State: model.SourceOK, Detail: detail}
}

// incidents yields the journal's incidents, newest first, up to the first that cannot be read.
func (w *journalWriter) incidents(yield func(*model.Incident) bool) {
	for saved, err := range w.journal.Incidents(math.MaxUint64) {
		if err != nil || !yield(saved.Model()) {
			return
		}
	}
}
