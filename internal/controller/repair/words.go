package repair

import (
	"fmt"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

func (s situation) name() string {
	const longest = 80
	return plain.Cut(plain.Line(s.incident.Spec.Device.Name), longest)
}

// orderRetest ends a sentence with the command that gives that order.
func (s situation) orderRetest() string {
	return fmt.Sprintf("run: kubectl annotate --overwrite gpuincident %s %s=%s", s.incident.Name, v1alpha1.KeyRepair, v1alpha1.Retest)
}

// describe says what a step does.
func (s situation) describe(r v1alpha1.Repair, why string) string {
	var what string
	gpu := s.name()
	switch r.Step {
	case v1alpha1.Isolating:
		what = "Keeping new pods off " + gpu + " with a DeviceTaintRule."
		if r.IsolatesNode {
			what = fmt.Sprintf("Keeping new pods off the node of %s with the taint %s.", gpu, budget.Failed.Taint(s.statusTaint).Key)
		}
	case v1alpha1.Draining:
		what = "Evicting the pods that hold " + gpu + "."
	case v1alpha1.DrainingNode:
		what = "Tainting the node and evicting all its GPU pods, for the repair of " + gpu + "."
	case v1alpha1.Resetting:
		what = "Resetting " + gpu + ", once the agent has let go of the driver."
	case v1alpha1.Rebooting:
		what = "Asking for a reboot for " + gpu + ", by the condition " + api.NodeRebootRequired + s.andJob(r.Step)
	case v1alpha1.AwaitingReplacement:
		what = "Asking for " + gpu + " to be replaced, by the condition " + api.NodeReplacementRequired + s.andJob(r.Step)
	case v1alpha1.Verifying:
		what = "Waiting for the agent to find " + gpu + " as good as it was."
	case v1alpha1.Testing:
		what = "Running the acceptance Job while " + gpu + " is still isolated."
	case v1alpha1.Returning:
		what = "Lifting the isolation of " + gpu + "."
	default:
		what = "The repair of " + gpu + " is over."
	}
	return strings.TrimSpace(what + " " + why)
}

func (s situation) andJob(step v1alpha1.Step) string {
	if s.jobs[step] == nil {
		return "."
	}
	return " and a Job."
}

// upcoming says what follows a step if all goes well.
func (s situation) upcoming(step v1alpha1.Step) string {
	switch step {
	case v1alpha1.Waiting:
		return "It is isolated."
	case v1alpha1.Isolating:
		return "Its pods are evicted."
	case v1alpha1.Draining, v1alpha1.DrainingNode:
		return "It is repaired."
	case v1alpha1.Resetting, v1alpha1.Rebooting:
		return "It is verified."
	case v1alpha1.AwaitingReplacement:
		return "Replace it or its node. If you mend it in another way, " + s.orderRetest()
	case v1alpha1.Verifying:
		return "It is tested, or if it falls short, due for replacement."
	case v1alpha1.Testing:
		return "It returns to service."
	default:
		return ""
	}
}

// rehearse returns the steps that a repair would take if all went well.
func (s situation) rehearse(first v1alpha1.Repair) []v1alpha1.Repair {
	steps := []v1alpha1.Step{s.drainStep(), s.cure(), v1alpha1.Verifying, v1alpha1.Testing, v1alpha1.Returning}
	repairs := []v1alpha1.Repair{first}
	for _, step := range steps {
		if step != "" && (step != v1alpha1.Testing || s.jobs[step] != nil) {
			repairs = append(repairs, s.enter(step, ""))
		}
	}
	return repairs
}
