// Package sysfs holds what the sources that poll the kernel's files have in common.
package sysfs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// patience is how long one look may take. Some files are answered by a device's firmware, which can hang.
const patience = 20 * time.Second

// A Look is the outcome of one poll: the source's state, and what has changed.
type Look struct {
	State  model.SourceState
	Detail string
	News   []model.Observation
}

// Poll calls look, and then wait, in turn until ctx ends. It reports the news, and the
// source's status when that changes. A look that hangs makes the source down until it returns.
func Poll(ctx context.Context, name model.SourceName, look func() Look, wait func(), report func(model.Observation)) {
	var last model.SourceStatus
	tell := func(state model.SourceState, detail string) {
		if status := (model.SourceStatus{Source: name, State: state, Detail: plain.Line(detail)}); status != last {
			last = status
			report(status)
		}
	}
	for ; ctx.Err() == nil; wait() {
		done := make(chan Look, 1)
		go func() { done <- look() }()
		for isWaiting := true; isWaiting; {
			select {
			case <-ctx.Done():
				return
			case <-time.After(patience):
				tell(model.SourceDown, "a device has stopped answering reads of its files in sysfs: look for its driver's errors in the kernel log")
			case seen := <-done:
				for _, observation := range seen.News {
					report(observation)
				}
				tell(seen.State, seen.Detail)
				isWaiting = false
			}
		}
	}
}

// Unreadable explains why a directory could not be listed. One that has never been
// there, as in a sandbox with no sysfs, is no breakdown.
func Unreadable(err error, wasReadable bool, unseen string) Look {
	state := model.SourceDown
	if errors.Is(err, fs.ErrNotExist) && !wasReadable {
		state = model.SourceOff
	}
	return Look{State: state, Detail: fmt.Sprintf("%s go unseen (%v): give the node's sysfs with --sys-root", unseen, err)}
}

// List returns the names in a directory, in order.
func List(elements ...string) (names []string, err error) {
	entries, err := os.ReadDir(filepath.Join(elements...))
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, err
}

// Read returns what a file says. sysfs gives all of it, at most a page, to one read. os.ReadFile
// would make twice the system calls, and wait for ever on a driver that answers EAGAIN.
func Read(path string) ([]byte, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var page [4096]byte
	n, err := unix.Read(fd, page[:])
	return bytes.Clone(page[:max(n, 0)]), err
}

// Text returns what a file says, or nothing if it cannot be read.
func Text(elements ...string) string {
	text, _ := Read(filepath.Join(elements...))
	return strings.TrimSpace(string(text))
}

// Number reads a count in decimal.
func Number(text string) model.Optional[uint64] {
	if n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 64); err == nil {
		return model.Some(n)
	}
	return model.Optional[uint64]{}
}

// Target returns the name of the directory that a link leads to, or nothing.
func Target(elements ...string) string {
	target, err := filepath.EvalSymlinks(filepath.Join(elements...))
	if err != nil {
		return ""
	}
	return filepath.Base(target)
}

// Exists reports whether there is a file, a directory or a link.
func Exists(elements ...string) bool {
	_, err := os.Lstat(filepath.Join(elements...))
	return err == nil
}

// Address returns the PCI address that a directory is named for, or nothing.
func Address(name string) model.PCIFunction {
	if address, ok := model.ParsePCIFunction(name); ok && strings.Contains(name, ".") {
		return address
	}
	return ""
}
