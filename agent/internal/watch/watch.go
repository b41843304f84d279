// Package watch follows this node, its pods, and their namespaces and DRA claims in the
// API server. It reports them as observations, and caches what the writers compare with.
package watch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

var errConnecting = errors.New("connecting")

// A Watcher is a client with a cache of this node and its pods, which Watch fills.
type Watcher struct {
	*kube.Client
	cache  objectCache
	grants *grantCache
	// claimVersion is the index in claimVersions that answered last. Only the
	// goroutine that reads claims uses it.
	claimVersion int
}

// Config holds the agent's settings that bear on what a pod has asked for.
type Config struct {
	// OnFault is for a pod that neither its annotation nor its namespace's label speaks for.
	OnFault api.OnFault
	// Taint is the key of the taint for a failed GPU.
	Taint string
}

// New returns a Watcher that has seen nothing yet.
func New(client *kube.Client, config Config) *Watcher {
	return &Watcher{
		Client: client,
		cache:  objectCache{config: config, pods: map[string]Pod{}, podsChanged: make(chan struct{}, 1), namespaces: map[string]namespace{}},
		grants: &grantCache{changed: make(chan struct{}, 1), pods: map[string]*draPod{}},
	}
}

// Watch reports this node, its pods and their DRA grants until ctx ends. It rides out
// the API server's absence by itself, so that it need not list them again.
func (w *Watcher) Watch(ctx context.Context, report func(model.Observation)) error {
	ctx = klog.NewContext(ctx, klog.Logger{}) // failures are reported as the source's state
	status := &watchStatus{report: report, pods: errConnecting, nodes: errConnecting, namespaces: errConnecting}

	dropPods := func(isGone func(uid string) bool) {
		w.cache.dropPods(isGone)
		w.grants.drop(isGone)
	}
	pods := store[*corev1.Pod]{
		changed: func(pod *corev1.Pod) {
			w.cache.setPod(pod)
			report(podOf(pod))
			w.grants.setPod(pod) // last, so that a pod's grants never come before it
		},
		gone: func(uid string) {
			dropPods(func(other string) bool { return other == uid })
			report(model.PodGone{UID: uid})
		},
		listed: func(uids map[string]bool) {
			dropPods(func(uid string) bool { return !uids[uid] })
			report(model.PodList{UIDs: uids})
		},
	}
	noSuchNode := fmt.Errorf("the cluster has no node %q: set --node-name to this node's name", w.NodeName)
	nodes := store[*corev1.Node]{
		changed: func(node *corev1.Node) {
			w.cache.setNode(node)
			report(nodeOf(node))
			status.set(&status.node, nil)
		},
		gone: func(string) { w.cache.setNode(nil); status.set(&status.node, noSuchNode) },
		listed: func(uids map[string]bool) {
			w.cache.listedNodes(uids)
			if len(uids) == 0 {
				status.set(&status.node, noSuchNode)
			}
		},
	}

	namespaces := store[*corev1.Namespace]{
		changed: w.cache.setNamespace,
		gone:    func(uid string) { w.cache.dropNamespaces(func(other string) bool { return other == uid }) },
		listed:  func(uids map[string]bool) { w.cache.dropNamespaces(func(uid string) bool { return !uids[uid] }) },
	}

	var wg sync.WaitGroup
	follow := func(resource, selector string, example runtime.Object, into cache.ReflectorStore, observe func(error)) {
		source := w.listWatch(resource, selector, func(err error) {
			if ctx.Err() == nil {
				observe(err)
			}
		})
		reflector := cache.NewReflectorWithOptions(source, example, into, cache.ReflectorOptions{Name: resource})
		wg.Go(func() { reflector.RunWithContext(ctx) })
	}
	follow("pods", "spec.nodeName="+w.NodeName, &corev1.Pod{}, pods, func(err error) { status.set(&status.pods, w.explain("pods", err)) })
	follow("nodes", "metadata.name="+w.NodeName, &corev1.Node{}, nodes, func(err error) { status.set(&status.nodes, w.explain("nodes", err)) })
	follow("namespaces", "", &corev1.Namespace{}, namespaces, func(err error) {
		warning := w.cache.refusedNamespaces(err)
		if status.set(&status.labelWarning, warning); warning != nil {
			err = nil // all else works without them
		}
		status.set(&status.namespaces, w.explain("namespaces", err))
	})
	kube.Reconcile(ctx, w.grants.changed, func(ctx context.Context) time.Time {
		w.readGrants(ctx, report)
		next, warning := w.grants.status()
		status.set(&status.claimWarning, warning)
		return next
	})
	wg.Wait()
	return nil
}

