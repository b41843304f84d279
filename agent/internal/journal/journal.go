// Package journal keeps a node's state and incidents in one bbolt file.
//
// No state of the disk or the file stops the agent: what cannot be read is set
// aside, and what cannot be written waits in memory. A spare copy of the state
// outlives damage to the file. docs/architecture.md describes the format.
package journal

import (
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

const (
	fileName     = "journal.db"
	maxFileBytes = 64 << 20
	// incidentsAtOpen is how many incidents Open returns.
	incidentsAtOpen = 1000
	// incidentsPerRead is how many one read transaction copies out.
	incidentsPerRead = 64
)

var errClosed = errors.New("the journal is closed")

// Contents is what a journal held when it was opened.
type Contents struct {
	State     *record.State            // nil if none was ever committed, or it is Lost
	Incidents []record.Incident        // the newest 1000, oldest first
	Reports   map[string]record.Report // by Event key; never nil
	// Lost says that an earlier agent stored a State which can no longer be read.
	Lost bool
}

// A Journal is safe for concurrent use.
type Journal struct {
	disk   disk
	status atomic.Pointer[status]

	// mu guards what follows, and every transaction: a panic inside bbolt can
	// leave its own locks held, so nobody may be waiting on those.
	mu      sync.Mutex
	store   *store // nil while there is no usable file
	backlog backlog
	// state is the JSON of the last State that was stored or recovered. Every
	// write has one, so that a new file and the spare are never without.
	state []byte
	// known is the file's ledger as this process last saw it, or zero if it saw
	// no file. A file with another ledger has incidents that the agent never read.
	known    ledger
	rejected *rejection // of a file that has yet to be set aside
	setAside string     // says what became of the last file that was
	closed   bool
	// These say which limits have cost incidents since the agent started. They are
	// not counts, since each new wording of the status is a new Event.
	droppedForRoom, droppedFromMemory bool
}

// Open opens the journal in dir, or starts one. It always returns a Journal
// that can be used; Status says whether that has a file behind it.
func Open(dir string) (*Journal, Contents) {
	return open(disk{path: filepath.Join(dir, fileName), limit: maxFileBytes, openFile: os.OpenFile, rename: os.Rename})
}

func open(disk disk) (*Journal, Contents) {
	j := &Journal{disk: disk}
	contents, err := j.load()
	if err != nil {
		contents = Contents{Reports: map[string]record.Report{}}
		j.discardIfRejected(err)
	}
	contents.State, contents.Lost = disk.recoverState(contents.State, err != nil && exists(disk.path))
	if contents.State != nil {
		j.state, _ = json.Marshal(contents.State) // it came from JSON
	}
	if err == nil || j.rejected != nil || errors.Is(err, errNoFile) {
		err = j.makeWritable()
	}
	j.publish(err)
	return j, contents
}

// load reads the file that is there, even if it cannot be written.
func (j *Journal) load() (Contents, error) {
	store, err := j.disk.open(os.O_RDWR)
	if err != nil && !isRejection(err) {
		store, err = j.disk.open(os.O_RDONLY)
	}
	if err != nil {
		return Contents{}, err
	}
	contents, err := store.contents()
	if err != nil {
		_ = store.close()
		return Contents{}, err
	}
	j.store, j.known = store, store.ledger
	return contents, nil
}

// Commit stores changes whole or not at all, and drops what is no longer kept.
// What it fails to store waits in memory for the next call.
func (j *Journal) Commit(changes record.Changes) error {
	return j.write(func() error { return j.backlog.addChanges(changes) })
}

// SetReports records what was written to Events, and forgets others, by key.
// It fails and recovers as Commit does.
func (j *Journal) SetReports(written map[string]record.Report, forgotten []string) error {
	return j.write(func() error { return j.backlog.addReports(written, forgotten) })
}

func (j *Journal) write(addToBacklog func() error) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.closed {
		return errClosed
	}
	return errors.Join(addToBacklog(), j.flush())
}

// flush writes the backlog.
func (j *Journal) flush() error {
	if j.backlog.state == nil {
		j.backlog.state = j.state
	}
	err := j.tryFlush()
	if j.discardIfRejected(err) {
		err = j.tryFlush()
	}
	defer j.publish(err)
	if err != nil {
		if j.backlog.trim(j.disk.limit / backlogShare) {
			j.droppedFromMemory = true
		}
		return fmt.Errorf("write the journal: %w", err)
	}
	j.state, j.backlog, j.known = j.backlog.state, backlog{}, j.store.ledger
	if j.state != nil {
		j.disk.keepSpare(j.store.commit, j.state)
	}
	return nil
}

