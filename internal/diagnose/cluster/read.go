package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

const maxParallelReads = 16

// A batchRead is one call of Read.
type batchRead struct {
	*Client
	count atomic.Int64
}

// Read runs queries at once, and adds what they find to objects, each object
// once. What is forbidden across the cluster is read in the client's namespace.
// What is forbidden, or not served, is noted in Unread, and is no error.
func (c *Client) Read(ctx context.Context, objects *Objects, queries ...Query) error {
	r := &batchRead{Client: c}
	defer show.Progress(c.stderr, func() string { return fmt.Sprintf("Reading the cluster: %d objects so far", r.count.Load()) })()
	additions := make([]func(*Objects), len(queries))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxParallelReads)
	for i, query := range queries {
		group.Go(func() (err error) {
			additions[i], err = r.run(ctx, query)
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

func (r *batchRead) run(ctx context.Context, q Query) (func(*Objects), error) {
	add, err := q.fetch(ctx, r, q)
	what := q.resource.Resource
	if apierrors.IsForbidden(err) && q.isNamespaced && q.namespace == "" {
		if add, err = q.fetch(ctx, r, q.In(r.Namespace)); err == nil {
			return func(o *Objects) {
				add(o)
				o.noteUnread(q, what+" outside namespace "+r.Namespace+": forbidden")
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
		return nil, r.explain("read "+what+" from "+r.config.Host, err)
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
func merge[Item any, Pointer object[Item]](known, items []Item) []Item {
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
