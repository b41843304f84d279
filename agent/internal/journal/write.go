package journal

import (
	"cmp"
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
	store := func(w *writer) {
		w.putBacklog(b)
		w.dropExpired(b.now)
		w.dropBytes(s.excess(w), dropsPerCommit+dropsPerIncident*len(b.incidents))
	}
	err := s.update(store)
	// A transaction cannot reuse the pages that it frees, so room is made in a
	// separate one, unless the backlog is too large ever to fit.
	canFit := b.size() < s.limit/reserveShare
	for try := 0; canFit && try < roomMakingTries && errors.Is(err, bolterrors.ErrMaxSizeReached); try++ {
		if err = s.update(func(w *writer) { w.dropBytes(b.size(), dropsPerCommit) }); err == nil {
			err = s.update(store)
		}
	}
	return err
}

func (s *store) update(change func(*writer)) error {
	w := writer{ledger: s.ledger}
	var commit uint64
	err := s.guard(func() error {
		return s.db.Update(func(tx *bbolt.Tx) error {
			w.tx, commit = tx, uint64(tx.ID())
			// Keys mostly rise, so a page that is split will get no more of them.
			incidentsBucket.of(tx).FillPercent = 1
			change(&w)
			if w.err != nil {
				return w.err
			}
			return putMeta(tx, ledgerKey, w.ledger.bytes())
		})
	})
	if err == nil {
		s.ledger, s.commit, s.overflowed = w.ledger, commit, s.overflowed || w.overflowed
	}
	return err
}

// A writer changes values and the ledger together. After its first error it changes
// nothing more, and update rolls the transaction back.
type writer struct {
	tx         *bbolt.Tx
	ledger     ledger
	growth     int // bytes put, less bytes replaced or deleted
	overflowed bool
	err        error
}

func (w *writer) put(in bucket, key, payload []byte) {
	w.subtractOld(in, key)
	if w.err == nil {
		value := in.frame(key, payload)
		w.ledger.add(value)
		w.growth += len(value)
		w.err = in.of(w.tx).Put(key, value)
	}
}

func (w *writer) delete(in bucket, key []byte) {
	w.subtractOld(in, key)
	if w.err == nil {
		w.err = in.of(w.tx).Delete(key)
	}
}

// subtractOld takes the value under key, if there is one, out of the ledger and the growth.
func (w *writer) subtractOld(in bucket, key []byte) {
	old := in.of(w.tx).Get(key)
	if old == nil || w.err != nil {
		return
	}
	if _, w.err = in.unframe(key, old); w.err == nil {
		w.ledger.remove(old)
		w.growth -= len(old)
	}
}

func (w *writer) putBacklog(b *backlog) {
	if b.state != nil {
		w.put(stateBucket, []byte(stateKey), b.state)
	}
	for _, serial := range slices.Sorted(maps.Keys(b.incidents)) {
		w.putIncident(b.incidents[serial])
	}
	for key, report := range b.reports {
		if report == nil {
			w.delete(reportsBucket, []byte(key))
		} else {
			w.put(reportsBucket, []byte(key), report)
		}
	}
}

func (w *writer) putIncident(incident encodedIncident) {
	key := incident.rank.serialKey()
	if value := incidentsBucket.of(w.tx).Get(key); value != nil {
		old, err := decodeValue[record.Incident](incidentsBucket, key, value)
		w.err = cmp.Or(w.err, err)
		w.delete(ranksBucket, rankOf(old))
	}
	w.put(ranksBucket, incident.rank, nil)
	w.put(incidentsBucket, key, incident.json)
}
