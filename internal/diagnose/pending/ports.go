package pending

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

func hostPorts(pod *corev1.Pod) []corev1.ContainerPort {
	var ports []corev1.ContainerPort
	for _, container := range capacity.LongRunning(pod) {
		ports = append(ports, where(container.Ports, func(port corev1.ContainerPort) bool { return port.HostPort > 0 })...)
	}
	return ports
}

func collide(a, b corev1.ContainerPort) bool {
	const everyAddress = "0.0.0.0"
	ipA, ipB := cmp.Or(a.HostIP, everyAddress), cmp.Or(b.HostIP, everyAddress)
	return a.HostPort == b.HostPort && cmp.Or(a.Protocol, corev1.ProtocolTCP) == cmp.Or(b.Protocol, corev1.ProtocolTCP) &&
		(ipA == ipB || ipA == everyAddress || ipB == everyAddress)
}

// takenPort returns a host port of the pod's that others hold on the node, and who.
func (a *analyzer) takenPort(node *candidate) (int32, []capacity.Pod) {
	for _, wanted := range hostPorts(a.pod) {
		holders := where(node.Pods, func(other capacity.Pod) bool {
			return slices.ContainsFunc(hostPorts(other.Pod), func(held corev1.ContainerPort) bool { return collide(wanted, held) })
		})
		if len(holders) > 0 {
			return wanted.HostPort, holders
		}
	}
	return 0, nil
}

func (a *analyzer) checkPorts(node *candidate) {
	if port, _ := a.takenPort(node); port != 0 {
		node.reject(portTaken, "")
	}
}

func (a *analyzer) explainPorts(g group) finding.Finding {
	port, _ := a.takenPort(g.nodes[0])
	found := scheduler(causePorts, "The pod needs the host's port %d, which is taken on %s.", port, nodeNames(g.nodes))
	found.Evidence = perNode(g.nodes, func(node *candidate) []finding.Evidence {
		port, holders := a.takenPort(node)
		return facts("On %s, %s holds port %d.", node.Name, podNames(holders), port)
	})
	found.Fix = a.change("Use another port, or a Service. With hostNetwork, every containerPort is a host port")
	return found
}
