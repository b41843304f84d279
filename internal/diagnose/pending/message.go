package pending

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// explainSchedulerMessage explains the clauses that could not be checked against the
// nodes. The feasible nodes are those that passed every filter.
func (a *analyzer) explainSchedulerMessage(feasible []*candidate) []finding.Finding {
	clauses := a.attempt.clauses
	if len(clauses) == 0 && a.attempt.text != "" && !a.attempt.isCut { // an error, or another scheduler's wording
		clauses = []Clause{a.attempt.read(strings.TrimRight(quotation(a.attempt.text), ". "))}
	}
	clauses = where(clauses, func(clause Clause) bool { return !a.hasChecked(clause, feasible) })
	slices.SortStableFunc(clauses, func(x, y Clause) int {
		return cmp.Or(cmp.Compare(a.weight(y), a.weight(x)), cmp.Compare(y.Nodes, x.Nodes))
	})
	var findings []finding.Finding
	for _, clause := range clauses {
		if a.isGPUShortage(clause) && len(a.nodes) == 0 {
			findings = append(findings, a.explainAlertEvents()...)
		}
		findings = append(findings, a.explainClause(clause, feasible))
	}
	return findings
}

// hasChecked says that the filters have checked what the clause is about, with newer facts.
func (a *analyzer) hasChecked(clause Clause, feasible []*candidate) bool {
	if len(a.nodes) == 0 {
		return false
	}
	switch clause.Cause {
	case clauseTaint, clauseUnschedulable, clauseAffinity, clauseSpread:
		return true
	case clauseSelector:
		return !strings.Contains(clause.text, "scheduler-enforced")
	case clauseInsufficient:
		return a.objects.HasAllPods || len(feasible) == 0 || a.unexplainedShortage(corev1.ResourceName(clause.Resource)) <= 0
	case clauseAntiAffinity, clausePorts:
		return a.objects.HasAllPods || len(feasible) == 0
	case clauseVolume:
		claims := a.volumeClaims()
		areBound := len(claims) > 0 && len(claims) == len(a.claimNames()) &&
			!slices.ContainsFunc(claims, func(claim *corev1.PersistentVolumeClaim) bool { return claim.Status.Phase != corev1.ClaimBound })
		checkedAffinity := strings.Contains(clause.text, "node affinity") && len(a.volumes) > 0
		return checkedAffinity || areBound && unboundWording.MatchString(clause.text)
	}
	return isAboutOtherNodes(clause) || isEmptyCluster(clause)
}

// isAboutOtherNodes says that a clause only counts the nodes that the pod's own
// affinity, or its volume, left out by name.
func isAboutOtherNodes(clause Clause) bool {
	return strings.Contains(clause.text, "plugin(s) [NodeAffinity]") || strings.Contains(clause.text, "requested node name")
}

func isEmptyCluster(clause Clause) bool {
	return strings.HasPrefix(clause.text, "no nodes available")
}

func (a *analyzer) isGPUShortage(clause Clause) bool {
	return clause.Cause == clauseInsufficient && clause.Resource == string(a.gpu)
}

// The weights of clauses. The scheduler's filters run in a fixed order, so a node
// that a late one refused had all that the earlier ones ask for.
const (
	background = iota
	selection  // by taints and labels
	shortage
	gpuShortage
	gpuPoolTaint
	shortageBesideFreeGPUs
	lateFilter
)

var namedTaint = regexp.MustCompile(`\{([^:}]+): ?([^}]*)\}`)

// taintIn returns the taint that a clause names. From 1.34.2 it names none.
func taintIn(clause Clause) (corev1.Taint, bool) {
	if match := namedTaint.FindStringSubmatch(clause.text); match != nil {
		return corev1.Taint{Key: match[1], Value: match[2]}, true
	}
	return corev1.Taint{}, false
}

func (a *analyzer) weight(clause Clause) int {
	switch {
	case clause.Cause == clauseTaint:
		return a.taintWeight(clause)
	case clause.Cause == clauseSelector:
		return selection
	case clause.Cause == clausePorts, a.isGPUShortage(clause):
		return gpuShortage
	case clause.Cause == clauseInsufficient && a.hasGPUsToSpare():
		return shortageBesideFreeGPUs
	case clause.Cause == clauseInsufficient:
		return shortage
	case clause.Cause == clauseUnschedulable, isAboutOtherNodes(clause):
		return background
	}
	return lateFilter
}

func (a *analyzer) taintWeight(clause Clause) int {
	taint, isNamed := taintIn(clause)
	hasOwn := slices.ContainsFunc(a.pod.Spec.Tolerations,
		func(toleration corev1.Toleration) bool { return stateTaints[toleration.Key] != notReady })
	mayMarkGPUPool := !hasOwn || looksLikeGPU.MatchString(taint.Key+taint.Value) || a.nearMiss([]corev1.Taint{taint}) != ""
	switch {
	case isControlPlane(taint) || !slices.Contains([]failureKind{tainted, gpuFailed, degraded}, kindOf(taint)):
		return background
	case isNamed && a.gpu != "" && mayMarkGPUPool:
		return gpuPoolTaint // the nodes that lack GPUs are then likely to be CPU nodes
	}
	return selection
}

// hasGPUsToSpare says that the scheduler found another resource short on more nodes
// than GPUs, so some of those have the GPUs free.
func (a *analyzer) hasGPUsToSpare() bool {
	short := a.attempt.count(clauseInsufficient, a.gpu)
	return a.gpu != "" && !a.attempt.isCut && slices.ContainsFunc(a.attempt.clauses, func(clause Clause) bool {
		return clause.Cause == clauseInsufficient && clause.Nodes > short
	})
}
