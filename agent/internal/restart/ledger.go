package restart

import (
	"context"
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

const (
	// diskWait is how long a stop waits for the ledger's file.
	diskWait = 250 * time.Millisecond
	// mostRemembered bounds the stops in it.
	mostRemembered = 2000
)

// A ledger is what the next agent must know, so that it stops nothing twice and keeps to
// the limit. No container outlives the boot, so the file is neither synced nor kept after it.
type ledger struct {
	path    string
	log     *slog.Logger
	changed chan struct{}

	mu      sync.Mutex
	content ledgerFile
	// written is closed when the file has the content as it is now.
	written chan struct{}
}

type ledgerFile struct {
	BootID string             `json:"bootID"`
	Pods   map[string]podNote `json:"pods"`
	Stops  []stop             `json:"stops"` // oldest first
}

// openLedger starts afresh if the file is missing, damaged or of another boot.
func openLedger(stateDir, bootID string, log *slog.Logger) *ledger {
	l := &ledger{path: filepath.Join(stateDir, "restarts.json"), log: log, changed: make(chan struct{}, 1), written: make(chan struct{})}
	text, err := os.ReadFile(l.path)
	if err != nil || json.Unmarshal(text, &l.content) != nil || l.content.BootID != bootID {
		l.content = ledgerFile{BootID: bootID}
	}
	return l
}

// run writes the file after each change, so that a slow disk holds up nothing else.
func (l *ledger) run(ctx context.Context) {
	for isFailing := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-l.changed:
		}
		l.mu.Lock()
		content, written := l.content, l.written
		l.written = make(chan struct{})
		l.mu.Unlock()

		err := l.write(content)
		close(written)
		if err != nil && !isFailing {
			l.log.Warn("cannot save which containers were stopped, so a crash of the agent would reset their limit", "error", err)
		}
		isFailing = err != nil
	}
}

func (l *ledger) write(content ledgerFile) error {
	text, err := json.Marshal(content)
	if err != nil {
		return err
	}
	draft := l.path + ".new"
	if err := os.WriteFile(draft, text, 0o600); err != nil {
		return err
	}
	return os.Rename(draft, l.path)
}

func (l *ledger) pods() map[string]podNote {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.content.Pods
}

// setPods also forgets the stops that are past the limit's window, and whose runs are gone.
func (l *ledger) setPods(pods *podIndex) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if reflect.DeepEqual(l.content.Pods, pods.notes) {
		return
	}
	l.content.Pods = pods.notes
	l.content.Stops = slices.DeleteFunc(slices.Clone(l.content.Stops), func(s stop) bool { return !s.isRecent() && pods.seen(s.UID, s.RunID) == 0 })
	pace.Nudge(l.changed)
}

// put adds or replaces a stop, and waits a little for the file to have it.
func (l *ledger) put(added stop) {
	l.mu.Lock()
	others := slices.DeleteFunc(slices.Clone(l.content.Stops), func(s stop) bool { return s.RunID == added.RunID })
	l.content.Stops = slices.Concat(others[max(len(others)+1-mostRemembered, 0):], []stop{added})
	written := l.written
	l.mu.Unlock()

	pace.Nudge(l.changed)
	select {
	case <-written:
	case <-time.After(diskWait):
	}
}

func (l *ledger) find(runID string) (stop, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.IndexFunc(l.content.Stops, func(s stop) bool { return s.RunID == runID }); i >= 0 {
		return l.content.Stops[i], true
	}
	return stop{}, false
}

func (l *ledger) recent() []stop {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.content.Stops), func(s stop) bool { return !s.isRecent() })
}

// A stop is the agent's decision to end one run.
type stop struct {
	RunID     string `json:"runID"`
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	UID       string `json:"uid"`
	Container string `json:"container"`

	At model.Uptime `json:"at"`
	// GraceEnds is zero until the runtime is about to be told to stop it.
	GraceEnds model.Uptime `json:"graceEnds,omitempty"`
	IsCounted bool         `json:"isCounted,omitempty"` // against the limit

	// These are its Event's.
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

func (s stop) isRecent() bool { return clock.Uptime()-s.At < stopWindow }
