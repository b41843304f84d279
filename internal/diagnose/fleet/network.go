package fleet

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// networkProblem tells of the worst that the agent knows, or else of the node's condition.
func networkProblem(s *nodeStatus) *Problem {
	problem := &Problem{Fix: []string{show.Shell("kubectl", "gpuwitness", "history", "node/"+s.Name)}}
	if condition := s.Condition(api.NodeNetworkProblem); condition.Status == corev1.ConditionTrue {
		problem.Since, problem.Summary = condition.LastTransitionTime.Time, cmp.Or(condition.Message, "A NIC has a problem.")
	}
	lasting := slices.DeleteFunc(slices.Clone(s.details.Problems), func(p api.Problem) bool { return p.Layer != string(model.LayerNetwork) })
	if len(lasting) == 0 {
		if problem.Summary == "" {
			return nil
		}
		return problem
	}
	slices.SortStableFunc(lasting, func(a, b api.Problem) int { return cmp.Compare(model.ParseState(b.State), model.ParseState(a.State)) })
	problem.Since, problem.Summary = lasting[0].Since, lasting[0].Message
	if others := show.Each(lasting[1:], func(p api.Problem) string { return p.Code + " on " + p.Subject.ID }); len(others) > 0 {
		problem.Summary += " Also " + show.Some(others, mostNames) + "."
	}
	var users []api.Container
	for _, nic := range s.details.NICs {
		if slices.ContainsFunc(lasting, func(p api.Problem) bool { return p.Subject.ID == nic.Name }) {
			users = append(users, nic.Holders...)
		}
	}
	if problem.Pods = podsAmong(users); len(problem.Pods) > 0 {
		problem.Summary += " Used by " + show.Some(problem.Pods, mostNames) + "."
	}
	return problem
}
