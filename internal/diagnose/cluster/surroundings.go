package cluster

import (
	"cmp"
	"context"
	"encoding/json"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// This file reads what only audit asks about: the agents' rights, the autoscaler and the GPU Operator.

// MayPatchPods asks the API server whether an agent has that right in every namespace.
// A review is a question, and stores nothing.
func (c *Client) MayPatchPods(ctx context.Context, agent Agent) (bool, error) {
	namespace := agent.Pod.Namespace
	review := &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
		User:               agent.User(),
		Groups:             []string{"system:authenticated", "system:serviceaccounts", "system:serviceaccounts:" + namespace},
		ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: "patch", Resource: "pods"},
	}}
	review.SetGroupVersionKind(authorizationv1.SchemeGroupVersion.WithKind("SubjectAccessReview"))
	body, err := json.Marshal(review)
	if err != nil {
		return false, err
	}
	err = c.rest.Post().AbsPath("/apis", review.APIVersion, "subjectaccessreviews").
		SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).Do(ctx).Into(review)
	return review.Status.Allowed, err
}

// User is the name by which the API server knows the agent.
func (a Agent) User() string {
	return "system:serviceaccount:" + a.Pod.Namespace + ":" + cmp.Or(a.Pod.Spec.ServiceAccountName, "default")
}

// HasAutoscalerStatus reports whether the cluster autoscaler's ConfigMap can be seen.
// On a managed cluster, its pod cannot.
func (c *Client) HasAutoscalerStatus(ctx context.Context) bool {
	configMaps := corev1.SchemeGroupVersion.WithResource("configmaps")
	return c.get(configMaps, metav1.NamespaceSystem).Name("cluster-autoscaler-status").Do(ctx).Error() == nil
}

// An OperatorPolicy is what is read of the GPU Operator's ClusterPolicy.
type OperatorPolicy struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Driver struct {
			UpgradePolicy struct {
				AutoUpgrade bool `json:"autoUpgrade"`
				PodDeletion struct {
					DeleteEmptyDir bool `json:"deleteEmptyDir"`
				} `json:"podDeletion"`
				Drain struct {
					Enable         bool `json:"enable"`
					DeleteEmptyDir bool `json:"deleteEmptyDir"`
				} `json:"drain"`
			} `json:"upgradePolicy"`
		} `json:"driver"`
	} `json:"spec"`
}

// StopsAtEmptyDir reports whether a GPU pod with an emptyDir fails a driver upgrade.
// The Operator deletes the GPU pods, and if it may not, it tries a drain.
func (p *OperatorPolicy) StopsAtEmptyDir() bool {
	upgrade := p.Spec.Driver.UpgradePolicy
	mayDrain := upgrade.Drain.Enable && upgrade.Drain.DeleteEmptyDir
	return upgrade.AutoUpgrade && !upgrade.PodDeletion.DeleteEmptyDir && !mayDrain
}

// OperatorPolicy returns nil if there is none, or it cannot be read.
func (c *Client) OperatorPolicy(ctx context.Context) *OperatorPolicy {
	policies := schema.GroupVersionResource{Group: "nvidia.com", Version: "v1", Resource: "clusterpolicies"}
	var found *OperatorPolicy
	_ = list(ctx, c, OfResource(policies), asJSON, func(policy *OperatorPolicy) error { // without it, audit says that it was not read
		found = cmp.Or(found, policy)
		return nil
	})
	return found
}
