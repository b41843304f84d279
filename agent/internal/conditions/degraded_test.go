package conditions

import (
	"maps"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestSlowHardwareSetsItsConditionsUntilItIsSeenToBeWell(t *testing.T) {
	portDown := func(s *model.Snapshot) {
		s.Problems = []model.Problem{{Check: model.Check{Condition: api.NodeNetworkProblem}, Message: "A port is down."}}
	}
	w := NewNodeWriter(nil, RepairCondition{}, nil)
	good := w.changes(sighted(model.Healthy), nil, time.Now())
	bad := w.changes(sighted(model.Degraded, portDown), nil, time.Now())
	type statuses = map[corev1.NodeConditionType]corev1.ConditionStatus
	bothGood := statuses{api.NodeGPUDegraded: "False", api.NodeNetworkProblem: "False"}

	for name, test := range map[string]struct {
		shown    []corev1.NodeCondition
		snapshot *model.Snapshot
		want     statuses
	}{
		"good from the start":      {nil, &model.Snapshot{}, bothGood},
		"degraded":                 {good, sighted(model.Degraded), statuses{api.NodeGPUDegraded: "True"}},
		"draining":                 {good, sighted(model.Draining), statuses{api.NodeGPUDegraded: "True"}},
		"failed is another matter": {good, sighted(model.Failed), nil},
		"a port is down":           {good, sighted(model.Healthy, portDown), statuses{api.NodeNetworkProblem: "True"}},
		"blind stays bad":          {bad, sighted(model.Unseen, withDown(model.RDMA)), nil},
		"recovered":                {bad, sighted(model.Healthy), bothGood},
	} {
		got := statuses{}
		for _, change := range w.changes(test.snapshot, test.shown, time.Now()) {
			if _, isWanted := bothGood[change.Type]; isWanted {
				got[change.Type] = change.Status
			}
		}
		if !maps.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}
