package watch

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube/kubetest"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

type (
	grants = map[string][]string
	result = resourcev1.DeviceRequestAllocationResult
)

func gpuResult(request, device string) result {
	return result{Request: request, Driver: model.DRADriver, Pool: "n1", Device: device}
}

// reservedClaim is made with Kubernetes's own type, which checks the agent's field names.
func reservedClaim(results ...result) *resourcev1.ResourceClaim {
	return &resourcev1.ResourceClaim{Status: resourcev1.ResourceClaimStatus{
		Allocation:  &resourcev1.AllocationResult{Devices: resourcev1.DeviceAllocationResult{Results: results}},
		ReservedFor: []resourcev1.ResourceClaimConsumerReference{{Resource: "pods", Name: "train", UID: "train-uid"}},
	}}
}

// claimingPod has the claim "gpus", and containers that are given as "name" or "name=request".
func claimingPod(containers ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "train", UID: "train-uid"}}
	pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "entry", ResourceClaimName: new("gpus")}}
	for _, container := range containers {
		name, request, _ := strings.Cut(container, "=")
		claims := []corev1.ResourceClaim{{Name: "entry", Request: request}}
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: name, Resources: corev1.ResourceRequirements{Claims: claims}})
	}
	return pod
}

// A draCluster has one node, one pod, and the claim "gpus" in one version of its API.
type draCluster struct {
	*Watcher
	version string
	pods    chan *corev1.Pod // for the watch
	claim   atomic.Pointer[json.RawMessage]
	refusal atomic.Int32 // a status for every request for a claim
	gets    atomic.Int32
	// hangs makes a request for a claim tell of itself, and never end.
	hangs chan struct{}
}

func newDRACluster(t *testing.T, version string) *draCluster {
	t.Helper()
	c := &draCluster{version: version, pods: make(chan *corev1.Pod)}
	c.Watcher = New(kubetest.NewClient(t, c), Config{})
	return c
}

func (c *draCluster) setClaim(t *testing.T, claim *resourcev1.ResourceClaim) {
	t.Helper()
	text, err := json.Marshal(claim)
	if err != nil {
		t.Fatal(err)
	}
	c.claim.Store(new(json.RawMessage(text)))
}

func (c *draCluster) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	switch isWatch := r.URL.Query().Has("watch"); {
	case strings.HasPrefix(r.URL.Path, "/apis/"):
		c.serveClaim(w, r)
	case r.URL.Path == "/api/v1/nodes" && !isWatch:
		fmt.Fprint(w, `{"apiVersion": "v1", "kind": "NodeList", "items": [{"metadata": {"name": "n1", "uid": "n1"}}]}`)
	case r.URL.Path == "/api/v1/pods" && isWatch:
		for http.NewResponseController(w).Flush() == nil {
			select {
			case <-r.Context().Done():
				return
			case pod := <-c.pods:
				pod.APIVersion, pod.Kind = "v1", "Pod"
				text, _ := json.Marshal(pod)
				fmt.Fprintf(w, `{"type": "MODIFIED", "object": %s}`+"\n", text)
			}
		}
	default:
		emptyCluster(w, r)
	}
}

func (c *draCluster) serveClaim(w http.ResponseWriter, r *http.Request) {
	c.gets.Add(1)
	switch claim := c.claim.Load(); {
	case c.hangs != nil:
		select {
		case c.hangs <- struct{}{}:
		case <-r.Context().Done():
		}
		<-r.Context().Done()
	case c.refusal.Load() != 0:
		w.WriteHeader(int(c.refusal.Load()))
	case claim == nil || r.URL.Path != "/apis/resource.k8s.io/"+c.version+"/namespaces/ml/resourceclaims/gpus":
		http.NotFound(w, r)
	default:
		_, _ = w.Write(*claim)
	}
}

// step shows the reader a pod, and returns the grants that one pass reports, or nil.
func (c *draCluster) step(t *testing.T, pod *corev1.Pod) (got grants) {
	t.Helper()
	if pod != nil {
		c.grants.setPod(pod)
	}
	c.readGrants(t.Context(), func(seen model.Observation) { got = seen.(model.DRAGrants).Devices })
	return got
}

