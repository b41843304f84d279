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

// plainClauses words those that need nothing but the number of nodes.
var plainClauses = map[string]struct{ cause, summary string }{
	clauseUnschedulable: {causeCordoned, "A cordon keeps the pod off %s."},
	clauseAffinity:      {causeAffinity, "The pod's required pod affinity is not met on %s that could otherwise take it."},
	clauseAntiAffinity:  {causeAntiAffinity, "Required anti-affinity keeps the pod off %s that could otherwise take it, which is a ceiling on replicas."},
	clauseSpread:        {causeSpread, "The pod's topology spread constraints keep it off %s that could otherwise take it."},
	clausePorts:         {causePorts, "A host port that the pod needs is taken on %s."},
}

func (q *inquiry) heard(said statement, open []*candidate) finding.Finding {
	if plain, isPlain := plainClauses[said.Cause]; isPlain {
		found := scheduler(plain.cause, plain.summary, show.Count(said.Nodes, "node"))
		found.Fix = []string{kubectl("get", "nodes"), kubectl("get", "pods", "-n", q.pod.Namespace, "-o", "wide", "--show-labels")}
		if said.Cause != clauseUnschedulable {
			found.Fix = append(found.Fix, q.change("Add a node, or loosen what the pod requires")...)
		}
		return found
	}
	switch {
	case said.Cause == clauseInsufficient:
		return q.heardShortage(said, open)
	case said.Cause == clauseTaint:
		return q.heardTaint(said)
	case said.Cause == clauseSelector:
		return q.heardSelector(said)
	case said.Cause == clauseVolume:
		return q.heardVolume(said)
	case said.Cause == clauseDRA:
		return q.heardClaims(said)
	case isEmptyCluster(said):
		found := scheduler(causeNoNodes, "The cluster has no nodes.")
		found.Fix = []string{kubectl("get", "nodes")}
		return found
	}
	return q.heardOwnWords(said)
}

// heardOwnWords quotes every clause that is not understood: the one about fewest
// nodes is often the one about the GPU nodes.
func (q *inquiry) heardOwnWords(said statement) finding.Finding {
	who, reasons := "The scheduler, or an extender of it,", said.text
	if q.hasOwnScheduler() {
		who = "The scheduler " + q.pod.Spec.SchedulerName
	}
	if unknown := where(q.said.statements, func(s statement) bool { return s.Cause == clauseOther && !isAboutOtherNodes(s) }); len(unknown) > 0 {
		reasons = list(unknown, func(s statement) string { return fmt.Sprintf("%s (%s)", s.text, show.Count(s.Nodes, "node")) })
	}
	found := scheduler(causeRefused, "%s turned the pod away in words of its own: %s.", who, reasons)
	found.Fix = []string{"# Read that scheduler's log, and these:", q.podEvents()}
	return found
}

const gpuColumns = `custom-columns=NODE:.metadata.name,CAPACITY:.status.capacity.%[1]s,OFFERED:.status.allocatable.%[1]s,TAINTS:.spec.taints[*].key`

func (q *inquiry) heardShortage(said statement, open []*candidate) finding.Finding {
	name, nodes := corev1.ResourceName(said.Resource), show.Count(said.Nodes, "node")
	found := scheduler(shortageCause(name), "The scheduler found too little %s left for the pod on %s.", noun(name), nodes)
	if need := q.needs[name]; need > 0 {
		found.Evidence = facts("The pod asks for %s.", amount(name, need))
	}
	found.Fix = []string{"# With the right to read nodes and all pods, this names the pods that hold it:", kubectl("gpuwitness", "why", "-n", q.pod.Namespace, q.pod.Name)}
	switch {
	case q.isGPUShortage(said) && len(open) > 0:
		found.Cause = causeFewGPUs
		found.Summary = fmt.Sprintf("Enough healthy GPUs are offered on %s, and the scheduler found too few free: most likely pods that could not be read hold them.", nodeNames(open))
	case q.isGPUShortage(said):
		found.Cause = causeFewGPUs
		found.Summary = fmt.Sprintf("The scheduler found too few %s on %s. Only the nodes can tell whether the GPUs are in use, unhealthy, absent, or not offered because the device plugin is down.", name, nodes)
		found.Fix = append([]string{
			"# CAPACITY <none>: no GPU, another resource name, or no plugin yet. OFFERED 0: the plugin is down.",
			"# OFFERED below CAPACITY: unhealthy GPUs. Equal, and enough for the pod: they are in use.",
			kubectl("get", "nodes", "-o", fmt.Sprintf(gpuColumns, strings.ReplaceAll(string(name), ".", `\.`))),
		}, found.Fix...)
	case q.hasGPUsToSpare():
		found.Summary = fmt.Sprintf("GPUs are free, but the nodes that have them have too little %s left for the pod. Pods that ask for no GPU may have stranded them.", noun(name))
	}
	// The nodes that are short may be ones that the pod was never meant for.
	fences := where(q.said.statements, func(s statement) bool { return s.Cause == clauseTaint && q.taintWeight(s) != background })
	if fenced := (message{statements: fences}).count(clauseTaint, ""); fenced > 0 && len(q.nodes) == 0 {
		found.Summary += fmt.Sprintf(" A taint keeps it off %s: if it belongs there, the cause is a missing toleration.", show.Count(fenced, "other node"))
	}
	return found
}

