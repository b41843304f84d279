package model

import (
	"slices"
	"time"
)

// An Incident groups one GPU's faults for people.
type Incident struct {
	Serial      uint64 // counts up on each node
	ID          string
	GPU         GPUName
	Board       Board
	First, Last time.Time
	// Lasts says that the GPU is still as bad as the incident left it, and Until is when that
	// ended. An incident that left no GPU worse off has neither.
	Lasts    bool
	Until    time.Time
	Historic bool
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

// Advice is the incident's action as a sentence.
func (i *Incident) Advice() string { return i.Cause.Kind.Advice(i.Action) }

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

// AddTally counts more of one signal.
func (i *Incident) AddTally(signal Signal, added int, at time.Time) {
	n := slices.IndexFunc(i.Tallies, func(tally Tally) bool { return tally.Signal == signal })
	if n < 0 {
		n, i.Tallies = len(i.Tallies), append(i.Tallies, Tally{Signal: signal, First: at})
	}
	i.Tallies[n].Count += added
	i.Tallies[n].Last = at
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
