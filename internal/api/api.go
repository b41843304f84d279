// Package api holds what gpuwitness promises to other programs: its JSON and
// the names of its Events. Fields and names may be added, and never changed.
package api

import (
	"maps"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// GPUs is the answer of /gpus.
type GPUs struct {
	Node          string       `json:"node"`
	DriverVersion string       `json:"driverVersion,omitempty"`
	Sources       Sources      `json:"sources"`
	Journal       Source       `json:"journal"`
	DevicePlugin  DevicePlugin `json:"devicePlugin"`
	Problems      []Problem    `json:"problems"`
	GPUs          []GPU        `json:"gpus"`
	NICs          []NIC        `json:"nics"`
	Unresolved    []Unresolved `json:"unresolved,omitempty"`
}

// A Problem is trouble that lasts, such as a hot GPU or a device plugin that is down.
type Problem struct {
	Code    string    `json:"code"`
	Layer   string    `json:"layer"`
	Subject Subject   `json:"subject"`
	State   string    `json:"state"`
	Action  string    `json:"action"`
	Message string    `json:"message"`
	Since   time.Time `json:"since"`
}

// A Subject is what has a problem: a "gpu" by its UUID or else its PCI address, a "nic" or the
// "node" by its name, or a "pod" by its UID, which only callers on the node are told.
type Subject struct {
	Kind string `json:"kind"`
	ID   string `json:"id"`
}

// Sources is the state of everything that the agent reads.
type Sources map[model.SourceName]Source

// Names lists the sources in the order to show them in: those of Xids first, and new ones last.
func (s Sources) Names() []model.SourceName {
	names := []model.SourceName{model.KernelLog, model.NVML, model.DCGM, model.PodResources, model.Kubernetes}
	for _, name := range slices.Sorted(maps.Keys(s)) {
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// A Source is "ok", "down" or "off".
type Source struct {
	State  string `json:"state"`
	Detail string `json:"detail"`
	// Released says that it is off only while the agent has let go of the driver.
	Released bool `json:"released,omitempty"`
}

// DevicePlugin is "registered", "down" or "unknown".
type DevicePlugin struct {
	State   string     `json:"state"`
	Cause   string     `json:"cause,omitempty"` // one word, while it is down
	Detail  string     `json:"detail,omitempty"`
	Since   time.Time  `json:"since,omitzero"`
	LastGap *PluginGap `json:"lastGap,omitempty"`
}

// A PluginGap is a time without a working device plugin that has ended.
type PluginGap struct {
	Began   time.Time `json:"began"`
	Seconds float64   `json:"seconds"`
	Cause   string    `json:"cause,omitempty"` // none if it healed before it was an alarm
}

// A GPU is one device. A null is something that the agent cannot tell.
type GPU struct {
	Index   *int        `json:"index"`
	UUID    string      `json:"uuid"`
	PCI     string      `json:"pci"`
	Model   string      `json:"model"`
	Serial  string      `json:"serial"`
	VBIOS   string      `json:"vbios,omitempty"`
	State   string      `json:"state"`
	Action  string      `json:"action"`
	Advice  string      `json:"advice,omitempty"`
	Reasons []string    `json:"reasons"`
	Offered *bool       `json:"offered"`
	Xids    map[int]int `json:"xids"`
	Holders []Holder    `json:"holders"`

	// Mismatch is "still-offered" or "withheld" where the plugin disagrees with State.
	Mismatch string `json:"mismatch,omitempty"`

	// Lost says that the driver gets no answer. The readings are then the last ones.
	Lost   bool      `json:"lost,omitempty"`
	ReadAt time.Time `json:"readAt,omitzero"`
	Readings
}

// A Container names a container. Callers from outside the node get it empty.
type Container struct {
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod,omitempty"`
	UID       string `json:"uid,omitempty"`
	Container string `json:"container,omitempty"`
	Owner     string `json:"owner,omitempty"`
}

// A Holder is a container that was given a GPU, or a share of one.
type Holder struct {
	Container
	Since       time.Time `json:"since"`
	Devices     []string  `json:"devices"`
	MemoryBytes *uint64   `json:"memoryBytes,omitempty"`
}

// Unresolved is a device whose ID matches no known GPU.
type Unresolved struct {
	Container
	Resource string `json:"resource"`
	Device   string `json:"device"`
}

// Incidents is the answer of /incidents, newest first.
type Incidents struct {
	Incidents []Incident `json:"incidents"`
	// Problems are those of the hardware and the network, past and present.
	Problems []Episode `json:"problems,omitempty"`
	// Truncated says that older ones match too, beyond the limit.
	Truncated bool `json:"truncated,omitempty"`
}

// An Incident is one GPU's faults, close together in time.
type Incident struct {
	ID        string    `json:"id"`
	FirstSeen time.Time `json:"firstSeen,omitzero"`
	LastSeen  time.Time `json:"lastSeen,omitzero"`
	GPU       string    `json:"gpu"`
	GPUIndex  *int      `json:"gpuIndex,omitempty"`
	PCI       string    `json:"pci,omitempty"`
	Switch    bool      `json:"switch,omitempty"`
	Historic  bool      `json:"historic,omitempty"`
	Drill     bool      `json:"drill,omitempty"`
	Codes     []int     `json:"codes"`
	Count     int       `json:"count"`
	Faults    []Tally   `json:"faults"` // in the order first seen

	Cause   string `json:"cause"`
	Meaning string `json:"meaning"`
	Reach   string `json:"reach"`
	State   string `json:"state"`
	Action  string `json:"action"`
	Advice  string `json:"advice"`
	Note    string `json:"note,omitempty"`

	// Evidence lists the grounds on which runs were failed. Doubt says why none was.
	Evidence []string `json:"evidence"`
	Doubt    string   `json:"doubt,omitempty"`

	Containers []Involved `json:"containers"`
	Lines      []string   `json:"lines"`
}

// A Tally counts the reports of one kind and code within an incident.
type Tally struct {
	Kind      string    `json:"kind"` // a model.FaultKind, such as "xid" or "off-bus"
	Code      int       `json:"code"` // 0 unless it is an Xid or SXid
	Count     int       `json:"count"`
	FirstSeen time.Time `json:"firstSeen,omitzero"`
	LastSeen  time.Time `json:"lastSeen,omitzero"`
}

// Involved is a container's part in an incident.
type Involved struct {
	Container
	Role     string `json:"role"`
	Evidence string `json:"evidence,omitempty"`
}
