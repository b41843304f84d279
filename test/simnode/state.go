package simnode

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The files in the node's sim directory. The library reads the first three, and
// one file for each GPU.
const (
	driverState = "driver"
	eventQueue  = "events"
	bellFile    = "bell"
	kernelState = "kernel" // the log's sequence number, the last pid, and who was announced
)

func gpuState(index int) string { return "gpu" + strconv.Itoa(index) }

// A state is the content of a file of key=value lines, which C reads with ease.
type state map[string]string

func readState(path string) (state, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	s := state{}
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "=")
		s[key] = value
	}
	return s, nil
}

func (s state) write(path string) error {
	var text []byte
	for _, key := range slices.Sorted(maps.Keys(s)) {
		text = fmt.Appendf(text, "%s=%s\n", key, s[key])
	}
	return replaceFile(path, text)
}

// partKey spells a key of one of a GPU's many links, MIG devices or users.
func partKey(part string, index int, key string) string {
	return fmt.Sprintf("%s.%d.%s", part, index, key)
}

// next advances the counter under key, and returns it.
func (s state) next(key string) int {
	last, _ := strconv.Atoi(s[key]) // a missing counter is at zero
	s[key] = strconv.Itoa(last + 1)
	return last + 1
}

// update changes one state file, under a lock that other processes respect.
func (n *Node) update(name string, change func(state) error) error {
	lock, err := os.Open(n.path("sim"))
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return fmt.Errorf("lock %s: %w", lock.Name(), err)
	}
	// Closing is not enough: a child that is between fork and exec shares the lock.
	defer func() { _ = unix.Flock(int(lock.Fd()), unix.LOCK_UN) }()

	path := n.path("sim", name)
	s, err := readState(path)
	if err != nil {
		return err
	}
	if err := change(s); err != nil {
		return err
	}
	if err := s.write(path); err != nil || name == kernelState {
		return err
	}
	return n.ringBell()
}

// ringBell has the library read its files again, and wakes its waiting calls, in every process.
// A futex in a shared file works across containers, and is not rationed as inotify is.
func (n *Node) ringBell() error {
	file, err := os.OpenFile(n.path("sim", bellFile), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	memory, err := unix.Mmap(int(file.Fd()), 0, 4, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map %s: %w", file.Name(), err)
	}
	const futexWake = 1
	bell := (*uint32)(unsafe.Pointer(&memory[0]))
	atomic.AddUint32(bell, 1)
	if _, _, errno := unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(bell)), futexWake, math.MaxInt32); errno != 0 {
		err = fmt.Errorf("wake the library: %w", errno)
	}
	return errors.Join(err, unix.Munmap(memory))
}

// replaceFile writes a file so that a reader sees the old content or the new.
func replaceFile(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), ".draft")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.Write(content)
	if err := errors.Join(err, draft.Chmod(0o644), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}

func appendFile(path, text string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	return errors.Join(err, file.Close())
}
