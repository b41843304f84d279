package pending

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// plainClauses explains those that need nothing but the number of nodes.
var plainClauses = map[string]struct{ cause, summary string }{
	clauseUnschedulable: {causeCordoned, "A cordon keeps the pod off %s."},
	clauseAffinity:      {causeAffinity, "The pod's required pod affinity is not met on %s that could otherwise take it."},
	clauseAntiAffinity: {
		causeAntiAffinity, "Required anti-affinity keeps the pod off %s that could otherwise take it, which is a ceiling on replicas.",
	},
	clauseSpread: {causeSpread, "The pod's topology spread constraints keep it off %s that could otherwise take it."},
	clausePorts:  {causePorts, "A host port that the pod needs is taken on %s."},
}

func (a *analyzer) explainClause(clause Clause, feasible []*candidate) finding.Finding {
	if plain, isPlain := plainClauses[clause.Cause]; isPlain {
		found := scheduler(plain.cause, plain.summary, show.Count(clause.Nodes, "node"))
		found.Fix = []string{kubectl("get", "nodes"), kubectl("get", "pods", "-n", a.pod.Namespace, "-o", "wide", "--show-labels")}
		if clause.Cause != clauseUnschedulable {
			found.Fix = append(found.Fix, a.change("Add a node, or loosen what the pod requires")...)
		}
		return found
	}
	switch {
	case clause.Cause == clauseInsufficient:
		return a.explainShortageClause(clause, feasible)
	case clause.Cause == clauseTaint:
		return a.explainTaintClause(clause)
	case clause.Cause == clauseSelector:
		return a.explainSelectorClause(clause)
	case clause.Cause == clauseVolume:
		return a.explainVolumeClause(clause)
	case clause.Cause == clauseDRA:
		return a.explainDRAClause(clause)
	case isEmptyCluster(clause):
		found := scheduler(causeNoNodes, "The cluster has no nodes.")
		found.Fix = []string{kubectl("get", "nodes")}
		return found
	}
	return a.explainUnknownClause(clause)
}

// explainUnknownClause quotes every clause that is not understood: the one about fewest
// nodes is often the one about the GPU nodes.
func (a *analyzer) explainUnknownClause(clause Clause) finding.Finding {
	who, reasons := "The scheduler, or an extender of it,", clause.text
	if a.hasOwnScheduler() {
		who = "The scheduler " + a.pod.Spec.SchedulerName
	}
	if unknown := where(a.attempt.clauses, func(s Clause) bool { return s.Cause == clauseOther && !isAboutOtherNodes(s) }); len(unknown) > 0 {
		reasons = list(unknown, func(s Clause) string { return fmt.Sprintf("%s (%s)", s.text, show.Count(s.Nodes, "node")) })
	}
	found := scheduler(causeRefused, "%s turned the pod away in words of its own: %s.", who, reasons)
	found.Fix = []string{"# Read that scheduler's log, and these:", a.podEvents()}
	return found
}

const gpuColumns = `custom-columns=NODE:.metadata.name,CAPACITY:.status.capacity.%[1]s,OFFERED:.status.allocatable.%[1]s,TAINTS:.spec.taints[*].key`

func (a *analyzer) explainShortageClause(clause Clause, feasible []*candidate) finding.Finding {
	name, nodes := corev1.ResourceName(clause.Resource), show.Count(clause.Nodes, "node")
	found := scheduler(shortageCause(name), "The scheduler found too little %s left for the pod on %s.", noun(name), nodes)
	if need := a.needs[name]; need > 0 {
		found.Evidence = facts("The pod asks for %s.", amount(name, need))
	}
	found.Fix = []string{
		"# Someone who may read the nodes and all pods can see which pods hold it:",
		kubectl("describe", "nodes"),
	}
	switch {
	case a.isGPUShortage(clause) && len(feasible) > 0:
		found.Cause = causeFewGPUs
		found.Summary = fmt.Sprintf(
			"Enough healthy GPUs are offered on %s, and the scheduler found too few free: most likely pods that could not be read hold them.", nodeNames(feasible))
	case a.isGPUShortage(clause):
		found.Cause = causeFewGPUs
		found.Summary = fmt.Sprintf(
			"The scheduler found too few %s on %s. Only the nodes can tell whether the GPUs are in use, unhealthy, absent, or not offered because the device plugin is down.", name, nodes)
		found.Fix = append([]string{
			"# CAPACITY <none>: no GPU, another resource name, or no plugin yet. OFFERED 0: the plugin is down.",
			"# OFFERED below CAPACITY: unhealthy GPUs. Equal, and enough for the pod: they are in use.",
			kubectl("get", "nodes", "-o", fmt.Sprintf(gpuColumns, strings.ReplaceAll(string(name), ".", `\.`))),
		}, found.Fix...)
	case a.hasGPUsToSpare():
		found.Summary = fmt.Sprintf(
			"GPUs are free, but the nodes that have them have too little %s left for the pod. Pods that ask for no GPU may have stranded them.", noun(name))
	}
	// The nodes that are short may be ones that the pod was never meant for.
	fences := where(a.attempt.clauses, func(s Clause) bool { return s.Cause == clauseTaint && a.taintWeight(s) != background })
	if fenced := (message{clauses: fences}).count(clauseTaint, ""); fenced > 0 && len(a.nodes) == 0 {
		found.Summary += fmt.Sprintf(" A taint keeps it off %s: if it belongs there, the cause is a missing toleration.",
			show.Count(fenced, "other node"))
	}
	return found
}

