package gang

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	typedfake "k8s.io/client-go/kubernetes/typed/core/v1/fake"
	clienttesting "k8s.io/client-go/testing"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

const namespace = "ml"

// faultTime is by the API server's clock, which is years from the controller's.
var faultTime = time.Date(2040, 1, 1, 12, 0, 0, 0, time.UTC)

// A world is an API server in memory, with no other controller. The end-to-end suite has real ones.
type world struct {
	t      *testing.T
	pods   []*corev1.Pod
	owners []client.Object
	// sinceFault sets its clock.
	sinceFault time.Duration

	mu sync.Mutex
	// writes has "mark NAME" and "end NAME", in order.
	writes   []string
	requests int
	// The API server is away from write number awayAt.
	awayAt     int
	controller *restarter
}

func newWorld(t *testing.T) *world {
	t.Helper()
	return &world{t: t, awayAt: -1}
}

func refTo(owner client.Object) []metav1.OwnerReference {
	kind := owner.GetObjectKind().GroupVersionKind()
	return []metav1.OwnerReference{*metav1.NewControllerRef(owner, kind)}
}

func metaOf(name string, owner client.Object) metav1.ObjectMeta {
	meta := metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID("uid-" + name), CreationTimestamp: metav1.NewTime(faultTime.Add(-time.Hour))}
	if owner != nil {
		meta.OwnerReferences = refTo(owner)
	}
	return meta
}

func (w *world) addPod(name string, owner client.Object) *corev1.Pod {
	pod := &corev1.Pod{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, ObjectMeta: metaOf(name, owner),
		Spec: corev1.PodSpec{NodeName: "node-of-" + name}, Status: corev1.PodStatus{Phase: corev1.PodRunning},
	}
	pod.Annotations = map[string]string{api.KeyOnFault: "restart-gang"}
	w.pods = append(w.pods, pod)
	return pod
}

func (w *world) addRank(name string, job *batchv1.Job, index int) *corev1.Pod {
	pod := w.addPod(name, job)
	pod.Labels = map[string]string{"job": job.Name, batchv1.JobCompletionIndexAnnotation: strconv.Itoa(index)}
	pod.Annotations[batchv1.JobCompletionIndexAnnotation] = strconv.Itoa(index)
	pod.Finalizers = []string{batchv1.JobTrackingFinalizer}
	return pod
}

// addJob names its pods JOB-INDEX.
func (w *world) addJob(name string, ranks int, set client.Object) *batchv1.Job {
	job := &batchv1.Job{TypeMeta: metav1.TypeMeta{APIVersion: "batch/v1", Kind: "Job"}, ObjectMeta: metaOf(name, set), Spec: batchv1.JobSpec{
		CompletionMode: new(batchv1.IndexedCompletion), Completions: new(int32(ranks)), BackoffLimit: new(int32(6)),
		Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"job": name}},
	}}
	if set != nil {
		job.Labels = map[string]string{jobSetName: set.GetName(), jobSetAttempt: "0"}
	}
	for index := range ranks {
		w.addRank(fmt.Sprint(name, "-", index), job, index)
	}
	w.owners = append(w.owners, job)
	return job
}

func (w *world) addOwner(text string) *unstructured.Unstructured {
	owner := &unstructured.Unstructured{}
	if err := yaml.Unmarshal([]byte(strings.ReplaceAll(text, "\t", " ")), owner); err != nil {
		w.t.Fatal(err)
	}
	owner.SetNamespace(namespace)
	owner.SetUID(types.UID(owner.GetKind() + owner.GetName()))
	w.owners = append(w.owners, owner)
	return owner
}

func (w *world) pod(name string) *corev1.Pod {
	i := slices.IndexFunc(w.pods, func(pod *corev1.Pod) bool { return pod.Name == name })
	if i < 0 {
		w.t.Fatalf("there is no pod %s", name)
	}
	return w.pods[i]
}

func mark(pod *corev1.Pod, condition corev1.PodCondition) {
	condition.Status = corev1.ConditionTrue
	pod.Status.Conditions = append(pod.Status.Conditions, condition)
}

