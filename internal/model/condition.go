package model

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// The node conditions that say that hardware is slow or unreliable, though no GPU has failed.
const (
	ConditionDegraded = "GPUDegraded"
	ConditionNetwork  = "GPUNetworkProblem"
)

// A Condition is what a snapshot says of a node condition for which True is bad.
type Condition struct {
	Holds bool
	// IsSure is false for good news that may be mere ignorance, as just after a start.
	IsSure bool
	// Reason is one CamelCase word, and Message names no pod unless a problem's Private does.
	// Both are empty unless it holds.
	Reason, Message string
}

// Condition says whether the node condition of this type holds.
func (s *Snapshot) Condition(name string) Condition {
	if name == ConditionDegraded {
		if message := s.explainDegradedGPUs(); message != "" {
			return Condition{Holds: true, IsSure: true, Reason: ConditionDegraded, Message: message}
		}
	}
	for _, problem := range s.Problems {
		if problem.Condition == name {
			return Condition{Holds: true, IsSure: true, Reason: cmp.Or(problem.Reason, name), Message: problem.Explain()}
		}
	}
	switch name {
	case ConditionDegraded:
		return Condition{IsSure: s.rulesOutDegradation()}
	case ConditionNetwork:
		return Condition{IsSure: s.hasLooked(RDMA)}
	default:
		return Condition{IsSure: true}
	}
}

func (s *Snapshot) explainDegradedGPUs() string {
	var sentences []string
	for _, gpu := range s.GPUs {
		if gpu.State == Degraded || gpu.State == Draining {
			sentences = append(sentences, fmt.Sprintf("%s is %s.", gpu.Name().Short(), gpu.State))
			sentences = append(sentences, gpu.Reasons[:min(len(gpu.Reasons), 1)]...)
		}
	}
	return strings.Join(sentences, " ")
}

func (s *Snapshot) rulesOutDegradation() bool {
	for _, name := range [...]SourceName{KernelLog, NVML, DCGM, PCIe} {
		if s.Sources[name].Starting {
			return false
		}
	}
	return len(s.GPUs) > 0 && !slices.ContainsFunc(s.GPUs, func(gpu GPU) bool { return gpu.State == Unseen })
}

// hasLooked reports whether a source works, or has found that there is nothing to watch.
func (s *Snapshot) hasLooked(name SourceName) bool { return s.Sources[name].State != SourceDown }