// explainAlertEvents uses the agents' Events, where they were read and the nodes were not.
func (a *analyzer) explainAlertEvents() []finding.Finding {
	var findings []finding.Finding
	for _, node := range slices.Sorted(maps.Keys(a.nodeEvents)) {
		add := func(alert nodeAlert, layer model.Layer, cause, what string) {
			if event := alert.activeEvent(a.nodeEvents[node]); event != nil {
				found := newFinding(layer, cause, "The scheduler found too few GPUs, and %s on %s, which may be why.", what, node)
				found.Evidence, found.Fix = []finding.Evidence{eventEvidence(event)}, []string{kubectl("describe", "node", node)}
				findings = append(findings, found)
			}
		}
		add(gpuAlert, model.LayerHardware, causeGPUFailed, "a GPU has failed")
		add(pluginAlert, model.LayerDevicePlugin, causePluginDown, "the device plugin is down")
	}
	return findings
}

func (a *analyzer) explainTaintClause(clause Clause) finding.Finding {
	nodes := show.Count(clause.Nodes, "node")
	found := scheduler(causeTaint, "The pod does not tolerate a taint on %s. The scheduler does not say which.", nodes)
	switch taint, isNamed := taintIn(clause); {
	case !isNamed:
	case kindOf(taint) == gpuFailed:
		found = newFinding(model.LayerHardware, causeGPUFailed, "A GPU has failed on %s, where the agent's taint keeps the pod off.", nodes)
	case kindOf(taint) == degraded:
		found = newFinding(model.LayerHardware, causeDegraded, "A GPU or a NIC is degraded on %s, where the agent's taint keeps the pod off.", nodes)
	case kindOf(taint) == notReady:
		found = newFinding(model.LayerKubelet, causeNotReady, "The pod cannot use %s with the taint %s.", nodes, taint.Key)
	case kindOf(taint) == underPressure:
		found = newFinding(model.LayerKubelet, causePressure, "The pod cannot use %s with the taint %s.", nodes, taint.Key)
	case kindOf(taint) == cordoned:
		found = scheduler(causeCordoned, "The pod cannot use %s with the taint %s.", nodes, taint.Key)
	default:
		found.Summary = fmt.Sprintf("The pod does not tolerate the taint %s on %s.", strings.TrimSuffix(taint.ToString(), ":"), nodes)
		for _, toleration := range where(a.pod.Spec.Tolerations, func(toleration corev1.Toleration) bool { return toleration.Key == taint.Key }) {
			found.Evidence = facts("It has a toleration of that key, with the value %q and the effect %q. One of them does not match.",
				toleration.Value, toleration.Effect)
		}
	}
	found.Fix = []string{kubectl("get", "nodes", "-o", "custom-columns=NODE:.metadata.name,TAINTS:.spec.taints")}
	if found.Cause == causeTaint {
		found.Fix = append(found.Fix, a.change("If the pod belongs on those nodes, add a toleration with the taint's key, value and effect")...)
	}
	return found
}

func (a *analyzer) explainSelectorClause(clause Clause) finding.Finding {
	nodes := show.Count(clause.Nodes, "node")
	found := scheduler(causeSelector, "The pod's node selector or affinity does not match %s: a label is wrong, or no such node exists yet.",
		nodes)
	if strings.Contains(clause.text, "scheduler-enforced") {
		found.Summary = fmt.Sprintf("The scheduler's own profile keeps its pods off %s, by its addedAffinity.", nodes)
	}
	if required := describeTerms(a.labelRules()); required != "" {
		found.Evidence = facts("The pod requires %s.", required)
	}
	found.Fix = slices.Concat([]string{kubectl("get", "nodes", "--show-labels")},
		a.change("Correct the selector, or add a node that matches it"))
	return found
}
