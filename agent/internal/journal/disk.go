package journal

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"
)

var (
	errNoFile = errors.New("there is no journal")
	errLocked = errors.New("another process has locked it")
)

// A disk is the place of the journal's file.
type disk struct {
	path     string
	limit    int // of the file's size, in bytes
	openFile func(path string, flag int, mode os.FileMode) (*os.File, error)
	rename   func(from, to string) error
}

// open opens and verifies the file, with os.O_RDWR or os.O_RDONLY.
func (d disk) open(flag int) (*store, error) {
	switch info, err := os.Stat(d.path); {
	case errors.Is(err, os.ErrNotExist):
		return nil, errNoFile
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, errForeign
	case info.Size() == 0:
		return nil, errTruncated
	}
	file, err := d.openFile(d.path, flag, 0)
	if err != nil {
		return nil, err
	}
	s := &store{file: file, limit: d.limit}
	if err := s.attach(flag == os.O_RDONLY); err != nil {
		_ = s.close()
		return nil, err
	}
	return s, nil
}

// attach gives the store's file to bbolt, once that is known to be safe.
func (s *store) attach(readOnly bool) (err error) {
	lock := unix.LOCK_EX
	if readOnly {
		lock = unix.LOCK_SH
	}
	// bbolt takes the same lock, but by then the file has been read.
	if err := unix.Flock(int(s.file.Fd()), lock|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return errLocked
	}
	if s.ledger, err = verify(s.file); err != nil {
		return err
	}
	return s.guard(func() error { return s.openBolt(readOnly) })
}

func (s *store) openBolt(readOnly bool) (err error) {
	s.db, err = bbolt.Open(s.file.Name(), 0, &bbolt.Options{
		ReadOnly: readOnly, Timeout: time.Millisecond, MaxSize: s.limit, InitialMmapSize: s.limit,
		OpenFile: func(string, int, os.FileMode) (*os.File, error) { return s.file, nil },
	})
	if err == nil {
		s.db.AllocSize = growthStep
	}
	return err
}

func (d disk) openOrCreate() (*store, error) {
	store, err := d.open(os.O_RDWR)
	if !errors.Is(err, errNoFile) {
		return store, err
	}
	if err := d.create(); err != nil {
		return nil, err
	}
	return d.open(os.O_RDWR)
}

// create builds an empty journal under another name, so that a crash leaves a
// whole one or none.
func (d disk) create() error {
	dir, draft := filepath.Dir(d.path), d.path+".new"
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	_ = os.Remove(d.path + spareSuffix) // of a journal that was deleted
	_ = os.Remove(draft)                // left by a crash
	defer os.Remove(draft)
	db, err := bbolt.Open(draft, 0o600, &bbolt.Options{
		PageSize: pageSize, Timeout: time.Millisecond,
		OpenFile: func(path string, flag int, mode os.FileMode) (*os.File, error) {
			return d.openFile(path, flag|os.O_EXCL, mode)
		},
	})
	if err != nil {
		return err
	}
	if err := errors.Join(db.Update(initBuckets), db.Close()); err != nil {
		return err
	}
	if err := d.rename(draft, d.path); err != nil {
		return err
	}
	syncDir(dir)
	return nil
}

// syncDir makes a rename outlast a power cut, on the file systems that can.
func syncDir(path string) {
	if dir, err := os.Open(path); err == nil {
		_ = dir.Sync()
		_ = dir.Close()
	}
}

// touch opens a file and closes it again, to create it or to see that it can be opened.
func (d disk) touch(path string, flag int) error {
	file, err := d.openFile(path, flag, 0o600)
	if err != nil {
		return err
	}
	return file.Close()
}

// setAside renames the file to a name that is not taken, and returns that. The
// agent's lock on the directory keeps the name free in between.
func (d disk) setAside(label string) (string, error) {
	if err := d.rescueSpare(); err != nil {
		return "", err
	}
	for n := 1; ; n++ {
		path := fmt.Sprintf("%s.%s-%d", d.path, label, n)
		if _, err := os.Lstat(path); errors.Is(err, os.ErrNotExist) {
			return path, d.rename(d.path, path)
		} else if err != nil {
			return "", err
		}
	}
}
