package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

const maxParallelReads, pageSize = 16, 1000

// Read runs queries at once, and adds what they find to objects, each object
// once. What is forbidden across the cluster is read in the client's namespace.
// What is forbidden, or not served, is noted in Unread, and is no error.
func (c *Client) Read(ctx context.Context, objects *Objects, queries ...Query) error {
	var count atomic.Int64
	defer show.Progress(c.stderr, func() string { return fmt.Sprintf("Reading the cluster: %d objects so far", count.Load()) })()
	additions := make([]func(*Objects), len(queries))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxParallelReads)
	for i, query := range queries {
		group.Go(func() (err error) {
			additions[i], err = c.run(ctx, query, &count)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	for _, add := range additions {
		add(objects)
	}
	return nil
}

func (c *Client) run(ctx context.Context, q Query, count *atomic.Int64) (func(*Objects), error) {
	add, err := q.fetch(ctx, c, q, count)
	what := q.resource.Resource
	if apierrors.IsForbidden(err) && q.isNamespaced && q.namespace == "" {
		if add, err = q.fetch(ctx, c, q.In(c.Namespace), count); err == nil {
			return func(o *Objects) {
				add(o)
				o.noteUnread(q, what+" outside namespace "+c.Namespace+": forbidden")
			}, nil
		}
	}
	if q.namespace != "" {
		what += " in namespace " + q.namespace
	}
	switch {
	case err == nil:
		return func(o *Objects) {
			add(o)
			o.HasAllPods = o.HasAllPods || q.coversAllPods()
		}, nil
	case apierrors.IsForbidden(err):
		return func(o *Objects) { o.noteUnread(q, what+": forbidden") }, nil
	case apierrors.IsNotFound(err) && q.name != "":
		return func(*Objects) {}, nil
	case apierrors.IsNotFound(err) && q.resource.Group != "":
		return func(o *Objects) { o.noteUnread(q, what+": this cluster has no "+q.resource.GroupVersion().String()) }, nil
	default:
		return nil, c.explain("read "+what+" from "+c.config.Host, err)
	}
}

func (o *Objects) noteUnread(q Query, note string) {
	if o.whyUnread == nil {
		o.whyUnread = map[string]string{}
	}
	o.whyUnread[q.resource.Resource] = cmp.Or(o.WhyUnread(q), note)
	if !slices.Contains(o.Unread, note) {
		o.Unread = append(o.Unread, note)
	}
}

// merge adds items to those that are known, in place of any of the same name.
func merge[Item any, Pointer Object[Item]](known, items []Item) []Item {
	if len(known) == 0 {
		return items
	}
	key := func(item Pointer) [2]string { return [2]string{item.GetNamespace(), item.GetName()} }
	indexes := make(map[[2]string]int, len(known))
	for i := range known {
		indexes[key(&known[i])] = i
	}
	for i := range items {
		if at, ok := indexes[key(&items[i])]; ok {
			known[at] = items[i]
		} else {
			known = append(known, items[i])
		}
	}
	return known
}

func fetchItems[Item any, Pointer Object[Item]](ctx context.Context, c *Client, q Query, count *atomic.Int64) ([]Item, error) {
	if q.name != "" {
		items := make([]Item, 1)
		err := c.get(q.resource, q.namespace).Name(q.name).Do(ctx).Into(Pointer(&items[0]))
		dropUnusedFields(Pointer(&items[0]))
		return items, err
	}
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		result := c.list(q, options).Do(ctx)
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
			count.Add(1)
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
