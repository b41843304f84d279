package health

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

var fellOffBus = model.Signal{Kind: model.Xid, Code: xid.FellOffBus}

// A problem is a fault's lasting effect on a GPU. Only evidence ends it.
type problem struct {
	cause    model.Diagnosis
	historic bool
	at       model.Uptime // of its latest fault
	// curedIfAnswers is the time after which an answer from the GPU is that evidence.
	curedIfAnswers model.Optional[model.Uptime]
}

// isCurrent reports whether the agent saw the fault happen, and no reset since.
func (p problem) isCurrent() bool { return !p.historic && !p.curedIfAnswers.Known }

// problems holds the worst problem of each signal.
type problems []problem

func (p *problems) add(cause model.Diagnosis, fault model.Fault) {
	added := problem{cause: cause, historic: fault.Historic, at: fault.Window.By}
	if cause.Kind == model.InitFailed {
		// The driver tries again at each open, and may succeed.
		added.curedIfAnswers = model.Some(fault.Window.By)
	}
	if cause.State == model.Healthy {
		return
	}
	i := slices.IndexFunc(*p, func(known problem) bool { return known.cause.Signal == cause.Signal })
	if i < 0 {
		*p = append(*p, added)
		return
	}
	known := (*p)[i]
	stands := known.isCurrent() || !known.historic && known.cause.Action == model.ReplaceGPU
	isWorse := cmp.Or(cmp.Compare(cause.State, known.cause.State), cmp.Compare(cause.Action, known.cause.Action)) > 0
	if stands && (added.historic || cause.Reach < known.cause.Reach && !isWorse) {
		return
	}
	if stands && !isWorse {
		added.cause = known.cause
	}
	(*p)[i] = added
}

func (p problems) has(signal model.Signal) bool {
	return slices.ContainsFunc(p, func(known problem) bool { return known.cause.Signal == signal })
}

// A finding is one reason for a GPU's state.
type finding struct {
	state  model.State
	action model.Action
	reason string
}

// assess weighs the GPU's problems and conditions. The worst reason comes first.
func (g *gpu) assess(withHistory bool) (state model.State, action model.Action, reasons []string) {
	var findings []finding
	for _, known := range g.problems {
		isTwin := known.cause.Kind == model.OffBus && slices.ContainsFunc(g.problems, func(other problem) bool {
			return other.cause.Signal == fellOffBus && g.findingOf(other).state >= g.findingOf(known).state
		})
		wasMended := known.historic && known.curedIfAnswers.Known && known.cause.Kind != model.InitFailed && known.cause.Action != model.ReplaceGPU
		if !isTwin && !wasMended && (withHistory || !known.historic) {
			findings = append(findings, g.findingOf(known))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(g.conditions)) {
		if raised := g.conditions[name]; raised.active {
			findings = append(findings, raised.finding)
		}
	}
	slices.SortStableFunc(findings, func(a, b finding) int { return cmp.Compare(b.state, a.state) })
	for _, found := range findings {
		state, action = max(state, found.state), max(action, found.action)
		reasons = append(reasons, found.reason)
	}
	return state, action, reasons
}

func (g *gpu) findingOf(known problem) finding {
	cause := known.cause
	if known.historic && !g.needsRecovery() {
		return finding{
			model.Degraded, min(cause.Action, model.Inspect),
			fmt.Sprintf("%s was logged before the agent started, and the driver does not confirm it now.", cause.Title()),
		}
	}
	return finding{cause.State, cause.Action, cause.Title() + ": " + cause.Meaning}
}

// needsRecovery reports whether the driver says now that the GPU is unusable.
func (g *gpu) needsRecovery() bool {
	return g.Lost || xid.DiagnoseRecovery(g.Readings.Recovery.Value).Action >= model.ResetGPU
}
