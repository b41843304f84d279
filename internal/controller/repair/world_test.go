package repair

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	batchv1 "k8s.io/api/batch/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	clienttesting "k8s.io/client-go/testing"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
)

var (
	errCrash = errors.New("the controller was killed")
	draKind  = schema.GroupVersion{Group: "resource.k8s.io", Version: "v1beta9"}.WithKind // which no type is registered for
)

// A world is an API server in memory, with agents and a Job controller that do as they are asked.
// The end-to-end suite has real ones.
type world struct {
	t     *testing.T
	api   client.WithWatch
	plan  *Plan
	now   time.Time
	nodes []string

	// ends says how the Job of a step ends: by a Job's reason for failing, or else well.
	ends map[v1alpha1.Step]string
	// shortfall is what the agents find of a GPU after its reset.
	shortfall string
	// The controller dies right after its write number crashAt, and all its memory with it.
	writes, crashAt int
	jobs            []v1alpha1.Step // as they were created
	controller      *reconciler
}

func newWorld(t *testing.T, nodes int, hasDRA bool) *world {
	t.Helper()
	types := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(types), batchv1.AddToScheme(types), coordinationv1.AddToScheme(types), v1alpha1.AddToScheme(types)); err != nil {
		t.Fatal(err)
	}
	mapper := meta.NewDefaultRESTMapper([]schema.GroupVersion{draKind("").GroupVersion()})
	if hasDRA {
		mapper.Add(draKind("ResourceSlice"), meta.RESTScopeRoot)
		mapper.Add(draKind("DeviceTaintRule"), meta.RESTScopeRoot)
	}
	anySlice := &unstructured.Unstructured{}
	anySlice.SetGroupVersionKind(draKind("ResourceSlice"))
	job := &batchv1.Job{Spec: batchv1.JobSpec{Template: corev1.PodTemplateSpec{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "main"}}}}}}
	w := &world{
		t: t, now: time.Now(), ends: map[v1alpha1.Step]string{},
		plan: &Plan{namespace: "own", mode: on, budget: budget.Nodes(1), jobs: map[v1alpha1.Step]*batchv1.Job{v1alpha1.Resetting: job, v1alpha1.Testing: job}},
		api: fake.NewClientBuilder().WithScheme(types).WithRESTMapper(mapper).WithStatusSubresource(&v1alpha1.GPUIncident{}).
			WithObjectTracker(clienttesting.NewObjectTracker(types, scheme.Codecs.UniversalDecoder())).WithGlobalResourceVersionCounter().
			WithIndex(&v1alpha1.GPUIncident{}, nodeField, nodeOfIncident).
			WithIndex(anySlice, "spec.nodeName", func(object client.Object) []string { return []string{object.GetName()} }).Build(),
	}
	for i := range nodes {
		w.addNode(fmt.Sprint("n", i))
	}
	return w
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) addNode(name string) {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(fmt.Sprint(name, "/", len(w.nodes)))}}
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}, {Type: api.NodeGPUProblem}}
	node.Status.NodeInfo.BootID = "first"
	w.must(w.api.Create(w.t.Context(), node))
	w.nodes = append(w.nodes, name)
}

func (w *world) node(name string) *corev1.Node {
	node := &corev1.Node{}
	w.must(client.IgnoreNotFound(w.api.Get(w.t.Context(), client.ObjectKey{Name: name}, node)))
	return node
}

func (w *world) reboot() {
	node := w.node("n0")
	node.Status.NodeInfo.BootID += " and one more"
	w.must(w.api.Status().Update(w.t.Context(), node))
}

// publish gives a node two GPUs by DRA, and the first a MIG device.
func (w *world) publish(node string) *unstructured.Unstructured {
	slice := &unstructured.Unstructured{}
	w.must(yaml.Unmarshal(fmt.Appendf(nil, `
metadata: {name: %[1]s}
spec:
  driver: gpu.nvidia.com
  nodeName: %[1]s
  pool: {name: %[1]s}
  devices:
    - {name: gpu-0, attributes: {uuid: {string: GPU-%[1]s-0}}}
    - {name: gpu-0-mig-1g-19-0, basic: {attributes: {uuid: {string: MIG-1}, parentUUID: {string: GPU-%[1]s-0}}}}
    - {name: gpu-1, attributes: {uuid: {string: GPU-%[1]s-1}}}
    - {name: nameless}
`, node), &slice.Object))
	slice.SetGroupVersionKind(draKind("ResourceSlice"))
	w.must(w.api.Create(w.t.Context(), slice))
	return slice
}

