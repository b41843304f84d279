//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	ourTaint = "gpuwitness.io/gpu-failed"
	// What another writer has put on the node. No pod minds the taint.
	foreignTaint, foreignCondition = "example.com/theirs", "TheirCondition"
)

func readNode(t *testing.T) corev1.Node {
	t.Helper()
	return decode[corev1.Node](t, kubectl(t, "get", "node", nodeName, "-o", "json"))
}

func isTainted(node corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == ourTaint })
}

func awaitCondition(t *testing.T, name string, status corev1.ConditionStatus) (found corev1.NodeCondition) {
	t.Helper()
	waitFor(t, fmt.Sprint(name, "=", status), func() error {
		conditions := readNode(t).Status.Conditions
		for _, found = range conditions {
			if string(found.Type) == name && found.Status == status {
				return nil
			}
		}
		return fmt.Errorf("the node has %v", conditions)
	})
	return found
}

func patchNodeCondition(t *testing.T, condition string) {
	t.Helper()
	kubectl(t, "patch", "node", nodeName, "--subresource=status", "-p", `{"status": {"conditions": [`+condition+`]}}`)
}

// addForeignMarks acts as another writer, and checks at the end that its marks survived.
func addForeignMarks(t *testing.T) {
	t.Helper()
	kubectl(t, "taint", "node", nodeName, foreignTaint+":PreferNoSchedule")
	patchNodeCondition(t, `{"type": "`+foreignCondition+`", "status": "True"}`)
	t.Cleanup(func() {
		awaitCondition(t, foreignCondition, "True")
		patchNodeCondition(t, `{"type": "`+foreignCondition+`", "$patch": "delete"}`)
		kubectl(t, "taint", "node", nodeName, foreignTaint+"-") // fails if it is gone
	})
}

// repair mends a GPU, and tells the agent so.
func (n *node) repair(gpu simnode.GPU) {
	n.t.Helper()
	if err := n.sim.HealGPU(gpu.Index); err != nil {
		n.t.Fatal(err)
	}
	waitFor(n.t, "gpuwitness clear", func() error {
		// Until the driver lists the GPU again, clear takes it for one that was removed.
		output, err := run(nil, "kubectl", "exec", "-n", agentNamespace, n.agentPod().Name, "--", "gpuwitness", "clear", gpu.UUID)
		if err != nil {
			return err
		}
		if !strings.Contains(output, "healthy") {
			return fmt.Errorf("it says %s", output)
		}
		return nil
	})
}

// startJob applies the shipped Job, changed as deploy changes a Deployment.
func (n *node) startJob(name string) *workload {
	n.t.Helper()
	text, err := os.ReadFile("../../deploy/examples/job-failure-policy.yaml")
	if err != nil {
		n.t.Fatal(err)
	}
	var job batchv1.Job
	if err := yaml.UnmarshalStrict(text, &job); err != nil {
		n.t.Fatal(err)
	}
	job.Name, job.Spec.Template.Labels["app"], job.Spec.BackoffLimit = name, name, new(int32(0))
	container := &job.Spec.Template.Spec.Containers[0]
	container.Image, container.Command = "busybox:e2e", []string{"sh", "-c", "trap 'exit 143' TERM; sleep 3600 & wait"}
	container.LivenessProbe.PeriodSeconds = 1
	if text, err = json.Marshal(job); err != nil {
		n.t.Fatal(err)
	}
	if _, err := run(bytes.NewReader(text), "kubectl", "apply", "-n", n.namespace, "-f", "-"); err != nil {
		n.t.Fatal(err)
	}
	n.t.Cleanup(func() { kubectl(n.t, "delete", "job", "-n", n.namespace, name) })
	return &workload{t: n.t, namespace: n.namespace, name: name}
}

// awaitSuccessor waits until the workload runs in another pod than the one it had.
func (w *workload) awaitSuccessor() {
	w.t.Helper()
	waitFor(w.t, w.name+" to run in a new pod", func() error {
		for _, pod := range listPods(w.t, w.namespace, "-l", "app="+w.name, "--field-selector=status.phase=Running") {
			if pod.Name != w.pod {
				w.pod, w.gpus, w.restarts = pod.Name, nil, 0
				return nil
			}
		}
		return fmt.Errorf("only %s has run", w.pod)
	})
}

func TestConditionsFollowAFailedGPUAndAJobPaysOnlyForItsOwnBugs(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 3})
	addForeignMarks(t)
	awaitCondition(t, "GPUProblem", "False")
	awaitCondition(t, "GPUDevicePluginProblem", "False")
	unlucky, buggy, server := n.startJob("unlucky"), n.startJob("buggy"), n.deploy("server")
	n.settle(unlucky, buggy, server)
	failed, before := []simnode.GPU{unlucky.gpu(), server.gpu()}, readNode(t).Spec

	n.raise(buggy.gpu(), 31, buggy.pid())
	for _, gpu := range failed {
		n.raise(gpu, 79, 0)
	}

	if problem := awaitCondition(t, "GPUProblem", "True"); !hasLine(problem.Message, "Xid 79", "reboot") {
		t.Errorf("GPUProblem says %q", problem.Message)
	}
	patchNodeCondition(t, `{"type": "GPUProblem", "$patch": "delete"}`)
	awaitCondition(t, "GPUProblem", "True")

	kubectl(t, "wait", "-n", n.namespace, "job/buggy", "--for=condition=Failed", "--timeout=100s")
	unlucky.awaitSuccessor()
	if counted := kubectl(t, "get", "-n", n.namespace, "job/unlucky", "-o", "jsonpath={.status.failed}"); counted != "" {
		t.Errorf("the victim's Job counts %s failures", counted)
	}

	// With no --remedy, nothing else has changed.
	server.wantRestart()
	if pod := server.getPod(); pod.DeletionTimestamp != nil {
		t.Errorf("%s is being deleted", pod.Name)
	}
	if after := readNode(t).Spec; after.String() != before.String() {
		t.Errorf("the node's spec went from %v to %v", &before, &after)
	}
	if leases := kubectl(t, "get", "leases", "-n", agentNamespace, "-o", "name"); leases != "" {
		t.Errorf("there are Leases: %s", leases)
	}

	for _, gpu := range failed {
		n.repair(gpu)
	}
	awaitCondition(t, "GPUProblem", "False")
}
