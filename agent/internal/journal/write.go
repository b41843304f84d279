package journal

import (
	"errors"
	"maps"
	"slices"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

// write stores a backlog in one transaction.
func (s *store) write(b *backlog) error {
	if err := s.makeRoom(b); err != nil {
		return err
	}
	store := func(w *writer) error {
		if err := w.putBacklog(b); err != nil {
			return err
		}
		if err := w.dropExpired(b.now); err != nil {
			return err
		}
		return w.dropBytes(s.excess(w), dropsPerCommit+dropsPerIncident*len(b.incidents))
	}
	err := s.update(store)
	// A transaction cannot reuse the pages that it frees, so room is made in a
	// separate one, unless the backlog is too large ever to fit.
	canFit := b.size() < s.limit/reserveShare
	for try := 0; canFit && try < roomMakingTries && errors.Is(err, bolterrors.ErrMaxSizeReached); try++ {
		if err = s.update(func(w *writer) error { return w.dropBytes(b.size(), dropsPerCommit) }); err == nil {
			err = s.update(store)
		}
	}
	return err
}

func (s *store) update(change func(*writer) error) error {
	w := writer{ledger: s.ledger}
	var commit uint64
	err := s.guard(func() error {
		return s.db.Update(func(tx *bbolt.Tx) error {
			w.tx, commit = tx, uint64(tx.ID())
			// Keys mostly rise, so a page that is split will get no more of them.
			incidentsBucket.of(tx).FillPercent = 1
			if err := change(&w); err != nil {
				return err
			}
			return putMeta(tx, ledgerKey, w.ledger.bytes())
		})
	})
	if err == nil {
		s.ledger, s.commit, s.overflowed = w.ledger, commit, s.overflowed || w.overflowed
	}
	return err
}

// A writer changes values and the ledger together.
type writer struct {
	tx         *bbolt.Tx
	ledger     ledger
	growth     int // bytes put, less bytes replaced or deleted
	overflowed bool
}

func (w *writer) put(in bucket, key, payload []byte) error {
	if err := w.subtractOld(in, key); err != nil {
		return err
	}
	value := in.frame(key, payload)
	w.ledger.add(value)
	w.growth += len(value)
	return in.of(w.tx).Put(key, value)
}

func (w *writer) delete(in bucket, key []byte) error {
	if err := w.subtractOld(in, key); err != nil {
		return err
	}
	return in.of(w.tx).Delete(key)
}

// subtractOld takes the value under key, if there is one, out of the ledger and the growth.
func (w *writer) subtractOld(in bucket, key []byte) error {
	old := in.of(w.tx).Get(key)
	if old == nil {
		return nil
	}
	if _, err := in.unframe(key, old); err != nil {
		return err
	}
	w.ledger.remove(old)
	w.growth -= len(old)
	return nil
}

func (w *writer) putBacklog(b *backlog) error {
	if b.state != nil {
		if err := w.put(stateBucket, []byte(stateKey), b.state); err != nil {
			return err
		}
	}
	for _, serial := range slices.Sorted(maps.Keys(b.incidents)) {
		if err := w.putIncident(b.incidents[serial]); err != nil {
			return err
		}
	}
	for key, report := range b.reports {
		if err := w.setReport([]byte(key), report); err != nil {
			return err
		}
	}
	return nil
}

func (w *writer) putIncident(incident encodedIncident) error {
	key := incident.rank.serialKey()
	if value := incidentsBucket.of(w.tx).Get(key); value != nil {
		old, err := decodeValue[record.Incident](incidentsBucket, key, value)
		if err != nil {
			return err
		}
		if err := w.delete(ranksBucket, rankOf(old)); err != nil {
			return err
		}
	}
	if err := w.put(ranksBucket, incident.rank, nil); err != nil {
		return err
	}
	return w.put(incidentsBucket, key, incident.json)
}

func (w *writer) setReport(key, report []byte) error {
	if report == nil {
		return w.delete(reportsBucket, key)
	}
	return w.put(reportsBucket, key, report)
}