// fail writes the incident of a GPU that has failed, and returns its name.
func (w *world) fail(node string, gpu int, action string) string {
	w.now = w.now.Add(time.Second)
	name := v1alpha1.Name(node, w.now.String())
	w.must(w.api.Create(w.t.Context(), &v1alpha1.GPUIncident{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name), CreationTimestamp: metav1.NewTime(w.now)},
		Spec: v1alpha1.Spec{
			Node: node, NodeUID: w.node(node).UID, Cause: "Xid 95", State: "failed", Action: action,
			Device: v1alpha1.Device{Kind: "gpu", Name: fmt.Sprint("GPU ", gpu), UUID: fmt.Sprint("GPU-", node, "-", gpu), PCI: fmt.Sprint("0000:0", gpu, ":00")},
		},
	}))
	return name
}

func (w *world) mend(name string) {
	w.edit(name, func(i *v1alpha1.GPUIncident) { i.Spec.Until = new(metav1.NewTime(w.now)) })
}

func (w *world) edit(name string, change func(*v1alpha1.GPUIncident)) {
	incident := w.incident(name)
	change(incident)
	w.must(w.api.Update(w.t.Context(), incident))
}

func (w *world) order(name, order string) {
	w.edit(name, func(i *v1alpha1.GPUIncident) { i.Annotations = map[string]string{v1alpha1.KeyRepair: order} })
}

func (w *world) incident(name string) *v1alpha1.GPUIncident {
	incident := &v1alpha1.GPUIncident{}
	w.must(w.api.Get(w.t.Context(), client.ObjectKey{Name: name}, incident))
	return incident
}

// mortal is the API server as a controller sees it that may be killed.
func (w *world) mortal() client.Client {
	write := func(do func() error) error {
		if w.crashAt > 0 && w.writes == w.crashAt {
			return errCrash
		}
		err := do()
		if w.writes++; w.writes == w.crashAt {
			return errCrash
		}
		return err
	}
	return interceptor.NewClient(w.api, interceptor.Funcs{
		Create: func(ctx context.Context, c client.WithWatch, object client.Object, _ ...client.CreateOption) error {
			return write(func() error {
				err := c.Create(ctx, object)
				if _, isJob := object.(*batchv1.Job); isJob && err == nil {
					w.jobs = append(w.jobs, v1alpha1.Step(object.GetLabels()[v1alpha1.KeyRepair]))
				}
				return err
			})
		},
		Update: func(ctx context.Context, c client.WithWatch, object client.Object, _ ...client.UpdateOption) error {
			return write(func() error { return c.Update(ctx, object) })
		},
		Patch: func(ctx context.Context, c client.WithWatch, object client.Object, patch client.Patch, _ ...client.PatchOption) error {
			return write(func() error { return c.Patch(ctx, object, patch) })
		},
		Delete: func(ctx context.Context, c client.WithWatch, object client.Object, _ ...client.DeleteOption) error {
			return write(func() error { return c.Delete(ctx, object) })
		},
		SubResourceUpdate: func(ctx context.Context, c client.Client, _ string, object client.Object, _ ...client.SubResourceUpdateOption) error {
			return write(func() error { return c.Status().Update(ctx, object) })
		},
		SubResourcePatch: func(ctx context.Context, c client.Client, _ string, object client.Object, patch client.Patch, _ ...client.SubResourcePatchOption) error {
			return write(func() error { return c.Status().Patch(ctx, object, patch) })
		},
	})
}

func (w *world) reconcile() {
	for _, node := range w.nodes {
		if w.controller == nil {
			w.controller = w.plan.newReconciler(w.mortal(), w.api)
			w.controller.now = func() time.Time { return w.now }
		}
		_, err := w.controller.Reconcile(log.IntoContext(w.t.Context(), logr.Discard()), reconcile.Request{NamespacedName: client.ObjectKey{Name: node}})
		if w.crashAt > 0 && w.writes == w.crashAt {
			w.controller, w.crashAt = nil, 0
		} else {
			w.must(err)
		}
	}
}

// settle lets everybody act in turn, for more rounds than any repair needs.
func (w *world) settle() {
	for range 12 {
		w.now = w.now.Add(budgetPeriod)
		w.reconcile()
		w.endJobs()
		w.answer()
	}
}

