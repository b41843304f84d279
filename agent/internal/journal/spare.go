package journal

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/gpuwitness/gpuwitness/internal/record"
)

// Losing history is tolerable, but losing the State would make failed GPUs and runs
// look healthy. So each write of the journal is followed by a copy of the State.
const (
	spareSuffix = ".spare"
	// The spare has this name from just before the journal is set aside until the
	// next one has a State, which tells a crash in between from a journal that
	// was deleted on purpose. The file is empty if there was no good spare.
	rescuedSuffix = ".rescued"

	// spareBucket is not a real bucket: it only seeds the spare's checksum.
	spareBucket bucket = "spare"
)

// A spare is a copy of the State.
type spare struct {
	Format int             `json:"format"`
	Commit uint64          `json:"commit"` // bbolt's number for the transaction that it follows
	State  json.RawMessage `json:"state"`
}

// keepSpare replaces the spare. If it cannot, it deletes the old one, which would mislead.
func (d disk) keepSpare(commit uint64, state []byte) {
	path := d.path + spareSuffix
	_ = os.Remove(d.path + rescuedSuffix)
	payload, err := json.Marshal(spare{Format: currentFormat, Commit: commit, State: state})
	if err != nil || d.replace(path, spareBucket.frame(nil, payload)) != nil {
		_ = os.Remove(path)
	}
}

// replace leaves the old content or the new, whenever the machine stops.
func (d disk) replace(path string, content []byte) error {
	draft := path + ".new"
	_ = os.Remove(draft) // left by a crash
	file, err := d.openFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	if err = errors.Join(err, file.Sync(), file.Close()); err == nil {
		err = d.rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(draft)
		return err
	}
	syncDir(filepath.Dir(path))
	return nil
}

// readSpare returns a nil State unless the file is sound.
func (d disk) readSpare(suffix string) (state *record.State, commit uint64) {
	value, err := d.readStart(d.path+suffix, d.limit)
	if err != nil {
		return nil, 0
	}
	found, err := decodeValue[spare](spareBucket, nil, value)
	if err != nil || found.Format > currentFormat {
		return nil, 0
	}
	if state, err = decode[*record.State](found.State); err != nil {
		return nil, 0
	}
	return state, found.Commit
}

// readStart reads at most size bytes of a regular file.
func (d disk) readStart(path string, size int) ([]byte, error) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil, errNoFile // opening a pipe would block
	}
	file, err := d.openFile(path, os.O_RDONLY, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, int64(size)))
}

// header reads what the journal says of its last commit, whatever state the rest is in.
func (d disk) header() (commit, error) {
	head, err := d.readStart(d.path, 2*pageSize)
	if err != nil {
		return commit{}, err
	}
	return lastCommit(head)
}

// currentSpare returns the spare's State, unless the journal's header shows that
// something went on writing without it, such as an older release.
func (d disk) currentSpare() *record.State {
	state, commit := d.readSpare(spareSuffix)
	last, err := d.header()
	// A crash can leave the spare one commit behind, and a damaged header one ahead.
	if err == nil && (commit+1 < last.number || commit > last.number+1) {
		return nil
	}
	return state
}

// recoverState returns the best State there is, given the one that the journal
// yielded, if any. lost says that there has been one and now is none.
func (d disk) recoverState(stored *record.State, isUnreadable bool) (state *record.State, lost bool) {
	if isUnreadable {
		state = d.currentSpare()
	} else if last, err := d.header(); err == nil && last.otherIsDamaged {
		// bbolt used its one valid header, which may be from the commit before the last.
		if newer, commit := d.readSpare(spareSuffix); commit == last.number+1 {
			state = newer
		}
	}
	switch {
	case state != nil:
		return state, false
	case stored != nil:
		return stored, false
	case exists(d.path + rescuedSuffix):
		state, _ = d.readSpare(rescuedSuffix)
		return state, state == nil
	default:
		return nil, isUnreadable
	}
}

// rescueSpare must be called before the journal is set aside. It writes no data, so it
// works on a full disk.
func (d disk) rescueSpare() error {
	defer syncDir(filepath.Dir(d.path))
	if d.currentSpare() != nil {
		return d.rename(d.path+spareSuffix, d.path+rescuedSuffix)
	}
	if exists(d.path + rescuedSuffix) {
		return nil
	}
	return d.touch(d.path+rescuedSuffix, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
