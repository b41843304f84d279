package journal

import (
	"bytes"
	"encoding/binary"
	"errors"
	"maps"
	"math"
	"os"
	"runtime/debug"
	"slices"

	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

// growthStep is how much the file grows at a time.
const growthStep = 64 << 10

// A store is an open file that passed verification. It is not safe for
// concurrent use.
type store struct {
	file       *os.File
	db         *bbolt.DB
	limit      int
	ledger     ledger // as last committed
	commit     uint64 // bbolt's number for the last transaction that was written
	overflowed bool   // an incident has been dropped for its room
	panicked   bool
}

// guard runs code that touches bbolt's mapping of the file, and reports as
// damage the panic or SIGBUS of a file that has changed since it was verified.
func (s *store) guard(use func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			s.panicked = true
			err = damaged("%v", cause)
		}
	}()
	return use()
}

func (s *store) close() error {
	if s.db != nil && !s.panicked {
		return s.db.Close()
	}
	// bbolt may still hold its locks, so its mapping has to stay. That would keep
	// the file locked.
	_ = unix.Flock(int(s.file.Fd()), unix.LOCK_UN)
	return s.file.Close()
}

// isAt reports whether the file still has its name, as far as can be told. What
// is written to a deleted one is lost.
func (s *store) isAt(path string) bool {
	named, err := os.Stat(path)
	if err != nil {
		return !errors.Is(err, os.ErrNotExist)
	}
	opened, err := s.file.Stat()
	return err != nil || os.SameFile(named, opened)
}

func (s *store) view(read func(*bbolt.Tx) error) error {
	return s.guard(func() error { return s.db.View(read) })
}

func (s *store) contents() (contents Contents, err error) {
	newest := map[uint64][]byte{}
	if err := s.copyIncidents(newest, math.MaxUint64, incidentsAtOpen); err != nil {
		return Contents{}, err
	}
	for _, serial := range slices.Sorted(maps.Keys(newest)) {
		incident, err := decode[record.Incident](newest[serial])
		if err != nil {
			return Contents{}, err
		}
		contents.Incidents = append(contents.Incidents, incident)
	}
	err = s.view(func(tx *bbolt.Tx) (err error) {
		if value := stateBucket.of(tx).Get([]byte(stateKey)); value != nil {
			if contents.State, err = decodeValue[*record.State](stateBucket, []byte(stateKey), value); err != nil {
				return err
			}
		}
		contents.Reports = map[string]record.Report{}
		return reportsBucket.of(tx).ForEach(func(key, value []byte) (err error) {
			contents.Reports[string(key)], err = decodeValue[record.Report](reportsBucket, key, value)
			return err
		})
	})
	return contents, err
}

// copyIncidents fills batch with the JSON of the newest incidents below before.
func (s *store) copyIncidents(batch map[uint64][]byte, before uint64, most int) error {
	return s.view(func(tx *bbolt.Tx) error {
		cursor := incidentsBucket.of(tx).Cursor()
		key, _ := cursor.Seek(serialKey(before))
		start := cursor.Prev
		if key == nil {
			start = cursor.Last
		}
		for key, value := start(); key != nil && len(batch) < most; key, value = cursor.Prev() {
			payload, err := incidentsBucket.unframe(key, value)
			if err != nil {
				return err
			}
			batch[binary.BigEndian.Uint64(key)] = bytes.Clone(payload)
		}
		return nil
	})
}
