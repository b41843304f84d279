package health

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

var fellOffBus = model.Signal{Kind: model.Xid, Code: xid.FellOffBus}

// A damage is a fault's lasting effect on a GPU. Only evidence ends it.
type damage struct {
	cause    model.Diagnosis
	historic bool
	at       model.Uptime // of its latest fault
	// curedIfAnswers is the time after which an answer from the GPU is that evidence.
	curedIfAnswers model.Optional[model.Uptime]
}

// isCurrent reports whether the agent saw the fault happen, and no reset since.
func (p damage) isCurrent() bool { return !p.historic && !p.curedIfAnswers.Known }

// isOutage reports whether the whole GPU is still down for it.
func (p damage) isOutage() bool { return p.cause.Reach >= model.ReachesHolders && p.isCurrent() }

// wasMended reports whether the log's history shows both a fault and a reset that cures it.
func (p damage) wasMended() bool {
	isCurable := !isFailedStart(p.cause) && p.cause.Action != model.ReplaceGPU
	return p.historic && p.curedIfAnswers.Known && isCurable
}

func isFailedStart(cause model.Diagnosis) bool {
	return cause.Kind == model.InitFailed || cause.Kind == model.ProbeFailed
}

// damages holds the worst of each signal.
type damages []damage

func (p *damages) add(cause model.Diagnosis, fault model.Fault) {
	added := damage{cause: cause, historic: fault.Historic, at: fault.Window.By}
	if isFailedStart(cause) {
		// The driver tries again at each open, and may succeed.
		added.curedIfAnswers = model.Some(fault.Window.By)
	}
	if cause.State == model.Healthy {
		return
	}
	i := slices.IndexFunc(*p, func(known damage) bool { return known.cause.Signal == cause.Signal })
	if i < 0 {
		*p = append(*p, added)
		return
	}
	known := (*p)[i]
	stands := known.isCurrent() || !known.historic && known.cause.Action == model.ReplaceGPU
	isWorse := cmp.Or(cmp.Compare(cause.State, known.cause.State), cmp.Compare(cause.Action, known.cause.Action)) > 0
	isMilderForm := cause.Reach < known.cause.Reach && !isWorse
	if stands && (added.historic || isMilderForm) {
		return
	}
	if stands && !isWorse {
		added.cause = known.cause
	}
	(*p)[i] = added
}

func (p damages) has(signal model.Signal) bool {
	return slices.ContainsFunc(p, func(known damage) bool { return known.cause.Signal == signal })
}

// A finding is one reason for a GPU's state.
type finding struct {
	state  model.State
	action model.Action
	reason string
	// isShortfall marks what its verification holds against it.
	isShortfall bool
}

// assess weighs the findings. The worst reason comes first.
func (g *gpu) assess(withHistory bool) (state model.State, action model.Action, reasons []string) {
	findings := g.findings(withHistory)
	slices.SortStableFunc(findings, func(a, b finding) int { return cmp.Compare(b.state, a.state) })
	for _, found := range findings {
		state, action = max(state, found.state), max(action, found.action)
		reasons = append(reasons, found.reason)
	}
	return state, action, reasons
}

// findings returns what the GPU's damage, its problems and its verification say.
func (g *gpu) findings(withHistory bool) (findings []finding) {
	for _, known := range g.damage {
		isTwin := known.cause.Kind == model.OffBus && slices.ContainsFunc(g.damage, func(other damage) bool {
			return other.cause.Signal == fellOffBus && g.findingOf(other).state >= g.findingOf(known).state
		})
		counts := withHistory || !known.historic
		if counts && !isTwin && !known.wasMended() {
			findings = append(findings, g.findingOf(known))
		}
	}
	for _, known := range g.problems.raised() {
		if known.State != model.Healthy {
			findings = append(findings, finding{known.State, known.Action, known.Message, known.Code == failedVerification.Code})
		}
	}
	if g.comeback.followsFailure() && g.comeback.doubt != "" {
		findings = append(findings, finding{model.Failed, model.Watch, g.comeback.doubt, true})
	}
	return findings
}

func (g *gpu) findingOf(known damage) finding {
	cause := known.cause
	if known.historic && !g.needsRecovery() {
		reason := fmt.Sprintf("%s was logged before the agent started, and the driver does not confirm it now.", cause.Title())
		if isFailedStart(cause) { // as most are, at the boot
			reason = fmt.Sprintf("%s was logged before the agent started, and the GPU has not answered since. %s", cause.Title(), cause.Meaning)
		}
		return finding{state: model.Degraded, action: min(cause.Action, model.Inspect), reason: reason}
	}
	return finding{state: cause.State, action: cause.Action, reason: cause.Title() + ": " + cause.Meaning}
}

// needsRecovery reports whether the driver says now that the GPU is unusable.
func (g *gpu) needsRecovery() bool {
	return g.Lost || xid.DiagnoseRecovery(g.Readings.Recovery.Value).Action >= model.ResetGPU
}
