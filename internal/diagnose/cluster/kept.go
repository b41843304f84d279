package cluster

import (
	"context"
	"errors"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

// Why there may be no GPUIncidents to read.
var (
	ErrNoDefinition = errors.New("this cluster has no definition of GPUIncident, which the chart installs")
	ErrMayNotList   = errors.New("you may not list gpuincidents.gpuwitness.io")
)

// Kept are the GPUIncident objects, which outlive their nodes.
type Kept struct {
	Incidents []v1alpha1.GPUIncident
	// Unread is ErrNoDefinition, ErrMayNotList or nil.
	Unread error
}

// GPUIncidents fills Objects.Kept. It notes nothing in Objects.Unread, since many answers are whole
// without them. The server cannot select among them, so a Client reads them all, once.
var GPUIncidents = Query{resource: v1alpha1.Resource, fetch: fetchKept}

func fetchKept(ctx context.Context, c *Client, q Query, count *atomic.Int64) (func(*Objects), error) {
	kept := c.kept.Load()
	if kept == nil {
		kept = &Kept{}
		switch incidents, err := fetchItems[v1alpha1.GPUIncident](ctx, c, q, asJSON, count); {
		case err == nil:
			kept.Incidents = merge[v1alpha1.GPUIncident](nil, incidents)
		case apierrors.IsNotFound(err):
			kept.Unread = ErrNoDefinition
		case apierrors.IsForbidden(err):
			kept.Unread = ErrMayNotList
		default:
			return nil, err
		}
		c.kept.Store(kept)
	}
	return func(o *Objects) { o.Kept = *kept }, nil
}
