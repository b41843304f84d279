package watch

import (
	"encoding/json"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Pod is what conditions and remedies need to know of a pod.
type Pod struct {
	Namespace, Name, UID string
	Owner                model.Owner
	Containers           []string
	// OnFault is the annotation of that name, in lower case.
	OnFault string

	IsStatic bool
	IsEnding bool // deleted or finished
	IsMarked bool // it has the condition GPUFault
	// PassesTaint says that the agent's taint would not keep its replacement off the node.
	PassesTaint bool
	// IsFractional says that its scheduler gives it a part of a GPU that another pod
	// holds, whatever the device plugin offers.
	IsFractional bool
}

func (p Pod) String() string { return p.Namespace + "/" + p.Name }

func summarize(pod *corev1.Pod) Pod {
	_, isStatic := pod.Annotations[corev1.MirrorPodAnnotationKey]
	summary := Pod{
		Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID), Owner: ownerOf(pod),
		OnFault:     strings.ToLower(strings.TrimSpace(pod.Annotations[api.AnnotationOnFault])),
		IsStatic:    isStatic,
		IsEnding:    pod.DeletionTimestamp != nil || isFinished(pod),
		IsMarked:    slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == api.PodGPUFault }),
		PassesTaint: slices.ContainsFunc(pod.Spec.Tolerations, toleratesOurTaint) || slices.ContainsFunc(pod.ManagedFields, setsNodeName),

		IsFractional: model.AsksForGPUFraction(pod.Annotations),
	}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		summary.Containers = append(summary.Containers, container.Name)
	}
	return summary
}

func toleratesOurTaint(t corev1.Toleration) bool {
	matchesEffect := t.Effect == "" || t.Effect == corev1.TaintEffectNoSchedule
	matchesKey := t.Key == "" || t.Key == api.TaintGPUFailed
	matchesValue := t.Operator == corev1.TolerationOpExists || t.Value == ""
	return matchesEffect && matchesKey && matchesValue
}

// setsNodeName reports whether a pod's creator chose its node, and so went round
// the scheduler, which alone heeds NoSchedule. A binding leaves no such entry.
func setsNodeName(entry metav1.ManagedFieldsEntry) bool {
	var fields struct {
		Spec struct {
			NodeName *struct{} `json:"f:nodeName"`
		} `json:"f:spec"`
	}
	if entry.Subresource != "" || entry.FieldsV1 == nil {
		return false
	}
	return json.Unmarshal(entry.FieldsV1.GetRawBytes(), &fields) == nil && fields.Spec.NodeName != nil
}
