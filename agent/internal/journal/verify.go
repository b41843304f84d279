package journal

import (
	"bytes"
	"os"
	"slices"
	"strconv"
)

// verify reads a whole file, and returns its ledger or a rejection.
func verify(file *os.File) (ledger, error) {
	var audit audit
	found, err := walkPages(file, audit.visit)
	switch {
	case audit.format > currentFormat: // whatever else seemed wrong may be right in that format
		return ledger{}, newer(audit.format)
	case err != nil:
		return ledger{}, err
	case audit.format == 0 && !slices.Contains(found, ranksBucket):
		return ledger{}, foreign()
	case audit.damage != nil:
		return ledger{}, audit.damage
	case audit.format != currentFormat, !bytes.Equal(audit.stored, audit.counted.bytes()),
		slices.ContainsFunc(buckets, func(name bucket) bool { return !slices.Contains(found, name) }):
		return ledger{}, damaged("records are missing")
	}
	return audit.counted, nil
}

// An audit is what has been found in a file's values so far.
type audit struct {
	format  int
	stored  []byte // the ledger that the file claims
	counted ledger
	damage  error
}

func (a *audit) visit(in bucket, key, value []byte) {
	payload, err := in.unframe(key, value)
	switch {
	case err != nil:
		a.damage = err
	case in != metaBucket:
		a.counted.add(value)
	case string(key) == formatKey:
		a.format, _ = strconv.Atoi(string(payload)) // 0 is no format
	case string(key) == ledgerKey:
		a.stored = bytes.Clone(payload)
	}
}
