package audit

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// infrastructure matches the names of what every node needs: the GPU stack, the
// network, storage, logs and metrics.
var infrastructure = regexp.MustCompile(`nvidia|gpu|dcgm|device-plugin|node-feature-discovery|\bnfd\b|rdma|` +
	`kube-proxy|\bcni\b|calico|cilium|flannel|multus|aws-node|ztunnel|node-local-dns|\bcsi\b|` +
	`fluent|filebeat|promtail|node-exporter|node-problem-detector`)

// neededDaemonSets maps each that GPU nodes need to those of them that it selects.
func (index *clusterIndex) neededDaemonSets() map[*appsv1.DaemonSet][]*capacity.Node {
	needed := map[*appsv1.DaemonSet][]*capacity.Node{}
	for i := range index.DaemonSets {
		set := &index.DaemonSets[i]
		spec := &set.Spec.Template.Spec
		affinity := nodeaffinity.GetRequiredNodeAffinity(&corev1.Pod{Spec: *spec})
		selects := func(node *capacity.Node) bool {
			matches, _ := affinity.Match(node.Node) // a selector with a mistake selects nothing
			return matches
		}
		selected := slices.DeleteFunc(slices.Clone(index.gpuNodes), func(node *capacity.Node) bool { return !selects(node) })
		isForGPUNodes := len(index.cpuNodes) > 0 && !slices.ContainsFunc(index.cpuNodes, selects)
		isNeeded := isForGPUNodes || spec.PriorityClassName == "system-node-critical" || infrastructure.MatchString(set.Name)
		if index.inScope(set) && len(selected) > 0 && isNeeded {
			needed[set] = selected
		}
	}
	return needed
}

func daemonSetsLackingPoolToleration(index *clusterIndex, found *findings) {
	for set, selected := range index.neededDaemonSets() {
		tolerations := set.Spec.Template.Spec.Tolerations
		var blocking []corev1.Taint // the first of each node that it is kept off
		var untainted *capacity.Node
		for _, node := range selected {
			taints := poolTaints(node)
			if missing := capacity.Untolerated(tolerations, taints); len(missing) > 0 {
				blocking = append(blocking, missing[0])
			} else if len(taints) == 0 {
				untainted = node
			}
		}
		if len(blocking) > 0 {
			found.add(daemonSetSubject(set,
				fmt.Sprintf("%s keeps it off %s", blocking[0].ToString(), show.Count(len(blocking), "GPU node")), blocking[0]))
		} else if untainted != nil && !capacity.Tolerates(tolerations, usualTaint(untainted)) {
			found.addAt(Note, daemonSetSubject(set, "it will need one once the nodes are tainted", usualTaint(untainted)))
		}
	}
}

func daemonSetsLackingFailureToleration(index *clusterIndex, found *findings) {
	set := index.remedyTaints()
	for daemonSet, selected := range index.neededDaemonSets() {
		severity, detail := Note, "no agent is seen to set the taint yet"
		var lacking []corev1.Taint
		for _, key := range api.Taints {
			taint := corev1.Taint{Key: key, Effect: corev1.TaintEffectNoSchedule}
			switch i := slices.IndexFunc(selected, func(node *capacity.Node) bool { return hasTaint(node, key) }); {
			case capacity.Tolerates(daemonSet.Spec.Template.Spec.Tolerations, taint):
				continue
			case i >= 0:
				severity, detail = Error, selected[i].Name+" has "+key+" now"
			case set[key] && severity == Note:
				severity, detail = Warning, "the agents set "+key
			case !set[key] && (len(set) > 0 || key != api.TaintGPUFailed):
				continue
			}
			lacking = append(lacking, taint)
		}
		if len(lacking) > 0 {
			found.addAt(severity, daemonSetSubject(daemonSet, detail, lacking...))
		}
	}
}

// remedyTaints holds the keys of the taints that any agent sets.
func (index *clusterIndex) remedyTaints() map[string]bool {
	keys := map[string]bool{}
	for node := range index.agents {
		for _, key := range index.survey.Settings(node).Taints() {
			keys[key] = true
		}
	}
	return keys
}

func daemonSetSubject(set *appsv1.DaemonSet, detail string, taints ...corev1.Taint) Subject {
	const path = "/spec/template/spec/tolerations"
	var steps []string
	if len(set.Spec.Template.Spec.Tolerations) == 0 {
		// The test keeps a second such fix from undoing the first.
		steps = []string{`{"op":"test","path":"` + path + `","value":null}`, `{"op":"add","path":"` + path + `","value":[]}`}
	}
	for _, taint := range taints {
		toleration, _ := json.Marshal(corev1.Toleration{
			Key: taint.Key, Operator: corev1.TolerationOpExists, Effect: taint.Effect,
		}) // strings cannot fail
		steps = append(steps, `{"op":"add","path":"`+path+`/-","value":`+string(toleration)+`}`)
	}
	patch := "[" + strings.Join(steps, ",") + "]"
	return Subject{
		Kind: "DaemonSet", Namespace: set.Namespace, Name: set.Name, Detail: detail,
		Fix: show.Shell("kubectl", "-n", set.Namespace, "patch", "daemonset", set.Name, "--type=json", "-p", patch),
	}
}
