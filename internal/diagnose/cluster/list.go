package cluster

import (
	"cmp"
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"
)

const pageSize = 1000

// An object is a pointer to one of the API's types.
type object[Item any] interface {
	*Item
	metav1.Object
	runtime.Object
}

func fetchItems[Item any, Pointer object[Item]](ctx context.Context, r *batchRead, q Query) ([]Item, error) {
	if q.name != "" {
		items := make([]Item, 1)
		err := r.get(q.resource, q.namespace).Name(q.name).Do(ctx).Into(Pointer(&items[0]))
		dropUnusedFields(Pointer(&items[0]))
		return items, err
	}
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		result := r.list(q, options).Do(ctx)
		page, err := result.Get()
		if err != nil {
			return nil, cmp.Or(result.Error(), errors.New("it does not answer as an API server: check your kubeconfig and proxy"))
		}
		return page, nil
	})
	var items []Item
	err := pages.EachListItem(ctx, metav1.ListOptions{Limit: pageSize}, func(found runtime.Object) error {
		if item, ok := found.(Pointer); ok {
			dropUnusedFields(item)
			items = append(items, *item)
			r.count.Add(1)
		}
		return nil
	})
	return items, err
}

// dropUnusedFields drops the bulky fields that no command reads.
func dropUnusedFields(found metav1.Object) {
	found.SetManagedFields(nil)
	if node, ok := found.(*corev1.Node); ok {
		node.Status.Images = nil
	}
}

func (c *Client) list(q Query, options metav1.ListOptions) *rest.Request {
	options.FieldSelector, options.LabelSelector = q.fields, q.labels
	return c.get(q.resource, q.namespace).VersionedParams(&options, scheme.ParameterCodec)
}
