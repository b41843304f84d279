package remedy

import (
	"context"
	"encoding/json"
	"slices"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
)

// APIServer is the real Cluster.
type APIServer struct{ *watch.Watcher }

// The search for a schedulable node ends at the first, or after this many.
const (
	nodesInAPage  = "50"
	mostNodePages = 10
)

// SetTaints replaces all of this node's taints, so it fails with a conflict if node is out of date.
func (c APIServer) SetTaints(ctx context.Context, node *corev1.Node, taints []corev1.Taint) error {
	var patch struct {
		Metadata struct {
			ResourceVersion string `json:"resourceVersion"`
		} `json:"metadata"`
		Spec struct {
			Taints []corev1.Taint `json:"taints"`
		} `json:"spec"`
	}
	patch.Metadata.ResourceVersion, patch.Spec.Taints = node.ResourceVersion, taints
	return c.PatchNode(ctx, types.MergePatchType, patch)
}

// GetNode reads any node from the API server.
func (c APIServer) GetNode(ctx context.Context, name string) (*corev1.Node, error) {
	var node corev1.Node
	return &node, c.REST.Get().Resource("nodes").Name(name).MaxRetries(0).Do(ctx).Into(&node)
}

// AnyNode reports whether it found a node that is not cordoned, and will do.
func (c APIServer) AnyNode(ctx context.Context, willDo func(*corev1.Node) bool) (bool, error) {
	next := ""
	for range mostNodePages {
		var page corev1.NodeList
		err := c.REST.Get().Resource("nodes").Param("fieldSelector", "spec.unschedulable=false").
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

// CountNodes returns how many nodes the agents' DaemonSets are for. Only an agent that none
// runs counts all the cluster's nodes: to list them would be too much for a fleet that fails at once.
func (c APIServer) CountNodes(ctx context.Context) (count int, err error) {
	body, err := c.REST.Get().AbsPath("/apis/apps/v1").Namespace(c.Namespace).Resource("daemonsets").
		Param("labelSelector", "app.kubernetes.io/name=gpuwitness").SetHeader("Accept", runtime.ContentTypeJSON).MaxRetries(0).DoRaw(ctx)
	var sets struct {
		Items []struct {
			Status struct {
				Desired int `json:"desiredNumberScheduled"`
			} `json:"status"`
		} `json:"items"`
	}
	if err == nil {
		err = json.Unmarshal(body, &sets)
	}
	for _, set := range sets.Items {
		count += set.Status.Desired
	}
	if err != nil || count > 0 {
		return count, err
	}
	var page corev1.NodeList
	err = c.REST.Get().Resource("nodes").Param("limit", "1").MaxRetries(0).Do(ctx).Into(&page)
	return len(page.Items) + int(ptr.Deref(page.RemainingItemCount, 0)), err
}

// Evict asks the API server to evict this very pod, and no namesake.
func (c APIServer) Evict(ctx context.Context, pod watch.Pod, isDryRun bool) error {
	eviction := &policyv1.Eviction{
		ObjectMeta:    metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
		DeleteOptions: &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(pod.UID)},
	}
	if isDryRun {
		eviction.DeleteOptions.DryRun = []string{metav1.DryRunAll}
	}
	return c.REST.Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction").
		Body(eviction).MaxRetries(0).Do(ctx).Error()
}

func (c APIServer) leases(request *rest.Request) *rest.Request {
	return request.AbsPath("/apis/coordination.k8s.io/v1").Namespace(c.Namespace).Resource("leases").MaxRetries(0)
}

// Leases reads the Leases of the agent's namespace that have a label. The
// answer is never from a cache.
func (c APIServer) Leases(ctx context.Context, label string) ([]coordinationv1.Lease, error) {
	var list coordinationv1.LeaseList
	err := c.leases(c.REST.Get()).Param("labelSelector", label).Do(ctx).Into(&list)
	return list.Items, err
}

// PutLease creates a Lease, or if it has a resourceVersion, replaces that version.
func (c APIServer) PutLease(ctx context.Context, lease coordinationv1.Lease) error {
	if lease.ResourceVersion == "" {
		return c.leases(c.REST.Post()).Body(&lease).Do(ctx).Error()
	}
	return c.leases(c.REST.Put()).Name(lease.Name).Body(&lease).Do(ctx).Error()
}

// DeleteLease deletes a Lease, unless it has changed since it was read.
func (c APIServer) DeleteLease(ctx context.Context, lease coordinationv1.Lease) error {
	return c.leases(c.REST.Delete()).Name(lease.Name).Body(metav1.NewRVDeletionPrecondition(lease.ResourceVersion)).Do(ctx).Error()
}
