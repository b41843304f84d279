package pending

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// A ranking says which obstacles matter.
type ranking struct {
	// meant has the nodes that the pod is meant for, or comes closest to.
	meant []*candidate
	// open has those on which no obstacle was seen.
	open   []*candidate
	groups []group
}

// rank narrows the pool by each lasting obstacle in turn. One that would leave no
// node is a cause, since no wait cures it. Then come the states of the nodes left.
func (q *inquiry) rank() ranking {
	ranked := ranking{meant: slices.Clone(q.pool)}
	slices.SortStableFunc(ranked.meant, byFewestObstacles)
	for k := notSelected; k.isLasting(); k++ {
		passing := where(ranked.meant, func(node *candidate) bool { return !node.has(k) })
		if len(passing) == 0 && len(ranked.meant) > 0 {
			ranked.groups = append(ranked.groups, groupBy(ranked.meant, func(of kind) bool { return of == k })...)
			if k == notSelected { // the troubles of nodes that match it even less are noise
				_, passing = q.blame(q.demands(), ranked.meant)
			}
		}
		if len(passing) > 0 {
			ranked.meant = passing
		}
	}
	ranked.open = where(ranked.meant, func(node *candidate) bool { return len(node.obstacles) == 0 })
	ranked.groups = append(ranked.groups, rankStates(ranked.meant)...)
	return ranked
}

// rankStates keeps what stands in the way on the nodes that are closest to taking
// the pod, and faults on any. What is unusual comes before what is routine: a full
// pool with one dead plugin has GPUs to spare.
func rankStates(nodes []*candidate) []group {
	if len(nodes) == 0 {
		return nil
	}
	fewest := len(slices.MinFunc(nodes, byFewestObstacles).obstacles)
	isFar := func(g group) bool { return len(g.nodes[0].obstacles) > fewest }
	groups := where(groupBy(nodes, func(k kind) bool { return !k.isLasting() }), func(g group) bool { return !isFar(g) || g.kind.isFault() })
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
		return cmp.Or(falseFirst(isFar(a), isFar(b)), cmp.Compare(weight(b), weight(a)), falseFirst(isSecondary(a), isSecondary(b)))
	})
	return groups
}

func falseFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

// groupBy groups nodes by their obstacles of the wanted kinds, in the kinds' order.
func groupBy(nodes []*candidate, isWanted func(kind) bool) []group {
	sharing := map[obstacle][]*candidate{}
	for _, node := range nodes {
		for _, o := range node.obstacles {
			if isWanted(o.kind) {
				sharing[o] = append(sharing[o], node)
			}
		}
	}
	var groups []group
	for _, o := range slices.SortedFunc(maps.Keys(sharing), func(a, b obstacle) int {
		return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.resource, b.resource))
	}) {
		groups = append(groups, group{o, sharing[o]})
	}
	return groups
}

// explainRoomElsewhere tells of nodes that one change to the pod would open.
func (q *inquiry) explainRoomElsewhere(ranked ranking) []finding.Finding {
	// A pod that no other node could ever hold may have been meant for the GPU nodes.
	fitsNowhere := slices.ContainsFunc(ranked.groups, func(g group) bool { return g.kind == tooSmall })
	if !q.objects.HasAllPods && !fitsNowhere || len(ranked.open) > 0 {
		return nil
	}
	oneStepAway := where(q.pool, func(node *candidate) bool {
		isFenced := q.gpu == "" && q.hasGPUs(node) && !fitsNowhere || slices.ContainsFunc(node.untolerated, isControlPlane)
		return len(node.obstacles) == 1 && !isFenced
	})
	room := "There is room elsewhere. "
	if !q.objects.HasAllPods {
		room = "There may be room elsewhere. "
	}
	var findings []finding.Finding
	for _, g := range groupBy(oneStepAway, func(k kind) bool {
		return k == notSelected || k == tainted || k == volumeElsewhere || k == affinityUnmet
	}) {
		found := q.explain(g)
		found.Summary = room + found.Summary
		findings = append(findings, found)
	}
	return findings
}

// checks names what a survey rules out when no node that matters has these kinds.
var checks = []struct {
	name                   string
	kinds                  []kind
	isForGPUs, needsOthers bool
}{
	{name: "node selectors", kinds: []kind{notSelected}},
	{name: "taints", kinds: []kind{tainted}},
	{name: "cordoned or unready nodes", kinds: []kind{cordoned, notReady, underPressure, gpuFailed}},
	{name: "a request that no node could hold", kinds: []kind{noGPUs, unknownResource, tooFewGPUs, tooSmall}},
	{name: "the device plugin and unhealthy GPUs", kinds: []kind{noGPUs, unknownResource, notReady, gpuFailed, pluginDown, pluginAbsent, unhealthy}, isForGPUs: true, needsOthers: true},
	{name: "GPUs in use", kinds: []kind{noGPUs, unknownResource, tooFewGPUs, notReady, busy}, isForGPUs: true, needsOthers: true},
	{name: "CPU and memory", kinds: []kind{tooSmall, notReady, stranded, short, busy}, needsOthers: true},
	{name: "pod affinity and spread", kinds: []kind{noTopologyLabel, affinityUnmet, repelled, skewed}, needsOthers: true},
}

func (q *inquiry) ruledOut(ranked ranking) []string {
	var names []string
	countedGPUs := q.gpu != "" && !slices.ContainsFunc(ranked.meant, func(node *candidate) bool { return q.comesFromDRA(node, q.gpu) })
	for _, check := range checks {
		isFound := slices.ContainsFunc(ranked.meant, func(node *candidate) bool { return slices.ContainsFunc(check.kinds, node.has) })
		isChecked := len(ranked.meant) > 0 && (countedGPUs || !check.isForGPUs) && (q.objects.HasAllPods || !check.needsOthers)
		// A selector or a taint that keeps the pod from room elsewhere is part of the cause.
		isAside := slices.ContainsFunc(q.pool, func(node *candidate) bool {
			return len(node.obstacles) == 1 && slices.Contains(check.kinds, node.obstacles[0].kind)
		})
		if isChecked && !isFound && !isAside {
			names = append(names, check.name)
		}
	}
	return names
}
