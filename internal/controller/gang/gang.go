// Package gang ends the other pods of a job when a fault has ended one, where they ask
// for that with on-fault: restart-gang.
//
// The agent signals with a condition on the pod that was hit, and the answer is another
// condition there, written last. All before it can be done again, so a crash loses nothing.
package gang

import (
	"context"
	"log/slog"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	typedv1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
)

const (
	// workers is how many namespaces are served at once.
	workers     = 4
	passTimeout = 2 * time.Minute
)

// A restarter answers signals. Those of one namespace take turns.
type restarter struct {
	// podsIn returns the annotated pods of a namespace, from memory.
	podsIn func(namespace string) []*corev1.Pod
	owners client.Reader
	core   typedv1.CoreV1Interface
	log    *slog.Logger

	mu sync.Mutex
	// progress is by namespace and pod, for as long as memory shows the pod's signal unanswered.
	progress map[string]map[types.UID]*progress
}

// progress saves work and requests. Nothing goes wrong if it is lost.
type progress struct {
	signal     signal
	isAnswered bool
	// ownerHasUntil is set once the gang has been marked and left to its owner.
	ownerHasUntil time.Time
}

// AddTo has the manager restart gangs while it leads.
func AddTo(mgr manager.Manager, log *slog.Logger) error {
	config := rest.CopyConfig(mgr.GetConfig())
	config.ContentType = "application/vnd.kubernetes.protobuf"
	core, err := typedv1.NewForConfigAndClient(config, mgr.GetHTTPClient())
	if err != nil {
		return err
	}
	r := &restarter{owners: mgr.GetAPIReader(), core: core, log: log, progress: map[string]map[types.UID]*progress{}}
	return mgr.Add(manager.RunnableFunc(r.run))
}

func (r *restarter) run(ctx context.Context) error {
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](50*time.Millisecond, 30*time.Second))
	wake := func(object any) {
		if gone, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = gone.Obj
		}
		if pod, ok := object.(*corev1.Pod); ok && isSignalling(pod) {
			queue.Add(pod.Namespace)
		}
	}
	informer := newInformer(r.core.Pods(corev1.NamespaceAll))
	handler := cache.ResourceEventHandlerFuncs{AddFunc: wake, DeleteFunc: wake, UpdateFunc: func(before, after any) { wake(before); wake(after) }}
	if _, err := informer.AddEventHandler(handler); err != nil {
		return err
	}
	r.podsIn = func(namespace string) []*corev1.Pod { return podsIn(informer, namespace) }

	var wg sync.WaitGroup
	defer wg.Wait()
	defer queue.ShutDown()
	wg.Go(func() { informer.RunWithContext(ctx) })
	if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		return nil
	}
	r.log.Info("watching for gangs to restart")
	for range workers {
		wg.Go(func() { r.work(ctx, queue) })
	}
	<-ctx.Done()
	return nil
}

func (r *restarter) work(ctx context.Context, queue workqueue.TypedRateLimitingInterface[string]) {
	for {
		namespace, isOver := queue.Get()
		if isOver {
			return
		}
		again, isFailing := r.step(ctx, namespace)
		if isFailing {
			queue.AddRateLimited(namespace)
		} else {
			queue.Forget(namespace)
		}
		if !again.IsZero() {
			queue.AddAfter(namespace, time.Until(again))
		}
		queue.Done(namespace)
	}
}

// step goes through a namespace's unanswered signals, and may say when to do so again.
func (r *restarter) step(ctx context.Context, namespace string) (again time.Time, isFailing bool) {
	ctx, cancel := context.WithTimeout(ctx, passTimeout)
	defer cancel()
	r.mu.Lock()
	last, next := r.progress[namespace], map[types.UID]*progress{}
	r.mu.Unlock()

	for _, hit := range r.podsIn(namespace) {
		s, isOpen := signalOf(hit)
		if !isOpen {
			continue
		}
		p := last[hit.UID]
		if p == nil || p.signal != s {
			p = &progress{signal: s}
		}
		if next[hit.UID] = p; p.isAnswered {
			continue
		}
		if err := r.handle(ctx, hit, p); err != nil {
			r.log.Warn("cannot restart a gang yet", "namespace", namespace, "pod", hit.Name, "error", err)
			isFailing = true
		} else if !p.isAnswered && (again.IsZero() || p.ownerHasUntil.Before(again)) {
			again = p.ownerHasUntil
		}
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.progress[namespace] = next; len(next) == 0 {
		delete(r.progress, namespace)
	}
	return again, isFailing
}
