package health

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A GPU on which this many workloads fault, within this time, is suspect.
const (
	workloadsToSuspect = 3
	workloadMemory     = 24 * time.Hour
	mostWorkloads      = 64
)

// noteCulprit suspects a GPU that application faults follow, whatever runs on
// it. A workload that faults on other GPUs too has a bug of its own.
func (t *Tracker) noteCulprit(s impact) {
	if len(t.gpus) < 2 {
		return // there is nothing to compare it with
	}
	g := s.gpu
	maps.DeleteFunc(g.faulted, func(_ string, at time.Time) bool { return t.now.Wall.Sub(at) > workloadMemory })
	if len(g.faulted) < mostWorkloads {
		g.faulted[t.workloadOf(s.target)] = t.now.Wall
	}
	onlyHere, elsewhere := maps.Clone(g.faulted), 0
	for _, other := range t.gpus {
		for workload, at := range other.faulted {
			if other != g && t.now.Wall.Sub(at) <= workloadMemory {
				delete(onlyHere, workload)
				elsewhere++
			}
		}
	}
	if len(onlyHere) >= workloadsToSuspect && len(onlyHere) > elsewhere {
		const message = "The GPU is suspect: %d different workloads had application faults on it within a day, and on no other GPU here."
		t.report(g.problems, resultOf(gpuSuspect, true, fmt.Sprintf(message, len(onlyHere))), t.now.Boot)
	}
}

// workloadOf counts a CronJob's Jobs, which differ by a number, as one.
func (t *Tracker) workloadOf(ref model.ContainerRef) string {
	owner := t.ownerOf(ref)
	if owner.Kind == "Job" {
		owner.Name = numbered.ReplaceAllString(owner.Name, "")
	}
	return ref.Namespace + "/" + cmp.Or(owner.String(), ref.Pod, ref.UID)
}

var numbered = regexp.MustCompile(`-\d{8,}$`)
