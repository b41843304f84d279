package journal

import (
	"bytes"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

const (
	keepFor = 30 * 24 * time.Hour
	// An incident that seems older than absurdAge shows a wrong clock, then or
	// now. It goes only when its room is needed.
	absurdAge = 365 * 24 * time.Hour
	// settleTime is how long the wall clock must have run without a step before
	// anything is dropped on its word.
	settleTime = time.Hour

	// One part in reserveShare of the file is kept free, since bbolt writes a copy
	// of each page that changes, and needs adjacent pages for a large value.
	reserveShare = 4

	// These bound a commit's work. What is left over falls to the next.
	dropsPerCommit   = 128
	dropsPerIncident = 4 // more, for each that the commit stores
	roomMakingTries  = 8
)

// trustedTime returns the time of day, or zero if it is too soon to believe it.
func trustedTime(state record.State) time.Time {
	if state.Saved.Boot-state.Steady < settleTime {
		return time.Time{}
	}
	return state.Saved.Wall
}

// dropExpired drops incidents that ended over keepFor ago.
func (w *writer) dropExpired(now time.Time) error {
	if now.IsZero() {
		return nil
	}
	for _, class := range []byte{noise, trouble} {
		end := rankAt(class, now.Add(-keepFor))
		for _, rank := range w.ranksFrom(rankAt(class, now.Add(-absurdAge)), dropsPerCommit) {
			if bytes.Compare(rank, end) >= 0 {
				break
			}
			if err := w.drop(rank); err != nil {
				return err
			}
		}
	}
	return nil
}

// excess estimates by how many bytes a transaction cuts into the reserve.
func (s *store) excess(w *writer) int {
	stats := s.db.Stats()
	used := int(w.tx.Size()) - (stats.FreePageN+stats.PendingPageN)*pageSize
	return used + w.growth - (s.limit - s.limit/reserveShare)
}

// dropBytes drops the lowest ranks, at most so many of them, until size bytes are
// freed. It spares the newest incident.
func (w *writer) dropBytes(size, most int) error {
	if size <= 0 {
		return nil
	}
	goal := w.growth - size
	newest, _ := incidentsBucket.of(w.tx).Cursor().Last()
	for _, rank := range w.ranksFrom(rank{noise}, most) {
		if w.growth <= goal {
			break
		}
		if bytes.Equal(rank.serialKey(), newest) {
			continue
		}
		if err := w.drop(rank); err != nil {
			return err
		}
	}
	return nil
}

// ranksFrom lists ranks ahead of their deletion, which would upset a cursor.
func (w *writer) ranksFrom(start rank, most int) (ranks []rank) {
	cursor := ranksBucket.of(w.tx).Cursor()
	for key, _ := cursor.Seek(start); key != nil && len(ranks) < most; key, _ = cursor.Next() {
		ranks = append(ranks, key)
	}
	return ranks
}

func (w *writer) drop(rank rank) error {
	if err := w.delete(ranksBucket, rank); err != nil {
		return err
	}
	return w.delete(incidentsBucket, rank.serialKey())
}
