package cluster

import (
	"cmp"
	"context"
	"errors"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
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
	var items []Item
	for next := ""; ; {
		request := r.list(q).Param("limit", strconv.Itoa(pageSize))
		if next != "" {
			request.Param("continue", next)
		}
		result := request.Do(ctx)
		page, err := result.Get()
		if err != nil {
			return nil, cmp.Or(result.Error(), errors.New("it does not answer as an API server: check your kubeconfig and proxy"))
		}
		err = meta.EachListItem(page, func(found runtime.Object) error {
			if item, ok := found.(Pointer); ok {
				dropUnusedFields(item)
				items = append(items, *item)
				r.count.Add(1)
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
		if next, err = meta.NewAccessor().Continue(page); next == "" {
			return items, err
		}
	}
}

// dropUnusedFields drops the bulky fields that no command reads.
func dropUnusedFields(found metav1.Object) {
	found.SetManagedFields(nil)
	if node, ok := found.(*corev1.Node); ok {
		node.Status.Images = nil
	}
}

func (c *Client) list(q Query) *rest.Request {
	request := c.get(q.resource, q.namespace)
	for name, selector := range map[string]string{"fieldSelector": q.fields, "labelSelector": q.labels} {
		if selector != "" {
			request.Param(name, selector)
		}
	}
	return request
}
