package blackbox

import (
	"encoding/json"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// An incidentStore keeps GPUIncidents. It takes the one patch that the agent sends, which replaces the spec.
type incidentStore struct {
	mu      sync.Mutex
	specs   map[string]v1alpha1.Spec
	refusal int // a status, in place of any answer
	refused int
}

func serveIncidents(mux *http.ServeMux) *incidentStore {
	s := &incidentStore{specs: map[string]v1alpha1.Spec{}}
	mux.Handle("/apis/gpuwitness.io/v1alpha1/gpuincidents", s)
	mux.Handle("/apis/gpuwitness.io/v1alpha1/gpuincidents/{name}", s)
	return s
}

func (s *incidentStore) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w.Header().Set("Content-Type", "application/json")
	name := r.PathValue("name")
	spec, exists := s.specs[name]
	var object v1alpha1.GPUIncident
	var patch [1]struct{ Value v1alpha1.Spec }
	switch {
	case s.refusal != 0:
		s.refused++
		w.WriteHeader(s.refusal)
	case name != "" && !exists:
		w.WriteHeader(http.StatusNotFound)
	case r.Method == http.MethodPatch && json.NewDecoder(r.Body).Decode(&patch) == nil:
		s.specs[name] = patch[0].Value
	case r.Method == http.MethodPost && json.NewDecoder(r.Body).Decode(&object) == nil:
		if _, exists := s.specs[object.Name]; exists {
			w.WriteHeader(http.StatusConflict)
			return
		}
		s.specs[object.Name] = object.Spec
	case name != "":
		_ = json.NewEncoder(w).Encode(v1alpha1.GPUIncident{Spec: spec})
	default:
		var list v1alpha1.GPUIncidentList
		for object.Name, object.Spec = range s.specs {
			list.Items = append(list.Items, object)
		}
		_ = json.NewEncoder(w).Encode(list)
	}
}

func (s *incidentStore) refuse(status int) (refusedSoFar int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refusal = status
	return s.refused
}

func (s *incidentStore) deleteAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.specs)
}

func (s *incidentStore) all() []v1alpha1.Spec {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.specs))
}

func (n *node) awaitObject(cluster *apiServer, what string, holds func(v1alpha1.Spec) bool) (found v1alpha1.Spec) {
	n.t.Helper()
	n.await("a GPUIncident "+what, func() bool {
		all := cluster.incidents.all()
		i := slices.IndexFunc(all, holds)
		if i >= 0 {
			found = all[i]
		}
		return i >= 0
	})
	return found
}

func TestAFailureIsOneObjectFromItsFaultThroughItsRepair(t *testing.T) {
	n := newNode(t, simnode.Options{})
	gpu, pid := n.GPUs[2], n.addPod("trainer", n.GPUs[2].UUID)
	buggy := n.addPod("buggy", n.GPUs[3].UUID)
	cluster := n.startAPIServer(nil, runningPod("trainer", nil), runningPod("buggy", nil))
	cluster.incidents.refuse(http.StatusNotFound)
	n.startReady(allSources, cluster.flags...)
	n.must(n.Raise(simnode.Xid{GPU: 3, Code: 31, PID: buggy}))
	n.must(n.Raise(simnode.Xid{GPU: 2, Code: 95, PID: pid}))
	n.must(n.SetReadings(2, simnode.Readings{simnode.Recovery: 1}))
	n.awaitFailure("trainer")
	n.await("the definition to be missed", func() bool { return cluster.incidents.refuse(http.StatusNotFound) > 0 })
	cluster.incidents.refuse(0)

	spec := n.awaitObject(cluster, "that names the victim", func(s v1alpha1.Spec) bool { return s.ID != "" && s.HitCount == 1 })
	if spec.State != "failed" || spec.Action != "reset-gpu" || spec.Until != nil || spec.NodeUID != "node-uid" || spec.Device.Serial != gpu.Serial {
		t.Errorf("got %+v", spec)
	}
	wantContains(t, spec.Evidence, gpu.Serial, "Xid (PCI:"+gpu.PCI+"): 95")
	if strings.Contains(spec.Evidence, "trainer") || strings.Contains(spec.Evidence, "name=") {
		t.Errorf("the evidence names a pod or a process: %s", spec.Evidence)
	}
	awaitProgress := func(step v1alpha1.Step, want v1alpha1.Progress) v1alpha1.Spec {
		t.Helper()
		cluster.labelNode(map[string]string{v1alpha1.KeyRepair: string(step)})
		want.Seen = step
		return n.awaitObject(cluster, "that answers "+string(step), func(s v1alpha1.Spec) bool { return s.ID == spec.ID && s.Progress == want })
	}
	awaitProgress(v1alpha1.Draining, v1alpha1.Progress{})
	cluster.pods.edit("trainer", func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodFailed })
	awaitProgress(v1alpha1.Draining, v1alpha1.Progress{IsDrained: true})
	awaitProgress(v1alpha1.DrainingNode, v1alpha1.Progress{IsDrained: true}) // but not the node
	n.await("the driver's request to be read", func() bool { return n.gpu(2).RecoveryAction != "none" })
	awaitProgress(v1alpha1.Resetting, v1alpha1.Progress{IsDrained: true, IsReleased: true})

	n.kill()
	n.must(n.ResetGPU(2))
	cluster.labelNode(map[string]string{v1alpha1.KeyRepair: string(v1alpha1.Verifying)})
	n.startReady([]string{"kmsg", "kubernetes"}, cluster.flags...)
	n.awaitObject(cluster, "that has ended", func(s v1alpha1.Spec) bool { return s.ID == spec.ID && s.Until != nil })
	awaitProgress(v1alpha1.Testing, v1alpha1.Progress{IsDrained: true})
	wantContains(t, awaitProgress("", v1alpha1.Progress{}).Evidence, "State: failed")
	if faults := slices.DeleteFunc(cluster.incidents.all(), func(s v1alpha1.Spec) bool { return s.ID == "" }); len(faults) != 1 {
		t.Errorf("got %+v", faults)
	}
}

func TestOnlyALastingObjectIsMadeAgainAndALostJournalLeavesNoneOpen(t *testing.T) {
	n := newNode(t, simnode.Options{})
	cluster := n.startAPIServer(nil)
	on := func(gpu int, hasEnded bool) func(v1alpha1.Spec) bool {
		return func(s v1alpha1.Spec) bool { return s.Device.UUID == n.GPUs[gpu].UUID && (s.Until != nil) == hasEnded }
	}
	n.startReady(allSources, cluster.flags...)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 94}))
	n.awaitObject(cluster, "that never lasted", on(0, true))
	// Objects are written one at a time, so the next shows that the agent has heard the answer, and will remember it.
	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 64}))
	n.awaitObject(cluster, "that lasts", on(1, false))
	n.stop()

	cluster.incidents.deleteAll()
	n.startReady([]string{"kmsg", "kubernetes"}, cluster.flags...)
	n.must(n.Raise(simnode.Xid{GPU: 2, Code: 94}))
	n.awaitObject(cluster, "that is newer than the deleted one", on(2, true))
	if all := cluster.incidents.all(); slices.ContainsFunc(all, on(0, true)) || !slices.ContainsFunc(all, on(1, false)) {
		t.Errorf("got %+v", all)
	}
	n.stop()

	n.must(n.Reboot())
	n.must(n.SetReadings(1, simnode.Readings{simnode.RemapFailed: 0}))
	n.must(os.RemoveAll(n.StateDir()))
	n.startReady(allSources, cluster.flags...)
	n.await("every object to end", func() bool { return !slices.ContainsFunc(cluster.incidents.all(), on(1, false)) })
}
