// Package record holds what the journal stores, as JSON.
//
// Every later release must read what these types wrote: a field may be added,
// and none may be renamed or change its meaning. Durations are nanoseconds on
// the boot clock, and mean something only within the boot that State names.
package record

import (
	"net/netip"
	"time"
)

// Changes is what has happened since the journal was last written. It is stored
// whole or not at all, which keeps the log's cursor in step with its faults.
type Changes struct {
	State     State
	Incidents []Incident
}

// State is all that is remembered of a node, but for its incidents.
type State struct {
	BootID string    `json:"bootID"`
	Saved  Moment    `json:"saved"`
	Steady Uptime    `json:"wallSteady"` // since when the wall clock had not stepped
	Log    *Position `json:"log,omitempty"`

	DriverVersion string        `json:"driverVersion,omitempty"`
	GPUs          []GPU         `json:"gpus,omitempty"`
	Holders       []Holder      `json:"holders,omitempty"`
	Pods          []Pod         `json:"pods,omitempty"`
	MPS           bool          `json:"mps,omitempty"`
	NewestRun     Uptime        `json:"newestRun,omitempty"`
	NodeImpacts   []Impact      `json:"nodeStrikes,omitempty"`
	Attributions  []Attribution `json:"charges,omitempty"`
	Conditions    []Problem     `json:"conditions,omitempty"` // those that are no GPU's
	Escalations   []Escalation  `json:"escalations,omitempty"`
	// Rejudging says that an earlier State was lost, and the log has yet to be judged again.
	Rejudging bool     `json:"rejudging,omitempty"`
	LogGap    *Instant `json:"logGap,omitempty"` // the latest
	Plugin    Plugin   `json:"plugin,omitzero"`
	// LastIncident is the highest serial number given out.
	LastIncident uint64 `json:"lastIncident,omitempty"`

	NICs []NIC       `json:"nics,omitempty"`
	Bus  []BusDevice `json:"bus,omitempty"`
	// BootGraceEnds is until when the NICs of an earlier boot are waited for.
	BootGraceEnds Uptime    `json:"bootGraceEnds,omitempty"`
	Episodes      []Episode `json:"episodes,omitempty"`
}

// Uptime is a reading of the boot clock.
type Uptime = time.Duration

// A Moment is one instant on both clocks.
type Moment struct {
	Boot Uptime    `json:"boot"`
	Wall time.Time `json:"wall"`
}

// A Window bounds when something happened.
type Window struct {
	After Uptime `json:"after"`
	By    Uptime `json:"by"`
}

// An Instant is a Window, and the stamp of the record if the kernel log told of it.
type Instant struct {
	Window
	Stamp *time.Duration `json:"stamp,omitempty"`
}

// A Position is how far the kernel log has been read.
type Position struct {
	Records  bool          `json:"records,omitempty"` // whether it had held any
	Sequence uint64        `json:"sequence"`
	Stamp    time.Duration `json:"stamp"`
	Empty    Uptime        `json:"empty"`
	Lost     uint64        `json:"lost,omitempty"`
	// A record with the stamp AnchorStamp was logged within Anchor.
	AnchorStamp time.Duration `json:"anchorStamp,omitempty"`
	Anchor      Window        `json:"anchor,omitzero"`
}

