package journal

import (
	"bytes"
	"cmp"
	"os"
	"slices"
	"strconv"

	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"
)

// verify reads a whole file, and returns its ledger or a rejection.
func verify(file *os.File) (counted ledger, err error) {
	info, err := file.Stat()
	if err != nil {
		return ledger{}, err
	}
	head := make([]byte, min(2*pageSize, info.Size()))
	if _, err := file.ReadAt(head, 0); err != nil {
		return ledger{}, unreadable(err)
	}
	if err := checkBounds(file, info.Size(), head); err != nil {
		return ledger{}, err
	}
	// A mapping that is closed afterwards keeps the file out of the agent's resident memory.
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return ledger{}, err
	}
	s := &store{file: os.NewFile(uintptr(fd), file.Name())}
	defer s.file.Close()
	err = s.guard(func() (err error) {
		if err := s.openBolt(true); err != nil {
			return err
		}
		defer s.db.Close()
		return s.db.View(func(tx *bbolt.Tx) error {
			counted, err = checkRecords(tx)
			// Check fails a file with one torn meta page, although bbolt can use the other.
			if err == nil && hasMetaHeaders(head) {
				err = checkTree(tx)
			}
			return err
		})
	})
	return counted, err
}

// checkRecords checks the format, every value's checksum and the ledger.
func checkRecords(tx *bbolt.Tx) (counted ledger, err error) {
	format, _ := strconv.Atoi(string(getMeta(tx, formatKey))) // 0 is no format
	switch {
	case format > currentFormat:
		return ledger{}, newer(format)
	case format == 0 && ranksBucket.of(tx) == nil:
		return ledger{}, errForeign
	}
	err = tx.ForEach(func(name []byte, values *bbolt.Bucket) error {
		if values == nil {
			return damaged("a bucket is malformed")
		}
		in := bucket(name)
		return values.ForEach(func(key, value []byte) error {
			_, err := in.unframe(key, value)
			if err == nil && in != metaBucket {
				counted.add(value)
			}
			return err
		})
	})
	lacksBucket := slices.ContainsFunc(buckets, func(name bucket) bool { return name.of(tx) == nil })
	if err == nil && (format != currentFormat || lacksBucket || !bytes.Equal(getMeta(tx, ledgerKey), counted.bytes())) {
		err = damaged("records are missing")
	}
	return counted, err
}

// getMeta returns nil for a value that is missing or fails its checksum.
func getMeta(tx *bbolt.Tx, key string) (payload []byte) {
	if meta := metaBucket.of(tx); meta != nil {
		payload, _ = metaBucket.unframe([]byte(key), meta.Get([]byte(key)))
	}
	return payload
}

// checkTree runs bbolt's own check, for the order of keys and for lost pages. That runs in a
// goroutine which guard does not cover, so it comes last, when every page has been read.
func checkTree(tx *bbolt.Tx) (first error) {
	for err := range tx.Check() { // to the end, since the goroutine uses the mapping
		first = cmp.Or(first, damaged("%v", err))
	}
	return first
}
