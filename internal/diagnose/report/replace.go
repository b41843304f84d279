package report

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Replacement is a GPU that is due for one.
type Replacement struct {
	Board
	Cause string    `json:"cause"`
	Since time.Time `json:"since"`
	// IsEscalated says that a repair failed or did not last. Otherwise the fault itself asks for a new GPU.
	IsEscalated bool `json:"escalated"`
	IsNodeGone  bool `json:"nodeGone"`
	// Object is the GPUIncident's name.
	Object string `json:"object"`
	// Evidence is what a vendor asks for, in Markdown. It is empty if the agent kept none.
	Evidence string `json:"evidence"`
}

// replacementOf takes the incidents of one GPU, oldest first.
func replacementOf(incidents []*incident) (Replacement, bool) {
	at := slices.IndexFunc(incidents, func(i *incident) bool {
		settlesIt := func(other *incident) bool { return other.Spec.Progress.ReplacedBy != "" && other.reaches(i.start) }
		return i.asksForReplacement() && !slices.ContainsFunc(incidents, settlesIt)
	})
	if at < 0 {
		return Replacement{}, false
	}
	due := incidents[at]
	r := Replacement{
		Board: boardOf(incidents), Cause: due.Spec.Cause, Since: due.start, Object: due.Name, Evidence: due.Spec.Evidence,
		IsEscalated: due.Status.Repair.IsEscalated, IsNodeGone: due.isNodeGone && incidents[len(incidents)-1].slot().isInNodeOf(due),
	}
	for _, i := range slices.Backward(incidents) {
		r.Evidence = cmp.Or(r.Evidence, i.Spec.Evidence)
	}
	return r, true
}

func (s slot) isInNodeOf(i *incident) bool {
	return s.node == i.Spec.Node && s.nodeUID == i.Spec.NodeUID
}

// asksForReplacement holds until the GPU is back in service. A board is no better for its node's going.
func (i *incident) asksForReplacement() bool {
	if i.Status.Repair.IsEscalated { // it may call itself well, as it has before
		return i.lasts() || i.isNodeGone
	}
	return i.Spec.Action == model.ReplaceGPU.String() && i.Spec.Until == nil
}
