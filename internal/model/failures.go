package model

import (
	"fmt"
	"slices"
	"strings"
)

// FailedGPUs returns the GPUs that are known to be failed.
func (s *Snapshot) FailedGPUs() (failed []GPU) {
	for _, gpu := range s.GPUs {
		if gpu.State == Failed {
			failed = append(failed, gpu)
		}
	}
	return failed
}

// RulesOutFailure reports whether no GPU is failed, and the agent would know if
// one were. Only then may it take back what it told the cluster of a failure.
func (s *Snapshot) RulesOutFailure() bool {
	seesFaults := false
	for _, name := range [...]SourceName{KernelLog, NVML, DCGM} {
		source := s.Sources[name]
		if source.Starting {
			return false
		}
		seesFaults = seesFaults || source.State == SourceOK
	}
	isSuspect := func(gpu GPU) bool { return gpu.State == Failed || gpu.State == Unseen && gpu.Was == Failed }
	if !seesFaults || len(s.GPUs) == 0 || slices.ContainsFunc(s.GPUs, isSuspect) {
		return false
	}
	// An agent that has lost its journal learns of an old failure only from the driver.
	library, engine := s.Sources[NVML], s.Sources[DCGM]
	isUnused := func(source SourceStatus) bool { return source.State == SourceOff && !source.Released }
	return isUnused(library) && isUnused(engine) || slices.ContainsFunc(s.GPUs, func(gpu GPU) bool {
		return gpu.Was == Failed || !gpu.ReadAt.IsZero() && (library.State == SourceOK || engine.State == SourceOK)
	})
}

// ExplainFailures says of each GPU that it has failed, and why, and then what to do.
func ExplainFailures(failed []GPU) string {
	var sentences []string
	action := NoAction
	for _, gpu := range failed {
		sentences = append(sentences, fmt.Sprintf("%s has failed.", gpu.Name()))
		if len(gpu.Reasons) > 0 && action == NoAction { // the first is enough
			sentences = append(sentences, gpu.Reasons[0])
		}
		action = max(action, gpu.Action)
	}
	return strings.Join(append(sentences, action.Advice()), " ")
}
