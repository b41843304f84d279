package remedy

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
)

func TestEachWriteNamesItsKindAndItsPrecondition(t *testing.T) {
	requests := make(chan string, 4)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		requests <- fmt.Sprintln(r.Method, r.URL.Path, r.Header.Get("Content-Type"), string(body))
	}))
	defer server.Close()
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	text := "current-context: c\ncontexts: [{name: c, context: {cluster: c, namespace: own}}]\nclusters: [{name: c, cluster: {server: %q}}]\n"
	if err := os.WriteFile(kubeconfig, fmt.Appendf(nil, text, server.URL), 0o600); err != nil {
		t.Fatal(err)
	}
	client, err := kube.NewClient("n1", kubeconfig)
	if err != nil {
		t.Fatal(err)
	}

	cluster, ctx := APIServer{watch.New(client)}, t.Context()
	fresh := coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "slot"}}
	known := coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "slot", ResourceVersion: "7"}}
	pod := watch.Pod{Namespace: "ml", Name: "train", UID: "u1"}
	err = errors.Join(cluster.PutLease(ctx, fresh), cluster.PutLease(ctx, known), cluster.DeleteLease(ctx, known), cluster.Evict(ctx, pod))
	if err != nil {
		t.Fatal(err)
	}
	const leases, lease = " /apis/coordination.k8s.io/v1/namespaces/own/leases", `"kind":"Lease","apiVersion":"coordination.k8s.io/v1"`
	for _, wanted := range [][]string{
		{"POST" + leases + " ", lease},
		{"PUT" + leases + "/slot ", lease, `"resourceVersion":"7"`},
		{"DELETE" + leases + "/slot ", `"kind":"DeleteOptions","apiVersion":"v1"`, `"preconditions":{"resourceVersion":"7"}`},
		{"POST /api/v1/namespaces/ml/pods/train/eviction ", `"kind":"Eviction","apiVersion":"policy/v1"`, `"preconditions":{"uid":"u1"}`},
	} {
		got := <-requests
		for _, part := range append(wanted, "application/json") {
			if !strings.Contains(got, part) {
				t.Errorf("%s lacks %s", got, part)
			}
		}
	}
}
