package audit

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func untaintedNodes(index *clusterIndex, found *findings) {
	nowhereElse := index.hasOnlyGPUWorkers()
	for _, node := range index.gpuNodes {
		if len(poolTaints(node)) > 0 || slices.ContainsFunc(node.Spec.Taints, isRoleTaint) {
			continue
		}
		if nowhereElse {
			found.addAt(Note, nodeSubject(node, "add a node without GPUs first, or the cluster's own pods have nowhere to run"))
			continue
		}
		s, taint := nodeSubject(node, ""), usualTaint(node)
		if slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == taint.Key }) {
			s.Detail = "its taint is PreferNoSchedule, which keeps nothing off"
		}
		s.Fix = show.Shell("kubectl", "taint", "node", node.Name, taint.ToString())
		found.add(s)
	}
}

func mismatchedTaints(index *clusterIndex, found *findings) {
	for _, node := range index.gpuNodes {
		taints, usual, offered := poolTaints(node), usualTaint(node), node.Capacity.GPUNames()
		// More taints beside one that matches are meant. With several resources, no key suits all.
		matches := func(t corev1.Taint) bool {
			return t.Effect == usual.Effect && (t.Key == usual.Key || slices.Contains(offered, corev1.ResourceName(t.Key)))
		}
		// A node that offers nothing may use DRA, or have lost its plugin.
		if len(taints) == 0 || len(offered) == 0 || slices.ContainsFunc(taints, matches) {
			continue
		}
		s := nodeSubject(node, fmt.Sprintf("it offers %s, and has the taint %s", offered[0], taints[0].ToString()))
		s.Fix = show.Shell("kubectl", "taint", "node", node.Name, usual.ToString())
		found.add(s)
	}
}

func strandedGPUs(index *clusterIndex, found *findings) {
	for _, node := range index.gpuNodes {
		stranded := node.Stranded()
		if stranded == 0 {
			continue
		}
		share := func(pod capacity.Pod) float64 {
			of := func(name corev1.ResourceName) float64 {
				return float64(pod.Requests[name]) / float64(max(node.Allocatable[name], 1))
			}
			return max(of(corev1.ResourceCPU), of(corev1.ResourceMemory))
		}
		cpuOnly := node.CPUOnly()
		slices.SortStableFunc(cpuOnly, func(a, b capacity.Pod) int { return cmp.Compare(share(b), share(a)) })
		names := show.Each(cpuOnly, func(pod capacity.Pod) string {
			of := func(name corev1.ResourceName) string { return capacity.Format(name, pod.Requests[name]) }
			return fmt.Sprintf("%s/%s (%s CPU, %s)", pod.Namespace, pod.Name, of(corev1.ResourceCPU), of(corev1.ResourceMemory))
		})
		found.add(nodeSubject(node, show.Count(stranded, "GPU")+" stranded by "+show.Some(names, 2)))
	}
}

// belongsOffGPUNodes says that a pod does not belong on a GPU node.
func (index *clusterIndex) belongsOffGPUNodes(pod *corev1.Pod) bool {
	return capacity.IsCPUOnly(pod) && !index.exempt[pod.Namespace]
}

func cpuPodsOnGPUNodes(index *clusterIndex, found *findings) {
	if index.hasOnlyGPUWorkers() {
		return
	}
	for _, pod := range index.pods {
		if index.gpuNode[pod.Spec.NodeName] != nil && index.belongsOffGPUNodes(pod) {
			found.add(workloadSubject(pod, "on "+pod.Spec.NodeName))
		}
	}
}

func tolerationsWithoutGPU(index *clusterIndex, found *findings) {
	own := index.ownFenceTaints()
	opensFence := func(t corev1.Toleration) bool {
		switch {
		case t.Key == "":
			return t.Operator == corev1.TolerationOpExists && (t.Effect == "" || t.Effect == corev1.TaintEffectNoSchedule)
		case t.Effect == corev1.TaintEffectPreferNoSchedule:
			return false
		case t.Operator == corev1.TolerationOpExists:
			return model.IsGPUResource(t.Key) || own[t.Key]
		default:
			return model.IsGPUResource(t.Key) || own[t.Key+"="+t.Value]
		}
	}
	for _, pod := range index.pods {
		if i := slices.IndexFunc(pod.Spec.Tolerations, opensFence); i >= 0 && index.belongsOffGPUNodes(pod) {
			found.add(workloadSubject(pod, "tolerates "+cmp.Or(pod.Spec.Tolerations[i].Key, "every taint")))
		}
	}
}

// ownFenceTaints holds, as KEY and as KEY=VALUE, the taints such as sku=gpu that
// alone fence a GPU node, and that no other kind of node has.
func (index *clusterIndex) ownFenceTaints() map[string]bool {
	own := map[string]bool{}
	for _, node := range index.gpuNodes {
		if taints := poolTaints(node); len(taints) == 1 {
			own[taints[0].Key], own[taints[0].Key+"="+taints[0].Value] = true, true
		}
	}
	for _, node := range index.cpuNodes {
		for _, taint := range node.Spec.Taints {
			own[taint.Key], own[taint.Key+"="+taint.Value] = false, false
		}
	}
	return own
}
