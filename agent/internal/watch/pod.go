package watch

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Pod is what conditions, restarts and remedies need to know of a pod.
type Pod struct {
	Namespace, Name, UID string
	// NodeUID is the UID in its cgroups, which for a static pod is not its mirror's.
	NodeUID    string
	Owner      model.Owner
	Containers []Container
	// Address is where its hooks are called.
	Address string
	Grace   time.Duration

	// Policy is empty while the agent waits to see the pod's namespace, which might exempt it.
	Policy api.Policy
	// HasNamespace says that its namespace has been seen.
	HasNamespace bool
	// settings are those of its annotations that make up the policy.
	settings map[string]string

	IsStatic   bool
	IsEnding   bool // deleted or finished
	IsFinished bool
	// GraceEnds is when a pod that has been deleted should be gone. It is zero for any other.
	GraceEnds time.Time
	IsMarked  bool // it has the condition GPUFault
	IsPeer    bool // it has the condition GangPeer
	// IsExpired says that it has the deadline which Expire sets, so that the kubelet is ending it.
	IsExpired bool
	// PassesTaint says that the agent's taint would not keep its replacement off the node.
	PassesTaint bool
	// IsFractional says that its scheduler gives it a part of a GPU that another pod
	// holds, whatever the device plugin offers.
	IsFractional bool
}

func (p Pod) String() string { return p.Namespace + "/" + p.Name }

// IsJob reports whether a Job counts the pod's success as its own.
func (p Pod) IsJob() bool { return p.Owner.Kind == "Job" && p.Owner.APIVersion == "batch/v1" }

// Ref names one of the pod's containers.
func (p Pod) Ref(container string) model.ContainerRef {
	return model.ContainerRef{Namespace: p.Namespace, Pod: p.Name, UID: p.UID, Container: container}
}

// ExpiryWait is how long the end of a Job's pod may be held back for Expire to work.
const ExpiryWait = 30 * time.Second

// Expire gives this very pod a deadline that has passed. The kubelet then stops it as it
// would for any other reason, with its hooks and grace period, but it is Failed even if its
// processes exit 0. A deadline can only be lowered, so this cannot be undone.
func (w *Watcher) Expire(ctx context.Context, pod Pod) error {
	const timeout = 5 * time.Second // leaves room for retries within ExpiryWait
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q},"spec":{"activeDeadlineSeconds":1}}`, pod.UID)
	return w.REST.Patch(types.MergePatchType).Namespace(pod.Namespace).Resource("pods").Name(pod.Name).Body(patch).MaxRetries(0).Do(ctx).Error()
}

// SetPodConditions patches this very pod, and leaves its other conditions alone. An empty fieldManager is the agent's usual one.
func (w *Watcher) SetPodConditions(ctx context.Context, pod Pod, fieldManager string, conditions ...corev1.PodCondition) error {
	list, err := json.Marshal(conditions)
	if err != nil {
		return err
	}
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q},"status":{"conditions":%s}}`, pod.UID, list)
	return w.REST.Patch(types.StrategicMergePatchType).Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("status").
		Param("fieldManager", fieldManager).Body(patch).MaxRetries(0).Do(ctx).Error()
}

// mostSeconds keeps a tenant's number from overflowing a Duration.
const mostSeconds = 1<<31 - 1

// summarize takes the key of the taint that the agent sets for a failed GPU.
func summarize(pod *corev1.Pod, taint string) Pod {
	configHash, isStatic := pod.Annotations[corev1.MirrorPodAnnotationKey]
	tolerates := func(t corev1.Toleration) bool { return tolerates(t, taint) }
	has := func(kind corev1.PodConditionType) bool {
		return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })
	}
	grace := ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds)
	return Pod{
		Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID), Owner: ownerOf(pod),
		NodeUID:    cmp.Or(configHash, string(pod.UID)),
		Containers: containersOf(pod),
		Address:    pod.Status.PodIP,
		Grace:      time.Duration(min(grace, mostSeconds)) * time.Second,
		settings:   settingsOf(pod.Annotations),

		IsStatic:     isStatic,
		IsEnding:     pod.DeletionTimestamp != nil || isFinished(pod),
		IsFinished:   isFinished(pod),
		GraceEnds:    ptr.Deref(pod.DeletionTimestamp, metav1.Time{}).Time,
		IsMarked:     has(api.PodGPUFault),
		IsPeer:       has(api.PodGangPeer),
		IsExpired:    ptr.Deref(pod.Spec.ActiveDeadlineSeconds, 0) == 1,
		PassesTaint:  slices.ContainsFunc(pod.Spec.Tolerations, tolerates) || slices.ContainsFunc(pod.ManagedFields, setsNodeName),
		IsFractional: model.AsksForGPUFraction(pod.Annotations),
	}
}

// settingsOf keeps the annotations or labels that api.PolicyOf reads.
func settingsOf(all map[string]string) map[string]string {
	if all[api.KeyOnFault] == "" && all[api.KeyFailOn] == "" {
		return nil
	}
	return map[string]string{api.KeyOnFault: all[api.KeyOnFault], api.KeyFailOn: all[api.KeyFailOn]}
}

func tolerates(t corev1.Toleration, key string) bool {
	matchesEffect := t.Effect == "" || t.Effect == corev1.TaintEffectNoSchedule
	matchesKey := t.Key == "" || t.Key == key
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
