package model

import "strings"

// A Snapshot is all that is known of a node at one moment. It never changes.
type Snapshot struct {
	Sources       map[SourceName]SourceStatus
	DriverVersion string
	GPUs          []GPU
	NICs          []NIC
	Unresolved    []Claim     // devices whose GPU cannot be told
	Incidents     []*Incident // oldest first
	Problems      []Problem   // the gravest first
	Episodes      []Episode   // oldest first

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
