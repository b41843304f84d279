package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// KeyRepair is a label on a node under repair, whose value is the Step. As an
// annotation on a GPUIncident, its value is an Order.
const KeyRepair = "gpuwitness.io/repair"

// A Step is how far a repair has come.
type Step string

// The steps, in their order. A repair takes one of the two that drain, and one or more of the three that repair.
const (
	Waiting      Step = "Waiting" // for the budget, or for another node that can take pods
	Isolating    Step = "Isolating"
	Draining     Step = "Draining"     // the agent evicts the failed GPU's holders
	DrainingNode Step = "DrainingNode" // the agent evicts the holders of every GPU

	Resetting           Step = "Resetting" // the agent lets go of the driver
	Rebooting           Step = "Rebooting"
	AwaitingReplacement Step = "AwaitingReplacement"

	Verifying Step = "Verifying" // the agent compares the GPU with what it was
	Testing   Step = "Testing"
	Returning Step = "Returning"

	Done   Step = "Done"
	DryRun Step = "DryRun" // nothing was done

	// Paused is only ever the node's label. The repair keeps its own step meanwhile.
	Paused Step = "Paused"
)

// IsUnderWay reports whether the step holds a slot of the budget, and keeps the GPU from new pods.
func (s Step) IsUnderWay() bool { return s != "" && s != Waiting && s != Done && s != DryRun }

// An Order is an operator's word on one repair.
type Order string

// The orders. Pause stays until it is removed. The controller removes the others as it obeys.
const (
	Pause  Order = "pause"  // do nothing more, and keep the GPU isolated
	Retest Order = "retest" // it was repaired by hand: verify it, test it and return it
	Return Order = "return" // lift the isolation now
)

// A Repair is the state of one GPU's repair.
type Repair struct {
	Step Step `json:"step,omitempty"`
	// Since is when the step began, and Deadline when it will count as stuck.
	Since    metav1.Time `json:"since,omitzero"`
	Deadline metav1.Time `json:"deadline,omitzero"`
	// Message says what is going on, and Next what comes after it or what a person must do.
	Message string `json:"message,omitempty"`
	Next    string `json:"next,omitempty"`
	// IsStuck says that it needs a person. The GPU stays isolated meanwhile.
	IsStuck  bool `json:"stuck,omitempty"`
	IsPaused bool `json:"paused,omitempty"`

	// IsEscalated says that the GPU is due for replacement, though its fault alone did not say so.
	IsEscalated bool `json:"escalated,omitempty"`
	// IsHeard says that the agent has answered at Verifying. The deadline counts from then.
	IsHeard bool `json:"heard,omitempty"`
	// Generation is the incident's when the step began. An answer with a higher one was written since.
	Generation int64 `json:"generation,omitempty"`
	// IsolatesNode says that the whole node is tainted, and not only the GPU.
	IsolatesNode bool `json:"isolatesNode,omitempty"`
	// Serial counts the steps taken, and so gives each Job a name of its own.
	Serial int `json:"serial,omitempty"`
	// Job is this step's, once it has been made.
	Job string `json:"job,omitempty"`
	// BootID is the node's when the step began. The steps before a cure keep the one that they find.
	BootID string `json:"bootID,omitempty"`
	// Tried is the last of the three steps that repair.
	Tried Step `json:"tried,omitempty"`
	// LeftAt is the step that it had come to when it lost its Node or its slot, and will go on from.
	LeftAt Step `json:"leftAt,omitempty"`
}
