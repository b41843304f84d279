package xid

import "github.com/gpuwitness/gpuwitness/internal/model"

// A Policy is the catalog, with an operator's overrides. The zero Policy has none.
type Policy struct {
	overrides map[model.Signal]override
}

type override struct {
	action model.Action
	name   string
}

// policyEffects is what each action that a policy may name does. An SXid names
// no process, and its GPU is the one on the switch's link.
var policyEffects = map[model.FaultKind]map[model.Action]effect{
	model.Xid: {
		model.NoAction:           harmless,
		model.Watch:              notable,
		model.RestartApplication: application,
		model.Inspect:            suspect,
		model.ResetWhenIdle:      repairDue,
		model.ResetGPU:           needsReset,
		model.RebootNode:         needsReboot,
		model.ReplaceGPU:         wornOut,
	},
	model.SXid: {
		model.NoAction:      harmless,
		model.Watch:         notable,
		model.Inspect:       suspect,
		model.InspectSwitch: switchOnly,
		model.ResetWhenIdle: repairDue,
		model.ResetGPU:      needsReset,
		model.RebootNode:    fabricFatal,
		model.ReplaceGPU:    wornOut,
	},
}

// Overrides reports whether the operator has the last word on a signal.
func (p Policy) Overrides(signal model.Signal) bool {
	_, ok := p.overrides[signal]
	return ok
}

func (o override) apply(signal model.Signal, known entry) entry {
	if o.name != "" {
		known.name = o.name
	}
	if !InCatalog(signal) {
		known.meaning = "Only the policy file knows this code."
	}
	known.effect = policyEffects[signal.Kind][o.action]
	// A policy chooses the cure, and cannot make bad memory an application's fault.
	if known.effect == application && isNeverTheApplication(signal.Code) {
		known.effect = contained
	}
	return known
}

func isNeverTheApplication(code int) bool {
	return code == ContainedECC || code == ChannelRemoved || isNVLink5(code)
}

func isNVLink5(code int) bool { return firstNVLink5 <= code && code <= lastNVLink5 }

// InCatalog reports whether gpuwitness knows an Xid or SXid without a policy.
func InCatalog(signal model.Signal) (ok bool) {
	if signal.Kind == model.SXid {
		_, ok = switchCatalog[signal.Code]
	} else {
		_, ok = catalog[signal.Code]
	}
	return ok
}
