package pending

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// stateTaints describe a node's state, and do not reserve it. A toleration is
// never the fix for them.
var stateTaints = map[string]failureKind{
	api.TaintGPUFailed:                               gpuFailed,
	api.StatusTaintGPUFailed:                         gpuFailed,
	api.TaintDegraded:                                degraded,
	api.StatusTaintDegraded:                          degraded,
	corev1.TaintNodeNotReady:                         notReady,
	corev1.TaintNodeUnreachable:                      notReady,
	corev1.TaintNodeNetworkUnavailable:               notReady,
	corev1.TaintNodeOutOfService:                     notReady,
	"node.cloudprovider.kubernetes.io/uninitialized": notReady,
	"node.cloudprovider.kubernetes.io/shutdown":      notReady,
	"node.cilium.io/agent-not-ready":                 notReady,
	"karpenter.sh/unregistered":                      notReady,
	corev1.TaintNodeMemoryPressure:                   underPressure,
	corev1.TaintNodeDiskPressure:                     underPressure,
	corev1.TaintNodePIDPressure:                      underPressure,
	corev1.TaintNodeUnschedulable:                    cordoned,
	"ToBeDeletedByClusterAutoscaler":                 cordoned,
	"karpenter.sh/disrupted":                         cordoned,
	"karpenter.sh/disruption":                        cordoned,
}

// taintsOf counts a cordon as a taint, as the scheduler does.
func taintsOf(node *corev1.Node) []corev1.Taint {
	cordon := corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule}
	if node.Spec.Unschedulable && !slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.MatchTaint(&cordon) }) {
		return append(slices.Clone(node.Spec.Taints), cordon)
	}
	return node.Spec.Taints
}

func kindOf(taint corev1.Taint) failureKind {
	if k, isState := stateTaints[taint.Key]; isState {
		return k
	}
	return tainted
}

func isControlPlane(taint corev1.Taint) bool {
	return taint.Key == "node-role.kubernetes.io/control-plane" || taint.Key == "node-role.kubernetes.io/master" || taint.Key == "CriticalAddonsOnly"
}

func (c *candidate) taints(k failureKind) []corev1.Taint {
	return where(c.untolerated, func(taint corev1.Taint) bool { return kindOf(taint) == k })
}

func (a *analyzer) checkTaints(node *candidate) {
	for _, taint := range node.untolerated {
		k := kindOf(taint)
		if k == cordoned && a.failedGPUs(node) > 0 {
			k = gpuFailed // to uncordon it would be the wrong fix
		}
		node.reject(k, "")
	}
}

func taintEvidence(node *candidate, taint corev1.Taint) finding.Evidence {
	added := ptr.Deref(taint.TimeAdded, metav1.Time{})
	return finding.Evidence{Time: added.UTC(), Text: fmt.Sprintf("%s has the taint %s.", node.Name, taint.ToString())}
}

func taintFacts(k failureKind) func(*candidate) []finding.Evidence {
	return func(node *candidate) (evidence []finding.Evidence) {
		for _, taint := range node.taints(k) {
			evidence = append(evidence, taintEvidence(node, taint))
		}
		return evidence
	}
}

func (a *analyzer) explainTaints(g group) finding.Finding {
	best := most(g.nodes, a.poolLikelihood)
	taints := best.taints(tainted)
	alike := where(g.nodes, func(node *candidate) bool { return taintNames(node.taints(tainted)) == taintNames(taints) })
	found := scheduler(causeTaint, "The pod does not tolerate the taint %s on %s%s.", taintNames(taints), nodeNames(alike), a.nearMiss(taints))
	found.Evidence = perNode(g.nodes, taintFacts(tainted))
	if !capacity.AsksForGPU(a.pod) && a.hasGPUs(best) {
		found.Fix = a.change("The taint keeps pods that ask for no GPU off GPU nodes. Ask for one, or make room on a CPU node")
		return found
	}
	found.Fix = a.tolerate(taints)
	return found
}

// poolLikelihood scores how likely it is that a tainted node is where the pod belongs.
func (a *analyzer) poolLikelihood(node *candidate) int64 {
	taints := node.taints(tainted)
	score := -int64(len(node.failures) + len(taints))
	if a.nearMiss(taints) != "" {
		score += 100
	}
	if slices.ContainsFunc(taints, isControlPlane) {
		score -= 100
	}
	return score
}

// nearMiss describes a toleration that was meant for one of the taints, as the end
// of a sentence.
func (a *analyzer) nearMiss(taints []corev1.Taint) string {
	for _, taint := range taints {
		for _, toleration := range a.pod.Spec.Tolerations {
			switch {
			case toleration.Key != taint.Key && strings.EqualFold(toleration.Key, taint.Key):
				return fmt.Sprintf(": its toleration has the key %s, and letter case counts", toleration.Key)
			case toleration.Key != taint.Key && toleration.Key != "":
			case toleration.Effect != "" && toleration.Effect != taint.Effect:
				return fmt.Sprintf(": its toleration has the effect %s, and the taint has %s", toleration.Effect, taint.Effect)
			default:
				return fmt.Sprintf(": its toleration has the value %q, and the taint has %q", toleration.Value, taint.Value)
			}
		}
	}
	return ""
}

