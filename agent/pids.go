package agent

import (
	"sync"
	"time"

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
	policy   xid.Policy

	mu      sync.Mutex
	expires time.Time
	found   map[int]*model.Process
}

func newPIDCache(procRoot string, policy xid.Policy) *pidCache {
	return &pidCache{procRoot: procRoot, policy: policy, found: map[int]*model.Process{}}
}

// resolve fills in an observation's processes.
func (c *pidCache) resolve(observation model.Observation) {
	switch seen := observation.(type) {
	case model.Faults:
		for i, fault := range seen {
			if fault.PID != 0 && !fault.Historic && !c.policy.IgnoresPID(fault) {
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
