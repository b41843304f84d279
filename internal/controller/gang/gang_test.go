package gang

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	typedfake "k8s.io/client-go/kubernetes/typed/core/v1/fake"
	clienttesting "k8s.io/client-go/testing"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

func TestAHardwareFaultMarksEveryPeerBeforeItEndsAny(t *testing.T) {
	w := newWorld(t)
	w.addJob("train", 8, nil)
	w.addJob("other", 2, nil)
	w.pod("train-3").Status.Phase = corev1.PodFailed
	w.pod("train-4").Status.Phase, w.pod("train-4").Finalizers = corev1.PodFailed, nil // counted long ago
	w.pod("train-5").Status.Phase = corev1.PodSucceeded
	w.pod("train-6").Annotations[api.KeyOnFault] = "restart"
	w.pod("train-7").Spec.NodeName = ""
	w.signal("train-2", api.GangHardware, 0)
	w.step()

	w.wantEnded("train-0 train-1 train-2")
	w.wantMarked(api.PodGPUFault, "train-0 train-1 train-2 train-3")
	w.wantMarked(api.PodGangPeer, "train-0 train-1 train-3")
	w.wantAnswer("train-2", restarted)
	firstEnd := slices.IndexFunc(w.writes, func(write string) bool { return strings.HasPrefix(write, "end") })
	if w.writes[0] != "mark train-3" || firstEnd != 4 {
		t.Errorf("it wrote %q", w.writes)
	}
	told, _ := conditionOf(w.pod("train-0"), api.PodGPUFault)
	fields, _ := api.ParseGangFields(told.Message)
	if want := (api.GangFields{Pod: "train-2", Rank: "2", Node: "node-of-train-2", GPUUUID: "GPU-2f"}); fields != want || strings.Contains(told.Message, "Any words") {
		t.Errorf("a peer is told %q", told.Message)
	}

	before := w.requests
	w.pod("train-6").Annotations[api.KeyOnFault] = "restart-gang"
	w.controller = nil
	if again, _ := w.step(); w.requests != before || !again.IsZero() || len(w.controller.progress) > 0 {
		t.Errorf("with nothing new, it made %d requests and will look again at %v", w.requests-before, again)
	}
}

func TestNoOtherCauseIsFreeForThePodThatWasHit(t *testing.T) {
	for _, cause := range []api.GangCause{api.GangApplication, api.GangRepeated, api.GangDrill} {
		w := newWorld(t)
		w.addJob("train", 4, nil)
		w.signal("train-0", cause, 0)
		w.signal("train-1", cause, 0)
		w.step()
		w.wantEnded("train-0 train-1 train-2 train-3")
		w.wantMarked(api.PodGPUFault, "")
		w.wantMarked(api.PodGangPeer, "train-2 train-3")
	}
}

func TestAReplacementIsNeverHitHoweverLateTheNews(t *testing.T) {
	w := newWorld(t)
	job := w.addJob("train", 4, nil)
	replace := func(index int, after time.Duration) {
		old := w.pod(fmt.Sprint("train-", index))
		old.Status.Phase, old.Finalizers = corev1.PodFailed, nil
		w.addRank(fmt.Sprint("new-", index), job, index).CreationTimestamp = metav1.NewTime(faultTime.Add(after))
	}
	replace(0, -time.Minute) // by an API server whose clock is behind
	replace(1, 0)
	inPlace := &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(faultTime.Add(time.Minute))}
	w.pod("train-2").Status.ContainerStatuses = []corev1.ContainerStatus{{RestartCount: 1, State: corev1.ContainerState{Running: inPlace}}}
	w.signal("train-0", api.GangHardware, 10*time.Minute)
	w.step()
	w.wantEnded("train-3")

	t.Log("nor by what a peer does as it is stopped")
	w.signal("train-3", api.GangApplication, 0)
	w.pod("train-3").ManagedFields[0].Time.Time = faultTime.Add(time.Hour)
	w.step()
	w.wantEnded("train-3")
}

func TestACrashAfterAnyWriteChangesNothing(t *testing.T) {
	for crashAt, isFailing := 0, true; isFailing; crashAt++ {
		w := newWorld(t)
		job := w.addJob("train", 3, nil)
		w.signal("train-0", api.GangHardware, 0)
		w.awayAt = crashAt
		_, isFailing = w.step()

		// Meanwhile those that were ended are replaced, with the worst of clocks.
		for index, pod := range slices.Clone(w.pods) {
			if pod.Spec.ActiveDeadlineSeconds != nil {
				pod.Status.Phase, pod.Finalizers = corev1.PodFailed, nil
				w.addRank("new-"+pod.Name, job, index).CreationTimestamp = metav1.NewTime(faultTime.Add(-time.Minute))
			}
		}
		w.controller, w.awayAt = nil, -1
		w.step()
		w.wantEnded("train-0 train-1 train-2")
		w.wantMarked(api.PodGPUFault, "train-0 train-1 train-2")
		w.wantAnswer("train-0", restarted)
	}
}

