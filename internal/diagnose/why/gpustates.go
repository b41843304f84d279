package why

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// seesAll reports whether an agent has a view of each of its GPUs.
func seesAll(gpus []api.GPU) bool {
	return len(gpus) > 0 && !slices.ContainsFunc(gpus, func(gpu api.GPU) bool { return gpu.State == model.Unseen.String() })
}

// A nodeGPU is a GPU that is not healthy.
type nodeGPU struct {
	api.GPUChange
	evidence finding.Evidence
	holders  []api.Container
}

func (g nodeGPU) name() model.GPUName { return cluster.NameOfGPU(g.GPU, g.GPUIndex) }

// gpuStatesOn returns a node's GPUs that are not healthy, by its agent, or else by its Events and conditions.
func (az *analyzer) gpuStatesOn(name string) (gpus []nodeGPU) {
	told := az.Reports[name].GPUs
	for _, gpu := range told {
		if gpu.State != model.Healthy.String() && gpu.State != model.Unseen.String() {
			state, said := stateOf(gpu)
			found := nodeGPU{GPUChange: state, evidence: said}
			for _, holder := range gpu.Holders {
				found.holders = append(found.holders, holder.Container)
			}
			gpus = append(gpus, found)
		}
	}
	if seesAll(told) || len(gpus) > 0 {
		return gpus
	}
	node := az.nodes[name]
	for _, state := range unhealthyStates(latestStates(az.events[Target{Kind: kindNode, Name: name}]), node) {
		gpus = append(gpus, nodeGPU{GPUChange: state.GPUChange, evidence: state.evidence(node)})
	}
	return gpus
}

// stateOf returns what an agent says of a GPU.
func stateOf(gpu api.GPU) (api.GPUChange, finding.Evidence) {
	state := api.GPUChange{GPU: cmp.Or(gpu.UUID, gpu.PCI), GPUIndex: gpu.Index, State: gpu.State, Action: gpu.Action, Reasons: gpu.Reasons}
	return state, evidencef(time.Time{}, "The agent says that the state of %s is %s. %s", state.GPU, gpu.State, quote(strings.Join(gpu.Reasons, " ")))
}

// A gpuState is what an Event or a condition says of one GPU.
type gpuState struct {
	api.GPUChange
	event *corev1.Event // nil for the node's condition
}

// condition is the one of the node's that is True while a GPU is in this state.
func (s gpuState) condition() corev1.NodeConditionType {
	if s.State == model.Failed.String() {
		return api.NodeGPUProblem
	}
	return api.NodeGPUDegraded
}

func (s gpuState) evidence(node *corev1.Node) finding.Evidence {
	if s.event != nil {
		return eventEvidence(s.event)
	}
	return conditionsOf(node, s.condition())[0]
}

// latestStates returns the last state that some Events give each GPU.
func latestStates(events []*corev1.Event) map[string]gpuState {
	states := map[string]gpuState{}
	for _, event := range events {
		change, ok := cluster.GPUChangeOf(event)
		if known := states[change.GPU].event; ok && (known == nil || !cluster.LastSeen(event).Before(cluster.LastSeen(known))) {
			states[change.GPU] = gpuState{change, event}
		}
	}
	return states
}

// unhealthyStates brings the states in Events up to date with the node's conditions, which outlast them.
func unhealthyStates(states map[string]gpuState, node *corev1.Node) (unhealthy []gpuState) {
	for _, usual := range []api.GPUChange{
		{State: model.Failed.String(), Action: model.RebootNode.String()},
		{State: model.Degraded.String(), Action: model.Inspect.String()},
	} {
		condition := capacity.NodeCondition(node, gpuState{GPUChange: usual}.condition())
		if condition.Status != corev1.ConditionTrue {
			continue
		}
		told := slices.DeleteFunc(slices.Collect(maps.Values(states)), func(s gpuState) bool { return s.State == model.Healthy.String() })
		named := cluster.GPUsNamedIn(condition.Message)
		if isTold := slices.ContainsFunc(told, func(s gpuState) bool { return s.condition() == condition.Type }); len(named) == 0 && !isTold {
			named = []model.GPUName{{}}
		}
		named = slices.DeleteFunc(named, func(gpu model.GPUName) bool { // a condition may give only the index
			return slices.ContainsFunc(told, func(s gpuState) bool { return gpu.Index.Known && s.GPUIndex != nil && *s.GPUIndex == gpu.Index.Value })
		})
		for _, gpu := range named {
			id := cmp.Or(gpu.ID(), usual.State+gpu.String())
			if _, isKnown := states[id]; !isKnown {
				usual.GPU, usual.GPUIndex = gpu.ID(), gpu.Index.Pointer()
				states[id] = gpuState{GPUChange: usual}
			}
		}
	}
	for _, id := range slices.Sorted(maps.Keys(states)) {
		state := states[id]
		condition := capacity.NodeCondition(node, state.condition())
		isClearedSince := state.event != nil && condition.Status == corev1.ConditionFalse && condition.LastTransitionTime.After(cluster.LastSeen(state.event))
		if state.State != model.Healthy.String() && !isClearedSince {
			unhealthy = append(unhealthy, state)
		}
	}
	return unhealthy
}
