//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

const fakeNodeLabel = "e2e.example.com/fake"

// fakeNode returns a Ready Node with 8 CPUs, 32Gi and so many GPUs, for addFakeNodes.
func fakeNode(name string, gpus int64) *corev1.Node {
	room := corev1.ResourceList{"cpu": resource.MustParse("8"), "memory": resource.MustParse("32Gi"), "pods": resource.MustParse("110")}
	if gpus > 0 {
		room["nvidia.com/gpu"] = *resource.NewQuantity(gpus, resource.DecimalSI)
	}
	return &corev1.Node{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{fakeNodeLabel: "true", corev1.LabelHostname: name}},
		Status: corev1.NodeStatus{
			Capacity: room, Allocatable: room.DeepCopy(),
			Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
		},
	}
}

// addFakeNodes keeps Nodes in the cluster until the test ends. They have no kubelet,
// so a pod there holds its requests, never starts, and goes only by force.
func addFakeNodes(t *testing.T, nodes ...*corev1.Node) {
	t.Helper()
	var names []string
	for _, node := range nodes {
		names = append(names, node.Name)
	}
	beatFor(t, names)
	t.Cleanup(func() { kubectl(t, "delete", "nodes", "-l", fakeNodeLabel, "--wait=false") })
	if err := submitObjects(nodes, "create"); err != nil {
		t.Fatal(err)
	}
	waitFor(t, "the fake nodes to lose the taint that every new node has", func() error {
		for _, node := range decode[corev1.NodeList](t, kubectl(t, "get", "nodes", "-l", fakeNodeLabel, "-o", "json")).Items {
			isReady := slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
				return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
			})
			if isReady && slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == corev1.TaintNodeNotReady }) {
				return fmt.Errorf("%s still has it", node.Name)
			}
		}
		return nil
	})
}

// beatFor renews the Leases of Nodes until the test ends. Call it before they exist: the lifecycle controller
// remembers a deleted namesake's last beat, and would at once find a Node with no newer one unreachable.
func beatFor(t *testing.T, names []string) {
	t.Helper()
	if err := renewFakeLeases(names); err != nil {
		t.Fatal(err)
	}
	var heartbeat sync.WaitGroup
	heartbeat.Go(func() {
		for {
			select {
			case <-t.Context().Done():
				return
			case <-time.After(15 * time.Second):
			}
			if err := renewFakeLeases(names); err != nil {
				t.Error(err)
			}
		}
	})
	t.Cleanup(func() {
		heartbeat.Wait()
		kubectl(t, "delete", "leases", "-n", corev1.NamespaceNodeLease, "-l", fakeNodeLabel, "--wait=false")
	})
}

func renewFakeLeases(names []string) error {
	leases := make([]*coordinationv1.Lease, len(names))
	for i, name := range names {
		leases[i] = &coordinationv1.Lease{
			TypeMeta:   metav1.TypeMeta{APIVersion: "coordination.k8s.io/v1", Kind: "Lease"},
			ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: corev1.NamespaceNodeLease, Labels: map[string]string{fakeNodeLabel: "true"}},
			Spec:       coordinationv1.LeaseSpec{RenewTime: new(metav1.NowMicro())},
		}
	}
	return submitObjects(leases, "apply", "--server-side")
}

// submitObjects gives objects, in order, to a kubectl command that takes -f.
func submitObjects[Object runtime.Object](objects []Object, command ...string) error {
	var stream bytes.Buffer
	for _, object := range objects {
		if err := json.NewEncoder(&stream).Encode(object); err != nil {
			return err
		}
	}
	_, err := run(&stream, slices.Concat([]string{"kubectl"}, command, []string{"--validate=false", "-f", "-"})...)
	return err
}
