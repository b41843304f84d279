package kube

import (
	"context"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// ownNamespace returns the namespace of the kubeconfig's context, or else the pod's.
func ownNamespace(kubeconfig string) string {
	loader := &clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}
	namespace, _, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(loader, &clientcmd.ConfigOverrides{}).Namespace()
	if err != nil {
		return metav1.NamespaceDefault
	}
	return namespace
}

func (c *Client) leases(request *rest.Request) *rest.Request {
	return request.AbsPath("/apis/coordination.k8s.io/v1").Namespace(c.namespace).Resource("leases").MaxRetries(0)
}

// Leases reads the Leases of the agent's namespace that have a label. The
// answer is never from a cache.
func (c *Client) Leases(ctx context.Context, label string) ([]coordinationv1.Lease, error) {
	var list coordinationv1.LeaseList
	err := c.leases(c.rest.Get()).Param("labelSelector", label).Do(ctx).Into(&list)
	return list.Items, err
}

// PutLease creates a Lease, or if it has a resourceVersion, replaces that version.
func (c *Client) PutLease(ctx context.Context, lease coordinationv1.Lease) error {
	lease.TypeMeta = metav1.TypeMeta{APIVersion: "coordination.k8s.io/v1", Kind: "Lease"}
	if lease.ResourceVersion == "" {
		return send(ctx, c.leases(c.rest.Post()), &lease)
	}
	return send(ctx, c.leases(c.rest.Put()).Name(lease.Name), &lease)
}

// DeleteLease deletes a Lease, unless it has changed since it was read.
func (c *Client) DeleteLease(ctx context.Context, lease coordinationv1.Lease) error {
	return send(ctx, c.leases(c.rest.Delete()).Name(lease.Name), &metav1.DeleteOptions{
		TypeMeta:      metav1.TypeMeta{APIVersion: "v1", Kind: "DeleteOptions"},
		Preconditions: &metav1.Preconditions{ResourceVersion: &lease.ResourceVersion},
	})
}
