package podresources

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	tick    = 10 * time.Millisecond // the unit of times in /proc
	exiting = 0x4                   // the kernel's PF_EXITING
)

// podCgroup finds a pod's UID and a container's ID in a cgroup's path, whichever
// of the two cgroup versions, the two drivers and the runtimes spelled it.
var podCgroup = regexp.MustCompile(
	`[/-]pod([[:xdigit:]]{8}[-_][[:xdigit:]_-]{27}|[[:xdigit:]]{32})(?:\.slice)?(?:[/:](?:[a-z-]+[-:])?([[:xdigit:]]{64}))?`)

// LookUp returns the process with a pid of the host, or nil if it is gone.
//
// This program and its children count as gone. They are often the ones calling
// the driver when it logs a fault, and never the cause.
func LookUp(procRoot string, pid int) *model.Process {
	dir := filepath.Join(procRoot, strconv.Itoa(pid))
	// The start time is read last: if the pid changes hands in between, the
	// result is a process too young to be blamed.
	cgroups, cgroupErr := os.ReadFile(filepath.Join(dir, "cgroup"))
	stat, statErr := readStat(procRoot, pid)
	if self := os.Getpid(); cgroupErr != nil || statErr != nil || pid == self || stat.PPID == self {
		return nil
	}

	process := &model.Process{PID: pid, Started: time.Duration(stat.Starttime) * tick}
	// The first match is the outermost: a pod may make cgroups inside its own.
	if match := podCgroup.FindSubmatch(cgroups); match != nil {
		process.PodUID = strings.ReplaceAll(string(match[1]), "_", "-")
		if id := string(match[2]); id != "" && !isSandbox(dir, stat.Comm, id) {
			process.ContainerID = id
		}
	} else if stat.Flags&exiting != 0 {
		return nil // under cgroup v1, a process that is exiting shows the root cgroup
	}
	return process
}

func readStat(procRoot string, pid int) (procfs.ProcStat, error) {
	fs, err := procfs.NewFS(procRoot)
	if err != nil {
		return procfs.ProcStat{}, err
	}
	proc, err := fs.Proc(pid)
	if err != nil {
		return procfs.ProcStat{}, err
	}
	return proc.Stat()
}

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
