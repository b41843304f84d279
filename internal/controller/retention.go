package controller

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// mostPerNode keeps one flapping node from pushing out the fleet's history.
	mostPerNode = 200
	// sweepDelay gathers a burst of incidents into one look at them all.
	sweepDelay  = 5 * time.Second
	sweepPeriod = time.Hour
)

// Retention bounds the incidents that are kept.
type Retention struct {
	Age   time.Duration // since one ended
	Count int
}

func (r Retention) check() error {
	if r.Age < time.Hour || r.Count < 1 {
		return errors.New("--keep-for must be at least 1h, and --keep-incidents at least 1")
	}
	return nil
}

func addRetention(mgr manager.Manager, retention Retention) error {
	type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]
	sweepSoon := handler.Funcs{
		CreateFunc: func(_ context.Context, _ event.CreateEvent, q queue) { q.AddAfter(reconcile.Request{}, sweepDelay) },
		UpdateFunc: func(_ context.Context, _ event.UpdateEvent, q queue) { q.AddAfter(reconcile.Request{}, sweepDelay) },
	}
	sweep := func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
		var all v1alpha1.GPUIncidentList
		if err := mgr.GetClient().List(ctx, &all, client.UnsafeDisableDeepCopy); err != nil {
			return reconcile.Result{}, err
		}
		for _, incident := range retention.surplus(all.Items, time.Now()) {
			// It may have changed since the cache saw it, and come under repair.
			err := mgr.GetClient().Delete(ctx, incident, client.Preconditions{ResourceVersion: &incident.ResourceVersion})
			if client.IgnoreNotFound(err) != nil {
				return reconcile.Result{}, err
			}
		}
		return reconcile.Result{RequeueAfter: sweepPeriod}, nil
	}
	return builder.ControllerManagedBy(mgr).Named("retention").Watches(&v1alpha1.GPUIncident{}, sweepSoon).Complete(reconcile.Func(sweep))
}

// A worth orders incidents by how much they would be missed.
type worth int

const (
	minor worth = iota
	failure
	replacement // its evidence may be all that is left of the node
	lasting
	underRepair
)

func worthOf(incident *v1alpha1.GPUIncident) worth {
	switch {
	case incident.Status.Repair.Step.IsUnderWay():
		return underRepair
	case incident.Ended() == nil:
		return lasting
	case incident.Spec.Action == model.ReplaceGPU.String() || incident.Status.Repair.IsEscalated:
		return replacement
	case incident.Spec.State == model.Failed.String():
		return failure
	default:
		return minor
	}
}

// surplus returns those to delete. One that lasts goes only from a node with too many of them.
func (r Retention) surplus(incidents []v1alpha1.GPUIncident, now time.Time) (surplus []*v1alpha1.GPUIncident) {
	byWorth := make([]*v1alpha1.GPUIncident, len(incidents))
	for i := range incidents {
		byWorth[i] = &incidents[i]
	}
	slices.SortFunc(byWorth, func(a, b *v1alpha1.GPUIncident) int {
		return cmp.Or(cmp.Compare(worthOf(b), worthOf(a)), b.CreationTimestamp.Compare(a.CreationTimestamp.Time), b.Spec.Since.Compare(a.Spec.Since.Time))
	})
	kept, keptOf := 0, map[string]int{}
	for _, incident := range byWorth {
		worth := worthOf(incident)
		isOld := worth < lasting && now.Sub(incident.Ended().Time) > r.Age
		isTooMany := worth < lasting && kept >= r.Count || worth < underRepair && keptOf[incident.Spec.Node] >= mostPerNode
		if isOld || isTooMany {
			surplus = append(surplus, incident)
			continue
		}
		kept++
		keptOf[incident.Spec.Node]++
	}
	return surplus
}
