package record

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A NIC is an RDMA device's identity, problems and history.
type NIC struct {
	Name       string    `json:"name"`
	PCI        string    `json:"pci,omitempty"`
	Product    string    `json:"product,omitempty"`
	Management bool      `json:"management,omitempty"`
	Seen       bool      `json:"seen,omitempty"`     // in this boot
	Accepted   bool      `json:"accepted,omitempty"` // as it is, by an operator
	Movable    bool      `json:"movable,omitempty"`  // its interface has been in a pod
	Away       bool      `json:"away,omitempty"`     // and is now
	Ports      []Port    `json:"ports,omitempty"`
	Problems   []Problem `json:"problems,omitempty"`
}

// A Port is one that has been up.
type Port struct {
	Number   int     `json:"number"`
	BestGbps float64 `json:"bestGbps,omitempty"`

	// The rest is of this boot.
	Seen   bool    `json:"seen,omitempty"` // up
	Up     bool    `json:"up,omitempty"`
	Downed *uint64 `json:"downed,omitempty"` // its own count of lost links
	Drops  []Rise  `json:"drops,omitempty"`
}

// A Rise is a step of a counter.
type Rise struct {
	At Uptime `json:"at"`
	By uint64 `json:"by"`
}

// A BusDevice is a GPU, an NVSwitch or a NIC, and its way to the processor.
type BusDevice struct {
	Kind    string   `json:"kind"`
	Address string   `json:"address"`
	Product string   `json:"product,omitempty"`
	Ports   []string `json:"ports,omitempty"`
	Widest  []int    `json:"widest,omitempty"` // in lanes: its own link, and then each port's
	Seen    bool     `json:"seen,omitempty"`   // in this boot
}

// An Episode is a problem from its start to its end.
type Episode struct {
	Code        string    `json:"code"`
	Layer       string    `json:"layer"`
	SubjectKind string    `json:"subjectKind"`
	SubjectID   string    `json:"subjectID"`
	State       string    `json:"state"`
	Action      string    `json:"action"`
	Event       string    `json:"event,omitempty"`
	Message     string    `json:"message"`
	Since       time.Time `json:"since"`
	Until       time.Time `json:"until,omitzero"`

	GPUPCI     string    `json:"gpuPCI,omitempty"`
	GPUUUID    string    `json:"gpuUUID,omitempty"`
	GPUIndex   *int      `json:"gpuIndex,omitempty"`
	Board      Board     `json:"board,omitzero"`
	NIC        string    `json:"nic,omitempty"` // its address
	Containers []Touched `json:"containers,omitempty"`
}

// Touched is a container's part in an episode.
type Touched struct {
	Container Container `json:"container"`
	Owner     Owner     `json:"owner,omitzero"`
	Gone      bool      `json:"gone,omitempty"`
}

// EpisodeOf returns an episode as it is stored.
func EpisodeOf(from model.Episode) Episode {
	return Episode{
		Code: from.Code, Layer: string(from.Layer), SubjectKind: string(from.Subject.Kind), SubjectID: from.Subject.ID,
		State: from.State.String(), Action: from.Action.String(), Event: from.Event, Message: from.Message, Since: from.Since, Until: from.Until,
		GPUPCI: string(from.GPU.PCI), GPUUUID: from.GPU.UUID, GPUIndex: from.GPU.Index.Pointer(), NIC: string(from.NIC),
		Board:      Board(from.Board),
		Containers: Each(from.Containers, func(c model.Touched) Touched { return Touched{Container(c.ContainerRef), Owner(c.Owner), c.IsGone} }),
	}
}

// Model undoes EpisodeOf.
func (e Episode) Model() model.Episode {
	return model.Episode{
		Problem: model.Problem{
			Check: model.Check{
				Code: e.Code, Layer: model.Layer(e.Layer), State: model.ParseState(e.State), Action: model.ParseAction(e.Action), Event: e.Event,
			},
			Subject: model.Subject{Kind: model.SubjectKind(e.SubjectKind), ID: e.SubjectID}, Message: e.Message, Since: e.Since,
		},
		Until: e.Until, NIC: model.PCIFunction(e.NIC), Board: model.Board(e.Board),
		GPU: model.GPUName{PCI: model.PCI(e.GPUPCI), UUID: e.GPUUUID, Index: model.OptionalOf(e.GPUIndex)},
		Containers: Each(e.Containers, func(c Touched) model.Touched {
			return model.Touched{ContainerRef: model.ContainerRef(c.Container), Owner: model.Owner(c.Owner), IsGone: c.Gone}
		}),
	}
}
