package rdma

import (
	"errors"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/source/sysfs"
)

// retryAfter is how long a counter that could not be read is left alone.
const retryAfter = 10 * time.Minute

// A counterReader stops reading what a device refuses. A restricted function of a
// ConnectX-7 answers with EINVAL, and its driver logs an error for each try.
type counterReader struct {
	refusedUntil map[string]model.Uptime // by path
	readFile     func(path string) ([]byte, error)
}

func (r *counterReader) read(port string, now model.Uptime) map[string]uint64 {
	if r.refusedUntil == nil {
		r.refusedUntil = map[string]model.Uptime{}
	}
	if r.readFile == nil {
		r.readFile = sysfs.Read
	}
	counts := map[string]uint64{}
	for _, group := range [...]string{"counters", "hw_counters"} {
		files, _ := sysfs.List(port, group) // soft-RoCE and EFA have only the second
		for _, counter := range model.PortCounters {
			if _, isRead := counts[counter.Name]; isRead || !slices.Contains(files, counter.Name) {
				continue
			}
			if count := r.readOne(filepath.Join(port, group, counter.Name), now); count.Known {
				counts[counter.Name] = count.Value
			}
		}
	}
	return counts
}

func (r *counterReader) readOne(path string, now model.Uptime) model.Optional[uint64] {
	if now < r.refusedUntil[path] {
		return model.Optional[uint64]{}
	}
	text, err := r.readFile(path)
	switch {
	case errors.Is(err, syscall.EINVAL):
		r.refusedUntil[path] = math.MaxInt64
	case err != nil:
		r.refusedUntil[path] = now + retryAfter
	default:
		delete(r.refusedUntil, path)
	}
	return sysfs.Number(string(text)) // it may say "N/A (no PMA)"
}

func (r *counterReader) isRefusedBy(device string) bool {
	for path := range r.refusedUntil {
		if strings.HasPrefix(path, device+"/") {
			return true
		}
	}
	return false
}

func hasStuckCounter(nic model.NICDevice) bool {
	return slices.ContainsFunc(nic.Ports, func(port model.Port) bool {
		return slices.ContainsFunc(model.PortCounters, func(counter model.PortCounter) bool {
			return counter.Highest > 0 && port.Counters[counter.Name] == counter.Highest
		})
	})
}
