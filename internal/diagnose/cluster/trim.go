package cluster

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/inject/wiring"
)

// This file keeps a large cluster from ever being in memory whole. It names what goes, so a field that it does not know of stays.

const managedFields, podVolumes = "metadata.managedFields", "spec.volumes"

// podDetails are what it takes only to place, start or explain a pod. What the pod holds and whether it runs are not among them.
var podDetails = []string{
	"spec.nodeSelector", podVolumes,
	"spec.containers.env", "spec.containers.volumeMounts", "spec.initContainers.env", "spec.initContainers.volumeMounts",
	"status.containerStatuses.containerID", "status.containerStatuses.imageID", "status.containerStatuses.volumeMounts",
	"status.initContainerStatuses.containerID", "status.initContainerStatuses.imageID", "status.initContainerStatuses.volumeMounts",
}

// stepsToReady are details too.
var stepsToReady = []corev1.PodConditionType{corev1.PodScheduled, corev1.PodReadyToStartContainers, corev1.PodInitialized, corev1.ContainersReady}

// A decoder decodes one item of a protobuf list.
type decoder[Item any] func(wire []byte) (*Item, error)

// trimmingDecoder skips what no command reads, and the details of the pods that a query does not need whole.
func trimmingDecoder[Item any](q Query) decoder[Item] {
	switch any((*Item)(nil)).(type) {
	case *corev1.Node:
		return decoderWithout[Item](managedFields, "status.images")
	case *corev1.Pod:
		return any(podDecoder(q)).(decoder[Item])
	default:
		return decoderWithout[Item]()
	}
}

func podDecoder(q Query) decoder[corev1.Pod] {
	whole := decoderWithout[corev1.Pod](managedFields)
	if len(q.skipped) == 0 {
		return whole
	}
	trimmed := decoderWithout[corev1.Pod](append([]string{managedFields}, q.skipped...)...)
	return func(wire []byte) (*corev1.Pod, error) {
		pod, err := trimmed(wire)
		if err != nil {
			return nil, err
		}
		if hasOurSettings(pod) || q.needsWhole != nil && q.needsWhole(pod) {
			return whole(wire)
		}
		isStep := func(c corev1.PodCondition) bool { return slices.Contains(stepsToReady, c.Type) }
		pod.Status.Conditions = slices.Clone(slices.DeleteFunc(pod.Status.Conditions, isStep)) // the clone lets go of the array
		return pod, nil
	}
}

// hasOurSettings reports an agent or a pod with the probe. Their variables and mounts say what they do.
func hasOurSettings(pod *corev1.Pod) bool {
	hasProbe := func(c corev1.Container) bool { return wiring.Asks(c.LivenessProbe) || wiring.Asks(c.ReadinessProbe) }
	return pod.Labels[agentLabel] == agentName || slices.ContainsFunc(pod.Spec.Containers, hasProbe) || slices.ContainsFunc(pod.Spec.InitContainers, hasProbe)
}

func decoderWithout[Item any](paths ...string) decoder[Item] {
	skip := maskOf[Item](paths...)
	var kept []byte
	return func(wire []byte) (*Item, error) {
		item := new(Item)
		message, ok := any(item).(interface{ Unmarshal([]byte) error }) // which copies all that it keeps
		if !ok {
			return nil, errNoAPIServer
		}
		kept = skip.appendKept(kept[:0], wire)
		return item, message.Unmarshal(kept)
	}
}

// dropUnusedFields is for the objects that no mask has been over.
func dropUnusedFields(object metav1.Object) {
	object.SetManagedFields(nil)
	if node, ok := object.(*corev1.Node); ok {
		node.Status.Images = nil
	}
}
