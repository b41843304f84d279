package kmsg

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// A logFile is an open kernel log: the device, a FIFO or a regular file.
//
// It reads a bare descriptor, because only a read that returns "nothing yet"
// proves the log empty, and os.File hides those.
type logFile struct {
	path     string
	info     fs.FileInfo
	fd       int
	isDevice bool
	backlog  int64 // bytes that were waiting when it was opened
	bell     *bell
}

func openLog(path string) (*logFile, error) {
	file, err := openLogFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("the kernel log %s does not exist: mount the host's /dev/kmsg there, or change --kmsg", path)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("the kernel log %s may not be read: run the agent as root in a privileged container, or use --kmsg=off", path)
	case err != nil:
		return nil, fmt.Errorf("open the kernel log %s: %w: point --kmsg at /dev/kmsg, a file or a FIFO", path, err)
	}
	return file, nil
}

func openLogFile(path string) (*logFile, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	access := unix.O_RDONLY
	switch info.Mode().Type() {
	case 0:
	case fs.ModeNamedPipe:
		access = unix.O_RDWR // so that it stays open between writers
	case fs.ModeDevice | fs.ModeCharDevice:
		var stat unix.Stat_t
		if err := unix.Stat(path, &stat); err != nil || stat.Rdev != unix.Mkdev(1, 11) {
			return nil, errors.New("it is some other device")
		}
	default:
		return nil, errors.New("it is not a file")
	}
	fd, err := unix.Open(path, access|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	f := &logFile{path: path, info: info, fd: fd, isDevice: info.Mode()&fs.ModeDevice != 0}
	switch {
	case f.isDevice:
		f.backlog, f.bell = math.MaxInt64, newBell(fd, false) // until it first runs dry
	case info.Mode().IsRegular():
		f.backlog, f.bell = info.Size(), newBell(watchForWrites(path), true)
	default:
		waiting, _ := unix.IoctlGetUint32(fd, unix.TIOCINQ) // cannot fail on a FIFO
		f.backlog, f.bell = int64(waiting), newBell(fd, false)
	}
	return f, nil
}

// watchForWrites returns an inotify watch. If the node has run out of them it
// returns -1, and the heartbeat finds the writes.
func watchForWrites(path string) int {
	watch, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return -1
	}
	_, _ = unix.InotifyAddWatch(watch, path, unix.IN_MODIFY) // likewise
	return watch
}

var errReplaced = errors.New("was removed or replaced")

func (f *logFile) checkStillThere(wasWritten bool) error {
	if f.isDevice || wasWritten && !f.info.Mode().IsRegular() {
		return nil
	}
	now, err := os.Stat(f.path)
	if err != nil || !os.SameFile(f.info, now) {
		return fmt.Errorf("the kernel log %s %w", f.path, errReplaced)
	}
	if offset, err := unix.Seek(f.fd, 0, io.SeekCurrent); err == nil && offset > now.Size() {
		return fmt.Errorf("the kernel log %s was truncated", f.path)
	}
	return nil
}

func (f *logFile) close() {
	f.bell.close()
	_ = unix.Close(f.fd)
}