// watch runs Watch until the test ends, and returns a function that waits for an observation.
func (c *draCluster) watch(t *testing.T) (await func(func(model.Observation) bool)) {
	t.Helper()
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	seen := make(chan model.Observation, 100)
	var wg sync.WaitGroup
	wg.Go(func() { _ = c.Watch(ctx, func(o model.Observation) { seen <- o }) })
	t.Cleanup(func() { stop(); wg.Wait() })
	return func(isWanted func(model.Observation) bool) {
		t.Helper()
		for {
			select {
			case o := <-seen:
				if isWanted(o) {
					return
				}
			case <-ctx.Done():
				t.Fatal("it was never reported")
			}
		}
	}
}

func is[T model.Observation](seen model.Observation) bool {
	_, ok := seen.(T)
	return ok
}

func TestAContainerIsGrantedOnlyWhatItReceives(t *testing.T) {
	monitored := gpuResult("all", "gpu-3")
	monitored.AdminAccess = new(true)
	claim := reservedClaim(
		gpuResult("a", "gpu-0"), gpuResult("ab", "gpu-1"), gpuResult("either/small", "gpu-2"), monitored,
		result{Request: "nic", Driver: "net.example.com", Device: "gpu-9"},
	)
	with := func(pod *corev1.Pod, change func(*corev1.Pod)) *corev1.Pod {
		change(pod)
		return pod
	}
	fromTemplate := func(statuses ...corev1.PodResourceClaimStatus) *corev1.Pod {
		return with(claimingPod("main=a"), func(pod *corev1.Pod) {
			pod.Spec.ResourceClaims[0] = corev1.PodResourceClaim{Name: "entry", ResourceClaimTemplateName: new("template")}
			pod.Spec.InitContainers = []corev1.Container{{Name: "fetch"}}
			pod.Status.ResourceClaimStatuses = statuses
		})
	}
	extended := with(claimingPod(), func(pod *corev1.Pod) {
		pod.Spec = corev1.PodSpec{Containers: []corev1.Container{{Name: "one"}, {Name: "two"}, {Name: "proxy"}}}
		pod.Status.ExtendedResourceClaimStatus = &corev1.PodExtendedResourceClaimStatus{
			ResourceClaimName: "gpus",
			RequestMappings: []corev1.ContainerExtendedResourceRequest{
				{ContainerName: "one", ResourceName: "nvidia.com/gpu", RequestName: "a"},
				{ContainerName: "two", ResourceName: "nvidia.com/gpu", RequestName: "ab"},
			},
		}
	})
	for name, test := range map[string]struct {
		pod  *corev1.Pod
		want grants
	}{
		"the whole claim":       {claimingPod("main"), grants{"main": {"gpu-0", "gpu-1", "gpu-2"}}},
		"a request each":        {claimingPod("one=a", "two=ab"), grants{"one": {"gpu-0"}, "two": {"gpu-1"}}},
		"a subrequest":          {claimingPod("main=either"), grants{"main": {"gpu-2"}}},
		"admin access":          {claimingPod("exporter=all"), grants{"exporter": {}}},
		"another driver's":      {claimingPod("main=nic"), grants{"main": {}}},
		"an extended resource":  {extended, grants{"one": {"gpu-0"}, "two": {"gpu-1"}, "proxy": {}}},
		"a template's claim":    {fromTemplate(corev1.PodResourceClaimStatus{Name: "entry", ResourceClaimName: new("gpus")}), grants{"fetch": {}, "main": {"gpu-0"}}},
		"one not made yet":      {fromTemplate(), grants{"fetch": {}}},
		"one that is not to be": {fromTemplate(corev1.PodResourceClaimStatus{Name: "entry"}), grants{"fetch": {}, "main": {}}},
		"another pod's claim":   {with(claimingPod("main"), func(pod *corev1.Pod) { pod.UID = "namesake" }), nil},
		"a finished pod":        {with(claimingPod("main"), func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodFailed }), nil},
	} {
		cluster := newDRACluster(t, "v1")
		cluster.setClaim(t, claim)
		if diff := cmp.Diff(test.want, cluster.step(t, test.pod)); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestAdminAccessIsSeenWhereOnlyTheRequestHasIt(t *testing.T) {
	cluster := newDRACluster(t, "v1alpha3")
	cluster.claim.Store(new(json.RawMessage(`{"spec": {"devices": {"requests": [{"name": "all", "adminAccess": true}]}}, "status": {
		"allocation": {"devices": {"results": [{"request": "all", "driver": "gpu.nvidia.com", "device": "gpu-0"}]}}, "reservedFor": [{"uid": "train-uid"}]}}`)))
	if diff := cmp.Diff(grants{"exporter": {}}, cluster.step(t, claimingPod("exporter"))); diff != "" {
		t.Error(diff)
	}
}

func TestAClaimIsReadOnceInWhicheverVersionIsServed(t *testing.T) {
	for _, version := range []string{"v1", "v1beta2", "v1beta1", "v1alpha3"} {
		cluster := newDRACluster(t, version)
		cluster.setClaim(t, reservedClaim(gpuResult("a", "gpu-0")))
		pod := claimingPod("one", "two")
		if got := cluster.step(t, pod); len(got["two"]) != 1 {
			t.Errorf("%s: got %v", version, got)
		}
		cluster.gets.Store(0)
		if got := cluster.step(t, pod); got != nil || cluster.gets.Load() != 0 {
			t.Errorf("%s: the same pod again took %d requests, and gave %v", version, cluster.gets.Load(), got)
		}
		pod.UID = "next"
		if cluster.step(t, pod); cluster.gets.Load() != 1 {
			t.Errorf("%s: the next pod took %d requests", version, cluster.gets.Load())
		}
	}
}

func TestAClaimThatIsNotReadyIsReadAgainWhenItsPodChanges(t *testing.T) {
	cluster, pod := newDRACluster(t, "v1"), claimingPod("main")
	if got := cluster.step(t, pod); got != nil {
		t.Errorf("a missing claim gave %v", got)
	}
	cluster.setClaim(t, &resourcev1.ResourceClaim{})
	if got := cluster.step(t, pod); got != nil {
		t.Errorf("a claim that is not allocated gave %v", got)
	}
	cluster.setClaim(t, reservedClaim(gpuResult("a", "gpu-0")))
	if next, _ := cluster.grants.status(); !next.IsZero() || cluster.step(t, nil) != nil {
		t.Error("the claim is polled")
	}
	if got := cluster.step(t, pod); len(got["main"]) != 1 {
		t.Errorf("got %v", got)
	}
}

func TestAChangingPodDoesNotHurryAFailedRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		book, reads := New(nil, Config{}).grants, 0
		for range time.Hour / time.Second {
			book.setPod(claimingPod("main"))
			for uid := range book.takeDue() {
				book.record(uid, grants{}, context.DeadlineExceeded)
				reads++
			}
			time.Sleep(time.Second)
		}
		if reads < 12 || reads > 35 {
			t.Errorf("%d reads in an hour", reads)
		}
	})
}

