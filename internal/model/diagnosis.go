package model

import "fmt"

// A Diagnosis is what a fault means, whoever it happens to.
type Diagnosis struct {
	Signal
	Switch  PCI    // the NVSwitch that reported an SXid
	Name    string // a few words
	Meaning string // a sentence
	Reach   Reach
	State   State
	Action  Action
	// Weight orders the faults of an incident: the heaviest is its root cause.
	Weight int
}

// Title is the fault's code and name: "Xid 31 (GPU memory page fault)".
func (d Diagnosis) Title() string { return fmt.Sprintf("%s (%s)", d.Signal, d.Name) }

// Reach says whom a fault costs their work.
type Reach int

// The reaches, narrowest first.
const (
	ReachesNobody  Reach = iota
	ReachesCulprit       // the process whose own code faulted
	ReachesProcess       // one process, through no fault of its own
	ReachesHolders       // all who hold the GPU
	ReachesFabric        // all who hold any GPU of the node
)

func (r Reach) String() string {
	return [...]string{"nobody", "culprit", "one-process", "all-holders", "all-gpus"}[r]
}

// State is the health of a GPU.
type State int

// The states, best first. Known trouble outranks not knowing.
const (
	Healthy State = iota
	Unseen
	Degraded
	Draining
	Failed
)

func (s State) String() string {
	return [...]string{"healthy", "unknown", "degraded", "draining", "failed"}[s]
}

// Action is what should be done.
type Action int

// The actions, mildest first, so that the greater of two covers both.
const (
	NoAction Action = iota
	Watch
	FixAccess
	RestartApplication
	UpdateSoftware
	Inspect
	InspectSwitch
	ResetWhenIdle
	ResetGPU
	RebootNode
	ReplaceGPU
)

var actions = [...]struct{ name, advice string }{
	NoAction:           {"none", "Nothing needs to be done."},
	Watch:              {"watch", "Nothing needs to be done unless it repeats."},
	FixAccess:          {"fix-access", "Fix the agent's access: `gpuwitness gpus` shows what each source lacks."},
	RestartApplication: {"restart-application", "Restart the application; this fault needs no GPU reset."},
	UpdateSoftware:     {"update-software", "Update the driver or firmware."},
	Inspect:            {"inspect", "Have the GPU inspected: its cooling, power and links."},
	InspectSwitch:      {"inspect-switch", "Have the NVSwitch inspected, and read Fabric Manager's log."},
	ResetWhenIdle:      {"reset-when-idle", "Let running work finish, then reset the GPU (nvidia-smi --gpu-reset)."},
	ResetGPU:           {"reset-gpu", "Move work off this GPU, then reset it (nvidia-smi --gpu-reset) or reboot the node."},
	RebootNode:         {"reboot-node", "Drain the node and reboot it."},
	ReplaceGPU:         {"replace-gpu", "Take the GPU out of service and have it replaced."},
}

func (a Action) String() string { return actions[a].name }

// Advice is the action as a sentence.
func (a Action) Advice() string { return actions[a].advice }

// Role is the part that a run had in an incident.
type Role int

// The roles. Where one fault gives a run two, the greater holds.
const (
	Bystander Role = iota // shares the GPU, unharmed
	Victim                // lost its work to something else
	Culprit               // its own code faulted
)

func (r Role) String() string { return [...]string{"bystander", "victim", "culprit"}[r] }

// Explain says in a sentence or two what a fault means for a run in this role.
func (r Role) Explain(cause Diagnosis) string {
	switch {
	case r == Culprit:
		return "The fault came from this container's own code."
	case r == Bystander:
		return "This container is not known to be harmed, but its probe is set to fail on any Xid."
	case cause.Reach == ReachesCulprit:
		return "This container is not at fault: it shares an MPS server with the one that is."
	case cause.State == Failed:
		return "This container is not at fault. A restart keeps the same GPU; only a new pod can get another."
	default:
		return "This container is not at fault."
	}
}

// ParseState reads a state's name. One from a later release must not pass for healthy.
func ParseState(name string) State { return named(name, Failed, Unseen) }

// ParseAction reads an action's name.
func ParseAction(name string) Action { return named(name, ReplaceGPU, Inspect) }

// ParseRole reads a role's name.
func ParseRole(name string) Role { return named(name, Culprit, Bystander) }

// ParseReach reads a reach's name.
func ParseReach(name string) Reach { return named(name, ReachesFabric, ReachesNobody) }

// named returns the value, up to last, that has a name; or else unknown.
func named[T interface {
	~int
	fmt.Stringer
}](name string, last, unknown T) T {
	for value := range last + 1 {
		if value.String() == name {
			return value
		}
	}
	return unknown
}
