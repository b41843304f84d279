package incidents

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

// A world is a node with one failed GPU, and an API server that keeps its one object.
type world struct {
	t        *testing.T
	writer   *Writer
	node     corev1.Node
	pods     map[string]watch.Pod
	snapshot model.Snapshot

	object   *v1alpha1.GPUIncident
	refusal  int // a status, in place of any answer
	requests int
}

func inWorld(t *testing.T, test func(*world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		gpu := model.GPU{State: model.Failed, Action: model.ResetGPU, Device: model.Device{PCI: "0000:3b:00", UUID: "GPU-old", Serial: "1650"}}
		w := &world{t: t, pods: map[string]watch.Pod{}, node: corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n", UID: "first"}}}
		w.snapshot = model.Snapshot{
			GPUs:    []model.GPU{gpu},
			Sources: map[model.SourceName]model.SourceStatus{model.Kubernetes: {State: model.SourceOK}, model.PodResources: {State: model.SourceOK}},
			Incidents: []*model.Incident{{
				ID: "a", GPU: gpu.Name(), Board: model.Board{Serial: "1650"}, First: time.Now(), Lasts: true, State: model.Failed, Action: model.ResetGPU,
			}},
		}
		restClient, err := rest.UnversionedRESTClientFor(&rest.Config{
			Host: "api.invalid", Transport: w, QPS: -1, ContentConfig: rest.ContentConfig{NegotiatedSerializer: serializer.NewCodecFactory(runtime.NewScheme())},
		})
		if err != nil {
			t.Fatal(err)
		}
		w.writer = NewWriter(watch.New(&kube.Client{NodeName: "n", Namespace: "ours", REST: restClient}, watch.Config{}), map[string]string{}, w, slog.New(slog.DiscardHandler))
		w.writer.cluster = w
		test(w)
	})
}

func (w *world) Node() *corev1.Node           { return &w.node }
func (w *world) Pods() map[string]watch.Pod   { return w.pods }
func (*world) HasListedPods() bool            { return true }
func (*world) Remember(string, record.Report) {}
func (*world) Forget(string)                  {}

func (w *world) RoundTrip(r *http.Request) (*http.Response, error) {
	w.requests++
	answer := httptest.NewRecorder()
	var patch [1]struct{ Value v1alpha1.Spec }
	var err error
	switch {
	case w.refusal != 0:
		answer.WriteHeader(w.refusal)
	case r.Method == http.MethodPost:
		err = json.NewDecoder(r.Body).Decode(&w.object)
	case r.Method == http.MethodPatch:
		err = json.NewDecoder(r.Body).Decode(&patch)
		w.object.Spec = patch[0].Value
	case w.object == nil:
		fmt.Fprint(answer, "{}")
	default:
		err = json.NewEncoder(answer).Encode(v1alpha1.GPUIncidentList{Items: []v1alpha1.GPUIncident{*w.object}})
	}
	return answer.Result(), err
}

// run offers a snapshot every second, and returns how many requests that cost.
func (w *world) run(d time.Duration, eachTime ...func()) int {
	before := w.requests
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(time.Second) {
		for _, change := range eachTime {
			change()
		}
		w.writer.reconcile(w.t.Context(), &w.snapshot)
	}
	return w.requests - before
}

func (w *world) wantAtMost(what string, got, most int) {
	w.t.Helper()
	if got > most {
		w.t.Errorf("%s cost %d requests, want at most %d", what, got, most)
	}
}

func TestRequestsAreFew(t *testing.T) {
	inWorld(t, func(w *world) {
		w.refusal = http.StatusNotFound
		w.wantAtMost("an hour without the definition", w.run(time.Hour), 35)
		w.refusal = 0
		if w.run(kube.MaxBackoff + time.Second); w.object == nil {
			t.Fatal("the definition went unnoticed")
		}

		first := w.snapshot.Incidents[0]
		w.wantAtMost("a storm", w.run(time.Minute, func() {
			repeat := *first
			repeat.ID, repeat.Containers = fmt.Sprint(time.Now().Unix()), nil
			w.snapshot.Incidents = append(w.snapshot.Incidents, &repeat)
			first.Containers = append(first.Containers, model.Involvement{Role: model.Victim})
		}), 8)
		if w.run(detailPeriod); w.object.Spec.HitCount != 60 || len(w.object.Spec.Hit) != v1alpha1.MostHit {
			t.Errorf("got %+v", w.object.Spec)
		}

		w.object = nil
		if w.run(relistPeriod + time.Second); w.object == nil {
			t.Fatal("a lasting object was not made again")
		}
		for _, incident := range w.snapshot.Incidents {
			incident.Lasts, incident.Until = false, time.Now()
		}
		w.snapshot.GPUs[0].State = model.Healthy
		w.wantAtMost("the end, and a quiet hour", w.run(time.Hour), 1)
	})
}

