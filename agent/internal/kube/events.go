package kube

import (
	"context"
	"encoding/json"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

const writeTimeout = 10 * time.Second

// writeEvent creates a notice's Event, or brings it up to date.
func (c *Client) writeEvent(ctx context.Context, n notice, exists bool) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	event := c.eventOf(n)
	if exists {
		if err := c.patchEvent(ctx, event); !apierrors.IsNotFound(err) {
			return err
		}
		// It has expired.
	}
	if n.on.kind == "ReplicaSet" {
		event.InvolvedObject = c.controllerOf(ctx, event.InvolvedObject)
	}
	err := c.rest.Post().Namespace(event.Namespace).Resource("events").Body(event).MaxRetries(0).Do(ctx).Error()
	if apierrors.IsAlreadyExists(err) {
		return c.patchEvent(ctx, event)
	}
	return err
}

func (c *Client) patchEvent(ctx context.Context, event *corev1.Event) error {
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
	return c.rest.Patch(types.MergePatchType).Namespace(event.Namespace).Resource("events").Name(event.Name).
		Body(patch).MaxRetries(0).Do(ctx).Error()
}

func (c *Client) eventOf(n notice) *corev1.Event {
	on := n.on
	object := corev1.ObjectReference{APIVersion: on.apiVersion, Kind: on.kind, Namespace: on.namespace, Name: on.name, UID: types.UID(on.uid)}
	namespace := on.namespace
	if on == (target{}) {
		// `kubectl describe node` also takes the name for a UID, as the kubelet writes it.
		object, namespace = corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: c.node, UID: types.UID(c.node)}, metav1.NamespaceDefault
		if uid := c.nodeUID.Load(); uid != nil {
			object.UID = types.UID(*uid)
		}
	}
	const longestPrefix, mostCount = 200, 1<<31 - 1
	prefix := strings.TrimRight(object.Name[:min(len(object.Name), longestPrefix)], "-.")
	return &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Namespace: namespace, Name: prefix + ".gpuwitness-" + digest(c.node+n.key()), Annotations: n.annotations()},
		InvolvedObject: object,
		Type:           n.eventType(),
		Reason:         n.reason,
		Message:        n.message,
		Count:          int32(min(n.count, mostCount)),
		FirstTimestamp: metav1.NewTime(n.first),
		LastTimestamp:  metav1.NewTime(n.last),
		Source:         corev1.EventSource{Component: "gpuwitness", Host: c.node},
		// Flyte trusts an Event only if its instance is the node's name.
		ReportingController: "gpuwitness.io/agent",
		ReportingInstance:   c.node,
	}
}

// controllerOf returns the Deployment, or other workload, that a ReplicaSet
// belongs to. If that cannot be read, the ReplicaSet will do.
func (c *Client) controllerOf(ctx context.Context, replicaSet corev1.ObjectReference) corev1.ObjectReference {
	body, err := c.rest.Get().AbsPath("/apis/apps/v1").Namespace(replicaSet.Namespace).Resource("replicasets").Name(replicaSet.Name).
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

// isHopeless reports whether a write failed for good: the namespace is going or
// gone, or the Event itself is refused.
func isHopeless(err error) bool {
	return apierrors.IsNotFound(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) ||
		apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause)
}
