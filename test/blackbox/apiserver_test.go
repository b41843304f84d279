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

// An apiServer serves one node, its pods and their namespaces, and keeps Events.
// The end-to-end suite has a real one.
type apiServer struct {
	flags  []string // that point an agent at it
	routes http.Handler

	nodes      *collection[*corev1.Node]
	pods       *collection[*corev1.Pod]
	namespaces *collection[*corev1.Namespace]
	conditions *conditions
	incidents  *incidentStore

	mu     sync.Mutex
	isAway bool
	events map[string]corev1.Event
	// patchStatus, if set, is the answer to every patch of a pod.
	patchStatus  int
	patchesAsked int
}

func (n *node) startAPIServer(labels map[string]string, pods ...corev1.Pod) *apiServer {
	n.t.Helper()
	s := &apiServer{
		events: map[string]corev1.Event{}, nodes: newCollection[*corev1.Node]("Node"),
		pods: newCollection[*corev1.Pod]("Pod"), namespaces: newCollection[*corev1.Namespace]("Namespace"),
	}
	s.labelNode(labels)
	s.labelNamespace(nil)
	for _, pod := range pods {
		s.pods.put(&pod)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /api/v1/nodes", s.nodes)
	mux.Handle("GET /api/v1/pods", s.pods)
	mux.Handle("GET /api/v1/namespaces", s.namespaces)
	mux.HandleFunc("PATCH /api/v1/namespaces/{namespace}/pods/{name}", s.patchPod)
	mux.HandleFunc("POST /api/v1/namespaces/{namespace}/events", s.writeEvent)
	mux.HandleFunc("PATCH /api/v1/namespaces/{namespace}/events/{name}", s.writeEvent)
	s.conditions, s.incidents = serveConditions(mux, s.nodes), serveIncidents(mux)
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

func (s *apiServer) labelNode(labels map[string]string) {
	s.nodes.put(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: simnode.Name, UID: "node-uid", Labels: labels}})
}

func (s *apiServer) labelNamespace(labels map[string]string) {
	s.namespaces.put(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace, UID: types.UID(namespace), Labels: labels}})
}

func (s *apiServer) patchPod(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.patchesAsked++; s.patchStatus != 0 {
		w.WriteHeader(s.patchStatus)
		return
	}
	s.pods.edit(r.PathValue("name"), func(pod *corev1.Pod) { _ = json.NewDecoder(r.Body).Decode(pod) }) // a merge patch decodes over it
}

func (s *apiServer) answerPatches(status int) (askedSoFar int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.patchStatus = status
	return s.patchesAsked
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