func (j *Journal) tryFlush() error {
	if err := j.makeWritable(); err != nil {
		return err
	}
	err := j.store.write(&j.backlog)
	j.droppedForRoom = j.droppedForRoom || j.store.overflowed
	return err
}

// makeWritable leaves j with a store that can be written, or says why not.
func (j *Journal) makeWritable() error {
	if j.store != nil && j.store.isAt(j.disk.path) {
		if !j.store.db.IsReadOnly() {
			return nil
		}
		// History stays readable for as long as nothing better can be had.
		if err := j.disk.touch(j.disk.path, os.O_RDWR); err != nil {
			return err
		}
	}
	_ = j.closeStore()
	if j.rejected == nil {
		if err := j.reopen(); !j.discardIfRejected(err) {
			return err
		}
	}
	if err := j.setRejectedAside(); err != nil {
		return err
	}
	return j.reopen()
}

// reopen opens or creates the file once the agent is running. It rejects a file
// with incidents that the agent never read, since the agent has reused their
// serial numbers.
func (j *Journal) reopen() error {
	store, err := j.disk.openOrCreate()
	if err != nil {
		return err
	}
	if store.ledger != j.known && store.ledger != (ledger{}) {
		_ = store.close()
		return errSuperseded
	}
	j.store = store
	return nil
}

// discardIfRejected stops using the file if err says that it is unusable.
func (j *Journal) discardIfRejected(err error) bool {
	rejected, ok := errors.AsType[*rejection](err)
	if ok {
		j.rejected = rejected
		_ = j.closeStore()
	}
	return ok
}

func (j *Journal) setRejectedAside() error {
	path, err := j.disk.setAside(j.rejected.label)
	switch {
	case err == nil:
		j.setAside = fmt.Sprintf("the previous journal %s, so it was renamed to %s and its history is no longer shown: %s",
			j.rejected.reason, path, j.rejected.cure)
	case !errors.Is(err, os.ErrNotExist): // else someone has moved it for us
		return err
	}
	j.rejected = nil
	return nil
}

func (j *Journal) closeStore() error {
	store := j.store
	if store == nil {
		return nil
	}
	j.store = nil
	return store.close()
}

// Incidents yields the incidents with a serial number below before, newest
// first, those that wait in memory included. An error ends the sequence. No lock
// is held while the consumer runs.
func (j *Journal) Incidents(before uint64) iter.Seq2[record.Incident, error] {
	return func(yield func(record.Incident, error) bool) {
		for next := before; ; {
			batch, err := j.readBatch(next)
			if err != nil {
				yield(record.Incident{}, fmt.Errorf("read the journal: %w", err))
				return
			}
			serials := slices.Sorted(maps.Keys(batch))
			slices.Reverse(serials)
			for _, next = range serials[:min(len(serials), incidentsPerRead)] {
				incident, err := decode[record.Incident](batch[next])
				if !yield(incident, err) || err != nil {
					return
				}
			}
			if len(serials) < incidentsPerRead {
				return
			}
		}
	}
}

// readBatch returns, by serial number, the JSON of at least the incidentsPerRead
// newest incidents below before, if there are so many.
func (j *Journal) readBatch(before uint64) (map[uint64][]byte, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.closed {
		return nil, errClosed
	}
	batch := map[uint64][]byte{}
	if j.store != nil {
		if err := j.store.copyIncidents(batch, before, incidentsPerRead); err != nil {
			if j.discardIfRejected(err) {
				j.publish(j.makeWritable())
			}
			return nil, err
		}
	}
	for serial, waiting := range j.backlog.incidents {
		if serial < before {
			batch[serial] = waiting.json
		}
	}
	return batch, nil
}

// Close tries once more to write what waits in memory, and closes the file. It
// may be called again.
func (j *Journal) Close() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.closed {
		return nil
	}
	j.closed = true
	var err error
	if !j.backlog.isEmpty() {
		err = j.flush()
	}
	return errors.Join(err, j.closeStore())
}
