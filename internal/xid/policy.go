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

// policyEffects is what each action that a policy may name does.
var policyEffects = map[model.Action]effect{
	model.NoAction:           harmless,
	model.Watch:              notable,
	model.RestartApplication: application,
	model.Inspect:            suspect,
	model.ResetWhenIdle:      repairDue,
	model.ResetGPU:           needsReset,
	model.RebootNode:         needsReboot,
	model.ReplaceGPU:         wornOut,
}

// Overrides reports whether the operator has the last word on a signal.
func (p Policy) Overrides(signal model.Signal) bool {
	_, ok := p.overrides[signal]
	return ok
}

func (o override) apply(known entry) entry {
	if o.name != "" {
		known.name, known.meaning = o.name, "The policy file names this code."
	}
	// Naming a code's own action changes nothing: Xid 94 stays nobody's fault.
	if o.action != known.action {
		known.effect = policyEffects[o.action]
	}
	return known
}
