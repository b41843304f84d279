package restart

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// longestReason leaves the application half of a termination message.
const longestReason = 2048

// leaveReason waits only a little for a slow disk.
func leaveReason(c *container, r run) error {
	if c == nil {
		return errors.New("only the runtime can say where that is kept")
	}
	done, mounts := make(chan error, 1), c.status.GetMounts()
	go func() { done <- writeReason(mounts, r.container.MessagePath, r.whyStopped()) }()
	select {
	case err := <-done:
		return err
	case <-time.After(diskWait):
		return errors.New("the disk is slow")
	}
}

// writeReason adds to the file from which the kubelet takes the message of Last State.
func writeReason(mounts []*cri.Mount, messagePath, reason string) error {
	mounts = slices.DeleteFunc(slices.Clone(mounts), func(mount *cri.Mount) bool { return mount.GetContainerPath() != messagePath })
	// The pod chooses the path, and so could name something else that is mounted for it.
	if messagePath == "" || len(mounts) != 1 || mounts[0].GetReadonly() {
		return errors.New("the runtime reports no mount that is clearly the termination message")
	}
	return appendLine(mounts[0].GetHostPath(), "gpuwitness: "+plain.Cut(plain.Line(reason), longestReason))
}

// appendLine writes only to a plain file that exists, has no other name, and is reached by no link.
func appendLine(path, line string) (err error) {
	file, err := openWithoutLinks(path)
	if err != nil {
		return fmt.Errorf("open %s, which needs the kubelet's pods directory at the same path as on the node: %w", path, err)
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFREG || stat.Nlink != 1 {
		return fmt.Errorf("%s is not a plain file with one name", path)
	}
	if stat.Size > 0 {
		line = "\n" + line
	}
	_, err = file.WriteString(line + "\n")
	return err
}

// openWithoutLinks walks the path itself, since openat2 needs Linux 5.6.
func openWithoutLinks(path string) (*os.File, error) {
	var open func(path string, flags int) (int, error)
	open = func(path string, flags int) (int, error) {
		flags |= unix.O_NOFOLLOW | unix.O_CLOEXEC
		if path == "/" {
			return unix.Open(path, flags, 0)
		}
		parent, err := open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY)
		if err != nil {
			return 0, err
		}
		defer unix.Close(parent)
		return unix.Openat(parent, filepath.Base(path), flags, 0)
	}
	if !filepath.IsAbs(path) || path != filepath.Clean(path) {
		return nil, unix.EINVAL
	}
	fd, err := open(path, unix.O_WRONLY|unix.O_APPEND|unix.O_NONBLOCK|unix.O_NOCTTY)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}
