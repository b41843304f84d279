// Package repair takes a failed GPU back into service: isolate, move work, repair, test, return.
//
// A node has one repair at a time, beside any that await a new GPU. A repair's state is the status
// of an incident. Each step is written there before it is carried out, and carrying it out twice
// changes nothing, so a controller may die at any moment. steps.go alone says what follows what.
package repair

import (
	"context"
	"errors"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
)

const (
	nodeField = "spec.node"
	// passTimeout is well within the time for which the budget keeps a slot with nothing to show.
	passTimeout = 30 * time.Second
	// slicePeriod is how often a GPU that a rule isolates is looked for under new names.
	slicePeriod = time.Minute
)

// A reconciler is keyed by the node's name. It has one worker, so it never races itself for the budget.
type reconciler struct {
	*Plan
	client client.Client // reads from the cache
	reader client.Reader // never does
	budget *budget.Budget
	now    func() time.Time
	gauge  gauge

	// fullUntil spares the API server when a whole fleet waits for the budget.
	fullUntil time.Time
}

func (p *Plan) newReconciler(cached client.Client, reader client.Reader) *reconciler {
	return &reconciler{
		Plan: p, client: cached, reader: reader, now: time.Now,
		budget: &budget.Budget{Cluster: fleet{cached, reader, p.namespace}, Pool: budget.Failed, Size: p.budget},
		gauge:  newGauge(),
	}
}

func nodeOfIncident(object client.Object) []string {
	incident, _ := object.(*v1alpha1.GPUIncident)
	return []string{incident.Spec.Node}
}

// AddTo has a manager carry out the plan. Even with repair off, it notes when an incident's node is gone.
func (p *Plan) AddTo(ctx context.Context, mgr manager.Manager) error {
	r := p.newReconciler(mgr.GetClient(), mgr.GetAPIReader())
	if err := errors.Join(metrics.Registry.Register(r.gauge), mgr.GetFieldIndexer().IndexField(ctx, &v1alpha1.GPUIncident{}, nodeField, nodeOfIncident)); err != nil {
		return err
	}
	wake := func(nodeOf func(client.Object) string) handler.EventHandler {
		return handler.EnqueueRequestsFromMapFunc(func(_ context.Context, object client.Object) []reconcile.Request {
			if name := nodeOf(object); name != "" {
				return []reconcile.Request{{NamespacedName: client.ObjectKey{Name: name}}}
			}
			return nil
		})
	}
	// The cache keeps so little of a node that a heartbeat changes only its version.
	hasChanged := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		before, _ := e.ObjectOld.(*corev1.Node)
		after, _ := e.ObjectNew.(*corev1.Node)
		return before.UID != after.UID || isFoundWell(before) != isFoundWell(after) || before.Status.NodeInfo != after.Status.NodeInfo ||
			!equality.Semantic.DeepEqual(before.Labels, after.Labels) || !equality.Semantic.DeepEqual(before.Spec, after.Spec)
	}}
	b := builder.ControllerManagedBy(mgr).Named("repair").
		WithOptions(controller.Options{
			ReconciliationTimeout: passTimeout,
			RateLimiter:           workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](100*time.Millisecond, time.Minute),
		}).
		Watches(&v1alpha1.GPUIncident{}, wake(func(object client.Object) string { return nodeOfIncident(object)[0] })).
		Watches(&corev1.Node{}, wake(client.Object.GetName), builder.WithPredicates(hasChanged))
	if p.mode == on && len(p.jobs) > 0 {
		b = b.WatchesMetadata(&batchv1.Job{}, wake(func(object client.Object) string { return object.GetAnnotations()[nodeAnnotation] }))
	}
	return b.Complete(r)
}

// Reconcile makes no request for a node that, by the cache, needs nothing.
func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	n, err := cachedState(ctx, r.client, request.Name)
	if err != nil {
		return reconcile.Result{}, err
	}
	if len(n.misdated()) > 0 || r.needsAttention(n) {
		if err = n.refresh(ctx, r.reader); err == nil {
			err = r.pass(ctx, n)
		}
	}
	if budget.IsRace(err) {
		return reconcile.Result{RequeueAfter: 200 * time.Millisecond}, nil
	}
	if r.mode != on {
		return reconcile.Result{}, err
	}
	r.gauge.show(n) // after an error too, which may be why a repair is stuck
	if err != nil {
		return reconcile.Result{}, err
	}
	var soonest time.Duration
	for _, incident := range n.due() {
		if wait := r.untilNextLook(incident.Status.Repair); wait > 0 && (soonest == 0 || wait < soonest) {
			soonest = wait
		}
	}
	return reconcile.Result{RequeueAfter: soonest}, nil
}

func (r *reconciler) needsAttention(n *nodeState) bool {
	return r.mode == on && n.isStranded() || slices.ContainsFunc(n.due(), func(i *v1alpha1.GPUIncident) bool {
		repair := i.Status.Repair
		switch r.mode {
		case off:
			return false
		case dryRun:
			return repair.Step == ""
		default:
			isUnchanged := repair.Step == v1alpha1.Waiting && i.Ended() == nil && orderOf(i) == "" && !repair.IsPaused
			return !isUnchanged || !r.now().Before(r.fullUntil) || isMarked(n.node)
		}
	})
}

// untilNextLook returns zero if only a change in the cluster can matter.
func (r *reconciler) untilNextLook(repair v1alpha1.Repair) time.Duration {
	untilDeadline := repair.Deadline.Sub(r.now()) + time.Second
	switch {
	case repair.Step == v1alpha1.Waiting && !repair.IsPaused:
		return budgetPeriod
	case repair.Step.IsUnderWay() && !repair.IsolatesNode:
		return slicePeriod
	case repair.IsPaused || untilDeadline <= 0:
		return 0
	default:
		return untilDeadline
	}
}
