package fleet

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// The states of an agent.
const (
	agentReady    = "ready"
	agentStarting = "starting"
	agentBlind    = "blind"
	agentDown     = "down"
	agentMissing  = "missing"
	agentUnknown  = "unknown"
)

// pluginUnknown is how JSON and people spell model.PluginUnknown, which is empty.
const pluginUnknown model.PluginState = "unknown"

// startupGrace is how long a new agent may be unready, so that an upgrade is no alarm.
const startupGrace = time.Minute

// A nodeStatus is all that is known of one GPU node.
type nodeStatus struct {
	*capacity.Node
	agent   *cluster.Agent
	details *api.GPUs // the agent's answer
	events  []*corev1.Event
	// knowsPods says that Pods has all of the node's.
	knowsPods bool
	now       time.Time
}

func (s *nodeStatus) summary() Node {
	node := Node{
		Name: s.Name, Model: cmp.Or(s.Labels["nvidia.com/gpu.product"], s.Labels["cloud.google.com/gke-accelerator"]),
		Ready: s.isReady(), Cordoned: s.Spec.Unschedulable,
		GPUs:         Counts{Present: s.present(), Offered: s.Allocatable.GPUs(), Failed: s.failed()},
		DevicePlugin: string(s.pluginState()), Agent: s.agentState(), Problems: []string{}, Details: s.details,
	}
	if node.Model == "" && s.details != nil && len(s.details.GPUs) > 0 {
		node.Model = s.details.GPUs[0].Model
	}
	if s.knowsPods {
		node.GPUs.InUse, node.GPUs.Free = new(s.Used.GPUs()), new(int64)
		if node.Ready && !s.refusesNewPods() && node.GPUs.Failed == 0 {
			*node.GPUs.Free = s.FreeGPUs()
		}
	}
	return node
}

// present outlasts a dead device plugin, whose capacity the kubelet soon forgets.
func (s *nodeStatus) present() int64 {
	present := max(s.Capacity.GPUs(), s.Allocatable.GPUs(), s.labelledCount())
	if s.details != nil {
		present = max(present, int64(len(s.details.GPUs)))
	}
	return present
}

func (s *nodeStatus) labelledCount() int64 {
	count, _ := strconv.ParseInt(s.Labels["nvidia.com/gpu.count"], 10, 16)
	return count
}

func (s *nodeStatus) failed() int64 {
	if failed := s.gpusIn(model.Failed); len(failed) > 0 {
		return int64(len(failed))
	}
	// An agent that has just started, or is blind, leaves the condition as it is. So does this.
	if problem := s.condition(api.NodeGPUProblem); problem.Status == corev1.ConditionTrue {
		return max(int64(len(cluster.GPUsNamedIn(problem.Message))), 1)
	}
	return 0
}

// gpusIn returns the GPUs that the agent, if it answered, says are in one of the states.
func (s *nodeStatus) gpusIn(states ...model.State) (gpus []api.GPU) {
	if s.details == nil {
		return nil
	}
	for _, gpu := range s.details.GPUs {
		if slices.ContainsFunc(states, func(state model.State) bool { return gpu.State == state.String() }) {
			gpus = append(gpus, gpu)
		}
	}
	return gpus
}

// condition returns the zero value for one that the node does not have.
func (s *nodeStatus) condition(name corev1.NodeConditionType) corev1.NodeCondition {
	for _, condition := range s.Status.Conditions {
		if condition.Type == name {
			return condition
		}
	}
	return corev1.NodeCondition{}
}

func (s *nodeStatus) isReady() bool {
	return s.condition(corev1.NodeReady).Status == corev1.ConditionTrue
}

// refusesNewPods reports whether new pods are kept off the node.
func (s *nodeStatus) refusesNewPods() bool {
	return s.Spec.Unschedulable || slices.ContainsFunc(s.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == api.TaintGPUFailed })
}

func (s *nodeStatus) pluginState() model.PluginState {
	var said model.PluginState
	if s.details != nil {
		said = model.PluginState(s.details.DevicePlugin.State)
	}
	isWatched := s.agentState() != agentMissing && s.agentState() != agentDown
	switch offers := s.Allocatable.GPUs() > 0; {
	case said == model.PluginRegistered, said == model.PluginDown:
		return said
	case s.condition(api.NodePluginProblem).Status == corev1.ConditionTrue && (isWatched || !offers): // or else it was left behind
		return model.PluginDown
	case offers && s.isReady():
		return model.PluginRegistered
	default:
		return pluginUnknown
	}
}

func (s *nodeStatus) agentState() string {
	switch {
	case s.agent == nil && s.knowsPods:
		return agentMissing
	case s.agent == nil, !s.isReady(): // nobody keeps the status of a dead node's pods
		return agentUnknown
	case s.agent.IsRunning() && s.agentReadiness().Status == corev1.ConditionTrue:
		return agentReady
	case s.now.Sub(s.agent.Pod.CreationTimestamp.Time) < startupGrace:
		return agentStarting
	case s.agent.IsRunning():
		return agentBlind
	default:
		return agentDown
	}
}

func (s *nodeStatus) agentReadiness() corev1.PodCondition {
	for _, condition := range s.agent.Pod.Status.Conditions {
		if condition.Type == corev1.PodReady {
			return condition
		}
	}
	return corev1.PodCondition{}
}

// newestEvent returns nil if the node has none with the reason.
func (s *nodeStatus) newestEvent(reason string) (newest *corev1.Event) {
	for _, event := range s.events {
		if event.Reason == reason && (newest == nil || newest.FirstTimestamp.Before(&event.FirstTimestamp)) {
			newest = event
		}
	}
	return newest
}

// hasRecentTrouble reports an Event of trouble that may be over. Only the agent can tell.
func (s *nodeStatus) hasRecentTrouble() bool {
	return slices.ContainsFunc(s.events, func(event *corev1.Event) bool {
		return event.Reason == api.ReasonJournal || event.Reason == api.ReasonFailed
	})
}

func (s *nodeStatus) dividesGPUs() bool {
	count := s.labelledCount()
	return count > 0 && s.Capacity.GPUs() > count || strings.Contains(s.Labels["nvidia.com/gpu.product"], "-MIG-") ||
		slices.ContainsFunc(s.Capacity.GPUNames(), func(name corev1.ResourceName) bool {
			return strings.Contains(string(name), "/mig-") || strings.HasSuffix(string(name), ".shared")
		})
}

func (s *nodeStatus) usesDRA() bool {
	return s.Allocatable.GPUs() == 0 && slices.ContainsFunc(s.Pods, func(pod capacity.Pod) bool {
		return capacity.UsesDRA(pod.Pod) || capacity.IsNodeService(pod.Pod) && strings.Contains(pod.Name, "dra-driver")
	})
}

// pluginPod returns nil if the node has none that is known by its name.
func (s *nodeStatus) pluginPod() *corev1.Pod {
	for _, pod := range s.Pods {
		if capacity.IsNodeService(pod.Pod) && model.IsPluginPod(pod.Name) {
			return pod.Pod
		}
	}
	return nil
}
