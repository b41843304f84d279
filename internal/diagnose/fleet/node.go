package fleet

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/protection"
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
	survey *protection.Survey
	agent  *cluster.Agent
	// details is the agent's answer, and is empty unless it answered.
	details   api.GPUs
	answered  bool
	events    []*corev1.Event
	incidents []*v1alpha1.GPUIncident
	// knowsIncidents says that incidents has all of the node's.
	knowsIncidents bool
	// knowsPods says that Pods has all of the node's.
	knowsPods bool
	now       time.Time
}

func (s *nodeStatus) summary() Node {
	node := Node{
		Name: s.Name, Model: cmp.Or(s.Labels["nvidia.com/gpu.product"], s.Labels["cloud.google.com/gke-accelerator"]),
		Ready: s.Is(corev1.NodeReady), Cordoned: s.Spec.Unschedulable,
		GPUs:         Counts{Present: s.present(), Offered: s.Allocatable.GPUs(), Failed: s.failed()},
		DevicePlugin: string(s.pluginState()), Agent: s.agentState(), Problems: []string{},
	}
	if s.answered {
		node.Details = &s.details
	}
	if node.Model == "" && len(s.details.GPUs) > 0 {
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
	return max(s.Capacity.GPUs(), s.Allocatable.GPUs(), s.LabelledGPUs(), int64(len(s.details.GPUs)))
}

func (s *nodeStatus) failed() int64 {
	if failed := s.gpusIn(model.Failed); len(failed) > 0 {
		return int64(len(failed))
	}
	// An agent that has just started, or is blind, leaves the condition as it is. So does this.
	if problem := s.Condition(api.NodeGPUProblem); problem.Status == corev1.ConditionTrue {
		return max(int64(len(cluster.GPUsNamedIn(problem.Message))), 1)
	}
	return 0
}

// gpusIn returns the GPUs that the agent, if it answered, says are in one of the states.
func (s *nodeStatus) gpusIn(states ...model.State) (gpus []api.GPU) {
	for _, gpu := range s.details.GPUs {
		if slices.ContainsFunc(states, func(state model.State) bool { return gpu.State == state.String() }) {
			gpus = append(gpus, gpu)
		}
	}
	return gpus
}

// refusesNewPods reports whether new pods are kept off the node.
func (s *nodeStatus) refusesNewPods() bool {
	return s.Spec.Unschedulable || slices.ContainsFunc(s.Spec.Taints, func(taint corev1.Taint) bool { return slices.Contains(api.Taints, taint.Key) })
}

func (s *nodeStatus) pluginState() model.PluginState {
	said := model.PluginState(s.details.DevicePlugin.State)
	isWatched := s.agentState() != agentMissing && s.agentState() != agentDown
	switch offers := s.Allocatable.GPUs() > 0; {
	case said == model.PluginRegistered, said == model.PluginDown:
		return said
	case s.Is(api.NodePluginProblem) && (isWatched || !offers): // or else it was left behind
		return model.PluginDown
	case offers && s.Is(corev1.NodeReady):
		return model.PluginRegistered
	default:
		return pluginUnknown
	}
}

func (s *nodeStatus) agentState() string {
	switch {
	case s.agent == nil && s.knowsPods:
		return agentMissing
	case s.agent == nil, !s.Is(corev1.NodeReady): // nobody keeps the status of a dead node's pods
		return agentUnknown
	case s.agent.IsRunning() && capacity.IsReady(s.agent.Pod):
		return agentReady
	case s.now.Sub(s.agent.Pod.CreationTimestamp.Time) < startupGrace:
		return agentStarting
	case s.agent.IsRunning():
		return agentBlind
	default:
		return agentDown
	}
}

// hasRecentTrouble reports an Event of trouble that may be over. Only the agent can tell.
func (s *nodeStatus) hasRecentTrouble() bool {
	return cluster.Newest(s.events, api.ReasonJournal, api.ReasonFailed, api.ReasonXid, api.ReasonNetworkDown, api.ReasonNetworkDegraded) != nil
}

func (s *nodeStatus) dividesGPUs() bool {
	count := s.LabelledGPUs()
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

// mostNames is how many names a sentence has room for.
const mostNames = 3

func nameOf(gpu api.GPU) model.GPUName {
	name := cluster.NameOfGPU(gpu.UUID, gpu.Index)
	name.PCI = model.PCI(gpu.PCI)
	return name
}

func holdersOf(gpus ...api.GPU) []string {
	var holders []api.Container
	for _, gpu := range gpus {
		for _, holder := range gpu.Holders {
			holders = append(holders, holder.Container)
		}
	}
	return podsAmong(holders)
}

// podsAmong names each pod once.
func podsAmong(containers []api.Container) (pods []string) {
	for _, c := range containers {
		if c.Pod != "" {
			pods = append(pods, c.Namespace+"/"+c.Pod)
		}
	}
	slices.Sort(pods)
	return slices.Compact(pods)
}
