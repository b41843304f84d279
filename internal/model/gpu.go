package model

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// A GPU is a device, its health and who holds it.
type GPU struct {
	Device
	// ReadAt is when the readings were taken. They outlive the GPU's answers.
	ReadAt time.Time

	State   State
	Action  Action
	Reasons []string
	// Symptoms is what the latest readings hold against it, whether or not that counts yet.
	Symptoms []string
	// Since is when the GPU's health last changed, and Was what it changed from.
	// Losing sight of a GPU is no change in its health.
	Since time.Time
	Was   State
	// Replaces is the UUID of the GPU that was in this slot, if Was is that one's.
	Replaces string
	// Shortfall says why a GPU that answers again does not count as well, or not yet.
	Shortfall string

	Offered  Optional[bool]
	Mismatch Mismatch
	Xids     map[int]int // since boot
	Holders  []Holder
}

// Name returns what people call the GPU.
func (d Device) Name() GPUName { return GPUName{Index: d.Index, UUID: d.UUID, PCI: d.PCI} }

// A Board is what a vendor knows a GPU by. Its incidents keep that, since they outlive it.
type Board struct{ Serial, Model string }

// A GPUName is as much as is known of which GPU, or which NVSwitch, is meant.
type GPUName struct {
	Index  Optional[int]
	UUID   string
	PCI    PCI
	Switch bool
}

// ID is the UUID, or the PCI address if there is none.
func (n GPUName) ID() string {
	if n.UUID != "" {
		return n.UUID
	}
	return string(n.PCI)
}

// Matches reports whether text is the UUID, the index or the PCI address.
func (n GPUName) Matches(text string) bool {
	if pci, ok := ParsePCI(text); ok {
		return pci == n.PCI
	}
	return text != "" && strings.EqualFold(text, n.UUID) || n.Index.Known && text == strconv.Itoa(n.Index.Value)
}

// Short leaves the UUID out where the index will do.
func (n GPUName) Short() string {
	if n.Index.Known {
		n.UUID = ""
	}
	return n.String()
}

func (n GPUName) String() string {
	switch {
	case n.Switch:
		return "NVSwitch " + n.PCI.BusID()
	case n.Index.Known && n.UUID != "":
		return fmt.Sprintf("GPU %d %s", n.Index.Value, n.UUID)
	case n.UUID != "":
		return n.UUID // which begins with "GPU-"
	case n.Index.Known:
		return fmt.Sprintf("GPU %d", n.Index.Value)
	case n.PCI != "":
		return "GPU at PCI " + n.PCI.BusID()
	default:
		return "an unnamed GPU"
	}
}

// A Holder is a container that was given a GPU, or a share of one.
type Holder struct {
	ContainerRef
	Owner       Owner
	Since       time.Time // when the agent first saw it there
	Devices     []string  // the kubelet's IDs for its share
	MemoryBytes Optional[uint64]
}
