package pending

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// A ranking says which filter failures matter.
type ranking struct {
	// eligible has the nodes that the pod is meant for, or comes closest to.
	eligible []*candidate
	// feasible has those that pass every filter.
	feasible []*candidate
	groups   []group
}

// rank narrows the pool by each permanent failure in turn. One that would leave no
// node is a cause, since no wait cures it. Then come the states of the nodes left.
func (a *analyzer) rank() ranking {
	ranked := ranking{eligible: slices.Clone(a.pool)}
	slices.SortStableFunc(ranked.eligible, byFewestFailures)
	for k := notSelected; k.isPermanent(); k++ {
		passing := where(ranked.eligible, func(node *candidate) bool { return !node.has(k) })
		if len(passing) == 0 && len(ranked.eligible) > 0 {
			ranked.groups = append(ranked.groups, groupBy(ranked.eligible, func(of failureKind) bool { return of == k })...)
			if k == notSelected { // the troubles of nodes that match it even less are noise
				_, passing = a.mainMismatch(a.labelRules(), ranked.eligible)
			}
		}
		if len(passing) > 0 {
			ranked.eligible = passing
		}
	}
	ranked.feasible = where(ranked.eligible, func(node *candidate) bool { return len(node.failures) == 0 })
	ranked.groups = append(ranked.groups, rankStates(ranked.eligible)...)
	return ranked
}

// rankStates keeps what stands in the way on the nodes that are closest to taking
// the pod, and faults on any. What is unusual comes before what is routine: a full
// pool with one dead plugin has GPUs to spare.
func rankStates(nodes []*candidate) []group {
	if len(nodes) == 0 {
		return nil
	}
	fewest := len(slices.MinFunc(nodes, byFewestFailures).failures)
	isFar := func(g group) bool { return len(g.nodes[0].failures) > fewest }
	groups := where(groupBy(nodes, func(k failureKind) bool { return !k.isPermanent() }),
		func(g group) bool { return !isFar(g) || g.kind.isFault() })
	weight := func(g group) int {
		if g.kind.isRoutine() {
			return len(g.nodes)
		}
		return math.MaxInt
	}
	// Where the plugin offers not even the good GPUs, it comes before the failed one.
	isSecondary := func(g group) bool {
		return g.kind == gpuFailed && !slices.ContainsFunc(g.nodes, func(node *candidate) bool { return !node.withholdsGoodGPUs })
	}
	slices.SortStableFunc(groups, func(a, b group) int {
		return cmp.Or(finding.FalseFirst(isFar(a), isFar(b)), cmp.Compare(weight(b), weight(a)),
			finding.FalseFirst(isSecondary(a), isSecondary(b)))
	})
	return groups
}

// groupBy groups nodes by their failures of the wanted kinds, in the kinds' order.
func groupBy(nodes []*candidate, isWanted func(failureKind) bool) []group {
	sharing := map[filterFailure][]*candidate{}
	for _, node := range nodes {
		for _, o := range node.failures {
			if isWanted(o.kind) {
				sharing[o] = append(sharing[o], node)
			}
		}
	}
	var groups []group
	for _, o := range slices.SortedFunc(maps.Keys(sharing), func(a, b filterFailure) int {
		return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.resource, b.resource))
	}) {
		groups = append(groups, group{o, sharing[o]})
	}
	return groups
}

