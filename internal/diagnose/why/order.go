package why

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/pending"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// markPast marks as past the failures that a workload has recovered from: those before its
// latest spell of trouble, and all if its pods have since settled.
func (az *analyzer) markPast(findings []rankedFinding, pods []*corev1.Pod, isComplete bool) {
	var times []time.Time
	for _, rf := range findings {
		if rf.relevance == current && !rf.at.IsZero() {
			times = append(times, rf.at)
		}
	}
	isOver := isComplete
	for _, pod := range pods {
		if !capacity.IsFinished(pod) {
			times = append(times, pod.CreationTimestamp.Time)
			isOver = isOver || az.now.Sub(pod.CreationTimestamp.Time) > stableAfter
		}
	}
	slices.SortFunc(times, func(a, b time.Time) int { return b.Compare(a) })
	var began time.Time
	for i, at := range times {
		if i > 0 && began.Sub(at) > longestHang {
			break
		}
		began = at
	}
	isFinished := func(rf rankedFinding) bool {
		pod := az.pods[podNamed(rf.Pods[0])]
		return pod == nil || capacity.IsFinished(pod) || rf.fault != nil && rf.fault.who.UID != "" && rf.fault.who.UID != string(pod.UID)
	}
	isStillBroken := slices.ContainsFunc(findings, func(rf rankedFinding) bool {
		return rf.relevance == current && !rf.isSlowdown && !isFinished(rf)
	})
	for i, rf := range findings {
		isOld := rf.at.Before(began) && !rf.at.IsZero() || isOver && !isStillBroken && (isComplete || az.now.Sub(rf.at) > longestHang)
		if rf.relevance == current && isOld && isFinished(rf) && rf.Cause != causeFalselyComplete {
			findings[i].relevance = past
		}
	}
}

// rankWorkload orders the findings of a workload's pods. A degraded GPU or NIC has broken no run,
// so it comes after all that did, unless those only show that a peer was slow or lost.
func rankWorkload(findings []rankedFinding) []rankedFinding {
	var degraded, others []rankedFinding
	for _, rf := range findings {
		if rf.isSlowdown {
			degraded = append(degraded, rf)
		} else {
			others = append(others, rf)
		}
	}
	others = inOrderOfFailure(withCommonPeer(others))
	if len(others) > 0 && isSymptom(others[0]) {
		return append(degraded, others...)
	}
	return append(others, degraded...)
}

// inOrderOfFailure puts first the pod that failed first, and folds into it those
// that only followed.
func inOrderOfFailure(findings []rankedFinding) []rankedFinding {
	// A GPU fault beats an exit that is dated just before it: the nodes' clocks differ.
	brokeAt := func(rf rankedFinding) time.Time {
		if rf.fault != nil {
			return rf.at.Add(-reportLag)
		}
		return rf.at
	}
	isUndated := func(rf rankedFinding) bool {
		return rf.at.IsZero() && rf.Layer != model.LayerHardware && rf.Layer != model.LayerNetwork
	}
	// Each pod's findings stay in their own order, so only its first takes part.
	var firsts, rest []rankedFinding
	seen := map[string]bool{}
	for _, rf := range findings {
		if rf.relevance == current && !seen[rf.Pods[0]] {
			firsts, seen[rf.Pods[0]] = append(firsts, rf), true
		} else {
			rest = append(rest, rf)
		}
	}
	slices.SortStableFunc(firsts, func(a, b rankedFinding) int {
		return cmp.Or(finding.FalseFirst(isSymptom(a), isSymptom(b)), finding.FalseFirst(isUndated(a), isUndated(b)),
			brokeAt(a).Compare(brokeAt(b)))
	})
	if len(firsts) < 2 {
		return append(firsts, rest...)
	}
	// An exit that says nothing is a cause only if nothing better came close behind it.
	if i := slices.IndexFunc(firsts, func(rf rankedFinding) bool { return !rf.mayFollow }); i > 0 && firsts[i].at.Sub(firsts[0].at) < time.Minute {
		firsts[0], firsts[i] = firsts[i], firsts[0]
	}
	// The ranks that lose a node give up within a minute, whereas its own may wait for their watchdog.
	isOwnNetwork := func(rf rankedFinding) bool { return rf.Layer == model.LayerNetwork && !rf.mayFollow }
	if i := slices.IndexFunc(firsts, isOwnNetwork); i > 0 && firsts[0].Cause == causePathError && firsts[i].at.Sub(firsts[0].at) < longestHang {
		firsts[i].at = firsts[0].at
		firsts[0], firsts[i] = firsts[i], firsts[0]
	}
	first, kept := firsts[0], []rankedFinding{}
	var followers []string
	for _, rf := range firsts[1:] {
		isSoonAfter := isSymptom(rf)
		if !first.at.IsZero() {
			isSoonAfter = !rf.at.Before(first.at.Add(-time.Minute)) && (isSymptom(rf) || rf.at.Sub(first.at) < longestHang)
		}
		if !rf.mayFollow || !isSoonAfter || rf.Cause == first.Cause {
			kept = append(kept, rf)
			continue
		}
		const mostShown = 8
		if followers = append(followers, rf.Pods[0]); len(followers) <= mostShown {
			first.Evidence = append(slices.Clip(first.Evidence), evidencef(rf.at, "Pod %s followed (%s).", rf.Pods[0], rf.Cause))
		}
	}
	switch first.followers = followers; {
	case isSymptom(first): // the first to give up is no more to blame than the rest
	case len(followers) > 0:
		first.Summary += fmt.Sprintf(" It failed first, and %s only followed.", show.Count(len(followers), "other pod"))
	case len(kept) > 0 && !first.at.IsZero() && kept[0].at.After(first.at):
		first.Summary += " It failed first."
	}
	return slices.Concat([]rankedFinding{first}, kept, rest)
}

// isSymptom reports whether a pod ended only because another failed, or because somebody stopped it.
func isSymptom(rf rankedFinding) bool {
	return slices.Contains([]string{
		ncclPeerLost.cause, ncclTimeout.cause, causePeerError, causeFlushed, pending.CauseGangWaiting, causeStoppedWithGang, stalled.cause, "terminated", "terminating",
	}, rf.Cause)
}
