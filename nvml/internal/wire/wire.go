// Package wire holds what gpuwitness-driver and the agent tell each other: one Message
// or Order of JSON on each line. Times are nanoseconds on the boot clock.
//
// Both ends are built together, so nothing here has to stay as it is.
package wire

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// MaxLine is the most bytes that a line may have.
const MaxLine = 16 << 20

// An Order is what the agent tells the child.
type Order struct {
	IsCalm bool `json:"calm"`
}

// A Message has one of its fields set.
type Message struct {
	Inventory *Inventory       `json:"inventory,omitempty"`
	SameUsers *model.SameUsers `json:"sameUsers,omitempty"`
	Event     *model.Fault     `json:"event,omitempty"` // an Xid, or word that a GPU is unavailable
	NoAnswer  *model.NoAnswer  `json:"noAnswer,omitempty"`
	Samples   *Samples         `json:"samples,omitempty"`
	// Failure says why the child is about to exit, and what to do about it.
	Failure string `json:"failure,omitempty"`
}

// IsHeartbeat reports whether a message shows that no call of the child's has hung.
func (m Message) IsHeartbeat() bool {
	return m.SameUsers != nil || m.Samples != nil || m.Inventory != nil && !m.Inventory.Stalled
}

// An Inventory is one reading of every GPU.
type Inventory struct {
	Began         time.Duration `json:"began"`
	DriverVersion string        `json:"driverVersion,omitempty"`
	Devices       []Device      `json:"devices"`
	// Stalled says that a wait for events is overdue, so that this inventory is no
	// sign of health.
	Stalled bool `json:"stalled,omitempty"`
	// Fragile says that a GPU would need a reset if the child were to end.
	Fragile bool `json:"fragile,omitempty"`
	// Lacking names what a source that works cannot give, and why.
	Lacking string `json:"lacking,omitempty"`
}

// A Device is what is known of the GPU at one index. One that never answered
// has no PCI address.
type Device struct {
	model.Device
	// Unheard says why this GPU's Xids would not arrive. It is empty if they would.
	Unheard string `json:"unheard,omitempty"`
}

// How far back the child looks among the Xids that DCGM holds.
const (
	// Overlap is how far a reading reaches into the time of the one before, since
	// DCGM stamps a sample first and stores it later.
	Overlap = 10 * time.Second
	// Horizon is how far back a sweep reaches.
	Horizon = time.Hour
)

// Replay is how long after a connection the engine, which may have only just started,
// can still be storing the old Xids in the kernel log. It stores them once a second.
const Replay = 5 * time.Second

// Samples is one reading of the Xids that DCGM holds. Readings overlap.
type Samples struct {
	Began time.Duration `json:"began"`
	Ended time.Duration `json:"ended"`
	// Booted is the wall clock less the boot clock. It changes when the former steps.
	Booted time.Duration `json:"booted"`
	// Swept lists the GPUs that were read back to the Horizon. A child's first
	// reading is such a sweep.
	Swept []model.PCI `json:"swept,omitempty"`
	Xids  []Sample    `json:"xids,omitempty"`
}

// A Sample is an Xid as DCGM stores it.
type Sample struct {
	PCI             model.PCI           `json:"pci"`
	Code            int                 `json:"code"`
	GPUInstance     model.Optional[int] `json:"gi,omitzero"`
	ComputeInstance model.Optional[int] `json:"ci,omitzero"`
	Stamp           time.Duration       `json:"stamp"` // since 1970, on the wall clock
}
