package kube

import (
	"context"
	"encoding/json"

	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// Evict asks the API server to evict this very pod, and no namesake.
func (c *Client) Evict(ctx context.Context, pod Pod) error {
	eviction := &policyv1.Eviction{
		TypeMeta:      metav1.TypeMeta{APIVersion: "policy/v1", Kind: "Eviction"},
		ObjectMeta:    metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
		DeleteOptions: &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(pod.UID)},
	}
	return send(ctx, c.rest.Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction"), eviction)
}

// DisruptionBudgetRefusal returns the API server's words, if a PodDisruptionBudget
// is why an eviction failed.
func DisruptionBudgetRefusal(err error) (string, bool) {
	cause, ok := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause)
	return cause.Message, ok
}

// send takes an object of any API group, which must name its own kind.
func send(ctx context.Context, request *rest.Request, object runtime.Object) error {
	body, err := json.Marshal(object)
	if err != nil {
		return err
	}
	return request.SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).MaxRetries(0).Do(ctx).Error()
}
