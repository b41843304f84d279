package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

const maxParallelReads = 16

// Read runs queries at once, and adds what they find to objects, each object
// once. What is forbidden across the cluster is read in the client's namespace.
// What is forbidden, or not served, is noted in Unread, and is no error.
func (c *Client) Read(ctx context.Context, objects *Objects, queries ...Query) error {
	var count atomic.Int64
	defer c.Progress(func() string { return fmt.Sprintf("Reading the cluster: %d objects so far", count.Load()) })()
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
func merge[Item any, Pointer Object[Item]](known []Item, items []Pointer) []Item {
	key := func(item Pointer) [2]string { return [2]string{item.GetNamespace(), item.GetName()} }
	indexes := make(map[[2]string]int, len(known))
	for i := range known {
		indexes[key(&known[i])] = i
	}
	known = slices.Grow(known, len(items))
	for _, item := range items {
		if at, ok := indexes[key(item)]; ok {
			known[at] = *item
		} else {
			known = append(known, *item)
		}
	}
	return known
}

func fetchItems[Item any, Pointer Object[Item]](ctx context.Context, c *Client, q Query, accept string, count *atomic.Int64) (items []Pointer, err error) {
	var shared sharer
	keep := func(item *Item) error {
		dropUnusedFields(Pointer(item))
		shared.share(Pointer(item))
		items = append(items, item)
		count.Add(1)
		return nil
	}
	if q.name == "" {
		err = list(ctx, c, q, accept, keep)
		return items, err
	}
	item := new(Item)
	if err = c.get(q.resource, q.namespace).Name(q.name).Do(ctx).Into(Pointer(item)); err == nil {
		err = keep(item)
	}
	return items, err
}
