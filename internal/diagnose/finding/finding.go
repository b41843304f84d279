// Package finding holds what `why` says. Its JSON is promised: fields and causes
// may be added, and never changed.
package finding

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Finding is one explanation of a pod's trouble.
type Finding struct {
	Layer model.Layer `json:"layer"`
	// Cause is a stable name in lower case, such as "gpus-in-use".
	Cause string `json:"cause"`
	// Summary is the answer, in a sentence.
	Summary  string     `json:"summary"`
	Evidence []Evidence `json:"evidence"`
	// Fix holds what to do, in order: commands, and comments that start with "# ".
	Fix []string `json:"fix"`
	// Pods names the pods that it is about, as NAMESPACE/NAME.
	Pods []string `json:"pods,omitempty"`
	// Suspects is there if the finding is about a job's ranks, and empty if none can be named.
	Suspects []Suspect `json:"suspects,omitzero"`
}

// A Suspect is the rank that a job's other ranks waited for.
type Suspect struct {
	Pod string `json:"pod"`
	// Rank is left out if the evidence goes no further than the pod.
	Rank *int   `json:"rank,omitempty"`
	Node string `json:"node"`
	// GPU is a UUID, if it is known.
	GPU string `json:"gpu,omitempty"`
}

// Evidence is one fact, and when it happened if that is known.
type Evidence struct {
	Time time.Time `json:"time,omitzero"`
	Text string    `json:"text"`
}

// FalseFirst compares two answers to a question, for the sorts that rank findings.
func FalseFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}
