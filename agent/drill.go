package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const longestDrill = time.Hour

// Drill raises a pretend fault on the current run of one container, or on none.
func (a *admin) Drill(ctx context.Context, caller string, request api.DrillRequest) (answer api.Drilled, err error) {
	if request.For <= 0 || request.For > longestDrill {
		return answer, fmt.Errorf("--for %s is out of range: a drill lasts up to an hour", request.For)
	}
	order := model.Drill{Lasts: request.For}
	if request.Pod != "" {
		if order.Target, err = findHolder(a.loop.Snapshot().GPUs, request); err != nil {
			return answer, err
		}
	}
	if !a.loop.apply(ctx, order) {
		return answer, errors.New("the agent did not take the drill: read its log")
	}
	a.log.Warn("drill", "caller", caller, "namespace", order.Target.Namespace, "pod", order.Target.Pod, "container", order.Target.Container)

	snapshot, target := a.loop.Snapshot(), order.Target
	answer.Container = api.Container{Namespace: target.Namespace, Pod: target.Pod, UID: target.UID, Container: target.Container}
	if snapshot.Sources[model.Kubernetes].State != model.SourceOK {
		answer.Warnings = append(answer.Warnings,
			"the agent has no API server now, so the GPUDrill Event will be late or missing: see `gpuwitness gpus`")
	}
	asOldRun := model.Query{Check: model.Liveness, Who: target, Age: model.Some(clock.Uptime())}
	if request.Pod != "" && snapshot.Judge(asOldRun, clock.Uptime()).Outcome != model.Fail {
		answer.Warnings = append(answer.Warnings,
			"the agent runs with --fail-on=none, so only a probe that asks for another fail-on will fail")
	}
	return answer, nil
}

// findHolder insists on one container: a drill restarts a real workload.
func findHolder(gpus []model.GPU, request api.DrillRequest) (model.ContainerRef, error) {
	var found []model.ContainerRef
	var all []string
	for _, gpu := range gpus {
		for _, holder := range gpu.Holders {
			if slices.Contains(all, holder.String()) {
				continue
			}
			all = append(all, holder.String())
			isInPod := holder.Namespace == request.Namespace && holder.Pod == request.Pod
			if isInPod && (request.Container == "" || holder.Container == request.Container) {
				found = append(found, holder.ContainerRef)
			}
		}
	}
	name := strings.TrimSuffix(request.Namespace+"/"+request.Pod+"/"+request.Container, "/")
	switch {
	case len(all) == 0:
		return model.ContainerRef{}, errors.New("no container holds a GPU on this node: run this in the agent on the pod's node")
	case len(found) == 0:
		return model.ContainerRef{}, fmt.Errorf("%s holds no GPU on this node; these do: %s", name, strings.Join(all, ", "))
	case len(found) > 1:
		return model.ContainerRef{}, fmt.Errorf("%d containers of %s hold a GPU: name one, as in %s", len(found), name, found[0])
	}
	return found[0], nil
}