// heardAlarms turns to the agents' Events, where they were read and the nodes were not.
func (q *inquiry) heardAlarms() []finding.Finding {
	var findings []finding.Finding
	for _, node := range slices.Sorted(maps.Keys(q.nodeEvents)) {
		add := func(a alarm, layer model.Layer, cause, what string) {
			if event := a.standing(q.nodeEvents[node]); event != nil {
				found := newFinding(layer, cause, "The scheduler found too few GPUs, and %s on %s, which may be why.", what, node)
				found.Evidence, found.Fix = []finding.Evidence{eventEvidence(event)}, []string{kubectl("describe", "node", node)}
				findings = append(findings, found)
			}
		}
		add(gpuAlarm, model.LayerHardware, causeGPUFailed, "a GPU has failed")
		add(pluginAlarm, model.LayerDevicePlugin, causePluginDown, "the device plugin is down")
	}
	return findings
}

func (q *inquiry) heardTaint(said statement) finding.Finding {
	nodes := show.Count(said.Nodes, "node")
	found := scheduler(causeTaint, "The pod does not tolerate a taint on %s. The scheduler does not say which.", nodes)
	switch taint, isNamed := taintIn(said); {
	case !isNamed:
	case kindOf(taint) == gpuFailed:
		found = newFinding(model.LayerHardware, causeGPUFailed, "A GPU has failed on %s, where the agent's taint keeps the pod off.", nodes)
	case kindOf(taint) == notReady:
		found = newFinding(model.LayerKubelet, causeNotReady, "The pod cannot use %s with the taint %s.", nodes, taint.Key)
	case kindOf(taint) == underPressure:
		found = newFinding(model.LayerKubelet, causePressure, "The pod cannot use %s with the taint %s.", nodes, taint.Key)
	case kindOf(taint) == cordoned:
		found = scheduler(causeCordoned, "The pod cannot use %s with the taint %s.", nodes, taint.Key)
	default:
		found.Summary = fmt.Sprintf("The pod does not tolerate the taint %s on %s.", strings.TrimSuffix(taint.ToString(), ":"), nodes)
		for _, toleration := range where(q.pod.Spec.Tolerations, func(toleration corev1.Toleration) bool { return toleration.Key == taint.Key }) {
			found.Evidence = facts("It has a toleration of that key, with the value %q and the effect %q. One of them does not match.", toleration.Value, toleration.Effect)
		}
	}
	found.Fix = []string{kubectl("get", "nodes", "-o", "custom-columns=NODE:.metadata.name,TAINTS:.spec.taints")}
	if found.Cause == causeTaint {
		found.Fix = append(found.Fix, q.change("If the pod belongs on those nodes, add a toleration with the taint's key, value and effect")...)
	}
	return found
}

func (q *inquiry) heardSelector(said statement) finding.Finding {
	nodes := show.Count(said.Nodes, "node")
	found := scheduler(causeSelector, "The pod's node selector or affinity does not match %s: a label is wrong, or no such node exists yet.", nodes)
	if strings.Contains(said.text, "scheduler-enforced") {
		found.Summary = fmt.Sprintf("The scheduler's own profile keeps its pods off %s, by its addedAffinity.", nodes)
	}
	if required := describeTerms(q.demands()); required != "" {
		found.Evidence = facts("The pod requires %s.", required)
	}
	found.Fix = slices.Concat([]string{kubectl("get", "nodes", "--show-labels")}, q.change("Correct the selector, or add a node that matches it"))
	return found
}
