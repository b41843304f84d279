package probe

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// tick is USER_HZ, which is 100 on every architecture that Go supports.
	tick = 10 * time.Millisecond

	// hostCgroupNamespace is fixed in the kernel, as PROC_CGROUP_INIT_INO.
	hostCgroupNamespace = "cgroup:[4026531835]"
)

// A procFS is the path of a mounted /proc.
type procFS string

// containerAge returns how long the oldest process in the caller's cgroup has
// run. An age that is too large would charge this run with an earlier run's
// fault, so every rounding is down and anything uncertain is an error.
func (fs procFS) containerAge() (time.Duration, error) {
	self, err := fs.process("self")
	if err != nil {
		return 0, err
	}
	own, err := fs.cgroup("self")
	if err != nil {
		return 0, err
	}
	if own == "/" {
		if namespace, _ := os.Readlink(fs.path("self", "ns/cgroup")); namespace == hostCgroupNamespace {
			return 0, errors.New("this process is in the node's root cgroup, not a container's")
		}
	}
	// With exec CPU affinity, CRI-O starts probes in a child cgroup. None of the
	// container's own processes is there, only whatever else was run in it.
	if filepath.Base(own) == "exec" {
		return 0, errors.New("this process is in the runtime's cgroup for exec, not the container's own")
	}
	oldest, err := fs.oldestIn(own, self)
	if err != nil {
		return 0, err
	}
	if oldest.comm == "pause" {
		return 0, errors.New("this container shares its cgroup with the pod's sandbox")
	}
	// The probe's own start stands for now. Both starts are on the boot clock and
	// come from the same file, so a time namespace cannot shift only one of them.
	return max(self.started-oldest.started-tick, 0).Truncate(time.Second), nil
}

// oldestIn finds the oldest process in a cgroup, other than the probes.
func (fs procFS) oldestIn(cgroup string, self process) (process, error) {
	// PID 1 is the container's unless the pod or the host shares its PIDs.
	if first, ok := fs.member(cgroup, "1"); ok {
		return first, nil
	}
	entries, err := os.ReadDir(string(fs))
	if err != nil {
		return process{}, err
	}
	var oldest process
	for _, entry := range entries {
		pid := entry.Name()
		if pid[0] < '0' || pid[0] > '9' || pid == self.pid {
			continue
		}
		// The readiness probe often runs at the same moment, and is no sign of a new run.
		if p, ok := fs.member(cgroup, pid); ok && p.comm != self.comm && (oldest.pid == "" || p.started < oldest.started) {
			oldest = p
		}
	}
	if oldest.pid == "" {
		return process{}, errors.New("no other process of this container is visible in /proc")
	}
	return oldest, nil
}

// member returns the process pid if it is alive in cgroup or below it.
func (fs procFS) member(cgroup, pid string) (process, bool) {
	its, err := fs.cgroup(pid)
	if err != nil || !isWithin(its, cgroup) {
		return process{}, false
	}
	// Under cgroup v1 a dying process reads as being in "/", which inside a cgroup
	// namespace is also this container's path. It may be the previous run's.
	p, err := fs.process(pid)
	return p, err == nil && !p.exiting
}

func isWithin(cgroup, ancestor string) bool {
	below, ok := strings.CutPrefix(cgroup+"/", strings.TrimSuffix(ancestor, "/")+"/")
	// Inside a cgroup namespace, other containers appear as "/../name".
	return ok && !strings.HasPrefix(below, "../")
}

// cgroup returns a process's path in a hierarchy where the runtime gives each
// container a cgroup. On a hybrid node the v2 hierarchy is not reliably one.
func (fs procFS) cgroup(pid string) (string, error) {
	text, err := os.ReadFile(fs.path(pid, "cgroup"))
	if err != nil {
		return "", err
	}
	const unified = ""
	for _, controller := range []string{"memory", "pids", unified} {
		for line := range strings.Lines(string(text)) {
			fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
			if len(fields) == 3 && slices.Contains(strings.Split(fields[1], ","), controller) {
				return fields[2], nil
			}
		}
	}
	return "", fmt.Errorf("%s names no cgroup", fs.path(pid, "cgroup"))
}

// A process is what /proc/PID/stat says.
type process struct {
	pid, comm string
	exiting   bool
	started   time.Duration // on the boot clock, rounded down to a tick
}

func (fs procFS) process(pid string) (process, error) {
	text, err := os.ReadFile(fs.path(pid, "stat"))
	if err != nil {
		return process{}, err
	}
	// Fields are counted from the one after comm; see proc_pid_stat(5).
	const flagsField, startField = 6, 19
	const exitingFlag = 0x4 // PF_EXITING
	errFormat := fmt.Errorf("%s is not in the kernel's format", fs.path(pid, "stat"))

	// comm may hold anything, so it ends at the last parenthesis.
	pid, rest, _ := strings.Cut(string(text), " (")
	end := strings.LastIndexByte(rest, ')')
	fields := strings.Fields(rest[end+1:])
	if end < 0 || len(fields) <= startField {
		return process{}, errFormat
	}
	flags, flagsErr := strconv.ParseUint(fields[flagsField], 10, 64)
	ticks, ticksErr := strconv.ParseInt(fields[startField], 10, 64)
	if flagsErr != nil || ticksErr != nil {
		return process{}, errFormat
	}
	return process{pid: pid, comm: rest[:end], exiting: flags&exitingFlag != 0, started: time.Duration(ticks) * tick}, nil
}

func (fs procFS) path(pid, name string) string { return filepath.Join(string(fs), pid, name) }
