package kube

import (
	"context"
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

// The search for a schedulable node ends at the first, or after this many.
const (
	nodesInAPage  = "50"
	mostNodePages = 10
)

func isOurTaint(taint corev1.Taint) bool {
	return taint.Key == api.TaintGPUFailed && taint.Effect == corev1.TaintEffectNoSchedule
}

// IsTainted reports whether a node has the agent's taint.
func IsTainted(node *corev1.Node) bool { return slices.ContainsFunc(node.Spec.Taints, isOurTaint) }

// HasCondition reports whether one of a node's conditions is True.
func HasCondition(node *corev1.Node, name corev1.NodeConditionType) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == name && c.Status == corev1.ConditionTrue
	})
}

// SetTaint adds the agent's taint to this node, or removes it. A patch replaces
// the whole list, so it fails with a conflict if node is out of date.
func (c *Client) SetTaint(ctx context.Context, node *corev1.Node, isWanted bool) error {
	var patch struct {
		Metadata struct {
			ResourceVersion string `json:"resourceVersion"`
		} `json:"metadata"`
		Spec struct {
			Taints []corev1.Taint `json:"taints"`
		} `json:"spec"`
	}
	patch.Metadata.ResourceVersion = node.ResourceVersion
	patch.Spec.Taints = slices.DeleteFunc(slices.Clone(node.Spec.Taints), isOurTaint)
	if isWanted {
		patch.Spec.Taints = append(patch.Spec.Taints, corev1.Taint{Key: api.TaintGPUFailed, Effect: corev1.TaintEffectNoSchedule})
	}
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return c.patchNode(ctx, types.MergePatchType, body)
}

// GetNode reads any node from the API server.
func (c *Client) GetNode(ctx context.Context, name string) (*corev1.Node, error) {
	var node corev1.Node
	return &node, c.rest.Get().Resource("nodes").Name(name).MaxRetries(0).Do(ctx).Into(&node)
}

// AnyNode reports whether it found a node that is not cordoned, and will do.
func (c *Client) AnyNode(ctx context.Context, willDo func(*corev1.Node) bool) (bool, error) {
	next := ""
	for range mostNodePages {
		var page corev1.NodeList
		err := c.rest.Get().Resource("nodes").Param("fieldSelector", "spec.unschedulable=false").
			Param("limit", nodesInAPage).Param("continue", next).MaxRetries(0).Do(ctx).Into(&page)
		if err != nil {
			return false, err
		}
		if slices.ContainsFunc(page.Items, func(node corev1.Node) bool { return willDo(&node) }) {
			return true, nil
		}
		if next = page.Continue; next == "" {
			break
		}
	}
	return false, nil
}
