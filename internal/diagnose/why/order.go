package why

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// age puts in the past the failures that a workload has got over: those before its
// latest spell of trouble, and all if its pods have since settled.
func (in *inquiry) age(leads []lead, pods []*corev1.Pod, isComplete bool) {
	var times []time.Time
	for _, l := range leads {
		if l.standing == current && !l.at.IsZero() {
			times = append(times, l.at)
		}
	}
	isOver := isComplete
	for _, pod := range pods {
		if !capacity.IsFinished(pod) {
			times = append(times, pod.CreationTimestamp.Time)
			isOver = isOver || in.now.Sub(pod.CreationTimestamp.Time) > settled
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
	isFinished := func(l lead) bool {
		namespace, name, _ := strings.Cut(l.Pods[0], "/")
		pod := in.pods[Target{kindPod, namespace, name}]
		return pod == nil || capacity.IsFinished(pod) || l.fault != nil && l.fault.who.UID != "" && l.fault.who.UID != string(pod.UID)
	}
	isStillBroken := slices.ContainsFunc(leads, func(l lead) bool { return l.standing == current && l.Cause != causeGPUDegraded && !isFinished(l) })
	for i, l := range leads {
		isOld := l.at.Before(began) && !l.at.IsZero() || isOver && !isStillBroken && (isComplete || in.now.Sub(l.at) > longestHang)
		if l.standing == current && isOld && isFinished(l) && l.Cause != causeFalselyComplete {
			leads[i].standing = past
		}
	}
}

// rankWorkload orders the findings of a workload's pods. A degraded GPU has broken no run,
// so it comes after all that did, unless those only show that a peer was slow or lost.
func rankWorkload(leads []lead) []lead {
	var degraded, others []lead
	for _, l := range leads {
		if l.Cause == causeGPUDegraded {
			degraded = append(degraded, l)
		} else {
			others = append(others, l)
		}
	}
	others = inOrderOfFailure(others)
	if len(others) > 0 && isSymptom(others[0]) {
		return append(degraded, others...)
	}
	return append(others, degraded...)
}

// inOrderOfFailure puts first the pod that failed first, and folds into it those
// that only followed.
func inOrderOfFailure(leads []lead) []lead {
	// A GPU fault beats an exit that is dated just before it: the nodes' clocks differ.
	brokeAt := func(l lead) time.Time {
		if l.fault != nil {
			return l.at.Add(-lag)
		}
		return l.at
	}
	// Each pod's findings stay in their own order, so only its first takes part.
	var firsts, rest []lead
	seen := map[string]bool{}
	for _, l := range leads {
		if l.standing == current && !seen[l.Pods[0]] {
			firsts, seen[l.Pods[0]] = append(firsts, l), true
		} else {
			rest = append(rest, l)
		}
	}
	slices.SortStableFunc(firsts, func(a, b lead) int {
		return cmp.Or(compareFalseFirst(isSymptom(a), isSymptom(b)), compareFalseFirst(a.at.IsZero() && a.Layer != model.LayerHardware, b.at.IsZero() && b.Layer != model.LayerHardware), brokeAt(a).Compare(brokeAt(b)))
	})
	if len(firsts) < 2 {
		return append(firsts, rest...)
	}
	// An exit that says nothing is a cause only if nothing better came close behind it.
	if i := slices.IndexFunc(firsts, func(l lead) bool { return !l.mayFollow }); i > 0 && firsts[i].at.Sub(firsts[0].at) < time.Minute {
		firsts[0], firsts[i] = firsts[i], firsts[0]
	}
	first, kept := firsts[0], []lead{}
	var followers []string
	for _, l := range firsts[1:] {
		isSoonAfter := first.at.IsZero() && isSymptom(l) || !first.at.IsZero() && !l.at.Before(first.at.Add(-time.Minute)) && (isSymptom(l) || l.at.Sub(first.at) < longestHang)
		if !l.mayFollow || !isSoonAfter || l.Cause == first.Cause {
			kept = append(kept, l)
			continue
		}
		const mostShown = 8
		if followers = append(followers, l.Pods[0]); len(followers) <= mostShown {
			first.Evidence = append(slices.Clip(first.Evidence), fact(l.at, "Pod %s followed (%s).", l.Pods[0], l.Cause))
		}
	}
	if len(followers) > 0 {
		first.Summary += fmt.Sprintf(" It failed first, and %s only followed.", show.Count(len(followers), "other pod"))
	} else if len(kept) > 0 && !first.at.IsZero() && kept[0].at.After(first.at) {
		first.Summary += " It failed first."
	}
	return slices.Concat([]lead{first}, kept, rest)
}

// isSymptom tells the ends that need another pod to have failed, or somebody to have stopped this one.
func isSymptom(l lead) bool {
	return slices.Contains([]string{ncclPeerLost.cause, ncclTimeout.cause, "terminated", "terminating"}, l.Cause)
}