// explainRoomElsewhere tells of nodes that one change to the pod would open.
func (a *analyzer) explainRoomElsewhere(ranked ranking) []finding.Finding {
	// A pod that no other node could ever hold may have been meant for the GPU nodes.
	fitsNowhere := slices.ContainsFunc(ranked.groups, func(g group) bool { return g.kind == tooSmall })
	if !a.objects.HasAllPods && !fitsNowhere || len(ranked.feasible) > 0 {
		return nil
	}
	oneStepAway := where(a.pool, func(node *candidate) bool {
		isForGPUPods := a.gpu == "" && a.hasGPUs(node) && !fitsNowhere
		isFenced := isForGPUPods || slices.ContainsFunc(node.untolerated, isControlPlane)
		return len(node.failures) == 1 && !isFenced
	})
	room := "There is room elsewhere. "
	if !a.objects.HasAllPods {
		room = "There may be room elsewhere. "
	}
	var findings []finding.Finding
	for _, g := range groupBy(oneStepAway, func(k failureKind) bool {
		return slices.Contains([]failureKind{notSelected, tainted, volumeElsewhere, affinityUnmet}, k)
	}) {
		found := a.explain(g)
		found.Summary = room + found.Summary
		findings = append(findings, found)
	}
	return findings
}

// checks names what the filters rule out when no node that matters has these kinds.
var checks = []struct {
	name  string
	kinds []failureKind
	// causes are the findings that say otherwise. The scheduler's message can give one that no filter saw.
	causes                 []string
	isForGPUs, needsOthers bool
}{
	{name: "node selectors", kinds: []failureKind{notSelected}, causes: []string{causeSelector, causeProduct}},
	{name: "taints", kinds: []failureKind{tainted, degraded}, causes: []string{causeTaint, causeDegraded, causeGPUFailed}},
	{
		name: "cordoned or unready nodes", kinds: []failureKind{cordoned, notReady, underPressure, gpuFailed},
		causes: []string{causeCordoned, causeNotReady, causePressure},
	},
	{name: "a request that no node could hold", kinds: []failureKind{noGPUs, unknownResource, tooFewGPUs, tooSmall}, causes: []string{causeTooLarge}},
	{
		name:   "the device plugin and unhealthy GPUs",
		kinds:  []failureKind{noGPUs, unknownResource, notReady, gpuFailed, degraded, pluginDown, pluginAbsent, unhealthy},
		causes: []string{causePluginDown, causeGPUFailed}, isForGPUs: true, needsOthers: true,
	},
	{
		name: "GPUs in use", kinds: []failureKind{noGPUs, unknownResource, tooFewGPUs, notReady, gpusInUse},
		causes: []string{causeInUse, causeFewGPUs, causeFragmented, CauseGangWaiting, causeRefused}, isForGPUs: true, needsOthers: true,
	},
	{
		name: "CPU and memory", kinds: []failureKind{tooSmall, notReady, stranded, short, gpusInUse},
		causes: []string{causeLittleCPU, causeLittleMemory, CauseGangWaiting, causeRefused}, needsOthers: true,
	},
	{
		name: "pod affinity and spread", kinds: []failureKind{noTopologyLabel, affinityUnmet, antiAffinityUnmet, skewed},
		causes: []string{causeAffinity, causeAntiAffinity, causeSpread, CauseGangWaiting}, needsOthers: true,
	},
}

func (a *analyzer) ruledOut(ranked ranking, findings []finding.Finding) []string {
	var names []string
	countedGPUs := a.gpu != "" && !slices.ContainsFunc(ranked.eligible, func(node *candidate) bool { return a.comesFromDRA(node, a.gpu) })
	for _, check := range checks {
		isFound := slices.ContainsFunc(ranked.eligible, func(node *candidate) bool { return slices.ContainsFunc(check.kinds, node.has) })
		lacksFacts := check.isForGPUs && !countedGPUs || check.needsOthers && !a.objects.HasAllPods
		isChecked := len(ranked.eligible) > 0 && !lacksFacts
		// A selector or a taint that keeps the pod from room elsewhere is part of the cause.
		isAside := slices.ContainsFunc(a.pool, func(node *candidate) bool {
			return len(node.failures) == 1 && slices.Contains(check.kinds, node.failures[0].kind)
		})
		isNamed := slices.ContainsFunc(findings, func(found finding.Finding) bool { return slices.Contains(check.causes, found.Cause) })
		if isChecked && !isFound && !isAside && !isNamed {
			names = append(names, check.name)
		}
	}
	return names
}
