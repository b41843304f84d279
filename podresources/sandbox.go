package podresources

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// sentryNames are what the kernel calls gVisor's sentry, the one process that calls
// the driver for all of a pod. It runs /proc/self/exe, or a program of its own.
var sentryNames = []string{"exe", "gvisor_sentry", "gvisor_sentry_p"}

// isSandbox reports whether the process in dir is the gVisor sandbox with this ID.
//
// Under cgroupfs, runsc puts it in the pod's cgroup, which names no container. Under
// systemd it stays in the pause container's, and only its arguments tell it apart. A
// sandbox that a container starts for itself has another ID than its cgroup.
func isSandbox(dir, name, containerID string) bool {
	if !slices.Contains(sentryNames, name) {
		return false
	}
	args := commandLine(dir)
	return len(args) > 1 && args[0] == "runsc-sandbox" && args[len(args)-1] == containerID
}

// commandLineTimeout is long enough for a busy node, and short beside a probe's period.
const commandLineTimeout = 250 * time.Millisecond

// commandLineReads bounds the reads that never return.
var commandLineReads = make(chan struct{}, 4)

// commandLine returns a process's arguments, or none if they are slow to come. The read
// waits for the process's memory, which one that hangs in the driver may keep locked.
func commandLine(dir string) []string {
	select {
	case commandLineReads <- struct{}{}:
	default:
		return nil
	}
	read := make(chan []byte, 1)
	go func() {
		text, _ := os.ReadFile(filepath.Join(dir, "cmdline")) // empty if the process has gone
		<-commandLineReads
		read <- text
	}()
	select {
	case text := <-read:
		return strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00")
	case <-time.After(commandLineTimeout):
		return nil
	}
}
