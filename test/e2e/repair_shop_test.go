//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	controllerUser = "system:serviceaccount:" + helmNamespace + ":watch-gpuwitness-controller"

	resetJob, acceptanceJob = "reset", "acceptance"
	// These have no kubelet.
	draNode, doomedNode, lyingNode = "dra-node", "doomed-node", "lying-node"
)

// A shop is a release with repair on, whose Jobs end when and how a test says.
type shop struct {
	chartNode
	// Each Job notes its run in gate, and waits there for its exit status.
	gate string
	// programs holds copies of those in the image.
	programs string
}

func newShop(t *testing.T) shop {
	t.Helper()
	restartCrashesAtOnce(t)
	s := shop{newChartNode(t, nodeOptions{gpus: 4}), t.TempDir(), t.TempDir()}
	addFakeNodes(t, fakeNode(draNode, 0), fakeNode(doomedNode, 0), fakeNode(lyingNode, 0), fakeNode("spare", 0))
	addHoldPolicy(t)
	s.install("--set=repair.enabled=true,remedy.budget=4", s.jobFlag(resetJob), s.jobFlag(acceptanceJob))
	t.Cleanup(func() {
		if t.Failed() {
			for _, args := range []string{"get gpuincidents -o yaml", "logs -n platform deployment/watch-gpuwitness-controller", "describe node " + nodeName} {
				output, err := run(nil, strings.Fields("kubectl "+args)...)
				t.Logf("$ kubectl %s\n%s%v", args, output, err)
			}
		}
	})
	kubectl(t, "rollout", "status", "-n", helmNamespace, "deployment/watch-gpuwitness-controller")
	image := fmt.Sprintf("/proc/%d/root/usr/local/bin/", hostPID(t, s.agentPod().Status.ContainerStatuses[0]))
	mustRun(t, "cp", image+"gpuwitness", image+"gpuwitness-driver", s.programs)
	return s
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func create(objects string) error {
	_, err := run(strings.NewReader(objects), "kubectl", "create", "-f", "-")
	return err
}

// createForTest deletes the objects again when the test ends.
func createForTest(t *testing.T, objects string) {
	t.Helper()
	must(t, create(objects))
	t.Cleanup(func() {
		_, err := run(strings.NewReader(objects), "kubectl", "delete", "--ignore-not-found", "--force", "--wait=false", "-f", "-")
		must(t, err)
	})
}

func (s shop) jobFlag(kind string) string {
	script := fmt.Sprintf(`trap 'exit 143' TERM; cd /gate; echo %[1]s >>"$GPU_UUID"; until [ -s "$GPU_UUID.%[1]s" ]; do sleep 0.2; done; exit $(cat "$GPU_UUID.%[1]s")`, kind)
	return fmt.Sprintf(`--set-json=repair.jobs.%s={"kind": "Job", "spec": {"template": {"spec": {
		"containers": [{"name": "main", "image": "busybox:e2e", "command": ["sh", "-c", %q], "volumeMounts": [{"name": "gate", "mountPath": "/gate"}]}],
		"volumes": [{"name": "gate", "hostPath": {"path": %q}}]}}}}`, kind, script, s.gate)
}

// restartCrashesAtOnce spares a test the kubelet's back-off, which six kills would take to minutes.
func restartCrashesAtOnce(t *testing.T) {
	t.Helper()
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "quick.conf"), []byte(`{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
		"featureGates": {"KubeletCrashLoopBackOffMax": true}, "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"}}`), 0o600))
	t.Cleanup(func() { mustRun(t, "./cluster.sh", "restart-kubelet") })
	mustRun(t, "./cluster.sh", "restart-kubelet", "--config-dir="+dir)
}

// sigkillAgentAndController returns once both run again.
func sigkillAgentAndController(t *testing.T) {
	t.Helper()
	const both = "--selector=app.kubernetes.io/instance=" + helmRelease
	var killed []string
	for _, pod := range listPods(t, helmNamespace, both) {
		killed = append(killed, pod.Status.ContainerStatuses[0].ContainerID)
		must(t, syscall.Kill(hostPID(t, pod.Status.ContainerStatuses[0]), syscall.SIGKILL))
	}
	if len(killed) != 2 {
		t.Fatalf("%d containers were killed", len(killed))
	}
	waitFor(t, "both to run again", func() error {
		for _, pod := range listPods(t, helmNamespace, both) {
			if status := pod.Status.ContainerStatuses[0]; status.State.Running == nil || slices.Contains(killed, status.ContainerID) {
				return errors.New(pod.Name + " does not")
			}
		}
		return nil
	})
}

// addHoldPolicy lets holdNode refuse the controller's writes to the node. Isolating and Returning wait for nothing else.
func addHoldPolicy(t *testing.T) {
	t.Helper()
	createForTest(t, `{"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicy", "metadata": {"name": "hold"}, "spec": {
			"matchConstraints": {"resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["nodes"], "operations": ["UPDATE"]}]},
			"validations": [{"expression": "request.userInfo.username != '`+controllerUser+`' || oldObject.metadata.?annotations.?held.orValue('') != 'true'"}]}}
		{"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": "hold"},
			"spec": {"policyName": "hold", "validationActions": ["Deny"]}}`)
	t.Cleanup(func() { kubectl(t, "annotate", "node", nodeName, "held-") })
}