// signal does what an agent does, some time after the fault, with a clock that is a day fast.
func (w *world) signal(name string, cause api.GangCause, late time.Duration) {
	pod := w.pod(name)
	mark(pod, corev1.PodCondition{
		Type: api.PodGangFault, Reason: string(cause), LastTransitionTime: metav1.NewTime(faultTime.Add(24 * time.Hour)),
		Message: api.WithFaultAge("Any words. xid=79 role=victim action=reboot-node gpu_uuid=GPU-2f container=main", late),
	})
	if cause != api.GangHardware {
		mark(pod, corev1.PodCondition{Type: api.PodGangCulprit})
	}
	pod.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: api.GangSignalManager, Subresource: "status", Time: new(metav1.NewTime(faultTime.Add(late)))}}
}

func (w *world) patch(action clienttesting.Action) (bool, runtime.Object, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.requests++; len(w.writes) == w.awayAt {
		return true, nil, fmt.Errorf("away: %w", context.DeadlineExceeded)
	}
	patch, isPatch := action.(clienttesting.PatchActionImpl)
	if !isPatch {
		return true, &corev1.Event{}, nil
	}
	if options := patch.PatchOptions; len(options.DryRun) > 0 {
		dated := metav1.ManagedFieldsEntry{Manager: options.FieldManager, Time: new(metav1.NewTime(faultTime.Add(w.sinceFault)))}
		return true, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{ManagedFields: []metav1.ManagedFieldsEntry{dated}}}, nil
	}
	pod, patched := w.pod(patch.GetName()), corev1.Pod{}
	before, err := json.Marshal(pod)
	after, mergeErr := strategicpatch.StrategicMergePatch(before, patch.GetPatch(), pod)
	if err := errors.Join(err, mergeErr, json.Unmarshal(after, &patched)); err != nil || !strings.Contains(string(patch.GetPatch()), string(pod.UID)) {
		w.t.Errorf("the patch %s of %s: %v", patch.GetPatch(), pod.UID, err)
	}
	*pod = patched
	w.writes = append(w.writes, map[string]string{"status": "mark ", "": "end "}[action.GetSubresource()]+pod.Name)
	return true, pod, nil
}

// step starts a controller if there is none, and has it go through the namespace once.
func (w *world) step() (again time.Time, isFailing bool) {
	if w.controller == nil {
		core := &typedfake.FakeCoreV1{Fake: &clienttesting.Fake{}}
		core.AddReactor("*", "*", w.patch)
		w.controller = &restarter{core: core, log: slog.New(slog.DiscardHandler), progress: map[string]map[types.UID]*progress{}}
	}
	objects := slices.Clone(w.owners)
	for _, pod := range w.pods {
		whole := pod.DeepCopy()
		whole.ManagedFields = nil
		objects = append(objects, whole)
	}
	w.controller.owners = fake.NewClientBuilder().WithObjects(objects...).WithInterceptorFuncs(interceptor.Funcs{
		Get: func(ctx context.Context, c client.WithWatch, key client.ObjectKey, object client.Object, _ ...client.GetOption) error {
			w.requests++
			return c.Get(ctx, key, object)
		},
	}).Build()
	w.controller.podsIn = func(namespace string) (pods []*corev1.Pod) {
		for _, pod := range w.pods {
			if pod.Namespace == namespace && isAnnotated(pod) {
				pods = append(pods, slim(pod))
			}
		}
		return pods
	}
	return w.controller.step(w.t.Context(), namespace)
}

func (w *world) wantPods(what string, is func(*corev1.Pod) bool, want string) {
	w.t.Helper()
	var got []string
	for _, pod := range w.pods {
		if is(pod) {
			got = append(got, pod.Name)
		}
	}
	if slices.Sort(got); strings.Join(got, " ") != want {
		w.t.Errorf("%s: %q, want %q", what, got, want)
	}
}

func (w *world) wantEnded(want string) {
	w.t.Helper()
	w.wantPods("ended", func(pod *corev1.Pod) bool { return pod.Spec.ActiveDeadlineSeconds != nil }, want)
}

func (w *world) wantMarked(kind corev1.PodConditionType, want string) {
	w.t.Helper()
	w.wantPods(string(kind), func(pod *corev1.Pod) bool { return has(pod, kind) }, want)
}

func (w *world) wantAnswer(pod, reason string) {
	w.t.Helper()
	if got, _ := conditionOf(w.pod(pod), api.PodGangRestart); got.Reason != reason {
		w.t.Errorf("the answer is %+v, want %q", got, reason)
	}
}
