//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// nodeKubeconfig is that of the release's agent on a node.
func nodeKubeconfig(t *testing.T, node string) string {
	t.Helper()
	return boundKubeconfig(t, helmNamespace, "watch-gpuwitness", node)
}

// boundKubeconfig has a token that names a node, as a pod's does.
func boundKubeconfig(t *testing.T, namespace, account, node string) string {
	t.Helper()
	token := kubectl(t, "create", "token", account, "-n", namespace, "--bound-object-kind=Node", "--bound-object-name="+node)
	path := filepath.Join(t.TempDir(), "kubeconfig")
	cluster := kubectl(t, "config", "view", "-o", "jsonpath={.clusters[0].cluster}")
	must(t, os.WriteFile(path, fmt.Appendf(nil, `{"apiVersion": "v1", "kind": "Config", "current-context": "agent",
		"contexts": [{"name": "agent", "context": {"cluster": "e2e", "user": "agent", "namespace": %q}}],
		"clusters": [{"name": "e2e", "cluster": %s}], "users": [{"name": "agent", "user": {"token": %q}}]}`,
		namespace, cluster, strings.TrimSpace(token)), 0o600))
	return path
}

// startAgentFor runs the image's agent, with the release's rights, for a node that has no kubelet.
func (s shop) startAgentFor(t *testing.T, node string, sim *simnode.Node) (kill func()) {
	t.Helper()
	agent := exec.CommandContext(t.Context(), filepath.Join(s.programs, "gpuwitness"), slices.Concat([]string{"agent"}, sim.AgentFlags(), []string{
		"--listen=127.0.0.1:0", "--node-name=" + node, "--kube=on", "--kubeconfig=" + nodeKubeconfig(t, node), "--cri-socket=off",
		"--remedy=evict", "--remedy-budget=4",
	})...)
	var log strings.Builder
	agent.Stderr = &log
	must(t, agent.Start())
	kill = sync.OnceFunc(func() {
		_ = agent.Process.Kill() // the test's end may have done so
		_ = agent.Wait()
		if t.Failed() {
			t.Logf("the agent of %s:\n%s", node, &log)
		}
	})
	t.Cleanup(kill)
	wantDescribed(t, "default", "node/"+node, "GPUProblem")
	return kill
}

// publishGPUs follows NVIDIA's DRA driver (cmd/gpu-kubelet-plugin/deviceinfo.go), and gives the first GPU a MIG device.
func publishGPUs(t *testing.T, node string, gpus []simnode.GPU) (names []string) {
	t.Helper()
	var devices []string
	for _, gpu := range gpus {
		names = append(names, fmt.Sprint("gpu-", gpu.Minor))
		devices = append(devices, fmt.Sprintf(`{"name": "gpu-%d", "attributes": {"uuid": {"string": %q}}}`, gpu.Minor, gpu.UUID))
	}
	names = append(names, names[0]+"-mig-1g10gb-19-0")
	devices = append(devices, fmt.Sprintf(`{"name": %q, "attributes": {"uuid": {"string": "MIG-0"}, "parentUUID": {"string": %q}}}`, names[len(gpus)], gpus[0].UUID))
	createForTest(t, fmt.Sprintf(`{"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "repaired"}, "spec": {}}
		{"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "gpu", "namespace": "default"},
			"spec": {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "repaired"}}]}}}}
		{"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": %[1]q}, "spec": {"driver": "gpu.nvidia.com",
			"nodeName": %[1]q, "pool": {"name": %[1]q, "generation": 1, "resourceSliceCount": 1}, "devices": [%s]}}`, node, strings.Join(devices, ",")))
	return names
}

func awaitWords(t *testing.T, what string, want []string, get ...string) {
	t.Helper()
	waitFor(t, what, func() error {
		got := strings.Fields(kubectl(t, append([]string{"get"}, get...)...))
		if slices.Sort(got); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
			return fmt.Errorf("they are %q, want %q", got, want)
		}
		return nil
	})
}

