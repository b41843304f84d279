package agent

import (
	"context"
	"iter"
	"maps"
	"math"
	"slices"
	"sync"

	"golang.org/x/time/rate"

	"github.com/gpuwitness/gpuwitness/agent/internal/journal"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

// A keeper writes the journal on a goroutine of its own, so that neither a
// verdict nor an Event waits for more of the disk than it must.
type keeper struct {
	journal *journal.Journal
	changes chan record.Changes // one at a time; closed to stop
	written chan struct{}
	stopped chan struct{}

	mu        sync.Mutex
	reports   map[string]record.Report
	forgotten map[string]bool
}

func startKeeper(j *journal.Journal) *keeper {
	k := &keeper{
		journal: j, changes: make(chan record.Changes, 1), written: make(chan struct{}, 2), stopped: make(chan struct{}),
		reports: map[string]record.Report{}, forgotten: map[string]bool{},
	}
	go k.run()
	return k
}

// run leaves errors to the journal, which tries again and shows them in its status.
func (k *keeper) run() {
	defer close(k.stopped)
	defer k.journal.Close()
	pace := rate.NewLimiter(10, 10) // a storm is written in batches
	for changes := range k.changes {
		_ = pace.Wait(context.Background())
		_ = k.journal.Commit(changes)
		k.written <- struct{}{}
		k.writeReports()
	}
}

// writeReports is in no hurry: an Event whose report is lost is only written again.
func (k *keeper) writeReports() {
	k.mu.Lock()
	reports, forgotten := k.reports, slices.Collect(maps.Keys(k.forgotten))
	k.reports, k.forgotten = map[string]record.Report{}, map[string]bool{}
	k.mu.Unlock()
	if len(reports)+len(forgotten) > 0 {
		_ = k.journal.SetReports(reports, forgotten)
	}
}

// Remember notes that an Event was written.
func (k *keeper) Remember(key string, report record.Report) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.reports[key] = report
	delete(k.forgotten, key)
}

// Forget drops the note of an Event that will not be written again.
func (k *keeper) Forget(key string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.forgotten[key] = true
	delete(k.reports, key)
}

func (k *keeper) status() model.SourceStatus {
	works, detail := k.journal.Status()
	if !works {
		return model.SourceStatus{Source: model.Journal, State: model.SourceDown, Detail: detail}
	}
	return model.SourceStatus{Source: model.Journal, State: model.SourceOK, Detail: detail}
}

func (k *keeper) incidents() iter.Seq[*model.Incident] {
	return func(yield func(*model.Incident) bool) {
		for saved, err := range k.journal.Incidents(math.MaxUint64) {
			if err != nil || !yield(saved.Model()) {
				return
			}
		}
	}
}
