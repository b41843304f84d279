package agent

import (
	"io/fs"
	"os"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
	"github.com/gpuwitness/gpuwitness/podresources"
)

// pidMemory is long enough to spare /proc a flood of lines that name one
// process, and far too short for its pid to be used again.
const pidMemory = 50 * time.Millisecond

// A pidCache looks up the pids in observations while their processes still exist.
type pidCache struct {
	procRoot string
	// foreignPIDs says that the log's pids are not those of procRoot.
	foreignPIDs bool

	mu      sync.Mutex
	expires time.Time
	found   map[int]*model.Process
}

func newPIDCache(procRoot, kernelLog string) *pidCache {
	info, err := os.Stat(kernelLog)
	isRealLog := err == nil && info.Mode()&fs.ModeDevice != 0
	return &pidCache{procRoot: procRoot, foreignPIDs: isRealLog && isNested(procRoot), found: map[int]*model.Process{}}
}

// isNested reports whether procRoot shows a nested pid namespace, as on a node that is
// itself a container. The driver logs pids of the first namespace, the only one in
// which pid 2 is the kernel's own kthreadd.
func isNested(procRoot string) bool {
	const kernelThread = 0x00200000 // PF_KTHREAD
	var mount unix.Statfs_t
	if unix.Statfs(procRoot, &mount) != nil || mount.Type != unix.PROC_SUPER_MAGIC {
		return false
	}
	proc, err := procfs.NewFS(procRoot)
	if err != nil {
		return true
	}
	second, err := proc.Proc(2)
	if err != nil {
		return true
	}
	stat, err := second.Stat()
	return err != nil || stat.Flags&kernelThread == 0
}

func isAlive(procRoot string, process model.Process) bool {
	now := podresources.LookUp(procRoot, process.PID)
	return now != nil && *now == process
}

// resolve fills in an observation's processes.
func (c *pidCache) resolve(observation model.Observation) {
	switch seen := observation.(type) {
	case model.Faults:
		for i, fault := range seen {
			switch {
			case c.foreignPIDs:
				seen[i].PID = 0
			case fault.PID != 0 && !fault.Historic && xid.NamesChannel(fault):
				seen[i].Process = c.lookUp(fault.PID)
			}
		}
	case model.Inventory:
		// Not through the cache: a long list must not hold up a fault.
		for _, device := range seen.Devices {
			for i, user := range device.Users {
				device.Users[i].Process = podresources.LookUp(c.procRoot, user.PID)
			}
		}
	}
}

func (c *pidCache) lookUp(pid int) *model.Process {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now := time.Now(); now.After(c.expires) {
		clear(c.found)
		c.expires = now.Add(pidMemory)
	}
	process, ok := c.found[pid]
	if !ok {
		process = podresources.LookUp(c.procRoot, pid)
		c.found[pid] = process
	}
	return process
}
