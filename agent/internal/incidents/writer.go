// Package incidents makes the cluster's GPUIncident objects match the journal, and answers
// the controller's repair steps in them.
//
// It lists the node's objects once, and from then on knows them by its own writes. A watch
// for each agent would have the API server compare every incident with every node.
package incidents

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

const (
	// An object is patched at most this often for what a repair waits for, and for anything else.
	urgentPeriod = time.Second
	detailPeriod = 10 * time.Second
	// relistPeriod is how soon the object of a failed GPU is made again, if someone deletes it.
	relistPeriod = 5 * time.Minute
	// outageBackoff is the longest wait for an API server that is away. One that refuses is asked far less often.
	outageBackoff = 16 * time.Second

	// The journal notes each object under reportPrefix and its name, as written while it lasted, or after.
	reportPrefix = "incident/"
	wroteLasting = "lasting"
	wroteEnded   = "ended"
)

// A Cluster is what the watches show of this node.
type Cluster interface {
	Node() *corev1.Node
	Pods() map[string]watch.Pod
	HasListedPods() bool
}

// A Writer writes one node's GPUIncidents.
type Writer struct {
	client  client
	cluster Cluster
	ledger  events.Ledger
	log     *slog.Logger
	limiter *rate.Limiter

	listedAt time.Time                // zero until the list has been read, and after any sign that it is wrong
	stored   map[string]*storedObject // by name
	written  map[string]string        // wroteLasting or wroteEnded, by name; it outlives the agent and the object

	retry     kube.Retry // of any request
	isRefused bool       // the cluster lacks the definition, or the agent the right
	rejected  map[string]*kube.Retry
}

// A storedObject is one that is known to exist.
type storedObject struct {
	spec      v1alpha1.Spec
	grounds   string // of its evidence; empty if an earlier agent wrote that
	writtenAt time.Time
}

// TakeReports moves the notes of objects out of the journal's reports, which leaves those of Events.
func TakeReports(reports map[string]record.Report) map[string]string {
	written := map[string]string{}
	for key, report := range reports {
		if name, isOurs := strings.CutPrefix(key, reportPrefix); isOurs {
			written[name] = report.Digest
			delete(reports, key)
		}
	}
	return written
}

// NewWriter returns a Writer that does not bring back what was written, has ended and has been deleted.
func NewWriter(cluster *watch.Watcher, written map[string]string, ledger events.Ledger, log *slog.Logger) *Writer {
	return &Writer{
		client: client{cluster.Client}, cluster: cluster, ledger: ledger, log: log, limiter: kube.NewWriteLimiter(),
		stored: map[string]*storedObject{}, written: written, rejected: map[string]*kube.Retry{},
	}
}

// Run writes after each change, and whenever something that had to wait is due, until ctx ends.
func (w *Writer) Run(ctx context.Context, snapshot func() *model.Snapshot, changed <-chan struct{}) {
	kube.Reconcile(ctx, changed, func(ctx context.Context) time.Time { return w.reconcile(ctx, snapshot()) })
}

