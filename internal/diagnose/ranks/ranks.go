// Package ranks finds the rank that the rest of a distributed job waits for. It does no I/O.
//
// When one rank stops, every other one reports an error, and the one at fault mostly says nothing.
// So most of the work is to tell silence from a log that is only incomplete. In doubt, it names nobody.
package ranks

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/ras"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// Unknown stands for a rank or an index that is not known.
const Unknown = -1

// A Job is one attempt of a distributed job.
type Job struct {
	Pods []Pod
	// Size is how many pods it should have, or 0.
	Size int
	// SpansPods says that its pods are known to form one world. An indexed Job may be many small jobs.
	SpansPods bool
	// IsElastic says that a rendezvous gives out the ranks, in any order.
	IsElastic bool
	// Now is when the logs of running pods were read, or zero.
	Now time.Time
	// Reports are RAS's answers, some seconds apart.
	Reports []ras.Report
}

// A Pod is one run of the container that holds some of the ranks.
type Pod struct {
	Name, Node string
	Addresses  []string
	// Index is its place among the pods, or Unknown.
	Index int
	// Processes is how many ranks its launcher is told to start, or 0.
	Processes int
	// GPUCount is how many GPUs it asks for. GPUs has them in the container's order, if they are known.
	GPUCount int
	GPUs     []GPU
	// IsStalled says that its GPUs have only waited for a long time.
	IsStalled bool

	// Log is the end of what it printed, if HasLog. IsTail says that earlier lines are known to be left out.
	Log            string
	HasLog, IsTail bool

	// Since is when the pod was created, or its container restarted. End is zero while it runs.
	Since, End time.Time
	State      State
}

// A State says whether a run goes on, or how it ended.
type State int

// The states.
const (
	Running State = iota
	// Stopped is an end with no error of its own: by SIGTERM or SIGKILL, or with exit code 0.
	Stopped
	// Crashed is an end that no peer can cause, such as an OOM kill or a segmentation fault.
	Crashed
	// Failed is any other end. The log should say why.
	Failed
)

// A GPU is one of a pod's GPUs.
type GPU struct {
	UUID     string
	Activity model.Activity
}

// A Kind is a way for a job to come to a stop.
type Kind int

// The kinds.
const (
	// NoTrouble says that nothing shows a rank waiting for another.
	NoTrouble Kind = iota
	// Undecided says that ranks wait, and that the evidence does not say for whom.
	Undecided
	// AllJoined says that every rank entered the same collective, which leaves a link, a GPU or NCCL.
	AllJoined
	NeverJoined
	Died
	Mismatched
	Unreachable
)

// An Outcome is what the evidence shows.
type Outcome struct {
	Kind     Kind
	Suspects []finding.Suspect
	Evidence []string
}

// Find weighs the evidence, the most direct first.
func Find(job Job) Outcome {
	w := newWorld(job)
	var best Outcome
	for _, rule := range []func() Outcome{w.byDeath, w.byMismatch, w.byPeerAddress, w.byRAS, w.bySilence, w.byReadings} {
		found := rule()
		if len(found.Suspects) > 0 || found.Kind == Mismatched {
			best = found
			break
		}
		best = Outcome{Kind: max(best.Kind, found.Kind), Evidence: append(best.Evidence, found.Evidence...)}
	}
	if best.Kind != NoTrouble {
		best.Evidence = append(w.describeWaits(), best.Evidence...)
	}
	return best
}

// Locate returns the rank that has a GPU of a pod, as far as that is known. The UUID may be empty.
func Locate(job Job, pod, uuid string) (suspect finding.Suspect, ok bool) {
	for _, m := range newWorld(job).members {
		if m.Name != pod {
			continue
		}
		suspect = m.suspect(Unknown)
		for local := range m.ranks {
			if candidate := m.suspect(local); uuid != "" && candidate.GPU == uuid {
				suspect = candidate
			}
		}
		if uuid != "" {
			suspect.GPU = uuid
		}
		return suspect, true
	}
	return suspect, false
}
