package events

import (
	"fmt"
	"strings"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// stateEvents reports a change in a GPU's health, on the node and then on its holders.
func stateEvents(node string, gpu model.GPU, problems []model.Problem) []desiredEvent {
	event := desiredEvent{
		subject: fmt.Sprint(gpu.Name().ID(), gpu.Since.UnixNano()),
		// The kernel log may name a GPU by its address before anything gives its UUID.
		formerSubject: fmt.Sprint(string(gpu.PCI), gpu.Since.UnixNano()),
		count:         1, first: gpu.Since, last: gpu.Since, renew: gpu.State == model.Failed,
	}
	why := plain.Cut(strings.Join(gpu.Reasons, " "), kube.MaxMessage/2) + " " + gpu.Action.Advice()
	hasRecovered := gpu.State == model.Healthy && gpu.Was != model.Healthy
	var what, forHolders string
	switch {
	case gpu.State == model.Failed:
		event.reason, what = api.ReasonFailed, "has failed. "+why
		forHolders = " This pod holds it, and a restart keeps the same GPU; only a new pod can get another."
	case gpu.State >= model.Degraded:
		event.reason, what = api.ReasonDegraded, fmt.Sprintf("needs attention (state %s). %s", gpu.State, why)
		forHolders = " This pod holds it, and is not restarted for this."
	case hasRecovered && gpu.Replaces != "":
		event.reason, what = api.ReasonRecovered, fmt.Sprintf("has taken the place of %s, which was %s.", gpu.Replaces, gpu.Was)
	case hasRecovered:
		event.reason, what = api.ReasonRecovered, fmt.Sprintf("was %s, and is healthy again.", gpu.Was)
	default:
		return nil
	}
	event.message, event.change = fmt.Sprintf("%s on node %s %s", gpu.Name(), node, what), changeOf(gpu, problems)
	events := []desiredEvent{event}
	event.message += forHolders
	for _, holder := range gpu.Holders {
		cameAfterRecovery := hasRecovered && !holder.Since.Before(gpu.Since)
		if holder.UID != "" && !cameAfterRecovery {
			event.on = podTarget(holder.ContainerRef)
			events = append(events, event)
		}
	}
	return events
}

func changeOf(gpu model.GPU, problems []model.Problem) *api.GPUChange {
	change := &api.GPUChange{
		GPU: gpu.Name().ID(), GPUIndex: gpu.Index.Pointer(), PCI: string(gpu.PCI),
		State: gpu.State.String(), Was: gpu.Was.String(), Action: gpu.Action.String(), Reasons: gpu.Reasons, Advice: gpu.Action.Advice(),
	}
	for _, problem := range problems {
		if problem.Subject == (model.Subject{Kind: model.SubjectGPU, ID: change.GPU}) {
			change.Problems = append(change.Problems, problem.Code)
		}
	}
	return change
}
