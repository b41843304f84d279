package agent

import (
	"sync"
	"sync/atomic"

	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

// A feed holds the latest snapshot, and wakes its readers when there is a newer.
type feed struct {
	atomic.Pointer[health.Snapshot]
	mu      sync.Mutex
	readers []chan struct{}
}

func (f *feed) subscribe() chan struct{} {
	f.mu.Lock()
	defer f.mu.Unlock()
	changed := make(chan struct{}, 1)
	f.readers = append(f.readers, changed)
	return changed
}

func (f *feed) publish(snapshot *health.Snapshot) {
	f.Store(snapshot)
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, changed := range f.readers {
		pace.Nudge(changed)
	}
}

func (f *feed) latest() *model.Snapshot { return &f.Load().Snapshot }