func (w *world) endJobs() {
	var jobs batchv1.JobList
	w.must(w.api.List(w.t.Context(), &jobs))
	for _, job := range jobs.Items {
		reason := w.ends[v1alpha1.Step(job.Labels[v1alpha1.KeyRepair])]
		if len(job.Status.Conditions) > 0 || reason == "never" {
			continue
		}
		end := batchv1.JobCondition{Type: batchv1.JobComplete, Status: corev1.ConditionTrue}
		if reason != "" {
			end.Type, end.Reason, end.Message = batchv1.JobFailed, reason, "It says "+reason
		}
		job.Status.Conditions = append(job.Status.Conditions, end)
		w.must(w.api.Status().Update(w.t.Context(), &job))
	}
}

// answer does the agents' part. A GPU is well once its repair has come to Verifying, unless it falls short.
func (w *world) answer() {
	var incidents v1alpha1.GPUIncidentList
	w.must(w.api.List(w.t.Context(), &incidents))
	for _, incident := range incidents.Items {
		step := v1alpha1.Step(w.node(incident.Spec.Node).Labels[v1alpha1.KeyRepair])
		next := incident.DeepCopy()
		progress := &next.Spec.Progress
		progress.Seen, progress.IsDrained, progress.IsReleased = step, step != "", step == v1alpha1.Resetting
		progress.IsNodeDrained = progress.IsDrained
		if incident.Status.Repair.Step == v1alpha1.Verifying && step == v1alpha1.Verifying {
			if progress.Shortfall = w.shortfall; w.shortfall == "" && incident.Spec.Until == nil {
				next.Spec.Until = new(metav1.NewTime(w.now))
			}
		}
		if *progress != incident.Spec.Progress || next.Spec.Until != incident.Spec.Until {
			next.Generation++
			w.must(w.api.Update(w.t.Context(), next))
		}
	}
}

// marks lists what keeps a node from service, or asks a repairer for something.
func (w *world) marks(name string) string {
	var marks []string
	node := w.node(name)
	for _, taint := range node.Spec.Taints {
		marks = append(marks, taint.Key)
	}
	for _, condition := range node.Status.Conditions {
		if condition.Status == corev1.ConditionTrue && condition.Type != corev1.NodeReady {
			marks = append(marks, string(condition.Type))
		}
	}
	var leases coordinationv1.LeaseList
	w.must(w.api.List(w.t.Context(), &leases))
	if slices.ContainsFunc(leases.Items, func(lease coordinationv1.Lease) bool { return *lease.Spec.HolderIdentity == name }) {
		marks = append(marks, "slot")
	}
	return strings.TrimSpace(strings.Join(append(marks, node.Labels[v1alpha1.KeyRepair]), " "))
}

func (w *world) events(reason string) (messages []string) {
	var events corev1.EventList
	w.must(w.api.List(w.t.Context(), &events))
	for _, event := range events.Items {
		if event.Reason == reason {
			messages = append(messages, event.Message)
		}
	}
	return messages
}

// want checks an incident's step, which ends in ! if it is stuck, its node's marks, and some words of its status.
func (w *world) want(name, step, marks string, words ...string) {
	w.t.Helper()
	incident := w.incident(name)
	repair := incident.Status.Repair
	got := string(repair.Step)
	if repair.IsStuck {
		got += "!"
	}
	if gotMarks := w.marks(incident.Spec.Node); got != step || gotMarks != marks {
		w.t.Errorf("the repair is at %q with %q, want %q with %q: %+v", got, gotMarks, step, marks, repair)
	}
	for _, word := range words {
		if !strings.Contains(repair.Message+" "+repair.Next, word) {
			w.t.Errorf("%q is not in %+v", word, repair)
		}
	}
}

// wantRules takes the devices of n0, in order.
func (w *world) wantRules(devices ...string) {
	w.t.Helper()
	var list unstructured.UnstructuredList
	list.SetGroupVersionKind(draKind("DeviceTaintRuleList"))
	w.must(w.api.List(w.t.Context(), &list))
	var got, want []string
	for _, rule := range list.Items {
		got = append(got, fmt.Sprint(rule.Object["spec"]))
	}
	for _, device := range devices {
		want = append(want, "map[deviceSelector:map[device:"+device+" driver:gpu.nvidia.com pool:n0] taint:map[effect:NoSchedule key:gpuwitness.io/gpu-failed]]")
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		w.t.Errorf("the rules are %q, want those of %q", got, devices)
	}
}

func (w *world) wantJobs(steps ...v1alpha1.Step) {
	w.t.Helper()
	if !slices.Equal(w.jobs, steps) {
		w.t.Errorf("the Jobs were %q, want %q", w.jobs, steps)
	}
}
