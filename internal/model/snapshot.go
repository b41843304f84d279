package model

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A Snapshot is all that is known of a node at one moment. It never changes.
type Snapshot struct {
	Sources       map[SourceName]SourceStatus
	DriverVersion string
	GPUs          []GPU
	Unresolved    []Claim     // devices whose GPU cannot be told
	Incidents     []*Incident // oldest first
	Problems      []Problem   // the gravest first

	Plugin Plugin

	// Blindness says why faults would go unnoticed or unassigned, if they would.
	Blindness string
}

// ExplainBlindness adds to Blindness the cause and cure of each source behind it.
func (s *Snapshot) ExplainBlindness() string {
	parts := []string{s.Blindness}
	for _, name := range [...]SourceName{KernelLog, NVML, DCGM, PodResources} {
		if source := s.Sources[name]; source.State == SourceDown {
			parts = append(parts, string(name)+": "+source.Detail)
		}
	}
	return strings.Join(parts, "; ")
}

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

	Offered  Optional[bool]
	Mismatch Mismatch
	Xids     map[int]int // since boot
	Holders  []Holder
}

// Name returns what people call the GPU.
func (d Device) Name() GPUName { return GPUName{Index: d.Index, UUID: d.UUID, PCI: d.PCI} }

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

// An Incident groups one GPU's faults for people.
type Incident struct {
	Serial      uint64 // counts up on each node
	ID          string
	GPU         GPUName
	First, Last time.Time
	Historic    bool
	// Drill marks a pretend fault, which must lead to nothing but its own restart.
	Drill bool

	Cause  Diagnosis
	State  State  // the worst that any of its faults says of the GPU
	Action Action // likewise
	PID    int    // from the line of the root cause, where a pid means something
	Comm   string

	Tallies    []Tally // in the order first seen
	Containers []Involvement
	// Doubt is why no container was charged, if one might have been, and Unassigned
	// says so in words.
	Doubt      Doubt
	Unassigned string
	Lines      []string
}

// Count returns the number of faults in the incident.
func (i *Incident) Count() int {
	count := 0
	for _, tally := range i.Tallies {
		count += tally.Count
	}
	return max(count, 1) // a GPU that NVML finds lost has no line to count
}

// Evidence returns the grounds on which the incident failed runs, each once.
func (i *Incident) Evidence() (kinds []Evidence) {
	for _, hit := range i.Containers {
		if hit.Evidence != "" && !slices.Contains(kinds, hit.Evidence) {
			kinds = append(kinds, hit.Evidence)
		}
	}
	return kinds
}

// HitAnyone reports whether a container lost its work to the incident.
func (i *Incident) HitAnyone() bool {
	return slices.ContainsFunc(i.Containers, func(c Involvement) bool { return c.Role != Bystander })
}

// Note says why the incident names no container that lost its work, if it is known.
func (i *Incident) Note() string {
	switch {
	case i.Historic:
		return "It was in the log before the agent started, and restarts nothing."
	case i.HitAnyone():
		return ""
	default:
		return i.Unassigned
	}
}

// TallyOf returns the incident's tally of one signal, which is empty if it has none.
func (i *Incident) TallyOf(signal Signal) Tally {
	for _, tally := range i.Tallies {
		if tally.Signal == signal {
			return tally
		}
	}
	return Tally{}
}

// A Tally is the highest count of one signal that any one source saw.
type Tally struct {
	Signal
	Count       int
	First, Last time.Time
}

// An Involvement is a container's part in an incident, and the fault that gave
// it that part, which need not be the root cause.
type Involvement struct {
	ContainerRef
	Owner    Owner
	Role     Role
	Cause    Diagnosis
	Evidence Evidence // none for a bystander
}
