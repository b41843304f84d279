package cluster

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const agentLabel, agentName, agentPortName = "app.kubernetes.io/name", "gpuwitness", "http"

// An Agent is the pod that watches one node.
type Agent struct {
	Pod  *corev1.Pod
	port int
}

// Node returns the name of the agent's node.
func (a Agent) Node() string { return a.Pod.Spec.NodeName }

// IsRunning reports whether the agent's container runs. One that is blind does too.
func (a Agent) IsRunning() bool {
	for _, status := range a.Pod.Status.ContainerStatuses {
		if status.State.Running != nil {
			return true
		}
	}
	return a.Pod.Status.Phase == corev1.PodRunning && len(a.Pod.Status.ContainerStatuses) == 0
}

// AgentsAmong returns the agents among pods, by node. An agent has the label, a
// port, and the host's network or a DaemonSet: the label alone is
// anybody's to take.
func AgentsAmong(pods []corev1.Pod) map[string]Agent {
	agents := map[string]Agent{}
	for i := range pods {
		pod := &pods[i]
		if pod.Labels[agentLabel] != agentName || pod.Spec.NodeName == "" {
			continue
		}
		owner := metav1.GetControllerOfNoCopy(pod)
		agent := Agent{pod, agentPort(pod)}
		if agent.port == 0 || !pod.Spec.HostNetwork && (owner == nil || owner.Kind != "DaemonSet") {
			continue
		}
		if other, ok := agents[agent.Node()]; !ok || agent.rank() > other.rank() {
			agents[agent.Node()] = agent
		}
	}
	return agents
}

// rank chooses between two agents on a node, as during an upgrade.
func (a Agent) rank() (rank int) {
	for _, isBetter := range []bool{a.Pod.Spec.HostNetwork, a.IsRunning(), a.Pod.DeletionTimestamp == nil} {
		if rank *= 2; isBetter {
			rank++
		}
	}
	return rank
}

// agentPort looks to the readiness probe too: a pod that declared a host port could not
// start beside the one that it replaces.
func agentPort(pod *corev1.Pod) int {
	for i := range pod.Spec.Containers {
		for _, port := range pod.Spec.Containers[i].Ports {
			if port.Name == agentPortName {
				return int(port.ContainerPort)
			}
		}
		if probe := pod.Spec.Containers[i].ReadinessProbe; probe != nil && probe.HTTPGet != nil && probe.HTTPGet.Port.IntVal != 0 {
			return int(probe.HTTPGet.Port.IntVal)
		}
	}
	return 0
}
