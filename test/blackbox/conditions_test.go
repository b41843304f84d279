package blackbox

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// conditions keeps what the agent patches into the status of the node and its pods.
type conditions struct {
	nodes *collection[*corev1.Node]

	mu sync.Mutex
	// By the object's name. A pod's conditions have the same fields, as far as they matter.
	of map[string]map[corev1.NodeConditionType]corev1.NodeCondition
}

func serveConditions(mux *http.ServeMux, nodes *collection[*corev1.Node]) *conditions {
	c := &conditions{nodes: nodes, of: map[string]map[corev1.NodeConditionType]corev1.NodeCondition{}}
	mux.Handle("PATCH /api/v1/nodes/{name}/status", c)
	mux.Handle("PATCH /api/v1/namespaces/{namespace}/pods/{name}/status", c)
	return c
}

func (c *conditions) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	name := r.PathValue("name")
	object := corev1.Node{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Node"}, ObjectMeta: metav1.ObjectMeta{Name: name}}
	if node := c.nodes.get(name); node != nil {
		object.ObjectMeta = node.DeepCopy().ObjectMeta
	}
	if err := json.NewDecoder(r.Body).Decode(&object); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	if c.of[name] == nil {
		c.of[name] = map[corev1.NodeConditionType]corev1.NodeCondition{}
	}
	for _, condition := range object.Status.Conditions {
		c.of[name][condition.Type] = condition
	}
	object.Status.Conditions = slices.Collect(maps.Values(c.of[name]))
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(object)
}

func (c *conditions) get(name string, kind corev1.NodeConditionType) corev1.NodeCondition {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.of[name][kind]
}

func TestAFailedGPUSetsTheNodesConditionsAndMarksOnlyItsVictimBeforeAnyEvent(t *testing.T) {
	n := newNode(t, simnode.Options{})
	n.addPod("victim", n.GPUs[0].UUID)
	pid := n.addPod("culprit", n.GPUs[1].UUID)
	cluster := n.startAPIServer(nil, runningPod("victim", nil), runningPod("culprit", nil))
	n.startReady(allSources, append(cluster.flags, "--repair-condition=AcceleratedHardwareReady=false")...)
	await := func(kind corev1.NodeConditionType, status corev1.ConditionStatus) {
		n.await(string(kind)+"="+string(status), func() bool { return cluster.conditions.get(simnode.Name, kind).Status == status })
	}
	await("GPUProblem", "False")
	await("GPUDevicePluginProblem", "False")
	await("AcceleratedHardwareReady", "True")

	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 31, PID: pid}))
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 79}))
	for pod, want := range map[string]corev1.ConditionStatus{"victim": "True", "culprit": ""} {
		n.await("an Event on "+pod, func() bool { return len(cluster.eventsOn(pod, "GPUXidError")) > 0 })
		if got := cluster.conditions.get(pod, "gpuwitness.io/GPUFault"); got.Status != want {
			t.Errorf("%s has %+v, want status %q", pod, got, want)
		}
	}
	await("GPUProblem", "True")
	await("AcceleratedHardwareReady", "False")
	wantContains(t, cluster.conditions.get(simnode.Name, "GPUProblem").Message, n.GPUs[0].UUID, "reboot")
}
