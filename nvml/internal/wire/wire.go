// Package wire holds what gpuwitness-driver tells the agent: one Message of
// JSON on each line. Times are nanoseconds on the boot clock.
//
// Both ends are built together, so nothing here has to stay as it is.
package wire

import (
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// MaxLine is the most bytes that a line may have.
const MaxLine = 1 << 20

// A Message has one of its fields set.
type Message struct {
	Inventory *Inventory `json:"inventory,omitempty"`
	Xid       *Xid       `json:"xid,omitempty"`
	// Failure is the child's last word: the cause and the cure.
	Failure string `json:"failure,omitempty"`
}

// An Inventory is one reading of every GPU. It is also the heartbeat.
type Inventory struct {
	Began         time.Duration `json:"began"`
	DriverVersion string        `json:"driverVersion,omitempty"`
	Devices       []Device      `json:"devices"`
	// Stalled says that a wait for events has not returned since the last
	// inventory, so that this one is no sign of health.
	Stalled bool `json:"stalled,omitempty"`
}

// A Device is what is known of the GPU at one index. One that never answered
// has no PCI address.
type Device struct {
	model.Device
	// Unheard says why this GPU's Xids would not arrive. It is empty if they would.
	Unheard string `json:"unheard,omitempty"`
}

// An Xid is one event, which happened after After and by By.
type Xid struct {
	PCI             model.PCI           `json:"pci"`
	Code            int                 `json:"code"`
	GPUInstance     model.Optional[int] `json:"gi,omitzero"`
	ComputeInstance model.Optional[int] `json:"ci,omitzero"`
	After           time.Duration       `json:"after"`
	By              time.Duration       `json:"by"`
}
