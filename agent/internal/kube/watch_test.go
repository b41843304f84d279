package kube

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// emptyCluster has no nodes and no pods.
func emptyCluster(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	if r.URL.Query().Has("watch") {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
		return
	}
	kind := map[string]string{"/api/v1/pods": "PodList", "/api/v1/nodes": "NodeList"}[r.URL.Path]
	fmt.Fprintf(w, `{"apiVersion": "v1", "kind": %q}`, kind)
}

func TestUnusableAPIServerIsShownWithItsCure(t *testing.T) {
	for cure, handler := range map[string]http.HandlerFunc{
		"set --node-name":       emptyCluster,
		"apply its ClusterRole": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) },
		"Events wait":           func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) },
	} {
		t.Run(cure, func(t *testing.T) {
			server := httptest.NewServer(handler)
			defer server.Close()
			kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
			text := "current-context: c\r\ncontexts: [{name: c, context: {cluster: c}}]\r\nclusters: [{name: c, cluster: {server: %q}}]\r\n"
			if err := os.WriteFile(kubeconfig, fmt.Appendf(nil, text, server.URL), 0o600); err != nil {
				t.Fatal(err)
			}
			client, err := NewClient("n1", kubeconfig)
			if err != nil {
				t.Fatal(err)
			}

			ctx, stop := context.WithTimeout(t.Context(), time.Minute)
			defer stop()
			var first model.SourceStatus
			err = client.Watch(ctx, func(seen model.Observation) {
				if status, ok := seen.(model.SourceStatus); ok && first.State == "" {
					first = status
					stop()
				}
			})
			if err != nil || first.State != model.SourceDown || !strings.Contains(first.Detail, cure) {
				t.Errorf("got %+v, %v", first, err)
			}
		})
	}
}