// reconcile returns when to run again, or zero.
func (w *Writer) reconcile(ctx context.Context, snapshot *model.Snapshot) (next time.Time) {
	node := w.cluster.Node()
	if node == nil || snapshot.Sources == nil { // the journal has yet to be written
		return next
	}
	objects := objectsOf(node.Name, snapshot)
	step := v1alpha1.Step(node.Labels[v1alpha1.KeyRepair])
	isUnwritten := func(o object) bool { return lasts(o.spec) || w.written[o.name] != wroteEnded }
	switch {
	case w.isRefused && step == "" && !slices.ContainsFunc(objects, isUnwritten):
		return next
	case !w.retry.IsDue():
		return w.retry.NotBefore
	}
	hasFailure := len(snapshot.FailedGPUs()) > 0
	if w.listedAt.IsZero() || hasFailure && time.Since(w.listedAt) >= relistPeriod {
		if err := w.list(ctx); err != nil {
			return w.failed(ctx, err)
		}
	}
	if hasFailure {
		next = w.listedAt.Add(relistPeriod)
	}

	r := repair{step: step, snapshot: snapshot, namespace: w.client.Namespace, now: time.Now()}
	if r.step != "" && w.cluster.HasListedPods() {
		r.pods = w.cluster.Pods()
	}
	objects = append(objects, w.orphans(objects, snapshot, node)...)
	w.complete(objects, node, r)
	// What lasts goes first, so that the controller never sees a failed GPU without a failure.
	slices.SortStableFunc(objects, func(a, b object) int { return cmp.Compare(rankOf(a.spec), rankOf(b.spec)) })
	for _, o := range objects {
		due, err := w.sync(ctx, o, snapshot)
		if err != nil {
			return w.failed(ctx, err)
		}
		if next = kube.Sooner(next, due); !due.IsZero() && w.stored[o.name] == nil && w.rejected[o.name] == nil {
			break // those after it must not overtake it
		}
	}
	w.forgetAllBut(objects)
	return kube.Sooner(next, r.nextOverdue())
}

func rankOf(spec v1alpha1.Spec) int {
	switch {
	case lasts(spec) && spec.IsGPUFailure():
		return 0
	case spec.IsGPUFailure():
		return 1
	default:
		return 2
	}
}

func (w *Writer) list(ctx context.Context) error {
	items, err := w.client.list(ctx)
	if apierrors.IsBadRequest(err) { // before Kubernetes 1.31, which cannot select by node
		w.listedAt = time.Now()
		maps.DeleteFunc(w.stored, func(_ string, s *storedObject) bool { return lasts(s.spec) }) // so that each is looked for
		return nil
	} else if err != nil {
		return err
	}
	before := w.stored
	w.listedAt, w.stored = time.Now(), map[string]*storedObject{}
	for _, item := range items {
		w.stored[item.Name] = cmp.Or(before[item.Name], &storedObject{})
		w.stored[item.Name].spec = item.Spec
	}
	return nil
}

// failed returns when to try again. Until then, nothing is asked.
func (w *Writer) failed(ctx context.Context, err error) time.Time {
	isRefused := apierrors.IsNotFound(err) || apierrors.IsForbidden(err)
	switch isNews := w.retry.Failures == 0 || isRefused != w.isRefused; {
	case ctx.Err() != nil || !isNews:
	case apierrors.IsNotFound(err):
		w.log.Info("the cluster has no GPUIncident definition, so incidents stay on the node")
	default:
		w.log.Warn("cannot write GPUIncidents", "error", err)
	}
	longest := outageBackoff
	if w.isRefused = isRefused; isRefused {
		longest, w.listedAt = kube.MaxBackoff, time.Time{}
	}
	w.retry.Failed(err, longest)
	return w.retry.NotBefore
}

func (w *Writer) remember(name string, spec v1alpha1.Spec) {
	wrote := wroteEnded
	if lasts(spec) {
		wrote = wroteLasting
	}
	if w.written[name] != wrote {
		w.written[name] = wrote
		w.ledger.Remember(reportPrefix+name, record.Report{Digest: wrote, At: time.Now()})
	}
}

// forgetAllBut also lets go of the ended objects that the journal has dropped, beyond as many as it would keep.
func (w *Writer) forgetAllBut(objects []object) {
	const mostStored = 512
	known := namesOf(objects)
	maps.DeleteFunc(w.rejected, func(name string, _ *kube.Retry) bool { return !known[name] })
	for name := range w.written {
		if !known[name] {
			delete(w.written, name)
			w.ledger.Forget(reportPrefix + name)
		}
	}
	if len(w.stored) > mostStored {
		maps.DeleteFunc(w.stored, func(_ string, s *storedObject) bool { return !lasts(s.spec) && s.spec.Progress.Seen == "" })
	}
}

func namesOf(objects []object) map[string]bool {
	names := make(map[string]bool, len(objects))
	for _, o := range objects {
		names[o.name] = true
	}
	return names
}
