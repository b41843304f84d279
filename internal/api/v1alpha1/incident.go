// Package v1alpha1 is the API group gpuwitness.io. Its definition is deploy/crds.yaml.
package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A GPUIncident is one fault or lasting problem of a node's hardware or network. It outlives the node.
type GPUIncident struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec   Spec   `json:"spec"`
	Status Status `json:"status,omitzero"`
}

// GPUIncidentList is a list of them.
type GPUIncidentList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []GPUIncident `json:"items"`
}

// Spec is what the node's agent saw. Only that agent writes it, and it speaks for no other node.
type Spec struct {
	Node    string    `json:"node"`
	NodeUID types.UID `json:"nodeUID,omitempty"`
	// ID is that of the incident in /incidents. A problem has none, and has a Code.
	ID     string `json:"id,omitempty"`
	Code   string `json:"code,omitempty"`
	Device Device `json:"device"`

	// Cause is a few words, such as "Xid 79 (GPU has fallen off the bus)".
	Cause   string `json:"cause"`
	Message string `json:"message,omitempty"`
	Layer   string `json:"layer"`
	State   string `json:"state"`
	Action  string `json:"action"`

	Since metav1.Time `json:"since"`
	// Until is when the device was found well again. It is nil while the incident lasts.
	Until *metav1.Time `json:"until,omitempty"`

	// Hit lists up to MostHit of the containers that lost their work, or that a problem touched.
	Hit      []Hit `json:"hit,omitempty"`
	HitCount int   `json:"hitCount"`
	// Evidence is what a vendor asks for, in Markdown, for a GPU that failed. It names no pod.
	Evidence string `json:"evidence,omitempty"`

	// Progress is what a repair of the device waits for.
	Progress Progress `json:"progress,omitzero"`
}

// IsGPUFailure reports whether the incident left a GPU unable to work, whether or not it still is.
func (s Spec) IsGPUFailure() bool {
	return s.Device.Kind == string(model.SubjectGPU) && s.State == model.Failed.String()
}

// Bounds on a Spec, which the definition enforces.
const (
	MostHit         = 32
	LongestEvidence = 8 << 10
)

// A Device is what broke. Its Kind is "gpu", "nvswitch", "nic" or "node".
type Device struct {
	Kind string `json:"kind"`
	// Name is for people: "GPU 3", or "mlx5_0".
	Name   string `json:"name"`
	UUID   string `json:"uuid,omitempty"`
	Index  *int   `json:"index,omitempty"`
	PCI    string `json:"pci,omitempty"`
	Serial string `json:"serial,omitempty"`
	Model  string `json:"model,omitempty"`
}

// A Hit is one container's part in an incident.
type Hit struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	UID       string `json:"uid,omitempty"`
	Container string `json:"container,omitempty"`
	Owner     string `json:"owner,omitempty"`
	Role      string `json:"role,omitempty"`
}

// Progress is the agent's side of a repair.
type Progress struct {
	// Seen is the node's label as the agent last saw it. The rest is its answer to that.
	Seen Step `json:"seen,omitempty"`
	// IsDrained says that the agent is sure that no pod holds the GPU, and IsNodeDrained that none holds
	// any. A pod that has outlived its eviction's grace period by a minute does not count.
	IsDrained     bool `json:"drained,omitempty"`
	IsNodeDrained bool `json:"nodeDrained,omitempty"`
	// IsReleased says that the agent has let go of the driver.
	IsReleased bool `json:"released,omitempty"`
	// Shortfall says why a GPU that answers again does not count as well.
	Shortfall string `json:"shortfall,omitempty"`
	// ReplacedBy is the UUID of the GPU that has taken this one's slot.
	ReplacedBy string `json:"replacedBy,omitempty"`
}

// Status is the controller's.
type Status struct {
	// NodeGone is when the node was found deleted, or replaced by a namesake.
	NodeGone *metav1.Time `json:"nodeGone,omitempty"`
	Repair   Repair       `json:"repair,omitzero"`
}

// Ended returns when the incident stopped mattering to the cluster, or nil if it lasts.
func (i *GPUIncident) Ended() *metav1.Time {
	if i.Spec.Until != nil {
		return i.Spec.Until
	}
	return i.Status.NodeGone
}
