package cluster

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

func connectTo(t *testing.T, c *fakecluster.Cluster, timeout string) *Client {
	t.Helper()
	flags := genericclioptions.NewConfigFlags(true)
	flags.KubeConfig, flags.CacheDir, flags.Namespace, flags.Timeout = &c.Kubeconfig, new(t.TempDir()), new("ml"), &timeout
	client, err := Connect(flags, io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func TestNoClusterIsGuessedAt(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	flags := genericclioptions.NewConfigFlags(true)
	flags.KubeConfig = new(filepath.Join(t.TempDir(), "empty"))
	if err := os.WriteFile(*flags.KubeConfig, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := Connect(flags, io.Discard); err == nil || !strings.Contains(err.Error(), "no cluster is configured") {
		t.Errorf("got %v", err)
	}
}

func TestReadGetsEveryPageOnceWithoutManagedFields(t *testing.T) {
	var pods []runtime.Object
	var want []corev1.Pod
	for i := range 2*pageSize + 1 {
		pod := fakecluster.AgentPod(fmt.Sprint(i))
		want = append(want, *pod)
		pod.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: "kubelet"}}
		pods = append(pods, pod)
	}
	for _, onlyJSON := range []bool{false, true} {
		c := fakecluster.Start(t, pods...)
		c.OnlyJSON = onlyJSON
		var objects Objects
		if err := connectTo(t, c, "2m").Read(t.Context(), &objects, UnfinishedPods, Pods.OnNode("7"), Nodes.Named("absent")); err != nil {
			t.Fatal(err)
		}
		isSame := slices.EqualFunc(want, objects.Pods, func(a, b corev1.Pod) bool { return a.Name == b.Name && b.ManagedFields == nil })
		if !isSame || !objects.HasAllPods || len(objects.Nodes)+len(objects.Unread) > 0 {
			t.Fatalf("read %d pods (all: %t), %d nodes, and not %q", len(objects.Pods), objects.HasAllPods, len(objects.Nodes), objects.Unread)
		}
		if diff := cmp.Diff(want[0], objects.Pods[0]); diff != "" {
			t.Error(diff)
		}
	}
}

func TestReadFallsBackOnTheNamespaceAndSaysWhatItLacks(t *testing.T) {
	own := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "own"}}
	c := fakecluster.Start(t, own, fakecluster.AgentPod("a"))
	c.Forbids, c.AbsentGroups = fakecluster.Outside("ml"), []string{"resource.k8s.io"}
	var objects Objects
	if err := connectTo(t, c, "2m").Read(t.Context(), &objects, Pods, Nodes, Events.In("default"), ResourceClaims); err != nil {
		t.Fatal(err)
	}
	want := []string{
		"pods outside namespace ml: forbidden", "nodes: forbidden", "events in namespace default: forbidden",
		"resourceclaims: this cluster has no resource.k8s.io/v1",
	}
	if diff := cmp.Diff(want, objects.Unread); diff != "" || len(objects.Pods) != 1 || objects.HasAllPods {
		t.Errorf("read %d pods (all: %t); %s", len(objects.Pods), objects.HasAllPods, diff)
	}
	if !objects.CouldNotRead(Pods) || objects.CouldNotRead(Budgets) {
		t.Error("CouldNotRead takes one kind for another")
	}
}

func TestAnyTypeIsFoundAsKubectlSpellsIt(t *testing.T) {
	client := connectTo(t, fakecluster.Start(t, &appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "chat", UID: "1"}}), "2m")
	for _, spelling := range []string{"deploy", "Deployment", "deployments.apps", "Deployment.v1.apps"} {
		if found, err := client.Metadata(t.Context(), spelling, "ml", "chat"); err != nil || found.Kind != "Deployment" || found.UID != "1" {
			t.Errorf("%s: got %v, %v", spelling, found, err)
		}
	}
	if found, err := client.Metadata(t.Context(), "job", "ml", "gone"); !apierrors.IsNotFound(err) || found.Kind != "Job" {
		t.Errorf("got %v, %v", found, err)
	}
}

func TestLogTailKeepsTheEnd(t *testing.T) {
	c := fakecluster.Start(t)
	c.Logs["chat/main/previous"] = strings.Repeat("progress\r", 1<<17) + "CUDA error"
	tail, err := connectTo(t, c, "2m").LogTail(t.Context(), "ml", "chat", "main", true)
	if err != nil || len(tail) != 256<<10 || !strings.HasSuffix(tail, "CUDA error") {
		t.Errorf("got %d bytes, %v", len(tail), err)
	}
}

func TestAnAgentThatDeclaresNoPortIsFoundByItsReadinessProbe(t *testing.T) {
	pod := fakecluster.AgentPod("n0")
	pod.Spec.Containers[0].Ports = nil
	if agents := AgentsAmong([]corev1.Pod{*pod}); len(agents) > 0 {
		t.Errorf("a pod with no port at all is taken for an agent: %v", agents)
	}
	pod.Spec.Containers[0].ReadinessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Port: intstr.FromInt32(9500)}}}
	if port := AgentsAmong([]corev1.Pod{*pod})["n0"].port; port != 9500 {
		t.Errorf("got port %d", port)
	}
}

func TestAgentThatHangsCostsOnlyItsDeadline(t *testing.T) {
	c := fakecluster.Start(t)
	c.Agents["agent-a"] = http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-t.Context().Done() })
	agent := AgentsAmong([]corev1.Pod{*fakecluster.AgentPod("a")})["a"]
	if err := connectTo(t, c, "100ms").GPUs(t.Context(), agent)[0].Err; err == nil || !strings.Contains(err.Error(), "no answer in 100ms") {
		t.Errorf("got %v", err)
	}
}

func TestCommandsAreAimedAtTheClusterThatWasRead(t *testing.T) {
	client := &Client{flags: &genericclioptions.ConfigFlags{Context: new("prod east"), BearerToken: new("secret")}}
	got := show.Each([]string{"# kubectl", "kubectl exec p -- ls", "kubectl gpuwitness why p"}, client.WithClusterFlags)
	want := []string{"# kubectl", "kubectl --context 'prod east' exec p -- ls", "kubectl gpuwitness --context 'prod east' why p"}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}
