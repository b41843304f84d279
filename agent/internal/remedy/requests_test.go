package remedy

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube/kubetest"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
)

func TestEachWriteNamesItsKindAndItsPrecondition(t *testing.T) {
	requests := make(chan string, 5)
	client := kubetest.NewClient(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		requests <- fmt.Sprintln(r.Method, r.URL.Path, r.Header.Get("Content-Type"), string(body))
	}))

	cluster, ctx := APIServer{watch.New(client, watch.Config{})}, t.Context()
	fresh := coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "slot"}}
	known := coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "slot", ResourceVersion: "7"}}
	pod := watch.Pod{Namespace: "ml", Name: "train", UID: "u1"}
	err := errors.Join(cluster.PutLease(ctx, fresh), cluster.PutLease(ctx, known), cluster.DeleteLease(ctx, known), cluster.Evict(ctx, pod, false),
		cluster.Evict(ctx, pod, true))
	if err != nil {
		t.Fatal(err)
	}
	const leases, lease = " /apis/coordination.k8s.io/v1/namespaces/own/leases", `"kind":"Lease","apiVersion":"coordination.k8s.io/v1"`
	for _, wanted := range [][]string{
		{"POST" + leases + " ", lease},
		{"PUT" + leases + "/slot ", lease, `"resourceVersion":"7"`},
		{"DELETE" + leases + "/slot ", `"kind":"DeleteOptions","apiVersion":"v1"`, `"preconditions":{"resourceVersion":"7"}`},
		{"POST /api/v1/namespaces/ml/pods/train/eviction ", `"kind":"Eviction","apiVersion":"policy/v1"`, `"preconditions":{"uid":"u1"}`},
		{"POST /api/v1/namespaces/ml/pods/train/eviction ", `"preconditions":{"uid":"u1"}`, `"dryRun":["All"]`},
	} {
		got := <-requests
		for _, part := range append(wanted, "application/json") {
			if !strings.Contains(got, part) {
				t.Errorf("%s lacks %s", got, part)
			}
		}
	}
}
