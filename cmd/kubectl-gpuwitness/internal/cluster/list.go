package cluster

import (
	"cmp"
	"context"
	"errors"
	"strconv"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

const pageSize = 2000

// An object is a pointer to one of the API's types.
type object[Item any] interface {
	*Item
	metav1.Object
	runtime.Object
}

func fetchItems[Item any, Pointer object[Item]](ctx context.Context, r *reading, q Query) ([]Item, error) {
	if q.name != "" {
		items := make([]Item, 1)
		err := r.get(q.resource, q.namespace).Name(q.name).Do(ctx).Into(Pointer(&items[0]))
		Pointer(&items[0]).SetManagedFields(nil)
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
				item.SetManagedFields(nil)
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

func (c *Client) list(q Query) *rest.Request {
	request := c.get(q.resource, q.namespace)
	for name, selector := range map[string]string{"fieldSelector": q.fields, "labelSelector": q.labels} {
		if selector != "" {
			request.Param(name, selector)
		}
	}
	return request
}
