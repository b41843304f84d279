// Package fleet sums up many nodes: their state now, and their incidents. Its
// JSON is promised: fields and causes may be added, and never changed.
package fleet

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/protection"
)

// Status is what `status` says.
type Status struct {
	// Problems are worst first.
	Problems []Problem `json:"problems"`
	// Repairs are those that are under way or wait, stuck ones first.
	Repairs []Repair `json:"repairs"`
	// ControllerDown is left out while it works, or nothing needs it.
	ControllerDown *Stall `json:"controllerDown,omitempty"`
	// GPUs adds up those of Nodes.
	GPUs  Counts `json:"gpus"`
	Nodes []Node `json:"nodes"`
	// Pods counts the GPU pods on Nodes. It is null for a user who may not list every pod and namespace.
	Pods *protection.Counts `json:"pods"`
	// Waiting are oldest first.
	Waiting []WaitingPod `json:"waiting"`
	Gaps

	nodesUnread bool
	// isPartial says that an agent which may know of a problem was not asked, or named no pods.
	isPartial bool
}

// Gaps says what an answer lacks, and why.
type Gaps struct {
	Unreachable []Unreachable `json:"unreachable"`
	Unread      []string      `json:"unread"`
	Notes       []string      `json:"notes"`
}

// Unreachable is an agent that was asked, and did not answer.
type Unreachable struct {
	Node  string `json:"node"`
	Error string `json:"error"`
}

// A Problem is one thing that is wrong with one node.
type Problem struct {
	Node    string    `json:"node"`
	Cause   string    `json:"cause"`
	Since   time.Time `json:"since,omitzero"`
	Summary string    `json:"summary"`
	// Pods names those that it is about, as NAMESPACE/NAME.
	Pods []string `json:"pods,omitempty"`
	// Fix holds commands, and comments that start with "# ".
	Fix []string `json:"fix"`
}

// Counts count devices as the kubelet does, so a shared or partitioned GPU is
// several. Only Failed counts whole GPUs.
type Counts struct {
	Present int64 `json:"present"`
	Offered int64 `json:"offered"`
	// InUse and Free are null for a user who may not list every pod.
	InUse  *int64 `json:"inUse"`
	Free   *int64 `json:"free"`
	Failed int64  `json:"failed"`
}

// A Node is one GPU node.
type Node struct {
	Name     string `json:"name"`
	Model    string `json:"model,omitempty"`
	Ready    bool   `json:"ready"`
	Cordoned bool   `json:"cordoned"`
	GPUs     Counts `json:"gpus"`
	// DevicePlugin is "registered", "down" or "unknown".
	DevicePlugin string `json:"devicePlugin"`
	// Agent is "ready", "starting", "blind", "down", "missing" or "unknown".
	Agent string `json:"agent"`
	// Problems are the causes of those in Status.
	Problems []string `json:"problems"`
	// Details is the agent's /gpus, if it was asked.
	Details *api.GPUs `json:"details,omitempty"`
}

// A WaitingPod asks for a GPU, and has no node.
type WaitingPod struct {
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	GPUs      int64     `json:"gpus"`
	Since     time.Time `json:"since"`
}

func newGaps(unread []string) Gaps {
	return Gaps{Unreachable: []Unreachable{}, Unread: append([]string{}, unread...), Notes: []string{}}
}

func (s *Status) addNode(node Node, problems []Problem) {
	for _, problem := range problems {
		node.Problems = append(node.Problems, problem.Cause)
	}
	s.Nodes, s.Problems = append(s.Nodes, node), append(s.Problems, problems...)
	s.GPUs.Present += node.GPUs.Present
	s.GPUs.Offered += node.GPUs.Offered
	s.GPUs.Failed += node.GPUs.Failed
	if s.GPUs.InUse != nil {
		*s.GPUs.InUse += *node.GPUs.InUse
		*s.GPUs.Free += *node.GPUs.Free
	}
}

// sortWorstFirst puts the newest of a cause first: the old ones are known.
func sortWorstFirst(problems []Problem) {
	slices.SortStableFunc(problems, func(a, b Problem) int {
		return cmp.Or(cmp.Compare(rankOf(a.Cause), rankOf(b.Cause)), cmp.Compare(a.Cause, b.Cause), b.Since.Compare(a.Since))
	})
}
