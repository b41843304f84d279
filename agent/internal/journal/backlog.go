package journal

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.etcd.io/bbolt"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

const (
	// The incidents that wait may take one part in backlogShare of the file's
	// limit, so that they fit its reserve when the disk comes back.
	backlogShare      = 16
	maxWaitingReports = 10_000
)

// A backlog is what has yet to be written, already as JSON: the caller is free to
// change what it passed.
type backlog struct {
	state     []byte    // nil if it is unchanged
	now       time.Time // zero unless incidents may be dropped for their age
	incidents map[uint64]encodedIncident
	reports   map[string][]byte // nil for one to forget
}

type encodedIncident struct {
	rank rank
	json []byte
}

func (b *backlog) isEmpty() bool { return b.state == nil && len(b.incidents)+len(b.reports) == 0 }

// addChanges leaves out an incident that cannot be encoded, which would otherwise
// hold up all that follows it.
func (b *backlog) addChanges(changes record.Changes) error {
	state, err := json.Marshal(changes.State)
	if err != nil {
		return fmt.Errorf("encode the node's state: %w", err)
	}
	b.state, b.now = state, trustedTime(changes.State)
	if b.incidents == nil {
		b.incidents = map[uint64]encodedIncident{}
	}
	var problems []error
	for _, incident := range changes.Incidents {
		encoded, err := json.Marshal(incident)
		if err != nil {
			problems = append(problems, fmt.Errorf("encode incident %s: %w", incident.ID, err))
			continue
		}
		b.incidents[incident.Serial] = encodedIncident{rankOf(incident), encoded}
	}
	return errors.Join(problems...)
}

func (b *backlog) addReports(written map[string]record.Report, forgotten []string) error {
	if b.reports == nil {
		b.reports = map[string][]byte{}
	}
	for _, key := range forgotten {
		b.reports[key] = nil
	}
	var problems []error
	for key, report := range written {
		encoded, err := json.Marshal(report)
		if key == "" || len(key) > bbolt.MaxKeySize {
			err = fmt.Errorf("its key must have 1 to %d bytes", bbolt.MaxKeySize)
		}
		if err != nil {
			problems = append(problems, fmt.Errorf("encode report %.80q: %w", key, err))
			continue
		}
		b.reports[key] = encoded
	}
	return errors.Join(problems...)
}

func (b *backlog) size() int {
	size := len(b.state) + b.incidentBytes()
	for key, report := range b.reports {
		size += len(key) + len(report)
	}
	return size
}

func (b *backlog) incidentBytes() (size int) {
	for _, incident := range b.incidents {
		size += len(incident.json)
	}
	return size
}

// trim bounds the backlog, and reports whether that cost any incidents. They go
// in the same order as from the file.
func (b *backlog) trim(maxIncidentBytes int) (dropped bool) {
	// It does not matter which report goes: losing one costs one needless write of its Event.
	for key := range b.reports {
		if len(b.reports) <= maxWaitingReports {
			break
		}
		delete(b.reports, key)
	}
	excess := b.incidentBytes() - maxIncidentBytes
	if excess <= 0 {
		return false
	}
	for _, incident := range b.droppable() {
		if excess <= 0 {
			break
		}
		excess -= len(incident.json)
		b.drop(incident)
		dropped = true
	}
	return dropped
}

// droppable lists all incidents but the newest, in the order of dropping.
func (b *backlog) droppable() (older []encodedIncident) {
	serials := slices.Sorted(maps.Keys(b.incidents))
	for _, serial := range serials[:max(len(serials)-1, 0)] {
		older = append(older, b.incidents[serial])
	}
	slices.SortFunc(older, func(x, y encodedIncident) int { return bytes.Compare(x.rank, y.rank) })
	return older
}

func (b *backlog) drop(incident encodedIncident) {
	delete(b.incidents, binary.BigEndian.Uint64(incident.rank.serialKey()))
}