func TestForbiddenClaimsAreShownWithTheirCureUntilItIsApplied(t *testing.T) {
	cluster := newDRACluster(t, "v1")
	cluster.setClaim(t, reservedClaim(gpuResult("a", "gpu-0")))
	cluster.refusal.Store(http.StatusForbidden)
	await := cluster.watch(t)
	cluster.pods <- claimingPod("main")
	await(is[model.Pod])
	await(func(seen model.Observation) bool {
		status, ok := seen.(model.SourceStatus)
		return ok && status.State == model.SourceOK && strings.Contains(status.Detail, "ClusterRole")
	})

	cluster.refusal.Store(0)
	await(is[model.DRAGrants])
	await(func(seen model.Observation) bool {
		return seen == model.SourceStatus{Source: model.Kubernetes, State: model.SourceOK}
	})
}

func TestAClaimThatHangsHoldsUpNoPod(t *testing.T) {
	cluster := newDRACluster(t, "v1")
	cluster.hangs = make(chan struct{})
	await := cluster.watch(t)
	cluster.pods <- claimingPod("main")
	await(is[model.Pod])
	<-cluster.hangs
	cluster.pods <- claimingPod("main")
	await(is[model.Pod])
}

func TestAPodRunsWithDRAOnlyIfARunningContainerHasAGPU(t *testing.T) {
	running := corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}
	for name, test := range map[string]struct {
		state   corev1.ContainerState
		devices []string
		want    bool
	}{
		"running":             {running, []string{"gpu-0"}, true},
		"not started":         {corev1.ContainerState{}, []string{"gpu-0"}, false},
		"a claim with no GPU": {running, []string{}, false},
	} {
		watcher, pod := New(nil, Config{}), claimingPod("main")
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "main", State: test.state}}
		watcher.grants.setPod(pod)
		watcher.grants.record("train-uid", grants{"main": test.devices}, nil)
		if got := watcher.RunningWithDRA()["train-uid"]; got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
