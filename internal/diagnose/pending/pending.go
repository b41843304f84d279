// Package pending explains why a pod has no node, and why a workload has no pods.
// It does no I/O.
//
// The scheduler's message gives only each node's first refusal, so the package
// puts the pod to every node again (survey.go), decides which obstacles matter
// (rank.go), and words each one. The message fills in for what cannot be seen
// (hearsay.go).
package pending

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// An Answer says why a pod waits.
type Answer struct {
	// Findings has the most likely cause first.
	Findings []finding.Finding
	// Clauses is the scheduler's message, parsed. It is never nil.
	Clauses []Clause
	// RuledOut names what was checked and is not the cause.
	RuledOut []string
}

// An inquiry is one pod's case.
type inquiry struct {
	pod     *corev1.Pod
	objects *cluster.Objects
	events  []*corev1.Event // the pod's, oldest first
	said    report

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
	neighbours  neighbourhood
	spreads     []spread
	volumes     []boundVolume
}

// Explain says why a pod has not been given a node. It has at least one finding.
func Explain(pod *corev1.Pod, objects *cluster.Objects, classes []resourcev1.DeviceClass) Answer {
	q := &inquiry{pod: pod, objects: objects, needs: capacity.Requests(pod), unexplained: map[corev1.ResourceName]int{}}
	q.backedByDRA = capacity.BackedByDRA(classes, objects.Pods)
	q.events = objects.EventsAbout("Pod", pod.Namespace, pod.Name, pod.UID)
	q.said = readReport(pod, q.events)
	answer := Answer{Clauses: q.said.clauses()}
	if q.isGated() {
		// Whoever lifts a gate may also add selectors and tolerations, so the nodes say nothing yet.
		answer.Findings = tidy([]finding.Finding{q.explainGates()})
		return answer
	}
	q.survey()
	ranked := q.rank()
	findings := slices.Concat(q.explainNomination(), q.explainVolumeClaims(), q.explainMissingClaims())
	if len(findings) == 0 || q.hasOwnScheduler() {
		findings = append(findings, q.explainSilence(ranked)...)
	}
	findings = append(findings, q.explainNodes(ranked)...)
	if len(findings) == 0 {
		findings = append(findings, q.explainNoObstacle(ranked))
	}
	findings = append(findings, q.explainRoomElsewhere(ranked)...)
	findings = q.withAutoscaler(findings)
	if q.said.text != "" {
		findings[0].Evidence = append(findings[0].Evidence, q.said.evidence())
	}
	answer.Findings, answer.RuledOut = tidy(findings), q.ruledOut(ranked)
	return answer
}

// explainNodes puts what was seen on the nodes and what the scheduler says of them
// in one order. Its word comes first where a node looks fit for the pod.
func (q *inquiry) explainNodes(ranked ranking) []finding.Finding {
	var seen []finding.Finding
	for _, group := range ranked.groups {
		seen = append(seen, q.explain(group))
	}
	heard := q.explainHearsay(ranked.open)
	switch {
	case len(q.nodes) > 0 && len(ranked.open) == 0:
		return append(seen, heard...)
	case len(heard) > 0:
		return append(heard, seen...)
	}
	return nil // a fault on one node is no cause while another would take the pod
}

// tidy keeps the first finding of each cause, and leaves no list null in JSON.
func tidy(findings []finding.Finding) []finding.Finding {
	var kept []finding.Finding
	for _, next := range findings {
		if slices.ContainsFunc(kept, func(earlier finding.Finding) bool { return earlier.Cause == next.Cause }) {
			continue
		}
		next.Evidence = append([]finding.Evidence{}, next.Evidence...)
		next.Fix = append([]string{}, next.Fix...)
		kept = append(kept, next)
	}
	return kept
}