func TestAnObjectFollowsItsNodeAndKeepsTheEvidenceOfAReplacedGPU(t *testing.T) {
	inWorld(t, func(w *world) {
		w.run(time.Minute)
		w.node.UID = "second"
		w.snapshot.GPUs[0].UUID, w.snapshot.GPUs[0].Serial = "GPU-new", "1777"
		w.run(time.Minute)
		w.snapshot.Incidents[0].Lasts = false
		w.run(time.Minute)
		w.node.UID = "third"
		w.run(time.Minute)
		spec := w.object.Spec
		if spec.NodeUID != "second" || spec.Progress.ReplacedBy != "GPU-new" || !strings.Contains(spec.Evidence, "| 1650 |") {
			t.Errorf("got %+v", spec)
		}
	})
}

func TestARepairIsAnsweredOnAGPUThatRecoveredBeforeAnother(t *testing.T) {
	r := repair{step: v1alpha1.Testing, snapshot: &model.Snapshot{}, now: time.Now()}
	failure := func(until *metav1.Time) object {
		return object{spec: v1alpha1.Spec{Device: v1alpha1.Device{Kind: "gpu"}, State: "failed", Until: until}}
	}
	ago := func(d time.Duration) *metav1.Time { return new(metav1.NewTime(r.now.Add(-d))) }
	for _, anotherUntil := range []*metav1.Time{nil, ago(0)} {
		objects := []object{failure(ago(48 * time.Hour)), failure(ago(time.Minute)), failure(anotherUntil)}
		(&Writer{}).complete(objects, &corev1.Node{}, r)
		if history, recent := objects[0].spec.Progress, objects[1].spec.Progress; history.Seen != "" || recent.Seen != r.step {
			t.Errorf("beside one that ended at %v, an old failure has %+v, and a recent one %+v", anotherUntil, history, recent)
		}
	}
}

func TestDrainedWaitsOnlyForPodsThatStillCount(t *testing.T) {
	job := model.Owner{APIVersion: "batch/v1", Kind: "Job", Name: "gpuwitness-test-0123456789"}
	for name, test := range map[string]struct {
		pod   watch.Pod
		grace time.Duration // from now, if it has been deleted
		want  bool
	}{
		"running":              {pod: watch.Pod{UID: "p"}},
		"unknown":              {pod: watch.Pod{UID: "other", IsFinished: true}},
		"finished":             {pod: watch.Pod{UID: "p", IsFinished: true}, want: true},
		"ending":               {pod: watch.Pod{UID: "p"}, grace: -time.Second},
		"overdue":              {pod: watch.Pod{UID: "p"}, grace: -overdue, want: true},
		"the repair's":         {pod: watch.Pod{UID: "p", Namespace: "ours", Owner: job}, want: true},
		"a tenant's lookalike": {pod: watch.Pod{UID: "p", Namespace: "ml", Owner: job}},
	} {
		inWorld(t, func(w *world) {
			if test.grace != 0 {
				test.pod.GraceEnds = time.Now().Add(test.grace)
			}
			w.node.Labels, w.pods[test.pod.UID] = map[string]string{v1alpha1.KeyRepair: string(v1alpha1.Draining)}, test.pod
			w.snapshot.GPUs[0].Holders = []model.Holder{{ContainerRef: model.ContainerRef{UID: "p"}}}
			if w.run(time.Second); w.object.Spec.Progress.IsDrained != test.want || w.object.Spec.Progress.IsNodeDrained != test.want {
				t.Errorf("%s: got %+v", name, w.object.Spec.Progress)
			}
			w.snapshot.Sources[model.PodResources] = model.SourceStatus{State: model.SourceDown}
			if w.run(time.Second); w.object.Spec.Progress.IsDrained {
				t.Errorf("%s: it is drained, though the kubelet is silent", name)
			}
		})
	}
}

func TestEvidenceIsBoundedAndNamesNoProcess(t *testing.T) {
	inWorld(t, func(w *world) {
		incident := w.snapshot.Incidents[0]
		incident.Lines = []string{"INFO: task secret:12 blocked for more than 120 seconds."}
		for range 19 {
			incident.Lines = append(incident.Lines, "NVRM: Xid (PCI:0000:3b:00): 95, pid=12, name=secret, Uncontained: "+strings.Repeat("x", 440))
		}
		w.run(time.Second)
		evidence := w.object.Spec.Evidence
		if len(evidence) > v1alpha1.LongestEvidence || strings.Contains(evidence, "secret") ||
			!strings.Contains(evidence, "95, Uncontained") || !strings.Contains(evidence, "Also attach") {
			t.Errorf("got %d bytes: %s", len(evidence), evidence)
		}
	})
}