func holdNode(t *testing.T, isHeld bool) {
	t.Helper()
	kubectl(t, "annotate", "node", nodeName, "--overwrite", fmt.Sprint("held=", isHeld))
}

func listIncidents(t *testing.T) []v1alpha1.GPUIncident {
	t.Helper()
	return decode[v1alpha1.GPUIncidentList](t, kubectl(t, "get", "gpuincidents", "-o", "json")).Items
}

// A repairCase is one GPU that has failed.
type repairCase struct {
	t          *testing.T
	sim        *simnode.Node
	gpu        simnode.GPU
	node, gate string
}

func (s shop) breakGPU(t *testing.T, gpu simnode.GPU) repairCase {
	t.Helper()
	return repairCase{t, s.sim, gpu, nodeName, s.gate}.raise()
}

// raise also has the driver ask for a reset, as it does after an uncontained error.
func (r repairCase) raise() repairCase {
	r.t.Helper()
	must(r.t, r.sim.SetReadings(r.gpu.Index, simnode.Readings{simnode.Recovery: 1}))
	must(r.t, r.sim.Raise(simnode.Xid{GPU: r.gpu.Index, Code: 95}))
	return r
}

// resetGPU stands in for the nvidia-smi of a real Job.
func (r repairCase) resetGPU() {
	r.t.Helper()
	must(r.t, r.sim.ResetGPU(r.gpu.Index))
}

// await returns the GPU's incident whose repair is as wanted.
func (r repairCase) await(what string, isSo func(v1alpha1.Repair) bool) (found v1alpha1.GPUIncident) {
	r.t.Helper()
	waitFor(r.t, "the repair "+what, func() error {
		var seen []v1alpha1.Repair
		for _, found = range listIncidents(r.t) {
			if found.Spec.Node == r.node && found.Spec.Device.UUID == r.gpu.UUID {
				if isSo(found.Status.Repair) {
					return nil
				}
				seen = append(seen, found.Status.Repair)
			}
		}
		return fmt.Errorf("its incidents have %+v", seen)
	})
	return found
}

func (r repairCase) awaitStep(step v1alpha1.Step) v1alpha1.GPUIncident {
	r.t.Helper()
	return r.await("to reach "+string(step), func(repair v1alpha1.Repair) bool { return repair.Step == step })
}

func (r repairCase) order(order v1alpha1.Order) {
	r.t.Helper()
	incident := r.await("to be under way", func(repair v1alpha1.Repair) bool { return repair.Step.IsUnderWay() })
	kubectl(r.t, "annotate", "gpuincident", incident.Name, v1alpha1.KeyRepair+"="+string(order))
}

// runs lists the Jobs that have started for this GPU.
func (r repairCase) runs() []string {
	noted, _ := os.ReadFile(filepath.Join(r.gate, r.gpu.UUID)) // there is no file before the first
	return strings.Fields(string(noted))
}

func (r repairCase) awaitJob(kind string) {
	r.t.Helper()
	waitFor(r.t, "the "+kind+" Job to start", func() error {
		if runs := r.runs(); !slices.Contains(runs, kind) {
			return fmt.Errorf("only %q have", runs)
		}
		return nil
	})
}

// endJob gives the exit status of the Job that runs, and of any that follow.
func (r repairCase) endJob(kind string, status int) {
	r.t.Helper()
	must(r.t, os.WriteFile(filepath.Join(r.gate, r.gpu.UUID+"."+kind), []byte(strconv.Itoa(status)), 0o600))
}

func (r repairCase) wantRuns(want ...string) {
	r.t.Helper()
	if got := r.runs(); !slices.Equal(got, want) {
		r.t.Errorf("the Jobs that ran are %q, want %q", got, want)
	}
}

func (r repairCase) readNode() corev1.Node {
	r.t.Helper()
	return decode[corev1.Node](r.t, kubectl(r.t, "get", "node", r.node, "-o", "json"))
}

func (r repairCase) wantNodeOut(step v1alpha1.Step) {
	r.t.Helper()
	waitFor(r.t, "the node to show "+string(step), func() error {
		node := r.readNode()
		if !isTainted(node) {
			r.t.Fatalf("before %s, the node has no taint", step)
		}
		if label := node.Labels[v1alpha1.KeyRepair]; label != string(step) {
			return fmt.Errorf("its label is %q", label)
		}
		return nil
	})
}

func (r repairCase) wantBackInService(runs ...string) {
	r.t.Helper()
	if incident := r.awaitStep(v1alpha1.Done); incident.Spec.Until == nil {
		r.t.Errorf("%s has not ended", incident.Name)
	}
	if node := r.readNode(); isTainted(node) || node.Labels[v1alpha1.KeyRepair] != "" {
		r.t.Errorf("the node has the taints %v and the labels %v", node.Spec.Taints, node.Labels)
	}
	if holders := kubectl(r.t, "get", "leases", "-n", helmNamespace, "-o", "jsonpath={..holderIdentity}"); slices.Contains(strings.Fields(holders), r.node) {
		r.t.Error("the node still holds a slot of the budget")
	}
	r.wantRuns(runs...)
}