// listWatch tells observe of every failure, and of every watch that opens.
func (w *Watcher) listWatch(resource, selector string, observe func(error)) cache.ListerWatcher {
	direct := cache.NewFilteredListWatchFromClient(w.REST, resource, metav1.NamespaceAll, func(options *metav1.ListOptions) {
		options.FieldSelector = selector
	})
	return cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			list, err := direct.ListWithContext(ctx, options)
			if err != nil {
				observe(err)
			}
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			watcher, err := direct.WatchWithContext(ctx, options)
			observe(err)
			return watcher, err
		},
	}, listFirst{})
}

// listFirst turns off client-go's streamed lists, so that an open watch means
// that the list before it is complete. One node's pods are few.
type listFirst struct{}

func (listFirst) IsWatchListSemanticsUnSupported() bool { return true }

func (w *Watcher) explain(resource string, err error) error {
	switch {
	case err == nil:
		return nil
	case apierrors.IsForbidden(err), apierrors.IsUnauthorized(err):
		return fmt.Errorf("the agent may not list and watch %s (%w): apply its ClusterRole and binding", resource, err)
	default:
		return fmt.Errorf("the API server at %s does not answer (%w): probes go on working, but Events wait, and so does on-fault for pods and runs that the agent has not seen", w.Host, err)
	}
}

// A watchStatus makes one source's state of the watches.
type watchStatus struct {
	report func(model.Observation)

	mu                            sync.Mutex
	pods, nodes, node, namespaces error
	// A warning is the detail while the watches work.
	claimWarning, labelWarning error
	reported                   model.SourceStatus
}

// set changes one of the errors, and reports the state if that has changed.
func (s *watchStatus) set(field *error, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	*field = err
	status := model.SourceStatus{Source: model.Kubernetes, State: model.SourceOK}
	switch failure, warning := cmp.Or(s.pods, s.nodes, s.node, s.namespaces), cmp.Or(s.labelWarning, s.claimWarning); {
	case errors.Is(failure, errConnecting):
		return
	case failure != nil:
		status.State, status.Detail = model.SourceDown, failure.Error()
	case warning != nil:
		status.Detail = warning.Error()
	}
	if status != s.reported {
		s.reported = status
		s.report(status)
	}
}

// A store takes a reflector's objects and passes them on. It keeps none.
type store[Object metav1.Object] struct {
	changed func(Object)
	gone    func(uid string)
	listed  func(uids map[string]bool)
}

func (s store[Object]) Add(item any) error { return s.Update(item) }

func (s store[Object]) Update(item any) error {
	object, ok := item.(Object)
	if !ok {
		return fmt.Errorf("unexpected %T", item)
	}
	s.changed(object)
	return nil
}

func (s store[Object]) Delete(item any) error {
	if object, ok := item.(Object); ok {
		s.gone(string(object.GetUID()))
	}
	return nil
}

func (s store[Object]) Replace(items []any, _ string) error {
	uids := map[string]bool{}
	for _, item := range items {
		if object, ok := item.(Object); ok {
			uids[string(object.GetUID())] = true
			s.changed(object)
		}
	}
	s.listed(uids)
	return nil
}

func (s store[Object]) Resync() error { return nil }