func taintNames(taints []corev1.Taint) string {
	return strings.Join(show.Each(taints, func(taint corev1.Taint) string { return taint.ToString() }), " and ")
}

// tolerate gives the patch that adds tolerations. A patch replaces the list, so it
// repeats those that are there.
func (a *analyzer) tolerate(taints []corev1.Taint) []string {
	owner, isEditable := a.owner()
	tolerations := where(a.pod.Spec.Tolerations, func(toleration corev1.Toleration) bool {
		isDefault := stateTaints[toleration.Key] == notReady && toleration.TolerationSeconds != nil && *toleration.TolerationSeconds == 300
		return !isDefault || !isEditable // a pod may not lose one; a template never had it
	})
	for _, taint := range taints {
		added := corev1.Toleration{Key: taint.Key, Operator: corev1.TolerationOpEqual, Value: taint.Value, Effect: taint.Effect}
		if taint.Value == "" || model.IsGPUResource(taint.Key) {
			added.Operator, added.Value = corev1.TolerationOpExists, ""
		}
		tolerations = append(tolerations, added)
	}
	list, _ := json.Marshal(tolerations) // strings and numbers cannot fail
	spec := fmt.Sprintf(`{"spec":{"tolerations":%s}}`, list)
	if isEditable {
		return []string{
			"# If the pod belongs on those nodes, add the toleration. This replaces the workload's running pods too.",
			kubectl("patch", "-n", a.pod.Namespace, owner, "-p", `{"spec":{"template":`+spec+`}}`),
		}
	}
	return []string{
		"# If the pod belongs on those nodes, add the toleration here, and to its manifest for next time.",
		kubectl("patch", "-n", a.pod.Namespace, "pod/"+a.pod.Name, "-p", spec),
	}
}

func (a *analyzer) explainDegraded(g group) finding.Finding {
	found := newFinding(model.LayerHardware, causeDegraded, "The agent's taint keeps the pod off %s, where a GPU or a NIC is degraded.", nodeNames(g.nodes))
	if first := g.nodes[0]; first.Is(api.NodeNetworkProblem) && !first.Is(api.NodeGPUDegraded) {
		found.Layer = model.LayerNetwork
	}
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		evidence := taintFacts(degraded)(node)
		for _, kind := range []corev1.NodeConditionType{api.NodeGPUDegraded, api.NodeNetworkProblem} {
			if node.Is(kind) {
				evidence = append(evidence, conditionEvidence(node, node.Condition(kind)))
			}
		}
		return evidence
	})
	found.Fix = []string{
		"# The taint goes when the problem ends. A pod that does not mind slow hardware may tolerate it.",
		kubectl("gpuwitness", "why", "node/"+g.nodes[0].Name),
	}
	return found
}

func (a *analyzer) explainCordon(g group) finding.Finding {
	found := scheduler(causeCordoned, "A cordon keeps the pod off %s.", nodeNames(g.nodes))
	found.Evidence = perNode(g.nodes, taintFacts(cordoned))
	first := g.nodes[0]
	if taint := first.taints(cordoned)[0]; taint.Key != corev1.TaintNodeUnschedulable {
		found.Summary = fmt.Sprintf("The autoscaler is removing %s, so no new pod goes there.", nodeNames(g.nodes))
		found.Fix = []string{"# Wait for the node that replaces it:", kubectl("get", "nodes", "--watch")}
		return found
	}
	found.Fix = []string{
		"# Find out who cordoned it, and why:", kubectl("describe", "node", first.Name), "# If that work is done:",
		kubectl("uncordon", first.Name),
	}
	return found
}

func (a *analyzer) explainNotReady(g group) finding.Finding {
	found := newFinding(model.LayerKubelet, causeNotReady, "The pod could use %s, which is not ready or cannot be reached.", g.nodes[0].Name)
	if len(g.nodes) > 1 {
		found.Summary = fmt.Sprintf("The pod could use %s, which are not ready or cannot be reached.", nodeNames(g.nodes))
	}
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		if ready := node.Condition(corev1.NodeReady); ready.Type != "" && ready.Status != corev1.ConditionTrue {
			return []finding.Evidence{conditionEvidence(node, ready)}
		}
		return taintFacts(notReady)(node)
	})
	found.Fix = []string{kubectl("describe", "node", g.nodes[0].Name), "# On the node, if it is up:", "journalctl -u kubelet -n 100"}
	return found
}

func (a *analyzer) explainPressure(g group) finding.Finding {
	first := g.nodes[0]
	pressure := strings.ReplaceAll(strings.TrimPrefix(first.taints(underPressure)[0].Key, "node.kubernetes.io/"), "-", " ")
	found := newFinding(model.LayerKubelet, causePressure, "The kubelet takes no new pods on %s, because of %s.", nodeNames(g.nodes), pressure)
	found.Evidence = perNode(g.nodes, taintFacts(underPressure))
	found.Fix = []string{
		"# The taint lifts by itself once the node has room again. See what fills it:", kubectl("describe", "node", first.Name),
	}
	return found
}
