package watch

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

func nodeOf(node *corev1.Node) model.Node {
	return model.Node{
		// GPU Feature Discovery writes both labels.
		MPS:        node.Labels["nvidia.com/gpu.sharing-strategy"] == "mps" || node.Labels["nvidia.com/mps.capable"] == "true",
		PausedBy:   pausingLabel(node.Labels),
		Scheduling: schedulingOf(node),
	}
}

// pausingLabel finds a label by which the GPU Operator has sent its own clients
// of the driver away, or by which the MIG manager says that it is about to, or by which our
// controller announces a reset.
func pausingLabel(labels map[string]string) string {
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		value := labels[key]
		isPaused := strings.HasPrefix(key, "nvidia.com/gpu.deploy.") && strings.Contains(value, "paused-for-")
		isMIGPending := key == "nvidia.com/mig.config.state" && value == "pending"
		isResetting := key == v1alpha1.KeyRepair && value == string(v1alpha1.Resetting)
		if isPaused || isMIGPending || isResetting {
			return key + "=" + value
		}
	}
	return ""
}

func podOf(pod *corev1.Pod) model.Pod {
	seen := model.Pod{
		Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID),
		Owner:     ownerOf(pod),
		Finished:  isFinished(pod),
		Addresses: addressesOf(pod),
		Granted:   annotatedGrants(pod),

		Fractional:    model.AsksForGPUFraction(pod.Annotations),
		PluginTrouble: pluginTrouble(pod),
	}
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
		seen.Containers = append(seen.Containers, model.Container{Name: status.Name, Runs: runsOf(status), ProbeWithin: probeWithin(pod, status)})
	}
	return seen
}

func isFinished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// addressesOf gives none for a finished pod. Its status keeps them, but they may
// be another pod's by now.
func addressesOf(pod *corev1.Pod) (addresses []netip.Addr) {
	if isFinished(pod) {
		return nil
	}
	for _, listed := range pod.Status.PodIPs {
		if address, err := netip.ParseAddr(listed.IP); err == nil {
			addresses = append(addresses, address.Unmap())
		}
	}
	return addresses
}

func runsOf(status corev1.ContainerStatus) (runs []model.Run) {
	for _, state := range [...]corev1.ContainerState{status.LastTerminationState, status.State} {
		if ended := state.Terminated; ended != nil && !ended.FinishedAt.IsZero() {
			runs = append(runs, model.Run{ContainerID: bareID(ended.ContainerID), Started: ended.StartedAt.Time, Finished: ended.FinishedAt.Time})
		} else if state.Running != nil {
			runs = append(runs, model.Run{ContainerID: bareID(status.ContainerID), Started: state.Running.StartedAt.Time})
		}
	}
	return runs
}

// bareID drops the runtime's name from "containerd://1f2e…", as cgroups do.
func bareID(containerID string) string {
	return containerID[strings.LastIndexByte(containerID, '/')+1:]
}

func ownerOf(pod *corev1.Pod) model.Owner {
	controller := metav1.GetControllerOfNoCopy(pod)
	if controller == nil || controller.Kind == "Node" { // a static pod
		return model.Owner{}
	}
	owner := model.Owner{APIVersion: controller.APIVersion, Kind: controller.Kind, Name: controller.Name, UID: string(controller.UID)}
	if name, ok := strings.CutSuffix(owner.Name, "-"+pod.Labels["pod-template-hash"]); ok && owner.Kind == "ReplicaSet" {
		owner.Deployment = name
	}
	return owner
}

// probeWithin returns the time in which a container's exec probe should have run
// three times, or zero. An httpGet that does not arrive fails, which is loud enough.
func probeWithin(pod *corev1.Pod, status corev1.ContainerStatus) (within time.Duration) {
	const usualTimeout = 10 // seconds; a longer one is only there to outlast a stalled runtime
	isPastStartup := status.Started == nil || *status.Started
	if status.State.Running == nil || !isPastStartup || pod.DeletionTimestamp != nil {
		return 0
	}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if container.Name != status.Name {
			continue
		}
		for _, probe := range [...]*corev1.Probe{container.LivenessProbe, container.ReadinessProbe} {
			if probe != nil && probe.Exec != nil && api.RunsProbe(probe.Exec.Command) {
				seconds := int64(probe.InitialDelaySeconds) + 3*int64(max(probe.PeriodSeconds, min(probe.TimeoutSeconds, usualTimeout), 1))
				within = max(within, time.Duration(seconds)*time.Second)
			}
		}
	}
	return within
}
