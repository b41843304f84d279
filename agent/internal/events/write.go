package events

import (
	"cmp"
	"context"
	"encoding/json"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
)

// An eventClient makes the requests for Events.
type eventClient struct{ *watch.Watcher }

// writeEvent creates an Event, or brings it up to date.
func (c eventClient) writeEvent(ctx context.Context, e desiredEvent, exists bool) error {
	ctx, cancel := context.WithTimeout(ctx, kube.WriteTimeout)
	defer cancel()
	event := c.eventOf(e)
	if exists {
		if err := c.patchEvent(ctx, event); !apierrors.IsNotFound(err) {
			return err
		}
		// It has expired.
	}
	if e.on.Kind == "ReplicaSet" {
		event.InvolvedObject = c.controllerOf(ctx, event.InvolvedObject)
	}
	err := c.REST.Post().Namespace(event.Namespace).Resource("events").Body(event).MaxRetries(0).Do(ctx).Error()
	if apierrors.IsAlreadyExists(err) {
		return c.patchEvent(ctx, event)
	}
	return err
}

func (c eventClient) patchEvent(ctx context.Context, event *corev1.Event) error {
	type metadata struct {
		Annotations map[string]string `json:"annotations,omitempty"`
	}
	patch, err := json.Marshal(struct {
		Metadata      metadata    `json:"metadata"`
		Message       string      `json:"message"`
		Count         int32       `json:"count"`
		LastTimestamp metav1.Time `json:"lastTimestamp"`
	}{metadata{event.Annotations}, event.Message, event.Count, event.LastTimestamp})
	if err != nil {
		return err
	}
	return c.REST.Patch(types.MergePatchType).Namespace(event.Namespace).Resource("events").Name(event.Name).
		Body(patch).MaxRetries(0).Do(ctx).Error()
}

func (c eventClient) eventOf(e desiredEvent) *corev1.Event {
	object, namespace := e.on, e.on.Namespace
	if object == (corev1.ObjectReference{}) {
		// `kubectl describe node` also takes the name for a UID, as the kubelet writes it.
		uid := cmp.Or(c.NodeUID(), types.UID(c.NodeName))
		object, namespace = corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: c.NodeName, UID: uid}, metav1.NamespaceDefault
	}
	const longestPrefix, mostCount = 200, 1<<31 - 1
	prefix := strings.TrimRight(object.Name[:min(len(object.Name), longestPrefix)], "-.")
	name := prefix + ".gpuwitness-" + hash(c.NodeName+e.key())
	return &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Namespace: namespace, Name: name, Annotations: e.annotations()},
		InvolvedObject: object,
		Type:           e.eventType(),
		Reason:         e.reason,
		Message:        e.message,
		Count:          int32(min(e.count, mostCount)),
		FirstTimestamp: metav1.NewTime(e.first),
		LastTimestamp:  metav1.NewTime(e.last),
		Source:         corev1.EventSource{Component: "gpuwitness", Host: c.NodeName},
		// Flyte trusts an Event only if its instance is the node's name.
		ReportingController: "gpuwitness.io/agent",
		ReportingInstance:   c.NodeName,
	}
}

// controllerOf returns the Deployment, or other workload, that a ReplicaSet
// belongs to. If that cannot be read, the ReplicaSet will do.
func (c eventClient) controllerOf(ctx context.Context, replicaSet corev1.ObjectReference) corev1.ObjectReference {
	body, err := c.REST.Get().AbsPath("/apis/apps/v1").Namespace(replicaSet.Namespace).Resource("replicasets").Name(replicaSet.Name).
		SetHeader("Accept", runtime.ContentTypeJSON).MaxRetries(0).DoRaw(ctx)
	var found metav1.PartialObjectMetadata
	if err != nil || json.Unmarshal(body, &found) != nil {
		return replicaSet
	}
	owner := metav1.GetControllerOfNoCopy(&found)
	if owner == nil {
		return replicaSet
	}
	return corev1.ObjectReference{APIVersion: owner.APIVersion, Kind: owner.Kind, Namespace: replicaSet.Namespace, Name: owner.Name, UID: owner.UID}
}
