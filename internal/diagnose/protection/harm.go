package protection

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Harm is a pod that looks well, and is not.
type Harm struct {
	Pod   *corev1.Pod
	Since time.Time
	// What is a clause: "container main was hit by Xid 31, and still runs".
	What string
}

// StillRunning returns a node's pods in which a run that lost its work to a fault goes on.
func (s *Survey) StillRunning(node string) (harms []Harm) {
	for _, pod := range s.pods[node] {
		for _, container := range capacity.LongRunning(pod) {
			if cause, since, isHit := s.hitOf(pod, &container); isHit {
				harms = append(harms, Harm{pod, since, fmt.Sprintf("container %s was hit by %s, and still runs", container.Name, cause)})
				break
			}
		}
	}
	return harms
}

func (s *Survey) hitOf(pod *corev1.Pod, container *corev1.Container) (cause string, since time.Time, isHit bool) {
	statuses := slices.Concat(pod.Status.ContainerStatuses, pod.Status.InitContainerStatuses)
	i := slices.IndexFunc(statuses, func(status corev1.ContainerStatus) bool { return status.Name == container.Name })
	if i < 0 || statuses[i].State.Running == nil {
		return "", time.Time{}, false
	}
	// Under fail-on=hardware, as in a notebook, a container is meant to outlive its own bugs.
	outlivesOwnBugs := cmp.Or(wiring.Of(container).FailOn, s.policyOf(pod).FailOn) == model.FailOnHardware
	for _, incident := range s.incidents[pod.Spec.NodeName] {
		lostWork := slices.ContainsFunc(incident.Containers, func(c api.Involved) bool {
			role := model.ParseRole(c.Role)
			isNamed := c.Container.Container == container.Name || c.Container.Container == "" && capacity.GetsGPU(pod, container)
			return isPod(c.Container, pod) && isNamed && (role == model.Victim || role == model.Culprit && !outlivesOwnBugs)
		})
		if lostWork && !incident.Drill && isOnlyRunIn(statuses[i], incident.FirstSeen, incident.LastSeen) {
			return incident.Cause, incident.FirstSeen, true
		}
	}
	// A victim's condition outlasts its Events. It is written within moments of the fault.
	marked := capacity.PodCondition(pod, api.PodGPUFault)
	fields, isRead := model.ParseHitFields(marked.Message)
	at := marked.LastTransitionTime.Time
	if marked.Status == corev1.ConditionTrue && isRead && fields.Container == container.Name && isOnlyRunIn(statuses[i], at.Add(-time.Minute), at) {
		return fields.Signal.String(), at, true
	}
	return "", time.Time{}, false
}

// isOnlyRunIn reports whether a container's present run, and no earlier one, was there
// between first and last. If both were, the earlier may be the one that was hit.
func isOnlyRunIn(status corev1.ContainerStatus, first, last time.Time) bool {
	started := status.State.Running.StartedAt.Time
	if earlier := status.LastTerminationState.Terminated; earlier != nil {
		return earlier.FinishedAt.Time.Before(first.Truncate(time.Second)) && !started.After(last)
	}
	if status.RestartCount > 0 { // and the kubelet has forgotten when
		return !started.After(first)
	}
	return !started.After(last)
}

func isPod(named api.Container, pod *corev1.Pod) bool {
	isNamesake := named.UID != "" && pod.UID != "" && named.UID != string(pod.UID)
	return named.Namespace == pod.Namespace && named.Pod == pod.Name && !isNamesake
}

// ReadyOnFailedGPU returns a node's pods that are Ready, and so get requests, though a
// GPU of theirs has failed.
func (s *Survey) ReadyOnFailedGPU(node *capacity.Node) (harms []Harm) {
	for _, pod := range s.pods[node.Name] {
		if !capacity.IsReady(pod) || capacity.IsNodeService(pod) {
			continue
		}
		if gpu := s.failedGPUOf(pod, node); gpu != "" {
			harms = append(harms, Harm{pod, node.Condition(api.NodeGPUProblem).LastTransitionTime.Time, "it is Ready, though " + gpu + " has failed"})
		}
	}
	return harms
}

// failedGPUOf goes by the agent's list of holders. Without one, it goes by the node's
// condition, for a pod that an incident names or that has all of the node's GPUs.
func (s *Survey) failedGPUOf(pod *corev1.Pod, node *capacity.Node) string {
	if answer := s.Answers[node.Name]; answer != nil && namesHolders(answer) {
		for _, gpu := range answer.GPUs {
			isHeld := slices.ContainsFunc(gpu.Holders, func(holder api.Holder) bool { return isPod(holder.Container, pod) })
			if isHeld && gpu.State == model.Failed.String() {
				return "its " + cluster.NameOfGPU(cmp.Or(gpu.UUID, gpu.PCI), gpu.Index).Short()
			}
		}
		return ""
	}
	problem := node.Condition(api.NodeGPUProblem)
	if problem.Status != corev1.ConditionTrue {
		return ""
	}
	for _, incident := range s.incidents[node.Name] {
		name := cluster.NameOfGPU(incident.GPU, incident.GPUIndex)
		isStillFailed := slices.ContainsFunc(cluster.GPUsNamedIn(problem.Message), func(failed model.GPUName) bool {
			return failed.Index.Known && failed.Index == name.Index || failed.ID() != "" && failed.ID() == name.ID()
		})
		if isStillFailed && slices.ContainsFunc(incident.Containers, func(c api.Involved) bool { return isPod(c.Container, pod) }) {
			return "its " + name.Short()
		}
	}
	if all := node.Capacity.GPUs(); all > 0 && capacity.Requests(pod).GPUs() >= all {
		return "one of its GPUs"
	}
	return ""
}

func namesHolders(answer *api.GPUs) bool {
	return slices.ContainsFunc(answer.GPUs, func(gpu api.GPU) bool {
		return slices.ContainsFunc(gpu.Holders, func(holder api.Holder) bool { return holder.Pod != "" })
	})
}
