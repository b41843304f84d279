package remedy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

var errConflict = apierrors.NewConflict(schema.GroupResource{}, "", errors.New("modified"))

// A fleet is an API server in memory, on synctest's clock. Each request takes a
// random time, so that the agents' requests interleave.
type fleet struct {
	t *testing.T

	mu          sync.Mutex
	random      *rand.Rand
	version     int
	nodes       map[string]*corev1.Node
	leases      map[string]coordinationv1.Lease
	leaseError  error
	evictError  error
	expireError error
	// admit, if set, is asked about each eviction, as a disruption budget is.
	admit       func(isDryRun bool) error
	requests    int
	writes      []string
	events      []events.Event
	mostTainted int
}

func newFleet(t *testing.T, seed uint64, nodes int) *fleet {
	t.Helper()
	f := &fleet{t: t, random: rand.New(rand.NewPCG(seed, 0)), nodes: map[string]*corev1.Node{}, leases: map[string]coordinationv1.Lease{}}
	for i := range nodes {
		name := fmt.Sprint("n", i)
		f.nodes[name] = &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
		}
	}
	return f
}

func (f *fleet) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

// request returns with the lock held, and the function that releases it.
func (f *fleet) request() (done func()) {
	var delay time.Duration
	f.locked(func() { delay = time.Duration(f.random.IntN(100)) * time.Millisecond })
	time.Sleep(delay)
	f.mu.Lock()
	f.requests++
	return f.mu.Unlock
}

func (f *fleet) taintedLocked() (names []string) {
	for _, name := range slices.Sorted(maps.Keys(f.nodes)) {
		if len(f.nodes[name].Spec.Taints) > 0 {
			names = append(names, name)
		}
	}
	return names
}

// wantLater lets time pass, and then checks which nodes are tainted.
func (f *fleet) wantLater(wait time.Duration, tainted ...string) {
	f.t.Helper()
	time.Sleep(wait)
	f.locked(func() {
		if got := f.taintedLocked(); !slices.Equal(got, tainted) {
			f.t.Errorf("%q are tainted, want %q", got, tainted)
		}
	})
}

func (f *fleet) wrote(prefix string) (count int) {
	f.locked(func() {
		count = len(slices.DeleteFunc(slices.Clone(f.writes), func(write string) bool { return !strings.HasPrefix(write, prefix) }))
	})
	return count
}

func (f *fleet) told(reason, words string) (count int) {
	f.locked(func() {
		count = len(slices.DeleteFunc(slices.Clone(f.events), func(r events.Event) bool { return r.Reason != reason || !strings.Contains(r.Message, words) }))
	})
	return count
}

// A member is one node's agent, and its view of the fleet.
type member struct {
	*fleet
	name      string
	snapshot  *model.Snapshot
	hit       string
	isRefused bool // it has the problem of a full budget
	pods      map[string]watch.Pod
	changed   chan struct{}
	stop      func()
}

func (f *fleet) start(name string, config Config, snapshot *model.Snapshot) *member {
	m := &member{fleet: f, name: name, snapshot: snapshot, pods: map[string]watch.Pod{"a": deploymentPod("a"), "b": deploymentPod("b")}, changed: make(chan struct{}, 1)}
	controllers := NewControllers(config, m, Agent{
		Node: name, Log: slog.New(slog.DiscardHandler),
		Record: func(event events.Event) { f.locked(func() { f.events = append(f.events, event) }) },
		Report: func(seen model.Observation) {
			results, _ := seen.(model.Results)
			f.locked(func() { m.isRefused = results.Results[0].Failing })
		},
		Latest: func() (*model.Snapshot, func(model.Query) model.Verdict) {
			f.mu.Lock()
			defer f.mu.Unlock()
			return m.snapshot, failsFor(m.hit, false)
		},
	})
	ctx, cancel := context.WithCancel(f.t.Context())
	var wg sync.WaitGroup
	wg.Go(func() {
		kube.Reconcile(ctx, m.changed, func(ctx context.Context) (next time.Time) {
			for _, controller := range controllers {
				next = kube.Sooner(next, controller.Step(ctx))
			}
			return next
		})
	})
	m.stop = func() { cancel(); wg.Wait() }
	f.t.Cleanup(m.stop)
	return m
}

func (m *member) change(do func()) {
	m.locked(do)
	m.changed <- struct{}{}
}

func (m *member) Node() *corev1.Node {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.nodes[m.name].DeepCopy()
}

func (m *member) Pods() map[string]watch.Pod {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.pods)
}

func (m *member) GetNode(_ context.Context, name string) (*corev1.Node, error) {
	defer m.request()()
	if m.nodes[name] == nil {
		return nil, apierrors.NewNotFound(schema.GroupResource{}, name)
	}
	return m.nodes[name].DeepCopy(), nil
}

func (m *member) CountNodes(context.Context) (int, error) {
	defer m.request()()
	return len(m.nodes), nil
}

func (m *member) AnyNode(_ context.Context, willDo func(*corev1.Node) bool) (bool, error) {
	defer m.request()()
	return slices.ContainsFunc(slices.Collect(maps.Values(m.nodes)), willDo), nil
}

func (m *member) SetTaints(_ context.Context, _ *corev1.Node, taints []corev1.Taint) error {
	defer m.request()()
	m.nodes[m.name].Spec.Taints = taints
	m.writes, m.mostTainted = append(m.writes, "taint"), max(m.mostTainted, len(m.taintedLocked()))
	return nil
}

func (m *member) Evict(_ context.Context, pod watch.Pod, isDryRun bool) error {
	defer m.request()()
	err := m.evictError
	if m.admit != nil {
		err = m.admit(isDryRun)
	}
	if err == nil && !isDryRun {
		m.writes = append(m.writes, "evict "+m.name+" "+pod.Name)
	}
	return err
}

func (m *member) Expire(_ context.Context, pod watch.Pod) error {
	defer m.request()()
	if m.expireError == nil {
		m.writes = append(m.writes, "expire "+pod.Name)
	}
	return m.expireError
}

func (m *member) Leases(_ context.Context, label string) ([]coordinationv1.Lease, error) {
	defer m.request()()
	lacksLabel := func(lease coordinationv1.Lease) bool { return lease.Labels[label] == "" }
	return slices.DeleteFunc(slices.Collect(maps.Values(m.leases)), lacksLabel), m.leaseError
}

func (m *member) PutLease(_ context.Context, lease coordinationv1.Lease) error {
	defer m.request()()
	if m.leases[lease.Name].ResourceVersion != lease.ResourceVersion {
		return errConflict
	}
	if old, exists := m.leases[lease.Name]; exists && *old.Spec.HolderIdentity != m.name {
		m.t.Errorf("%s overwrites the slot of %s, which confinement forbids", m.name, *old.Spec.HolderIdentity)
	}
	m.version++
	lease.ResourceVersion = fmt.Sprint(m.version)
	m.leases[lease.Name], m.writes = lease, append(m.writes, "lease")
	return nil
}

func (m *member) DeleteLease(_ context.Context, lease coordinationv1.Lease) error {
	defer m.request()()
	if m.leases[lease.Name].ResourceVersion != lease.ResourceVersion {
		return errConflict
	}
	delete(m.leases, lease.Name)
	m.writes = append(m.writes, "release")
	return nil
}