func (s shop) testOneDeviceIsIsolated(t *testing.T) {
	t.Parallel()
	const gpus = 8
	sim := simnode.ForTest(t, simnode.Options{GPUs: gpus})
	s.startAgentFor(t, draNode, sim)
	devices := publishGPUs(t, draNode, sim.GPUs)
	awaitRules := func(want ...string) {
		awaitWords(t, "the devices with a rule", want, "devicetaintrules", "-o", "jsonpath={..deviceSelector.device}")
	}
	awaitAllocated := func(want ...string) {
		awaitWords(t, "the allocated devices", want, "resourceclaims", "-n", "default", "-o", "jsonpath={..results[*].device}")
	}
	s.lieAbout(t, sim.GPUs[1])

	r := repairCase{t, sim, sim.GPUs[0], draNode, s.gate}.raise()
	r.await("to have its reset Job", func(repair v1alpha1.Repair) bool { return repair.Job != "" })
	awaitRules(devices[0], devices[gpus])
	var pods strings.Builder
	for i := range devices {
		fmt.Fprintf(&pods, `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "claims-%d", "namespace": "default", "labels": {"app": "claims"}},
			"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpu"}], "containers": [{"name": "main", "image": "busybox:e2e"}]}}`, i)
	}
	createForTest(t, pods.String())
	awaitWords(t, "two pods to be refused", []string{"Unschedulable", "Unschedulable"}, "pods", "-n", "default", "-l", "app=claims", "-o", "jsonpath={..conditions[*].reason}")
	awaitAllocated(devices[1:gpus]...)
	if node := r.readNode(); isTainted(node) {
		t.Errorf("the whole node has %v", node.Spec.Taints)
	}

	r.order(v1alpha1.Return)
	awaitRules()
	awaitAllocated(devices...)
}

// lieAbout has one node's token report another's GPU as failed. Only the liar is taken out.
func (s shop) lieAbout(t *testing.T, gpu simnode.GPU) {
	t.Helper()
	lie := incidentJSON(`"name": "`+v1alpha1.Name(lyingNode, "lie")+`"`, lyingNode, gpu.UUID)
	_, err := run(strings.NewReader(lie), "kubectl", "--kubeconfig="+nodeKubeconfig(t, lyingNode), "create", "--validate=false", "-f", "-")
	must(t, err)
	r := repairCase{t: t, gpu: gpu, node: lyingNode}
	r.awaitStep(v1alpha1.Draining)
	r.wantNodeOut(v1alpha1.Draining)
}

func (s shop) testHistoryOutlivesTheNode(t *testing.T) {
	t.Parallel()
	sim := simnode.ForTest(t, simnode.Options{GPUs: 2})
	killAgent := s.startAgentFor(t, doomedNode, sim)
	r := repairCase{t: t, sim: sim, gpu: sim.GPUs[1], node: doomedNode}
	must(t, sim.Raise(simnode.Xid{GPU: r.gpu.Index, Code: 79}))
	r.awaitStep(v1alpha1.Rebooting)
	wantDescribed(t, "default", "node/"+doomedNode, "GPURebootRequired", "True")

	t.Log("its repair goes on if it registers again")
	killAgent()
	kubectl(t, "delete", "node", doomedNode)
	r.awaitStep(v1alpha1.Done)
	awaitWords(t, "its slot to go with it", nil, "leases", "-n", helmNamespace, "-o", `jsonpath={.items[?(@.spec.holderIdentity=="`+doomedNode+`")].metadata.name}`)
	must(t, submitObjects([]*corev1.Node{fakeNode(doomedNode, 0)}, "create"))
	killAgent = s.startAgentFor(t, doomedNode, sim)
	r.awaitStep(v1alpha1.Rebooting) // after another drain
	wantDescribed(t, "default", "node/"+doomedNode, "GPURebootRequired", "True")
	r.wantNodeOut(v1alpha1.Rebooting)

	killAgent()
	must(t, os.RemoveAll(sim.StateDir()))
	kubectl(t, "delete", "node", doomedNode)
	incident := r.awaitStep(v1alpha1.Done)
	kubectl(t, "delete", "events", "-n", "default", "--field-selector=involvedObject.name="+doomedNode)
	if incident.Status.NodeGone == nil || incident.Spec.Device.Serial != r.gpu.Serial || !strings.Contains(incident.Spec.Evidence, r.gpu.Serial) {
		t.Errorf("what is left is %+v", incident)
	}
	for _, command := range [][]string{{"history", doomedNode}, {"report"}} {
		told := kubectl(t, append([]string{"gpuwitness"}, command...)...)
		if !hasLine(told, doomedNode, r.gpu.Serial) || !strings.Contains(told, "Xid 79") {
			t.Errorf("%s says:\n%s", command[0], told)
		}
	}
}
