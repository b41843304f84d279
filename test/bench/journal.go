package main

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"go.etcd.io/bbolt"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

const checksumBytes = 4

// giveHistory leaves a node as if an agent had run there, and stored so many incidents.
//
// No stream of faults makes them in minutes, since a GPU's faults within a minute
// are one incident. So the harness copies one that the agent wrote, by the layout
// in docs/architecture.md. The agent verifies every byte at its start.
func (b *bench) giveHistory(ctx context.Context, r *rig, incidents int) error {
	err := b.runOn(ctx, witness, r, func(i *instance) error {
		var lines []string
		for n := range 5 {
			lines = append(lines, r.xid(0, 13, fmt.Sprintf("Graphics SM Warp Exception on (GPC %d, TPC 1, SM 0): Out Of Range Address", n)))
		}
		_, err := i.weather(ctx, r.feed.stage(lines))
		i.end(syscall.SIGTERM)
		return err
	})
	if err != nil {
		return err
	}
	db, err := bbolt.Open(filepath.Join(r.StateDir(), "journal.db"), 0o600, nil)
	if err != nil {
		return err
	}
	defer db.Close()
	return errors.Join(db.Update(func(tx *bbolt.Tx) error { return copyIncident(tx, uint64(incidents)) }), db.Update(putLedger))
}

// copyIncident copies the first incident, up to a serial number. The copies
// ended a day ago and more.
func copyIncident(tx *bbolt.Tx, last uint64) error {
	var incident record.Incident
	var state record.State
	if err := errors.Join(getValue(tx, "incidents", serialKey(1), &incident), getValue(tx, "state", []byte("node"), &state)); err != nil {
		return err
	}
	incident.Progress.Logged = &incident.Cause.Signal // as it is after its first second
	longAgo := incident.Last.Add(-20 * 24 * time.Hour)
	for state.LastIncident < last {
		state.LastIncident++
		incident.Serial, incident.ID = state.LastIncident, fmt.Sprintf("%012x", state.LastIncident)
		incident.First = longAgo.Add(time.Duration(incident.Serial) * time.Minute / 2)
		incident.Last, incident.Progress.BootID = incident.First, "an earlier boot"
		const noise = 0 // the class of an incident that left its GPU healthy
		rank := slices.Concat([]byte{noise}, serialKey(uint64(incident.Last.Unix())), serialKey(incident.Serial))
		if err := errors.Join(putJSON(tx, "incidents", serialKey(incident.Serial), incident), putValue(tx, "ranks", rank, nil)); err != nil {
			return err
		}
	}
	return putJSON(tx, "state", []byte("node"), state)
}

func serialKey(serial uint64) []byte { return binary.BigEndian.AppendUint64(nil, serial) }

func getValue[T record.Incident | record.State](tx *bbolt.Tx, bucket string, key []byte, into *T) error {
	value := tx.Bucket([]byte(bucket)).Get(key)
	if len(value) < checksumBytes {
		return fmt.Errorf("the agent left nothing in the journal's %s", bucket)
	}
	return json.Unmarshal(value[checksumBytes:], into)
}

func putJSON[T record.Incident | record.State](tx *bbolt.Tx, bucket string, key []byte, value T) error {
	payload, err := json.Marshal(value)
	return errors.Join(err, putValue(tx, bucket, key, payload))
}

func putValue(tx *bbolt.Tx, bucket string, key, payload []byte) error {
	sum := crc32.Checksum(slices.Concat([]byte(bucket), key, payload), crc32.MakeTable(crc32.Castagnoli))
	return tx.Bucket([]byte(bucket)).Put(key, append(binary.BigEndian.AppendUint32(nil, sum), payload...))
}

func putLedger(tx *bbolt.Tx) error {
	var values, checksums uint64
	err := tx.ForEach(func(name []byte, bucket *bbolt.Bucket) error {
		if string(name) == "meta" {
			return nil
		}
		return bucket.ForEach(func(_, value []byte) error {
			values, checksums = values+1, checksums+uint64(binary.BigEndian.Uint32(value))
			return nil
		})
	})
	return errors.Join(err, putValue(tx, "meta", []byte("ledger"), append(serialKey(values), serialKey(checksums)...)))
}

// wantHistory makes sure that the agent took the journal, and did not set it aside.
func (i *instance) wantHistory(ctx context.Context, incidents int) error {
	found, err := getJSON[api.Incidents](ctx, i.asker, "/incidents")
	if err == nil && !found.Truncated && len(found.Incidents) < incidents {
		return fmt.Errorf("the agent shows %d incidents of %d: has the journal's format changed?", len(found.Incidents), incidents)
	}
	return err
}
