package fleet

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// This file has what a Status says of the controller's repairs.

// A Repair is one that is under way, or waits.
type Repair struct {
	Node string `json:"node"`
	// Object is the GPUIncident's name. If those cannot be read, only Node and Step are known.
	Object   string        `json:"object,omitempty"`
	GPU      string        `json:"gpu,omitempty"`
	Step     v1alpha1.Step `json:"step"`
	Since    time.Time     `json:"since,omitzero"`
	Deadline time.Time     `json:"deadline,omitzero"`
	Message  string        `json:"message,omitempty"`
	Next     string        `json:"next,omitempty"`
	IsStuck  bool          `json:"stuck"`
	IsPaused bool          `json:"paused"`
}

func (r Repair) waits() bool { return r.Step == v1alpha1.Waiting }

// incidentsOfNodes leaves out those of an earlier node of the same name.
func incidentsOfNodes(objects *cluster.Objects) map[string][]*v1alpha1.GPUIncident {
	nodes := map[string]*corev1.Node{}
	for i := range objects.Nodes {
		nodes[objects.Nodes[i].Name] = &objects.Nodes[i]
	}
	byNode := map[string][]*v1alpha1.GPUIncident{}
	for i := range objects.Kept.Incidents {
		incident := &objects.Kept.Incidents[i]
		if node := nodes[incident.Spec.Node]; node != nil && cmp.Or(incident.Spec.NodeUID, node.UID) == node.UID {
			byNode[node.Name] = append(byNode[node.Name], incident)
		}
	}
	return byNode
}

func (s *nodeStatus) repairs() (repairs []Repair) {
	if step := s.Labels[v1alpha1.KeyRepair]; step != "" && !s.knowsIncidents {
		return []Repair{{Node: s.Name, Step: v1alpha1.Step(step), IsPaused: step == string(v1alpha1.Paused)}}
	}
	for _, incident := range s.incidents {
		if r := incident.Status.Repair; r.Step.IsUnderWay() || r.Step == v1alpha1.Waiting {
			repairs = append(repairs, Repair{
				Node: s.Name, Object: incident.Name, GPU: incident.Spec.Device.Name, Step: r.Step, Since: r.Since.UTC(), Deadline: r.Deadline.UTC(),
				Message: r.Message, Next: r.Next, IsStuck: r.IsStuck, IsPaused: r.IsPaused,
			})
		}
	}
	return repairs
}

func (s *nodeStatus) repairWhere(holds func(Repair) bool) (Repair, bool) {
	for _, repair := range s.repairs() {
		if holds(repair) {
			return repair, true
		}
	}
	return Repair{}, false
}

func (s *nodeStatus) isUnderRepair() bool {
	_, isFound := s.repairWhere(func(r Repair) bool { return !r.waits() })
	return isFound
}

// sortRepairs puts first those that need a person, and the oldest of them.
func sortRepairs(repairs []Repair) {
	slices.SortStableFunc(repairs, func(a, b Repair) int {
		return cmp.Or(finding.FalseFirst(!a.IsStuck, !b.IsStuck), finding.FalseFirst(!a.IsPaused, !b.IsPaused),
			finding.FalseFirst(a.waits(), b.waits()), a.Since.Compare(b.Since))
	})
}

func repairStuck(s *nodeStatus) *Problem {
	r, isFound := s.repairWhere(func(r Repair) bool { return r.IsStuck })
	if !isFound {
		return nil
	}
	return &Problem{
		Since: r.Since, Summary: "The repair of " + r.GPU + " is stuck at " + string(r.Step) + ". " + r.Next,
		Fix: []string{show.Shell("kubectl", "describe", "gpuincident", r.Object)},
	}
}

func repairLeftBehind(s *nodeStatus) *Problem {
	step := s.Labels[v1alpha1.KeyRepair]
	if step == "" || s.isUnderRepair() {
		return nil
	}
	return &Problem{
		Summary: "It has the label " + v1alpha1.KeyRepair + "=" + step + ", but no GPUIncident has a repair under way. " +
			"The agent follows the label, and lifts no taint until it is gone.",
		Fix: []string{show.Shell("kubectl", "label", "node", s.Name, v1alpha1.KeyRepair+"-")},
	}
}

// budgetFull tells of a repair that waits, or else of the agent's own remedy.
func budgetFull(s *nodeStatus) *Problem {
	if r, isFound := s.repairWhere(func(r Repair) bool { return r.waits() && !r.IsPaused }); isFound && !s.isUnderRepair() {
		return &Problem{Since: r.Since, Summary: r.Message + " " + r.Next, Fix: budgetFix()}
	}
	return remedyWaits(api.ProblemBudgetFull)(s)
}

func remedyWaits(code string) func(*nodeStatus) *Problem {
	return func(s *nodeStatus) *Problem {
		for _, p := range s.details.Problems {
			if p.Code == code {
				return &Problem{Since: p.Since, Summary: p.Message, Fix: budgetFix()}
			}
		}
		return nil
	}
}

func budgetFix() []string {
	return []string{"# Return a tainted node to service, or raise the budget among the chart's remedy values."}
}
