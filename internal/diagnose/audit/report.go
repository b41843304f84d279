package audit

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/protection"
)

// A Report is the result of an audit. Its JSON is promised: fields and checks may
// be added, and never changed.
type Report struct {
	// Namespace is set if only one namespace's workloads were audited.
	Namespace string `json:"namespace,omitempty"`
	GPUNodes  int    `json:"gpuNodes"`
	GPUPods   int    `json:"gpuPods"`
	// Pods says how many of the workloads' GPU pods a fault would restart.
	Pods protection.Counts `json:"pods"`
	// Findings has the most severe first.
	Findings []Finding `json:"findings"`
	// Incomplete names the checks that lacked some of what they need.
	Incomplete []Gap `json:"incomplete"`
	// Assumed is what was taken for granted.
	Assumed []string `json:"assumed,omitempty"`
}

// A Finding is everything that one check found, at one severity.
type Finding struct {
	Check    string   `json:"check"`
	Severity Severity `json:"severity"`
	Summary  string   `json:"summary"`
	// Advice says why it matters, and what to do.
	Advice   string    `json:"advice"`
	Subjects []Subject `json:"subjects"`
}

// A Subject is a node, a budget, or a workload that stands for its pods.
type Subject struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
	Pods      int    `json:"pods,omitempty"`
	Detail    string `json:"detail,omitempty"`
	// Fix is a command, where one will do.
	Fix string `json:"fix,omitempty"`
}

// A Gap is something that could not be read, and the checks that need it.
type Gap struct {
	Reason string   `json:"reason"`
	Checks []string `json:"checks"`
}

// A Severity says how soon a finding needs attention.
type Severity string

// The severities.
const (
	// Error is doing harm now, or will at the next small delay or restart.
	Error Severity = "error"
	// Warning lets the wrong pods onto GPU nodes, or leaves faults unnoticed.
	Warning Severity = "warning"
	// Note may well be meant.
	Note Severity = "note"
	// None is a threshold that no finding reaches.
	None Severity = "none"
)

var mostSevereFirst = []Severity{None, Error, Warning, Note}

func (s Severity) rank() int { return slices.Index(mostSevereFirst, s) }

// ParseThreshold reads a severity, or "none".
func ParseThreshold(text string) (Severity, error) {
	threshold := Severity(strings.ToLower(strings.TrimSpace(text)))
	if threshold.rank() < 0 {
		return "", fmt.Errorf("%q is not a severity; use error, warning, note or none", text)
	}
	return threshold, nil
}

// Reaches reports whether any finding is as severe as threshold.
func (r *Report) Reaches(threshold Severity) bool {
	return slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Severity.rank() <= threshold.rank() })
}
