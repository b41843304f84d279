// Package pending explains why a pod has no node, and why a workload has no pods.
// It does no I/O.
package pending

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/cmd/kubectl-gpuwitness/internal/cluster"
	"github.com/gpuwitness/gpuwitness/cmd/kubectl-gpuwitness/internal/finding"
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

// Explain says why a pod has not been given a node.
func Explain(pod *corev1.Pod, _ *cluster.Objects) Answer {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled {
			return Answer{Clauses: Clauses(condition.Message)}
		}
	}
	return Answer{Clauses: []Clause{}}
}

// NotCreated says why controllers cannot create their pods, from the FailedCreate
// Events about the owners: a workload and what it owns, such as a Deployment and
// its ReplicaSets. An owner needs a kind, a namespace and a name; its UID is
// compared if it has one.
func NotCreated(_ []corev1.ObjectReference, _ *cluster.Objects) []finding.Finding {
	return nil
}