func TestOnlyAnAgentsSignalOnARealRankEndsAnything(t *testing.T) {
	latecomer := func(w *world, job *batchv1.Job, index int) *corev1.Pod {
		pod := w.addRank("hit", job, index)
		pod.CreationTimestamp = metav1.NewTime(faultTime.Add(-time.Minute))
		w.signal("hit", api.GangHardware, 0)
		return pod
	}
	free := func(w *world, job *batchv1.Job) *corev1.Pod { // rank 2 has no pod
		job.Spec.Completions = new(int32(3))
		return latecomer(w, job, 2)
	}
	for name, test := range map[string]struct {
		prepare func(*world, *batchv1.Job)
		answer  string
	}{
		"a victim that nothing stops": {func(w *world, j *batchv1.Job) {
			free(w, j).Status.Conditions = []corev1.PodCondition{{Type: api.PodGPUFault, Status: corev1.ConditionTrue}}
		}, ""},
		"no annotation":             {func(w *world, j *batchv1.Job) { delete(free(w, j).Annotations, api.KeyOnFault) }, ""},
		"a letter that folds to s":  {func(w *world, j *batchv1.Job) { free(w, j).Annotations[api.KeyOnFault] = "reſtart-gang" }, ""},
		"another's signal":          {func(w *world, j *batchv1.Job) { free(w, j).ManagedFields[0].Manager = "kubectl" }, refused},
		"an unknown cause":          {func(w *world, j *batchv1.Job) { free(w, j).Status.Conditions[0].Reason = "Other" }, refused},
		"a signal of long ago":      {func(w *world, j *batchv1.Job) { free(w, j); w.sinceFault = time.Hour }, refused},
		"only the labels":           {func(w *world, j *batchv1.Job) { free(w, j).OwnerReferences = nil }, noGang},
		"only the owner":            {func(w *world, j *batchv1.Job) { delete(free(w, j).Labels, "job") }, refused},
		"only the owner's name":     {func(w *world, j *batchv1.Job) { free(w, j).OwnerReferences[0].UID = "another" }, noGang},
		"another group's Job":       {func(w *world, j *batchv1.Job) { free(w, j).OwnerReferences[0].APIVersion = "example.com/v1" }, noGang},
		"a rank that is held":       {func(w *world, j *batchv1.Job) { latecomer(w, j, 1) }, refused},
		"a rank that is none":       {func(w *world, j *batchv1.Job) { latecomer(w, j, 2) }, refused},
		"a Job that is not indexed": {func(w *world, j *batchv1.Job) { free(w, j); j.Spec.CompletionMode = nil }, noGang},
		"a rank that succeeded":     {func(w *world, j *batchv1.Job) { free(w, j).Status.Phase = corev1.PodSucceeded }, noGang},
		"an owner in another namespace": {func(w *world, j *batchv1.Job) {
			free(w, j)
			j.Namespace, w.pods[0].Namespace, w.pods[1].Namespace = "theirs", "theirs", "theirs"
		}, noGang},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			test.prepare(w, w.addJob("train", 2, nil))
			w.step()
			w.wantEnded("")
			w.wantMarked(api.PodGangPeer, "")
			w.wantAnswer("hit", test.answer)
		})
	}
}

func TestAJobSetThatWillRestartItselfIsOnlySignalled(t *testing.T) {
	const all = "set-a-0-0 set-a-0-1 set-a-1-0"
	for name, test := range map[string]struct {
		action        batchv1.PodFailurePolicyAction
		policy, ended string
	}{
		"its Job fails":          {batchv1.PodFailurePolicyActionFailJob, "{}", "set-a-0-0"},
		"its Job carries on":     {batchv1.PodFailurePolicyActionIgnore, "{}", all},
		"only that Job restarts": {batchv1.PodFailurePolicyActionFailJob, "{rules: [{action: RestartJob}]}", all},
		"it restarts in place":   {batchv1.PodFailurePolicyActionIgnore, "{restartStrategy: InPlaceRestart}", ""},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			set := w.addOwner(`{apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, metadata: {name: set},
				spec: {replicatedJobs: [{name: a, replicas: 3}], failurePolicy: ` + test.policy + `}}`)
			w.addJob("set-a-0", 2, set).Spec.PodFailurePolicy = &batchv1.PodFailurePolicy{Rules: []batchv1.PodFailurePolicyRule{{
				Action: test.action, OnPodConditions: []batchv1.PodFailurePolicyOnPodConditionsPattern{{Type: api.PodGPUFault, Status: corev1.ConditionTrue}},
			}}}
			sibling := w.addJob("set-a-1", 1, set)
			w.addJob("set-a-2", 1, set).Labels[jobSetAttempt] = "1"
			w.addJob("labelled", 1, nil).Labels = sibling.Labels
			w.addJob("set-a-3", 1, set).Labels = nil
			w.signal("set-a-3-0", api.GangHardware, 0)
			w.step()
			w.wantAnswer("set-a-3-0", refused)

			w.signal("set-a-0-0", api.GangHardware, 0)
			again, _ := w.step()
			w.step()
			if w.wantEnded(test.ended); again.IsZero() {
				return
			}
			w.wantMarked(api.PodGPUFault, all)
			t.Log("the pod that was hit does not die, so JobSet never acts")
			w.controller.progress[namespace][w.pod("set-a-0-0").UID].ownerHasUntil = time.Now()
			w.step()
			w.wantEnded(all)
		})
	}
}