// A GPU is a device's identity, health and history.
type GPU struct {
	PCI    string `json:"pci"`
	UUID   string `json:"uuid,omitempty"`
	Index  *int   `json:"index,omitempty"`
	Minor  *int   `json:"minor,omitempty"`
	Model  string `json:"model,omitempty"`
	Serial string `json:"serial,omitempty"`
	VBIOS  string `json:"vbios,omitempty"`

	Lost        bool              `json:"lost,omitempty"`
	Unconfirmed bool              `json:"unconfirmed,omitempty"` // not seen since the boot
	Answered    *Uptime           `json:"answered,omitempty"`
	ReadAt      time.Time         `json:"readAt,omitzero"`
	Counters    map[string]uint64 `json:"counters,omitempty"`
	Instances   []Instance        `json:"instances,omitempty"`
	Links       []Link            `json:"links,omitempty"`
	Users       []User            `json:"users,omitempty"`
	Worked      Uptime            `json:"worked,omitempty"`     // when its newest known process started
	Struck      Uptime            `json:"struck,omitempty"`     // when a fault last failed all its holders
	WidestLink  int               `json:"widestLink,omitempty"` // in PCIe lanes

	MostLinks int       `json:"mostLinks,omitempty"` // NVLinks up at once, in any boot
	Accepted  bool      `json:"accepted,omitempty"`  // as it is, by an operator
	Comeback  *Comeback `json:"comeback,omitempty"`

	State      string      `json:"state"`
	Was        string      `json:"was"`
	Since      time.Time   `json:"since,omitzero"`
	Replaces   string      `json:"replaces,omitempty"`
	Problems   []Damage    `json:"problems,omitempty"`
	Conditions []Problem   `json:"conditions,omitempty"`
	Checks     []Problem   `json:"checks,omitempty"` // those that release 0.1.0 would not know how to end
	Xids       map[int]int `json:"xids,omitempty"`
	Impacts    []Impact    `json:"strikes,omitempty"`
	Offer      Offer       `json:"offer,omitzero"`

	Recoveries []time.Time          `json:"recoveries,omitempty"`
	Faulted    map[string]time.Time `json:"faulted,omitempty"` // when each workload last did
}

// A Comeback marks a GPU that must be verified when it next answers.
type Comeback struct {
	FailedAt time.Time `json:"failedAt,omitzero"` // zero if it had not failed
	Lanes    int       `json:"lanes,omitempty"`   // its PCIe width before
}

// An Instance is a MIG device.
type Instance struct {
	UUID            string `json:"uuid"`
	GPUInstance     int    `json:"gi"`
	ComputeInstance int    `json:"ci"`
	Profile         string `json:"profile,omitempty"`
	ProfileID       *int   `json:"profileID,omitempty"`
	Start           *int   `json:"start,omitempty"`
}

// A Link is an NVLink that has been up.
type Link struct {
	Index      int    `json:"index"`
	RemotePCI  string `json:"pci,omitempty"`
	RemotePort *int   `json:"port,omitempty"`
}

// A Process is a program and its container.
type Process struct {
	PID         int    `json:"pid"`
	Started     Uptime `json:"started"`
	PodUID      string `json:"podUID,omitempty"`
	ContainerID string `json:"containerID,omitempty"`
}

// A User is a process that was seen on a GPU.
type User struct {
	Process
	Seen      Uptime `json:"seen"`
	MPSClient bool   `json:"mps,omitempty"`
	Unplaced  bool   `json:"unplaced,omitempty"` // only its pid is known
	Named     Uptime `json:"named,omitempty"`    // when a fault last named its channel
	Culprit   bool   `json:"culprit,omitempty"`
}

// A Damage is a fault's lasting effect on a GPU.
type Damage struct {
	Cause          Diagnosis `json:"cause"`
	Historic       bool      `json:"historic,omitempty"`
	At             Uptime    `json:"at,omitempty"`
	CuredIfAnswers *Uptime   `json:"curedIfAnswers,omitempty"`
}

// A Problem is what a check has raised.
type Problem struct {
	Name     string `json:"name"` // the check's name in release 0.1.0, or else its code
	State    string `json:"state"`
	Action   string `json:"action"`
	Reason   string `json:"reason"`
	LastSeen Uptime `json:"lastSeen,omitempty"`
	// Check holds the rest, which release 0.1.0 did not store.
	Check *Check `json:"check,omitempty"`
}

// A Check is what a problem needs until its source reports it again.
type Check struct {
	Layer          string        `json:"layer"`
	Since          time.Time     `json:"since"`
	ClearAfter     time.Duration `json:"clearAfter,omitempty"`
	SurvivesReboot bool          `json:"survivesReboot,omitempty"`
	Event          string        `json:"event,omitempty"`
	EventOnce      bool          `json:"eventOnce,omitempty"`
	NodeCondition  string        `json:"nodeCondition,omitempty"`
	Cause          string        `json:"cause,omitempty"` // that condition's reason
	Headline       string        `json:"headline,omitempty"`
	SubjectKind    string        `json:"subjectKind,omitempty"`
	SubjectID      string        `json:"subjectID,omitempty"`
}

