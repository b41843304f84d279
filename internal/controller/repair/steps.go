package repair

import (
	"cmp"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// patience is how long each step may take. A step with a Job gets that Job's time as well.
var patience = map[v1alpha1.Step]time.Duration{
	v1alpha1.Isolating:           5 * time.Minute,
	v1alpha1.Draining:            30 * time.Minute,
	v1alpha1.DrainingNode:        30 * time.Minute,
	v1alpha1.Resetting:           5 * time.Minute,
	v1alpha1.Rebooting:           4 * time.Hour, // kured looks once an hour, and takes one node at a time
	v1alpha1.AwaitingReplacement: 14 * 24 * time.Hour,
	v1alpha1.Verifying:           30 * time.Minute, // after a reboot, the driver may have to be built
	v1alpha1.Testing:             5 * time.Minute,
	v1alpha1.Returning:           5 * time.Minute,
}

const (
	noAnswer  = "The node's agent does not answer. Check that it runs."
	stillHeld = "Pods still hold it. The node's GPURemedyRefused Events say why: delete them yourself, or mend that."
)

// A situation is all that the next step of one GPU's repair depends on.
type situation struct {
	*Plan
	now      time.Time
	incident *v1alpha1.GPUIncident
	// ordered has the operator's order, if there is one. It may be another failure of the same GPU.
	ordered *v1alpha1.GPUIncident
	bootID  string
	isReady bool // the node
	// action is the gravest that the GPU's lasting failures ask for, and isWell says that it has none.
	action model.Action
	isWell bool
	// hasRelapsed says that the GPU was returned to service only lately.
	hasRelapsed bool
	// isAnotherAtFault says that a second GPU of the node could be why a test fails.
	isAnotherAtFault bool
	// anotherNeedsReboot says that one asks for a reboot, which resets this one too.
	anotherNeedsReboot bool
	// isLastNode says that no other node can take pods. It is looked up only for a repair that would widen.
	isLastNode bool
	job        jobResult
}

func (s situation) repair() v1alpha1.Repair { return s.incident.Status.Repair }

func (s situation) hasRebooted() bool { return s.bootID != s.repair().BootID }

// advance returns the repair as it should be now, given that its step's own work has been done.
// It is pure, and alone decides what follows what.
func (s situation) advance() v1alpha1.Repair {
	switch s.repair().Step {
	case v1alpha1.Isolating:
		if s.drainStep() == v1alpha1.DrainingNode {
			return s.drainNode("")
		}
		return s.enter(v1alpha1.Draining, "")
	case v1alpha1.Draining, v1alpha1.DrainingNode:
		return s.whileDraining()
	case v1alpha1.Resetting:
		return s.whileResetting()
	case v1alpha1.Rebooting:
		return s.whileRebooting()
	case v1alpha1.AwaitingReplacement:
		return s.whileAwaitingReplacement()
	case v1alpha1.Verifying:
		return s.whileVerifying()
	case v1alpha1.Testing:
		return s.whileTesting()
	default:
		return s.enter(v1alpha1.Done, "")
	}
}

// cure returns the step that should mend the GPU. It is empty if only a person can.
func (s situation) cure() v1alpha1.Step {
	switch canOnlyReboot := s.jobs[v1alpha1.Resetting] == nil && s.jobs[v1alpha1.Rebooting] != nil; {
	case s.action == model.ReplaceGPU, s.hasRelapsed:
		return v1alpha1.AwaitingReplacement
	case s.action == model.RebootNode, s.action == model.ResetGPU && (canOnlyReboot || s.anotherNeedsReboot):
		return v1alpha1.Rebooting
	case s.action == model.ResetGPU:
		return v1alpha1.Resetting
	default:
		return ""
	}
}

func (s situation) drainStep() v1alpha1.Step {
	if s.drainsNode || s.cure() == v1alpha1.Rebooting {
		return v1alpha1.DrainingNode
	}
	return v1alpha1.Draining
}

// drainNode spares the last node. Its repair waits at Draining, where the agent reads the driver and a reboot by hand counts.
func (s situation) drainNode(why string) v1alpha1.Repair {
	switch {
	case !s.isLastNode:
		return s.enter(v1alpha1.DrainingNode, why)
	case s.repair().Step != v1alpha1.Draining:
		return s.enter(v1alpha1.Draining, why)
	default:
		return s.stuck("It needs its whole node, which is the last that can take pods. Add a node, or repair this one by hand.")
	}
}

// heard returns the agent's answer to the present step, or nothing if it has not seen that step yet.
func (s situation) heard() v1alpha1.Progress {
	if progress := s.incident.Spec.Progress; progress.Seen == s.repair().Step {
		return progress
	}
	return v1alpha1.Progress{}
}

// isDrained reports whether no pod is in the present step's way. Pods can come after the drain, if they pass the taint.
func (s situation) isDrained() bool {
	if s.drainsNode || s.repair().Step == v1alpha1.DrainingNode {
		return s.heard().IsNodeDrained
	}
	return s.heard().IsDrained
}

func (s situation) whileDraining() v1alpha1.Repair {
	switch {
	case s.isWell && !s.hasRelapsed:
		return s.enter(v1alpha1.Verifying, "It has recovered meanwhile.")
	case s.hasRebooted() && (s.cure() == v1alpha1.Resetting || s.cure() == v1alpha1.Rebooting):
		next := s.enter(v1alpha1.Verifying, "The node has rebooted meanwhile.")
		next.Tried = v1alpha1.Rebooting
		return next
	case s.repair().Step == v1alpha1.Draining && s.drainStep() == v1alpha1.DrainingNode:
		return s.drainNode("")
	case s.heard().Seen == "":
		return s.wait(noAnswer)
	case !s.isDrained():
		return s.wait(stillHeld)
	case s.hasRelapsed:
		return s.escalate("It has failed again within a day of its last repair.")
	case s.cure() == "":
		return s.stuck(fmt.Sprintf("Its action is %s, which only a person can do. The repair goes on when it is well.", s.action))
	default:
		return s.enter(s.cure(), "")
	}
}

func (s situation) whileResetting() v1alpha1.Repair {
	switch isJobRunning := s.repair().Job != "" && s.job.verdict == pending; {
	case s.job.verdict == passed:
		return s.enter(v1alpha1.Verifying, "The reset Job has succeeded.")
	case s.isWell && !isJobRunning:
		return s.enter(v1alpha1.Verifying, "It has recovered.")
	case s.hasRebooted() && !isJobRunning:
		return s.enter(v1alpha1.Verifying, "The node has rebooted.")
	case s.jobs[v1alpha1.Resetting] == nil:
		return s.stuck("There is no reset Job. Reset it by hand, and then " + s.orderRetest())
	case s.job.verdict == failed && s.cure() == v1alpha1.Rebooting:
		return s.drainNode("The reset has failed, and the node needs a reboot.")
	case s.job.verdict == failed:
		return s.escalate("The reset has failed: " + s.job.detail)
	case s.job.verdict == couldNotRun:
		return s.stuck("The reset could not run: " + s.job.detail + " Reset it by hand, and then " + s.orderRetest())
	case s.repair().Job == "" && s.heard().IsReleased:
		return s.wait(stillHeld)
	case s.repair().Job == "":
		return s.wait("The node's agent has not let go of the driver. Read its log.")
	default:
		return s.wait("Its Job " + s.repair().Job + " does not end. Delete that.")
	}
}

// whileRebooting ignores its Job's end, which the reboot may well bring about.
func (s situation) whileRebooting() v1alpha1.Repair {
	switch {
	case s.hasRebooted():
		return s.enter(v1alpha1.Verifying, "The node has rebooted.")
	case s.isWell && s.repair().Job == "": // the reboot that a Job asked for may have begun
		return s.enter(v1alpha1.Verifying, "It has recovered.")
	default:
		return s.wait("Nothing has rebooted the node. Reboot it, and the repair goes on.")
	}
}

// whileAwaitingReplacement does not take an escalated GPU's word that it is well, since it has said so before.
func (s situation) whileAwaitingReplacement() v1alpha1.Repair {
	switch {
	case s.incident.Spec.Progress.ReplacedBy != "":
		return s.enter(v1alpha1.Verifying, "It has been replaced.")
	case s.isWell && !s.repair().IsEscalated:
		return s.enter(v1alpha1.Verifying, "It has been cleared.")
	default:
		return s.wait("Nothing has replaced it. Do that, or mend it and " + s.orderRetest())
	}
}

// whileVerifying escalates only on what the agent has said since the GPU was last worked on.
// The node's label cannot show that, since it is the same each time that the step begins.
func (s situation) whileVerifying() v1alpha1.Repair {
	shortfall := s.heard().Shortfall
	isAnswered := s.heard().Seen != "" && s.incident.Generation > s.repair().Generation
	isOverdue := s.repair().IsHeard && s.now.After(s.repair().Deadline.Time)
	switch {
	case s.isWell && s.jobs[v1alpha1.Testing] == nil:
		return s.enter(v1alpha1.Returning, "It is as it was. There is no acceptance Job to test it.")
	case s.isWell:
		return s.enter(v1alpha1.Testing, "It is as it was.")
	case s.hasRebooted():
		return s.enter(v1alpha1.Verifying, "The node has rebooted.")
	case s.repair().Tried == v1alpha1.Resetting && s.cure() == v1alpha1.Rebooting:
		return s.drainNode("It now asks for a reboot.")
	case !isAnswered:
		return s.wait("The node's agent has said nothing new of it. Check that the agent runs. If it does, the GPU is still failed: mend or replace it.")
	case s.heard().IsReleased: // and the time for which it cannot look is not the GPU's
		next := s.wait("The node's agent does not read the driver, and so cannot tell. End its release, or if the GPU is well, clear it.")
		next.IsHeard = false
		return next
	case isOverdue && !s.isReady:
		return s.enter(v1alpha1.Verifying, "Its node is down.")
	case isOverdue:
		return s.escalate(cmp.Or(shortfall, "It is still failed after its repair."))
	}
	next := s.repair()
	if !next.IsHeard { // the time for which the agent or the controller was away is not the GPU's
		next.IsHeard, next.Deadline = true, s.deadlineOf(next.Step)
	}
	next.IsStuck, next.Next = false, s.upcoming(next.Step)
	if shortfall != "" {
		next.Message = s.name() + " answers, but stays out of service. " + shortfall
	}
	return next
}

func (s situation) whileTesting() v1alpha1.Repair {
	switch {
	case !s.isWell:
		return s.escalate("It has failed again during its test.")
	case s.jobs[v1alpha1.Testing] == nil:
		return s.enter(v1alpha1.Returning, "There is no acceptance Job any more.")
	case s.job.verdict == passed:
		return s.enter(v1alpha1.Returning, "It has passed its test.")
	case s.job.verdict == failed && !s.isAnotherAtFault:
		return s.escalate("It has failed its test: " + s.job.detail)
	case s.job.verdict == failed:
		return s.stuck("Its test failed, but so has another GPU of the node. Mend that one, and then " + s.orderRetest())
	case s.job.verdict == couldNotRun:
		return s.stuck("Its test could not run, which is no verdict: " + s.job.detail + " Mend that, and then " + s.orderRetest())
	case s.repair().Job == "" && s.heard().Seen == "":
		return s.wait(noAnswer)
	case s.repair().Job == "":
		return s.wait("Pods hold a GPU that the test would use. Delete them, or skip the test with the order return.")
	default:
		return s.wait("Its Job " + s.repair().Job + " does not end. Delete that.")
	}
}

// escalate asks for a new GPU, once. After that only a person can decide.
func (s situation) escalate(why string) v1alpha1.Repair {
	if s.action == model.InspectSwitch {
		return s.stuck(why + " The fault is an NVSwitch's. Have that inspected, and then " + s.orderRetest())
	}
	if s.repair().Tried == v1alpha1.AwaitingReplacement {
		return s.stuck(why + " It has been due for replacement once already. Have the node inspected, and then " + s.orderRetest())
	}
	next := s.enter(v1alpha1.AwaitingReplacement, why)
	next.IsEscalated = true
	return next
}

// enter begins a step. why, if there is one, is a sentence on the end of the last.
func (s situation) enter(step v1alpha1.Step, why string) v1alpha1.Repair {
	last := s.repair()
	next := v1alpha1.Repair{
		Step: step, Since: metav1.NewTime(s.now).Rfc3339Copy(), Serial: last.Serial + 1, BootID: s.bootID, Generation: s.incident.Generation,
		IsEscalated: last.IsEscalated, IsolatesNode: last.IsolatesNode || step == v1alpha1.DrainingNode, Tried: last.Tried,
	}
	switch step {
	case v1alpha1.Resetting, v1alpha1.Rebooting, v1alpha1.AwaitingReplacement:
		next.Tried = step
	case v1alpha1.Waiting, v1alpha1.Isolating, v1alpha1.Draining, v1alpha1.DrainingNode:
		next.BootID = cmp.Or(last.BootID, s.bootID) // so that a reboot before its turn counts
	}
	next.Deadline = s.deadlineOf(step)
	next.Message, next.Next = s.describe(next, why), s.upcoming(step)
	return next
}

// interrupt leaves a step for Waiting or Done. It keeps all that names the step's Job, so that resume runs none twice.
func (s situation) interrupt(step v1alpha1.Step, what string) v1alpha1.Repair {
	next := s.repair()
	next.Step, next.LeftAt = step, cmp.Or(next.LeftAt, next.Step)
	next.Deadline, next.IsStuck, next.IsPaused = metav1.Time{}, false, false
	next.Message, next.Next = "The repair of "+s.name()+" "+what, s.upcoming(step)
	return next
}

// resume undoes interrupt. Pods may have come meanwhile, and only the drain keeps a reboot from them.
func (s situation) resume() v1alpha1.Repair {
	next := s.repair()
	if next.LeftAt == v1alpha1.Rebooting && !s.hasRebooted() {
		return s.enter(v1alpha1.DrainingNode, "The node has been open to pods, and is still to be rebooted.")
	}
	next.Step, next.LeftAt = next.LeftAt, ""
	next.Deadline, next.Generation, next.IsHeard, next.IsStuck = s.deadlineOf(next.Step), s.incident.Generation, false, false
	next.Message, next.Next = s.describe(next, "The repair goes on where it stopped."), s.upcoming(next.Step)
	return next
}

func (s situation) deadlineOf(step v1alpha1.Step) metav1.Time {
	length, hasOne := patience[step]
	if !hasOne {
		return metav1.Time{}
	}
	if job := s.jobs[step]; job != nil {
		length += jobTime(job)
	}
	return metav1.NewTime(s.now.Add(length)).Rfc3339Copy()
}

// wait stays at the step, and calls for a person with cure once its deadline has passed.
func (s situation) wait(cure string) v1alpha1.Repair {
	if s.now.After(s.repair().Deadline.Time) {
		return s.stuck(cure)
	}
	next := s.repair()
	next.IsStuck, next.Next = false, s.upcoming(next.Step)
	return next
}

func (s situation) stuck(cure string) v1alpha1.Repair {
	next := s.repair()
	next.IsStuck, next.Next = true, cure
	return next
}
