package podresources

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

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
	stat, statErr := os.ReadFile(filepath.Join(dir, "stat"))
	if cgroupErr != nil || statErr != nil {
		return nil
	}
	// The fields follow the process's name, which may hold anything.
	const parentField, flagsField, startField = 1, 6, 19
	nameStart, nameEnd := bytes.IndexByte(stat, '(')+1, bytes.LastIndexByte(stat, ')')
	fields := strings.Fields(string(stat[nameEnd+1:]))
	if nameEnd < nameStart || len(fields) <= startField {
		return nil
	}
	started, err := strconv.ParseInt(fields[startField], 10, 64)
	if self := os.Getpid(); err != nil || pid == self || fields[parentField] == strconv.Itoa(self) {
		return nil
	}

	process := &model.Process{PID: pid, Started: time.Duration(started) * tick}
	// The first match is the outermost: a pod may make cgroups inside its own.
	if match := podCgroup.FindSubmatch(cgroups); match != nil {
		process.PodUID = strings.ReplaceAll(string(match[1]), "_", "-")
		if id := string(match[2]); id != "" && !isSandbox(dir, string(stat[nameStart:nameEnd]), id) {
			process.ContainerID = id
		}
	} else if flags, _ := strconv.ParseUint(fields[flagsField], 10, 64); flags&exiting != 0 {
		return nil // under cgroup v1, a process that is exiting shows the root cgroup
	}
	return process
}
