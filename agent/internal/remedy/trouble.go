package remedy

import (
	"cmp"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/budget"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A trouble is a reason to keep new pods off a node. Each has its own taint and budget.
type trouble struct {
	name, absence string // "the node has …"
	pool          budget.Pool
	// explain is empty if the node does not have it, and isSure is false if it might.
	explain func(*model.Snapshot) (why string, isSure bool)
	// full is the problem of a node that gets no slot.
	full model.Check
}

var failedGPU = &trouble{
	name: "a failed GPU", absence: "no failed GPU", pool: budget.Failed,
	full: model.Check{Code: api.ProblemBudgetFull, Layer: model.LayerMonitoring},
	explain: func(snapshot *model.Snapshot) (string, bool) {
		if failed := snapshot.FailedGPUs(); len(failed) > 0 {
			return model.ExplainFailures(failed), true
		}
		return "", snapshot.RulesOutFailure()
	},
}

var degradedHardware = &trouble{
	name: "degraded hardware", absence: "no degraded GPU or network", pool: budget.Degraded,
	full: model.Check{Code: api.ProblemDegradedBudgetFull, Layer: model.LayerMonitoring},
	explain: func(snapshot *model.Snapshot) (string, bool) {
		gpus, network := snapshot.Condition(api.NodeGPUDegraded), snapshot.Condition(api.NodeNetworkProblem)
		return cmp.Or(gpus.Message, network.Message), gpus.IsSure && network.IsSure
	},
}
