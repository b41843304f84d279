package model

// Evidence is the ground on which a run is failed. There is no other.
type Evidence string

// The kinds of evidence. Package health says what each takes.
const (
	ByChannel   Evidence = "channel"
	ByWholeGPU  Evidence = "whole-gpu"
	ByMPSServer Evidence = "mps-server"
	ByOnlyUser  Evidence = "only-user"
	ByDrill     Evidence = "drill"
)

// A Doubt is why a fault that ended some process's work failed no run.
type Doubt string

// The doubts.
const (
	DoubtPending      Doubt = "pending"
	DoubtHostProcess  Doubt = "host-process"
	DoubtUnplaced     Doubt = "unknown-container"
	DoubtNoHolder     Doubt = "no-holder"
	DoubtShared       Doubt = "shared"
	DoubtOtherUser    Doubt = "other-user"
	DoubtRunEnded     Doubt = "run-just-ended"
	DoubtNotWatching  Doubt = "not-watching"
	DoubtMissingLines Doubt = "missing-lines"
)

// Explain says the same in a sentence.
func (d Doubt) Explain() string {
	const unnamed = "No container is charged: the driver named no live process, and "
	switch d {
	case DoubtPending:
		return "It is not yet known which container's process faulted."
	case DoubtHostProcess:
		return "It came from a process of the host, not from a pod."
	case DoubtUnplaced:
		return "No container is charged: the process that faulted is in no container that the agent knows (check --kube and --device-plugins-dir)."
	case DoubtNoHolder:
		return unnamed + "no container was running on this GPU."
	case DoubtShared:
		return unnamed + "more than one container may have had this GPU."
	case DoubtOtherUser:
		return unnamed + "a process from outside its holder was using this GPU."
	case DoubtRunEnded:
		return unnamed + "a run had just ended on this GPU."
	case DoubtNotWatching:
		return unnamed + "the agent was not watching this GPU's users throughout."
	case DoubtMissingLines:
		return unnamed + "the kernel log lost lines that may have named one."
	default:
		return ""
	}
}