// An Impact fails the runs that had started by After.
type Impact struct {
	Target   Container `json:"target,omitzero"` // empty for every holder
	Role     string    `json:"role"`
	Evidence string    `json:"evidence,omitempty"`
	Cause    Diagnosis `json:"cause"`
	After    Uptime    `json:"after"`
	Window   Window    `json:"window"` // when it most likely happened
	Incident uint64    `json:"incident"`
	PCI      string    `json:"pci"`
}

// An Attribution is a fault that is waiting to be laid on a container.
type Attribution struct {
	Impact
	GPUInstance     *int     `json:"gi,omitempty"`
	ComputeInstance *int     `json:"ci,omitempty"`
	Process         *Process `json:"process,omitempty"`
	Doubt           *Process `json:"doubt,omitempty"`   // has the pid, but may not be that process
	Certain         bool     `json:"certain,omitempty"` // that the channel is that process's
	Alive           Uptime   `json:"alive,omitempty"`   // when that process was last seen
	Comm            string   `json:"comm,omitempty"`
	Read            Uptime   `json:"read,omitempty"`
	Began           Uptime   `json:"began,omitempty"`   // the fault that it belongs to
	Partial         bool     `json:"partial,omitempty"` // that fault's first line was not seen
	Watched         bool     `json:"watched,omitempty"`
	Due             Uptime   `json:"due"`
}

// An Escalation is a fault that may yet turn out to have taken the whole GPU.
type Escalation struct {
	Impact
	Mild     Diagnosis `json:"mild"`
	At       Instant   `json:"at"`
	Historic bool      `json:"historic,omitempty"`
	Answered bool      `json:"answered,omitempty"`
}

// A Container names a container.
type Container struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	UID       string `json:"uid,omitempty"`
	Container string `json:"container"`
}

// An Owner is a pod's workload.
type Owner struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Name       string `json:"name"`
	UID        string `json:"uid"`
	Deployment string `json:"deployment,omitempty"`
}

// A Holder is a container and the time for which it held its devices.
type Holder struct {
	Container Container `json:"container"`
	Owner     Owner     `json:"owner,omitzero"`
	Devices   []Device  `json:"devices"`
	Since     Moment    `json:"since"`
	Left      *Uptime   `json:"left,omitempty"`
	SeenOn    []string  `json:"seenOn,omitempty"` // the UUIDs of GPUs
}

// A Device is the kubelet's ID for a device, and what it says.
type Device struct {
	Resource        string `json:"resource"`
	ID              string `json:"id"`
	UUID            string `json:"uuid,omitempty"`
	Minor           *int   `json:"minor,omitempty"`
	InstanceUUID    string `json:"instanceUUID,omitempty"`
	GPUInstance     *int   `json:"gi,omitempty"`
	ComputeInstance *int   `json:"ci,omitempty"`
	ProfileID       *int   `json:"profileID,omitempty"`
	Start           *int   `json:"start,omitempty"`
	Annotated       bool   `json:"annotated,omitempty"`
	Replica         bool   `json:"replica,omitempty"`
}

// A Pod is one that holds a GPU or was hit on one.
type Pod struct {
	Namespace  string              `json:"namespace"`
	Name       string              `json:"name"`
	UID        string              `json:"uid"`
	Owner      Owner               `json:"owner,omitzero"`
	Finished   bool                `json:"finished,omitempty"`
	FirstSeen  Uptime              `json:"firstSeen"`
	Runs       map[string][]Run    `json:"runs,omitempty"` // by container
	Granted    map[string][]string `json:"granted,omitempty"`
	Claimed    map[string][]string `json:"claimed,omitempty"` // DRA devices, by container
	Fractional bool                `json:"fractional,omitempty"`
	Addresses  []netip.Addr        `json:"addresses,omitempty"`
}

// A Run is one start of a container, by its pod's status and on the boot clock.
type Run struct {
	ContainerID string    `json:"containerID"`
	Started     time.Time `json:"started"`
	Finished    time.Time `json:"finished,omitzero"`
	Start       Window    `json:"start"`
	End         Window    `json:"end"`
}

// A Report is what was last written to one Event.
type Report struct {
	Digest string    `json:"digest"` // of its message
	Count  int       `json:"count"`
	At     time.Time `json:"at"`
}
