package record

import (
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// An Incident is one GPU's faults.
type Incident struct {
	// Serial numbers a node's incidents in the order in which they opened.
	Serial   uint64    `json:"serial"`
	ID       string    `json:"id"`
	PCI      string    `json:"pci,omitempty"`
	UUID     string    `json:"uuid,omitempty"`
	Index    *int      `json:"index,omitempty"`
	Switch   bool      `json:"switch,omitempty"`
	First    time.Time `json:"first"`
	Last     time.Time `json:"last"`
	Lasts    bool      `json:"lasts,omitempty"`
	Until    time.Time `json:"until,omitzero"`
	Board    Board     `json:"board,omitzero"`
	Historic bool      `json:"historic,omitempty"`
	Drill    bool      `json:"drill,omitempty"`

	Cause      Diagnosis     `json:"cause"`
	State      string        `json:"state"`
	Action     string        `json:"action"`
	PID        int           `json:"pid,omitempty"`
	Comm       string        `json:"comm,omitempty"`
	Tallies    []Tally       `json:"tallies,omitempty"`
	Containers []Involvement `json:"containers,omitempty"`
	Doubt      string        `json:"doubt,omitempty"`
	Unassigned string        `json:"unassigned,omitempty"`
	Lines      []string      `json:"lines,omitempty"`

	Progress Progress `json:"progress,omitzero"`
}

// A Board is a GPU's serial number and model.
type Board struct {
	Serial string `json:"serial,omitempty"`
	Model  string `json:"model,omitempty"`
}

// Progress is what an incident needs in order to go on after a restart.
type Progress struct {
	BootID         string         `json:"bootID"`
	Span           Window         `json:"span"`
	LastException  *Uptime        `json:"lastException,omitempty"`
	ExceptionStamp *time.Duration `json:"exceptionStamp,omitempty"`
	Origin         *Origin        `json:"origin,omitempty"`
	Containment    *Instant       `json:"containment,omitempty"`
	LastTimeout    *Instant       `json:"lastTimeout,omitempty"`
	Timeouts       int            `json:"timeouts,omitempty"`
	Upset          *Upset         `json:"upset,omitempty"`
	LinkDown       *Instant       `json:"linkDown,omitempty"`
	LastLoss       *Uptime        `json:"lastLoss,omitempty"`
	Reports        []Reports      `json:"reports,omitempty"`
	Logged         *Signal        `json:"logged,omitempty"` // the root cause that the agent's log has
}

// An Upset is trouble on the way to a GPU, to which later Xids may be put down.
type Upset struct {
	Kind string  `json:"kind"`
	At   Instant `json:"at"`
}

// An Origin is the latest fault of one process, to which later lines may belong.
type Origin struct {
	At      Instant `json:"at"`
	After   Uptime  `json:"after"`
	Named   bool    `json:"named,omitempty"`
	Partial bool    `json:"partial,omitempty"`
}

// Reports is how often the sources made one report.
type Reports struct {
	Signal
	PCI      string         `json:"pci,omitempty"`
	BySource map[string]int `json:"bySource"`
	Leader   string         `json:"leader"`
	Highest  int            `json:"highest"`
	Lines    int            `json:"lines,omitempty"`
}

// A Signal is what a fault says.
type Signal struct {
	Kind string `json:"kind"`
	Code int    `json:"code,omitempty"`
}

// A Tally counts one signal.
type Tally struct {
	Signal
	Count int       `json:"count"`
	First time.Time `json:"first,omitzero"`
	Last  time.Time `json:"last,omitzero"`
}

// A Diagnosis is what a fault was taken to mean when it happened.
type Diagnosis struct {
	Signal
	Switch  string `json:"switch,omitempty"`
	Name    string `json:"name"`
	Meaning string `json:"meaning"`
	Reach   string `json:"reach"`
	State   string `json:"state"`
	Action  string `json:"action"`
	Weight  int    `json:"weight"`
}

// An Involvement is a container's part in an incident.
type Involvement struct {
	Container Container `json:"container"`
	Owner     Owner     `json:"owner,omitzero"`
	Role      string    `json:"role"`
	Evidence  string    `json:"evidence,omitempty"`
	// Cause is left out if it is the incident's own.
	Cause *Diagnosis `json:"cause,omitempty"`
}

// IsNoise reports whether the incident left its GPU no worse off. Those are the
// first to go when the journal is full.
func (i Incident) IsNoise() bool { return i.State == model.Healthy.String() }

// IncidentOf returns an incident as it is stored, without its Progress.
func IncidentOf(from *model.Incident) Incident {
	return Incident{
		Serial: from.Serial, ID: from.ID,
		PCI: string(from.GPU.PCI), UUID: from.GPU.UUID, Index: from.GPU.Index.Pointer(), Switch: from.GPU.Switch,
		First: from.First, Last: from.Last, Historic: from.Historic, Drill: from.Drill,
		Lasts: from.Lasts, Until: from.Until, Board: Board(from.Board),
		Cause: DiagnosisOf(from.Cause), State: from.State.String(), Action: from.Action.String(),
		PID: from.PID, Comm: from.Comm, Doubt: string(from.Doubt), Unassigned: from.Unassigned, Lines: slices.Clone(from.Lines),
		Tallies: Each(from.Tallies, func(tally model.Tally) Tally {
			return Tally{SignalOf(tally.Signal), tally.Count, tally.First, tally.Last}
		}),
		Containers: Each(from.Containers, func(part model.Involvement) Involvement {
			stored := Involvement{
				Container: Container(part.ContainerRef), Owner: Owner(part.Owner),
				Role: part.Role.String(), Evidence: string(part.Evidence),
			}
			if part.Cause != from.Cause {
				stored.Cause = new(DiagnosisOf(part.Cause))
			}
			return stored
		}),
	}
}

// Model undoes IncidentOf.
func (i Incident) Model() *model.Incident {
	return &model.Incident{
		Serial: i.Serial, ID: i.ID,
		GPU:   model.GPUName{PCI: model.PCI(i.PCI), UUID: i.UUID, Index: model.OptionalOf(i.Index), Switch: i.Switch},
		First: i.First, Last: i.Last, Historic: i.Historic, Drill: i.Drill,
		Lasts: i.Lasts, Until: i.Until, Board: model.Board(i.Board),
		Cause: i.Cause.Model(), State: model.ParseState(i.State), Action: model.ParseAction(i.Action),
		PID: i.PID, Comm: i.Comm, Doubt: model.Doubt(i.Doubt), Unassigned: i.Unassigned, Lines: i.Lines,
		Tallies: Each(i.Tallies, func(tally Tally) model.Tally {
			return model.Tally{Signal: tally.Model(), Count: tally.Count, First: tally.First, Last: tally.Last}
		}),
		Containers: Each(i.Containers, func(part Involvement) model.Involvement {
			cause := i.Cause
			if part.Cause != nil {
				cause = *part.Cause
			}
			return model.Involvement{
				ContainerRef: model.ContainerRef(part.Container), Owner: model.Owner(part.Owner),
				Role: model.ParseRole(part.Role), Cause: cause.Model(), Evidence: model.Evidence(part.Evidence),
			}
		}),
	}
}
