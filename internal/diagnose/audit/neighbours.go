package audit

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
)

// This file has the checks of what gpuwitness does to the cluster autoscaler and the GPU Operator.

func taintsThatStopTheAutoscaler(index *clusterIndex, found *findings) {
	arguments, isRunning := index.autoscalerArguments()
	if !isRunning && !index.hasAutoscalerStatus {
		return
	}
	for node, agent := range index.agents {
		settings := index.survey.Settings(node)
		if settings.UsesStatusTaints || settings.IsDryRun {
			continue
		}
		// The autoscaler's own --status-taint names a key that it is to leave out.
		kept := slices.DeleteFunc(settings.Taints(), func(key string) bool { return slices.Contains(arguments, key) })
		if len(kept) > 0 {
			found.add(workloadSubject(agent.Pod, "it sets "+strings.Join(kept, " and ")))
		}
	}
}

// autoscalerArguments returns the flags and values of the cluster autoscaler's pod, each as a word.
func (index *clusterIndex) autoscalerArguments() (words []string, isRunning bool) {
	for _, pod := range index.pods {
		for _, container := range pod.Spec.Containers {
			if strings.Contains(container.Image, "cluster-autoscaler") {
				line := strings.Join(slices.Concat(container.Command, container.Args), " ")
				words, isRunning = append(words, strings.Fields(strings.ReplaceAll(line, "=", " "))...), true
			}
		}
	}
	return words, isRunning
}

// upgradeStateLabel is on each node whose driver the GPU Operator upgrades.
const upgradeStateLabel = "nvidia.com/gpu-driver-upgrade-state"

// podsWithOnlyOurEmptyDir lists those that the probe alone makes hard for the GPU Operator to delete.
func (index *clusterIndex) podsWithOnlyOurEmptyDir() []*corev1.Pod {
	return slices.DeleteFunc(index.drained(), func(pod *corev1.Pod) bool {
		emptyDirs := slices.DeleteFunc(slices.Clone(pod.Spec.Volumes), func(v corev1.Volume) bool { return v.EmptyDir == nil })
		_, isUpgraded := index.gpuNode[pod.Spec.NodeName].Labels[upgradeStateLabel]
		return !isUpgraded || len(emptyDirs) != 1 || emptyDirs[0].Name != wiring.Volume
	})
}

func probesThatBlockDriverUpgrades(index *clusterIndex, found *findings) {
	policy := index.operatorPolicy
	if policy != nil && !policy.StopsAtEmptyDir() {
		return
	}
	for _, pod := range index.podsWithOnlyOurEmptyDir() {
		s := workloadSubject(pod, "unless the Operator's ClusterPolicy, which was not read, allows it")
		if policy != nil {
			s.Detail = ""
			s.Fix = show.Shell("kubectl", "patch", "clusterpolicies.nvidia.com", policy.Name, "--type=merge", "-p",
				`{"spec":{"driver":{"upgradePolicy":{"podDeletion":{"deleteEmptyDir":true}}}}}`)
		}
		found.add(s)
	}
}
