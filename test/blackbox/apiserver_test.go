package blackbox

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// An apiServer lists one node, whose labels may change, and some pods that never
// do, and keeps Events. The end-to-end suite has a real one.
type apiServer struct {
	flags  []string               // that point an agent at it
	labels chan map[string]string // for the watch of the node
	routes http.Handler

	conditions *conditions

	mu     sync.Mutex
	isAway bool
	events map[string]corev1.Event
}

func (n *node) startAPIServer(labels map[string]string, pods ...corev1.Pod) *apiServer {
	n.t.Helper()
	s := &apiServer{events: map[string]corev1.Event{}, labels: make(chan map[string]string)}
	mux := http.NewServeMux()
	mux.Handle("GET /api/v1/pods", listOrWatch(corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, Items: pods}, nil))
	mux.Handle("GET /api/v1/nodes", listOrWatch(corev1.NodeList{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "NodeList"},
		Items:    []corev1.Node{nodeWith(labels)},
	}, s.labels))
	mux.HandleFunc("POST /api/v1/namespaces/{namespace}/events", s.writeEvent)
	mux.HandleFunc("PATCH /api/v1/namespaces/{namespace}/events/{name}", s.writeEvent)
	s.conditions = serveConditions(mux)
	server := httptest.NewServer(mux)
	n.t.Cleanup(server.Close) // after the agent, which starts later, has stopped
	s.flags, s.routes = n.kubeFlags(server.URL), mux
	return s
}

func (n *node) kubeFlags(server string) []string {
	n.t.Helper()
	kubeconfig := filepath.Join(n.t.TempDir(), "kubeconfig")
	n.must(os.WriteFile(kubeconfig, fmt.Appendf(nil, `{"apiVersion": "v1", "kind": "Config", "current-context": "c",
		"contexts": [{"name": "c", "context": {"cluster": "c"}}], "clusters": [{"name": "c", "cluster": {"server": %q}}]}`, server), 0o600))
	return []string{"--kube=auto", "--kubeconfig=" + kubeconfig}
}

func nodeWith(labels map[string]string) corev1.Node {
	return corev1.Node{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
		ObjectMeta: metav1.ObjectMeta{Name: simnode.Name, UID: "node-uid", Labels: labels},
	}
}

func listOrWatch[List corev1.PodList | corev1.NodeList](list List, relabelled <-chan map[string]string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if !r.URL.Query().Has("watch") {
			_ = json.NewEncoder(w).Encode(list)
			return
		}
		for http.NewResponseController(w).Flush() == nil {
			select {
			case <-r.Context().Done():
				return
			case labels := <-relabelled:
				node, _ := json.Marshal(nodeWith(labels))
				fmt.Fprintf(w, `{"type": "MODIFIED", "object": %s}`+"\n", node)
			}
		}
	}
}

func (s *apiServer) writeEvent(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	event := s.events[r.PathValue("name")] // a merge patch decodes over it
	if s.isAway || json.NewDecoder(r.Body).Decode(&event) != nil {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	s.events[event.Name] = event
}

func (s *apiServer) setAway(isAway bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.isAway = isAway
}

// eventsOn returns an object's Events, with one reason or with any.
func (s *apiServer) eventsOn(name, reason string) []corev1.Event {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(s.events)), func(event corev1.Event) bool {
		return event.InvolvedObject.Name != name || reason != "" && event.Reason != reason
	})
}

// runningPod returns the object of a pod that addPod admitted an hour ago.
func runningPod(name string, annotations map[string]string) corev1.Pod {
	uid := simnode.PodUID(namespace, name)
	return corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(uid), Annotations: annotations},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: container}}},
		Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{
			Name: container, ContainerID: "containerd://" + simnode.ContainerID(uid),
			State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(time.Now().Add(-time.Hour))}},
		}}},
	}
}