func TestAPyTorchJobsPodsAreAllEndedUnlessItIsElastic(t *testing.T) {
	for _, test := range []struct{ hit, more, ended string }{
		{"torch-worker-1", "", "torch-master-0 torch-worker-0 torch-worker-1 torch-worker-2"},
		{"torch-worker-1", ", elasticPolicy: {}", ""},
		{"torch-worker-2", "", ""},
	} {
		w := newWorld(t)
		job := w.addOwner(`{apiVersion: kubeflow.org/v1, kind: PyTorchJob, metadata: {name: torch},
			spec: {pytorchReplicaSpecs: {Master: {}, Worker: {replicas: 2}}` + test.more + `}}`)
		for _, name := range []string{"master-0", "worker-0", "worker-1", "worker-2"} {
			w.addPod("torch-"+name, job)
		}
		w.signal(test.hit, api.GangHardware, 0)
		w.step()
		w.wantEnded(test.ended)
	}
}

func TestALeaderWorkerSetsGangIsOneGroup(t *testing.T) {
	const group = "serve-0 serve-0-1 serve-0-2"
	for policy, ended := range map[string]string{"None": group, "RecreateGroupOnPodRestart": ""} {
		for _, hit := range []string{"serve-0", "serve-0-2"} {
			w := newWorld(t)
			addSet := func(name string, owner client.Object, first int32) *appsv1.StatefulSet {
				set := &appsv1.StatefulSet{TypeMeta: metav1.TypeMeta{APIVersion: "apps/v1", Kind: "StatefulSet"}, ObjectMeta: metaOf(name, owner)}
				set.UID, set.Spec.Replicas, set.Spec.Ordinals = "set-"+set.UID, new(int32(2)), &appsv1.StatefulSetOrdinals{Start: first}
				w.owners = append(w.owners, set)
				return set
			}
			leaders := addSet("serve", w.addOwner(`{apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, metadata: {name: serve},
				spec: {leaderWorkerTemplate: {restartPolicy: `+policy+`}}}`), 0)
			for _, leader := range []string{"serve-0", "serve-1"} {
				workers := addSet(leader, w.addPod(leader, leaders), 1)
				w.addPod(leader+"-1", workers)
				w.addPod(leader+"-2", workers)
			}
			plain := addSet("plain", nil, 0)
			w.addPod("plain-0", plain)
			w.addPod("plain-1", plain)
			w.signal("plain-0", api.GangHardware, 0)
			w.signal(hit, api.GangHardware, 0)
			w.step()
			w.wantEnded(ended)
			w.wantMarked(api.PodGPUFault, group)
			w.wantAnswer("plain-0", noGang)
		}
	}
}

func TestNothingIsKeptOfAPodThatDoesNotAsk(t *testing.T) {
	w := newWorld(t)
	asks, other := w.addPod("asks", nil), w.addPod("other", nil)
	asks.Spec.Containers, other.Annotations = []corev1.Container{{Name: "bulky"}}, nil
	core := &typedfake.FakeCoreV1{Fake: &clienttesting.Fake{}}
	core.AddReactor("list", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if list, _ := action.(clienttesting.ListActionImpl); list.ListOptions.Continue == "" {
			return true, &corev1.PodList{ListMeta: metav1.ListMeta{Continue: "next"}, Items: []corev1.Pod{*other}}, nil
		}
		return true, &corev1.PodList{Items: []corev1.Pod{*asks}}, nil
	})
	list, err := listAnnotated(t.Context(), core.Pods(""))
	if err != nil || len(list.Items) != 1 || list.Items[0].Name != "asks" || list.Items[0].Spec.Containers != nil {
		t.Errorf("got %v, %v", list, err)
	}
	if _, isKept := filter(watch.Event{Type: watch.Added, Object: other}); isKept {
		t.Error("a new pod with no annotation is kept")
	}
	if event, isKept := filter(watch.Event{Type: watch.Modified, Object: other}); !isKept || event.Type != watch.Deleted {
		t.Error("a pod that loses its annotation stays in its gang")
	}
}
