package audit

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/protection"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
)

// timeToStart is how long a new node, or a new agent, has before it is missed.
const timeToStart = 5 * time.Minute

func nodesWithoutAgent(index *clusterIndex, found *findings) {
	for _, node := range index.gpuNodes {
		agent, exists := index.agents[node.Name]
		if exists && agent.IsRunning() {
			continue
		}
		s, since := nodeSubject(node, "it has no agent pod"), node.CreationTimestamp
		if exists {
			s.Detail, since = "its agent "+agent.Pod.Name+" is not running", agent.Pod.CreationTimestamp
			s.Fix = show.Shell("kubectl", "-n", agent.Pod.Namespace, "describe", "pod", agent.Pod.Name)
		} else if len(index.agents) > 0 {
			s.Fix = show.Shell("kubectl", "label", "node", node.Name, "gpuwitness.io/enabled=true")
		}
		switch ready := node.Condition(corev1.NodeReady).Status; {
		case index.Now.Sub(since.Time) < timeToStart && len(index.agents) > 0:
			s.Detail += " yet"
			found.addAt(Note, s)
		case ready == corev1.ConditionFalse, ready == corev1.ConditionUnknown:
			found.addAt(Note, nodeSubject(node, "the node is not ready"))
		default:
			found.add(s)
		}
	}
}

func nodesThatHideClaims(index *clusterIndex, found *findings) {
	for _, pod := range index.pods {
		node := index.gpuNode[pod.Spec.NodeName]
		if node == nil || capacity.IsNodeService(pod) {
			continue
		}
		if slices.ContainsFunc(protection.GPUContainers(pod), func(c corev1.Container) bool { return capacity.MayHideGPUsOf(node.Node, &c) }) {
			found.add(nodeSubject(node,
				"its kubelet is "+node.Status.NodeInfo.KubeletVersion+", and pod "+pod.Namespace+"/"+pod.Name+" has a claim"))
		}
	}
}

// eachGPUContainer makes a check that reports a pod once, for the first of its long-running
// GPU containers in which inspect finds a problem.
func eachGPUContainer(inspect func(*corev1.Pod, *corev1.Container) (problem string)) func(*clusterIndex, *findings) {
	return func(index *clusterIndex, found *findings) {
		for _, pod := range index.pods {
			for _, container := range protection.GPUContainers(pod) {
				if problem := inspect(pod, &container); problem != "" {
					found.add(workloadSubject(pod, "container "+container.Name+problem))
					break
				}
			}
		}
	}
}

// impatientProbe finds an exec probe whose timeout does for a slow agent, but not for a slow runtime.
func impatientProbe(_ *corev1.Pod, container *corev1.Container) string {
	probe := container.LivenessProbe
	if !wiring.Asks(probe) || probe.Exec == nil || probe.TimeoutSeconds < wiring.MinTimeoutSeconds || probe.TimeoutSeconds >= wiring.SafeTimeoutSeconds {
		return ""
	}
	return fmt.Sprintf(" has a timeout of %d s", probe.TimeoutSeconds)
}

func stuckInstallers(index *clusterIndex, found *findings) {
	for _, pod := range index.pods {
		for _, status := range pod.Status.InitContainerStatuses {
			ended, waiting := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated), status.State.Waiting
			switch {
			case status.Name != wiring.Installer:
			case waiting != nil && slices.Contains([]string{"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}, waiting.Reason):
				found.add(workloadSubject(pod, "it cannot pull "+status.Image))
			case ended != nil && ended.ExitCode != 0:
				s := workloadSubject(pod, fmt.Sprintf("its %s exits with %d", wiring.Installer, ended.ExitCode))
				s.Fix = show.Shell("kubectl", "-n", pod.Namespace, "logs", pod.Name, "-c", wiring.Installer)
				found.add(s)
			}
		}
	}
}

func flawedProbes(effects ...wiring.Effect) func(*clusterIndex, *findings) {
	return eachGPUContainer(func(_ *corev1.Pod, container *corev1.Container) string {
		for _, flaw := range wiring.Of(container).Flaws {
			if slices.Contains(effects, flaw.Effect) {
				return ": " + flaw.Problem + ". " + flaw.Fix
			}
		}
		return ""
	})
}

func missingMemoryRequest(pod *corev1.Pod, container *corev1.Container) string {
	if capacity.IsNodeService(pod) || reservesMemory(&container.Resources) || reservesMemory(pod.Spec.Resources) {
		return ""
	}
	return " requests no memory"
}

// reservesMemory counts a limit, which stands for a request that is not given.
func reservesMemory(resources *corev1.ResourceRequirements) bool {
	if resources == nil {
		return false
	}
	if request, ok := resources.Requests[corev1.ResourceMemory]; ok {
		return !request.IsZero()
	}
	return !resources.Limits.Memory().IsZero()
}
