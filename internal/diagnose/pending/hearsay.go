package pending

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// explainHearsay words the clauses that the survey could not check for itself. The
// open nodes are those on which it saw no obstacle.
func (q *inquiry) explainHearsay(open []*candidate) []finding.Finding {
	statements := q.said.statements
	if len(statements) == 0 && q.said.text != "" && !q.said.isCut { // an error, or another scheduler's wording
		statements = []statement{q.said.read(strings.TrimRight(quotation(q.said.text), ". "))}
	}
	statements = where(statements, func(said statement) bool { return !q.hasChecked(said, open) })
	slices.SortStableFunc(statements, func(a, b statement) int {
		return cmp.Or(cmp.Compare(q.weight(b), q.weight(a)), cmp.Compare(b.Nodes, a.Nodes))
	})
	var findings []finding.Finding
	for _, said := range statements {
		if q.isGPUShortage(said) && len(q.nodes) == 0 {
			findings = append(findings, q.heardAlarms()...)
		}
		findings = append(findings, q.heard(said, open))
	}
	return findings
}

// hasChecked says that the survey knows better than the clause.
func (q *inquiry) hasChecked(said statement, open []*candidate) bool {
	if len(q.nodes) == 0 {
		return false
	}
	switch said.Cause {
	case clauseTaint, clauseUnschedulable, clauseAffinity, clauseSpread:
		return true
	case clauseSelector:
		return !strings.Contains(said.text, "scheduler-enforced")
	case clauseInsufficient:
		return q.objects.HasAllPods || len(open) == 0 || q.unexplainedShortage(corev1.ResourceName(said.Resource)) <= 0
	case clauseAntiAffinity, clausePorts:
		return q.objects.HasAllPods || len(open) == 0
	case clauseVolume:
		claims := q.volumeClaims()
		areBound := len(claims) > 0 && len(claims) == len(q.claimNames()) &&
			!slices.ContainsFunc(claims, func(claim *corev1.PersistentVolumeClaim) bool { return claim.Status.Phase != corev1.ClaimBound })
		return strings.Contains(said.text, "node affinity") && len(q.volumes) > 0 || unboundWording.MatchString(said.text) && areBound
	}
	return isAboutOtherNodes(said) || isEmptyCluster(said)
}

// isAboutOtherNodes says that a clause only counts the nodes that the pod's own
// affinity, or its volume, left out by name.
func isAboutOtherNodes(said statement) bool {
	return strings.Contains(said.text, "plugin(s) [NodeAffinity]") || strings.Contains(said.text, "requested node name")
}

func isEmptyCluster(said statement) bool { return strings.HasPrefix(said.text, "no nodes available") }

func (q *inquiry) isGPUShortage(said statement) bool {
	return said.Cause == clauseInsufficient && said.Resource == string(q.gpu)
}

// The weights of clauses. The scheduler's filters run in a fixed order, so a node
// that a late one refused had all that the earlier ones ask for.
const (
	background = iota
	selection  // by taints and labels
	shortage
	gpuShortage
	gpusFence
	shortageBesideFreeGPUs
	lateFilter
)

var namedTaint = regexp.MustCompile(`\{([^:}]+): ?([^}]*)\}`)

// taintIn returns the taint that a clause names. From 1.34.2 it names none.
func taintIn(said statement) (corev1.Taint, bool) {
	if match := namedTaint.FindStringSubmatch(said.text); match != nil {
		return corev1.Taint{Key: match[1], Value: match[2]}, true
	}
	return corev1.Taint{}, false
}

func (q *inquiry) weight(said statement) int {
	switch said.Cause {
	case clauseTaint:
		return q.taintWeight(said)
	case clauseUnschedulable:
		return background
	case clauseSelector:
		return selection
	case clausePorts:
		return gpuShortage
	case clauseInsufficient:
		return q.shortageWeight(said)
	}
	if isAboutOtherNodes(said) {
		return background
	}
	return lateFilter
}

func (q *inquiry) taintWeight(said statement) int {
	taint, isNamed := taintIn(said)
	hasOwn := slices.ContainsFunc(q.pod.Spec.Tolerations, func(toleration corev1.Toleration) bool { return stateTaints[toleration.Key] != notReady })
	switch {
	case isControlPlane(taint) || kindOf(taint) != tainted && kindOf(taint) != gpuFailed:
		return background
	case isNamed && q.gpu != "" && (!hasOwn || soundsLikeGPU.MatchString(taint.Key+taint.Value) || q.nearMiss([]corev1.Taint{taint}) != ""):
		return gpusFence // the nodes that lack GPUs are then likely to be CPU nodes
	}
	return selection
}

func (q *inquiry) shortageWeight(said statement) int {
	switch {
	case q.isGPUShortage(said):
		return gpuShortage
	case q.hasGPUsToSpare():
		return shortageBesideFreeGPUs
	}
	return shortage
}

// hasGPUsToSpare says that the scheduler found another resource short on more nodes
// than GPUs, so some of those have the GPUs free.
func (q *inquiry) hasGPUsToSpare() bool {
	short := q.said.count(clauseInsufficient, q.gpu)
	return q.gpu != "" && !q.said.isCut && slices.ContainsFunc(q.said.statements, func(said statement) bool {
		return said.Cause == clauseInsufficient && said.Nodes > short
	})
}
