package watch

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube/kubetest"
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
	kind := map[string]string{"/api/v1/pods": "PodList", "/api/v1/nodes": "NodeList", "/api/v1/namespaces": "NamespaceList"}[r.URL.Path]
	fmt.Fprintf(w, `{"apiVersion": "v1", "kind": %q}`, kind)
}

func TestUnusableAPIServerIsShownWithItsCure(t *testing.T) {
	for cure, handler := range map[string]http.HandlerFunc{
		"set --node-name":       emptyCluster,
		"apply its ClusterRole": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) },
		"Events wait":           func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) },
	} {
		t.Run(cure, func(t *testing.T) {
			client := kubetest.NewClient(t, handler)
			ctx, stop := context.WithTimeout(t.Context(), time.Minute)
			defer stop()
			var first model.SourceStatus
			err := New(client, Config{}).Watch(ctx, func(seen model.Observation) {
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

func TestALaggingWatchDoesNotHideTheAgentsOwnWrite(t *testing.T) {
	var c Watcher
	at := func(version string) *corev1.Node {
		return &corev1.Node{ObjectMeta: metav1.ObjectMeta{ResourceVersion: version}}
	}
	c.cache.setNode(at("8"))
	c.cache.wroteNode(at("10"))
	for _, step := range [][2]string{{"9", "10"}, {"11", "11"}} {
		c.cache.setNode(at(step[0]))
		if got := c.Node().ResourceVersion; got != step[1] {
			t.Errorf("after the watch showed %s, the node is at %s, want %s", step[0], got, step[1])
		}
	}
}
