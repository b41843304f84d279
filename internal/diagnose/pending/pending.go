// Package pending explains why a pod has no node, and why a workload has no pods.
// It does no I/O.
//
// The scheduler's message gives only each node's first refusal, so the package
// runs the scheduler's filters on every node again (filter.go), decides which
// failures matter (rank.go), and explains each one. The message fills in for what
// cannot be seen (message.go).
package pending

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// An Answer says why a pod waits.
type Answer struct {
	// Findings has the most likely cause first.
	Findings []finding.Finding
	// Clauses is the scheduler's message, parsed.
	Clauses []Clause
	// RuledOut names what was checked and is not the cause.
	RuledOut []string
}

// An analyzer works out why one pod waits.
type analyzer struct {
	pod     *corev1.Pod
	objects *cluster.Objects
	events  []*corev1.Event // the pod's, oldest first
	attempt message

	needs capacity.Amounts
	// gpu is the GPU resource that the pod asks for, if it does.
	gpu corev1.ResourceName

	// nodes has the whole cluster, and pool those nodes that could be of use: for a
	// GPU pod, what CPU nodes say is noise.
	nodes, pool []*candidate
	// offered has each resource that any node has or had.
	offered     map[corev1.ResourceName]bool
	backedByDRA map[corev1.ResourceName]bool
	unexplained map[corev1.ResourceName]int // what unexplainedShortage has counted
	nodeEvents  map[string][]*corev1.Event
	affinity    podAffinityState
	spreads     []spread
	volumes     []boundVolume
}

// Explain says why a pod has not been given a node. It has at least one finding.
func Explain(pod *corev1.Pod, objects *cluster.Objects) Answer {
	a := &analyzer{pod: pod, objects: objects, needs: capacity.Requests(pod), unexplained: map[corev1.ResourceName]int{}}
	a.backedByDRA = capacity.BackedByDRA(objects.DeviceClasses, objects.Pods)
	a.events = objects.EventsAbout("Pod", pod.Namespace, pod.Name, pod.UID)
	a.attempt = lastAttempt(pod, a.events)
	answer := Answer{Clauses: a.attempt.clauses}
	if a.isGated() {
		// Whoever lifts a gate may also add selectors and tolerations, so the nodes say nothing yet.
		found, ok := a.podGroup().explain()
		if !ok || !isGatedByKueue(pod) {
			found = a.explainGates()
		}
		answer.Findings = deduplicate([]finding.Finding{found})
		return answer
	}
	a.runFilters()
	ranked := a.rank()
	findings := slices.Concat(a.explainNomination(), a.explainVolumeClaims(), a.explainMissingClaims())
	if len(findings) == 0 || a.hasOwnScheduler() {
		findings = append(findings, a.explainNotAttempted(ranked)...)
	}
	findings = append(findings, a.explainNodes(ranked)...)
	if len(findings) == 0 {
		findings = append(findings, a.explainFitsNow(ranked))
	}
	findings = a.withGroup(findings, ranked)
	findings = append(findings, a.explainRoomElsewhere(ranked)...)
	findings = a.withAutoscaler(findings)
	if a.attempt.text != "" {
		findings[0].Evidence = append(findings[0].Evidence, a.attempt.evidence())
	}
	answer.Findings, answer.RuledOut = deduplicate(findings), a.ruledOut(ranked, findings)
	return answer
}

// explainNodes puts what was seen on the nodes and what the scheduler says of them
// in one order. The scheduler comes first where a node looks fit for the pod.
func (a *analyzer) explainNodes(ranked ranking) []finding.Finding {
	var seen []finding.Finding
	for _, group := range ranked.groups {
		seen = append(seen, a.explain(group))
	}
	fromMessage := a.explainSchedulerMessage(ranked.feasible)
	switch {
	case len(a.nodes) > 0 && len(ranked.feasible) == 0:
		return append(seen, fromMessage...)
	case len(fromMessage) > 0:
		return append(fromMessage, seen...)
	}
	return nil // a fault on one node is no cause while another would take the pod
}

// deduplicate keeps the first finding of each cause, and leaves no list null in JSON.
func deduplicate(findings []finding.Finding) (kept []finding.Finding) {
	for _, next := range findings {
		if !slices.ContainsFunc(kept, func(earlier finding.Finding) bool { return earlier.Cause == next.Cause }) {
			next.Evidence = append([]finding.Evidence{}, next.Evidence...)
			next.Fix = append([]string{}, next.Fix...)
			kept = append(kept, next)
		}
	}
	return kept
}
