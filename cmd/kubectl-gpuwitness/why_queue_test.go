package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/why"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

// addKueue puts a server before the cluster that has Kueue's API too, and returns the flag that leads to it.
func addKueue(t *testing.T, c *fakecluster.Cluster, workloads http.HandlerFunc) string {
	t.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", c.Kubeconfig)
	if err != nil {
		t.Fatal(err)
	}
	behind, _ := url.Parse(config.Host)
	routes := http.NewServeMux()
	routes.Handle("/", httputil.NewSingleHostReverseProxy(behind))
	routes.Handle("/apis", servingJSON(`{"kind": "APIGroupList", "groups": [{"name": "batch", "versions": [{"groupVersion": "batch/v1", "version": "v1"}]},
		{"name": "kueue.x-k8s.io", "versions": [{"groupVersion": "kueue.x-k8s.io/v1beta2", "version": "v1beta2"}]}]}`))
	routes.Handle("/apis/kueue.x-k8s.io/v1beta2", servingJSON(`{"kind": "APIResourceList", "groupVersion": "kueue.x-k8s.io/v1beta2",
		"resources": [{"name": "workloads", "singularName": "workload", "kind": "Workload", "namespaced": true}]}`))
	routes.Handle("/apis/kueue.x-k8s.io/v1beta2/namespaces/ml/workloads", workloads)
	server := httptest.NewServer(routes)
	t.Cleanup(server.Close)
	return "--server=" + server.URL
}

func servingJSON(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, text)
	}
}

func TestWhyReadsTheWorkloadOfAJobThatKueueHolds(t *testing.T) {
	job := &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "train", Labels: map[string]string{"kueue.x-k8s.io/queue-name": "team"}},
		Status:     batchv1.JobStatus{Conditions: []batchv1.JobCondition{{Type: batchv1.JobSuspended, Status: corev1.ConditionTrue}}},
	}
	c := watchedFleet(t, 1, job)
	onTwoPages := func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("continue") == "" {
			servingJSON(`{"metadata": {"continue": "next"}, "items": [{"metadata": {"name": "other"}}]}`)(w, r)
			return
		}
		servingJSON(`{"items": [{"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload",
			"metadata": {"name": "job-train-1", "namespace": "ml", "ownerReferences": [{"kind": "Job", "name": "train"}]},
			"status": {"conditions": [{"type": "QuotaReserved", "status": "False", "message": "LocalQueue team doesn't exist"}]}}]}`)(w, r)
	}
	forbidden := func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }
	wantWhy(t, answerOf[why.Answer](t, c, "why", "-n", "ml", "job/train", addKueue(t, c, onTwoPages)), "queue-unusable")
	wantWhy(t, answerOf[why.Answer](t, c, "why", "-n", "ml", "job/train", addKueue(t, c, forbidden)), "job-suspended", "workloads.kueue.x-k8s.io in namespace ml: forbidden")
	wantWhy(t, answerOf[why.Answer](t, c, "why", "-n", "ml", "job/train"), "job-suspended")
}
