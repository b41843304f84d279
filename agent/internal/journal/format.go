package journal

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"hash/crc32"
	"strconv"
	"time"

	"go.etcd.io/bbolt"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

// currentFormat rises only when an older release would misread the file.
const currentFormat = 1

// A bucket is the name of a bbolt bucket.
type bucket string

const (
	metaBucket      bucket = "meta"      // formatKey and ledgerKey
	stateBucket     bucket = "state"     // stateKey
	incidentsBucket bucket = "incidents" // by serialKey
	ranksBucket     bucket = "ranks"     // a rank for each incident, with no payload
	reportsBucket   bucket = "reports"   // by Event key

	formatKey = "format"
	ledgerKey = "ledger"
	stateKey  = "node"
)

var buckets = []bucket{metaBucket, stateBucket, incidentsBucket, ranksBucket, reportsBucket}

func (b bucket) of(tx *bbolt.Tx) *bbolt.Bucket { return tx.Bucket([]byte(b)) }

// initBuckets makes a new database an empty journal.
func initBuckets(tx *bbolt.Tx) error {
	for _, name := range buckets {
		if _, err := tx.CreateBucket([]byte(name)); err != nil {
			return err
		}
	}
	return errors.Join(putMeta(tx, formatKey, []byte(strconv.Itoa(currentFormat))), putMeta(tx, ledgerKey, ledger{}.bytes()))
}

func putMeta(tx *bbolt.Tx, key string, payload []byte) error {
	return metaBucket.of(tx).Put([]byte(key), metaBucket.frame([]byte(key), payload))
}

const checksumSize = 4

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum also covers the bucket and the key, so that a misplaced value fails it.
func (b bucket) checksum(key, payload []byte) uint32 {
	sum := crc32.Checksum([]byte(b), castagnoli)
	return crc32.Update(crc32.Update(sum, castagnoli, key), castagnoli, payload)
}

// frame returns the value that stores payload under key.
func (b bucket) frame(key, payload []byte) []byte {
	return append(binary.BigEndian.AppendUint32(nil, b.checksum(key, payload)), payload...)
}

// unframe undoes frame.
func (b bucket) unframe(key, value []byte) ([]byte, error) {
	if len(value) < checksumSize || binary.BigEndian.Uint32(value) != b.checksum(key, value[checksumSize:]) {
		return nil, damaged("a record fails its checksum")
	}
	return value[checksumSize:], nil
}

func decode[T any](payload []byte) (T, error) {
	var decoded T
	if err := json.Unmarshal(payload, &decoded); err != nil {
		return decoded, damaged("a record cannot be decoded: %v", err)
	}
	return decoded, nil
}

func decodeValue[T any](from bucket, key, value []byte) (decoded T, err error) {
	payload, err := from.unframe(key, value)
	if err != nil {
		return decoded, err
	}
	return decode[T](payload)
}

// A ledger sums up the values outside metaBucket. It shows what no checksum of
// one value can: that a value is missing, or is left over from an older commit.
type ledger struct {
	values, checksums uint64
}

func (l *ledger) add(value []byte) {
	l.values++
	l.checksums += uint64(binary.BigEndian.Uint32(value))
}

func (l *ledger) remove(value []byte) {
	l.values--
	l.checksums -= uint64(binary.BigEndian.Uint32(value))
}

func (l ledger) bytes() []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, l.values), l.checksums)
}

func serialKey(serial uint64) []byte { return binary.BigEndian.AppendUint64(nil, serial) }

// A rank is a key that sorts incidents in the order in which they are dropped:
// by class, then by the time of their last fault, then by serial number.
type rank []byte

// The classes of rank.
const (
	noise byte = iota
	trouble
)

func rankOf(incident record.Incident) rank {
	class := trouble
	if incident.IsNoise() {
		class = noise
	}
	return append(rankAt(class, incident.Last), serialKey(incident.Serial)...)
}

// rankAt returns a rank just below those of the incidents that ended at last.
func rankAt(class byte, last time.Time) rank {
	return binary.BigEndian.AppendUint64([]byte{class}, uint64(max(last.Unix(), 0)))
}

func (r rank) serialKey() []byte { return r[len(r)-8:] }
