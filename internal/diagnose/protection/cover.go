package protection

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A State says whether a fault ends a run, and if not, why not.
type State int

// The states. A pod has the last that one of its containers has.
const (
	// NotAWorkload is a pod that has no lasting GPU container, or that serves its node.
	NotAWorkload State = iota
	Protected
	// Exempt has asked to be left alone.
	Exempt
	// Unasked has no label, annotation or probe.
	Unasked
	// Miswired has only a probe that always passes.
	Miswired
	// Mistyped has a setting that cannot be read, or that its agent cannot follow.
	Mistyped
	DryRun
	NoRuntime
	NoAgent
)

// A Cover is the protection that a pod has.
type Cover struct {
	State State
	// Container is the first that is in that state.
	Container *corev1.Container
	// Policy has a Mistake also where a probe protects the pod all the same.
	Policy api.Policy
}

// Cover says whether a fault would end each of a pod's GPU containers.
func (s *Survey) Cover(pod *corev1.Pod) Cover {
	cover := Cover{Policy: s.policyOf(pod)}
	if capacity.IsNodeService(pod) {
		return cover
	}
	containers := capacity.LongRunning(pod)
	for i := range containers {
		if container := &containers[i]; capacity.GetsGPU(pod, container) {
			if state := s.stateOf(pod, container, cover.Policy); state > cover.State {
				cover.State, cover.Container = state, container
			}
		}
	}
	return cover
}

// GPUContainers leaves out init containers, but for sidecars.
func GPUContainers(pod *corev1.Pod) []corev1.Container {
	return slices.DeleteFunc(slices.Clone(capacity.LongRunning(pod)), func(c corev1.Container) bool { return !capacity.GetsGPU(pod, &c) })
}

func (s *Survey) policyOf(pod *corev1.Pod) api.Policy {
	settings := s.Settings(pod.Spec.NodeName)
	policy := api.PolicyOf(pod.Annotations, s.labels[pod.Namespace], settings.Defaults)
	if policy.OnFault == api.OnFaultEvict && !settings.Evicts && len(s.Agents) > 0 {
		policy.OnFault = api.OnFaultIgnore
		policy.Mistake = cmp.Or(policy.Mistake, "its "+api.KeyOnFault+" is evict, which needs an agent with --remedy=evict (in the chart, remedy.evict)")
	}
	return policy
}

func (s *Survey) stateOf(pod *corev1.Pod, container *corev1.Container, policy api.Policy) State {
	node, wired := pod.Spec.NodeName, wiring.Of(container)
	probeWorks := wired.Liveness && !slices.ContainsFunc(wired.Flaws, func(flaw wiring.Flaw) bool { return flaw.Effect == wiring.AlwaysPasses })
	asksAgent := policy.OnFault.Restarts() || policy.OnFault == api.OnFaultEvict
	failsOnNothing := cmp.Or(wired.FailOn, policy.FailOn) == model.FailOnNone

	switch settings := s.Settings(node); {
	case failsOnNothing || !probeWorks && !asksAgent:
		return s.whyNothingActs(pod, policy, wired, failsOnNothing)
	case s.lacksAgent(node):
		return NoAgent
	case probeWorks:
		return Protected
	case settings.IsDryRun:
		return DryRun
	case policy.OnFault.Restarts() && (settings.HasNoRuntime || len(s.Trouble(node, api.ProblemRuntimeUnreachable)) > 0):
		return NoRuntime
	default:
		return Protected
	}
}

func (s *Survey) whyNothingActs(pod *corev1.Pod, policy api.Policy, wired wiring.Wiring, failsOnNothing bool) State {
	switch {
	case policy.Mistake != "":
		return Mistyped
	case failsOnNothing:
		return Exempt
	case wired.Liveness:
		return Miswired
	case policy.OnFault == api.OnFaultIgnore, pod.Annotations[api.KeyOnFault] != "", s.labels[pod.Namespace][api.KeyOnFault] != "":
		return Exempt
	default:
		return Unasked
	}
}

// lacksAgent takes a pod that has no node yet to get one with an agent, if any has.
func (s *Survey) lacksAgent(node string) bool {
	if agent, exists := s.Agents[node]; exists {
		return !agent.IsRunning()
	}
	return s.knowsAgents && (node != "" || len(s.Agents) == 0)
}

// Counts count the GPU pods of workloads.
type Counts struct {
	Protected int `json:"protected"`
	// Exempt have asked to be left alone.
	Exempt      int `json:"exempt"`
	Unprotected int `json:"unprotected"`
}

// Add counts one pod.
func (c *Counts) Add(state State) {
	switch state {
	case NotAWorkload:
	case Protected:
		c.Protected++
	case Exempt:
		c.Exempt++
	default:
		c.Unprotected++
	}
}

func (c Counts) String() string {
	text := fmt.Sprintf("%d protected, %d not", c.Protected, c.Unprotected)
	if c.Exempt > 0 {
		text += fmt.Sprintf(", %d exempt", c.Exempt)
	}
	return text
}
