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
	// anything is dropped for its age.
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
func (w *writer) dropExpired(now time.Time) {
	if now.IsZero() {
		return
	}
	for _, class := range []byte{noise, trouble} {
		end := rankAt(class, now.Add(-keepFor))
		for _, rank := range w.ranksFrom(rankAt(class, now.Add(-absurdAge)), dropsPerCommit) {
			if bytes.Compare(rank, end) >= 0 {
				break
			}
			w.drop(rank)
		}
	}
}

// excess estimates by how many bytes a transaction cuts into the reserve.
func (s *store) excess(w *writer) int {
	stats := s.db.Stats()
	used := int(w.tx.Size()) - (stats.FreePageN+stats.PendingPageN)*pageSize
	return used + w.growth - (s.limit - s.limit/reserveShare)
}

// dropBytes drops the lowest ranks, up to a given count, until size bytes are
// freed. It spares the newest incident.
func (w *writer) dropBytes(size, most int) {
	if size <= 0 {
		return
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
		w.overflowed = true
		w.drop(rank)
	}
}

// makeRoom prepares for a backlog that is too large for the reserve, since a
// transaction cannot reuse the pages that it frees. It drops, from the file and
// the backlog alike, just what would have gone had the incidents come one by one.
func (s *store) makeRoom(b *backlog) error {
	needed := 0
	for _, incident := range b.incidents {
		needed += footprint(len(incident.json))
	}
	if needed < s.limit/reserveShare/2 {
		return nil
	}
	waiting := b.droppable()
	for again := true; again; {
		err := s.update(func(w *writer) {
			stored := w.ranksFrom(rank{noise}, dropsPerCommit)
			hasMore := len(stored) == dropsPerCommit
			again = false
			for excess := s.excess(w) + needed; w.err == nil && excess > 0 && len(stored)+len(waiting) > 0; {
				w.overflowed = true
				if len(stored) == 0 || len(waiting) > 0 && bytes.Compare(waiting[0].rank, stored[0]) < 0 {
					size := footprint(len(waiting[0].json))
					b.drop(waiting[0])
					waiting, needed, excess = waiting[1:], needed-size, excess-size
					continue
				}
				excess -= footprint(len(incidentsBucket.of(w.tx).Get(stored[0].serialKey())))
				w.drop(stored[0])
				if stored = stored[1:]; len(stored) == 0 && hasMore {
					again = true
					break
				}
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// footprint estimates how much of the file an incident with this much JSON takes,
// among others like it. An incident never shares a page with part of another.
func footprint(jsonSize int) int {
	const (
		keySize  = 8
		rankSize = 2 * (elementSize + 17 + checksumSize) // its pages are half full
	)
	size := elementSize + keySize + checksumSize + jsonSize
	if perPage := (pageSize - pageHeaderSize) / size; perPage > 0 {
		return pageSize/perPage + rankSize
	}
	return size + pageSize/2 + rankSize
}

// ranksFrom lists ranks before they are deleted, since deleting would invalidate a cursor.
func (w *writer) ranksFrom(start rank, most int) (ranks []rank) {
	cursor := ranksBucket.of(w.tx).Cursor()
	for key, _ := cursor.Seek(start); key != nil && len(ranks) < most; key, _ = cursor.Next() {
		ranks = append(ranks, key)
	}
	return ranks
}

func (w *writer) drop(rank rank) {
	w.delete(ranksBucket, rank)
	w.delete(incidentsBucket, rank.serialKey())
}
