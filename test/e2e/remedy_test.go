//go:build e2e

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/agent"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	remediesManifest = "../../deploy/remedies.yaml"
	standInLabel     = "example.com/stand-in"
)

// addStandInNodes adds Nodes that look Ready until the test ends. They have no
// kubelet and no room, so no pod goes there.
func addStandInNodes(t *testing.T, names ...string) {
	t.Helper()
	var nodes strings.Builder
	for _, name := range names {
		fmt.Fprintf(&nodes, `{"apiVersion": "v1", "kind": "Node", "metadata": {"name": %q, "labels": {%q: "true"}},
			"status": {"conditions": [{"type": "Ready", "status": "True"}]}}`, name, standInLabel)
	}
	beatFor(t, names)
	t.Cleanup(func() { kubectl(t, "delete", "nodes", "-l", standInLabel, "--wait=false") })
	if _, err := run(strings.NewReader(nodes.String()), "kubectl", "create", "-f", "-"); err != nil {
		t.Fatal(err)
	}
	waitFor(t, "the stand-in nodes to be schedulable", func() error {
		if taints := kubectl(t, "get", "nodes", "-l", standInLabel, "-o", "jsonpath={..taints}"); taints != "" {
			return fmt.Errorf("they have %s", taints)
		}
		return nil
	})
}

// enableRemedies follows the manual, with a budget of no nodes.
func (n *node) enableRemedies() {
	n.t.Helper()
	kubectl(n.t, "apply", "-f", remediesManifest)
	n.stopAgent()
	kubectl(n.t, "set", "env", "-n", agentNamespace, agentDaemonSet, "GPUWITNESS_REMEDY=taint,evict", "GPUWITNESS_REMEDY_BUDGET=0")
	n.t.Cleanup(func() {
		kubectl(n.t, "delete", "-f", remediesManifest)
		kubectl(n.t, "set", "env", "-n", agentNamespace, agentDaemonSet, "GPUWITNESS_REMEDY-", "GPUWITNESS_REMEDY_BUDGET-")
		kubectl(n.t, "delete", "leases", "-n", agentNamespace, "--all")
		_, _ = run(nil, "kubectl", "taint", "node", nodeName, ourTaint+"-") // only a failed test leaves it
	})
	n.startAgent()
}

func awaitTaint(t *testing.T, want bool) {
	t.Helper()
	waitFor(t, "the taint", func() error {
		if got := isTainted(readNode(t)); got != want {
			return fmt.Errorf("tainted is %t, want %t", got, want)
		}
		return nil
	})
}

func awaitSlots(t *testing.T, namespace string, want int) {
	t.Helper()
	waitFor(t, fmt.Sprint(want, " slots of the budget to be held"), func() error {
		if holders := kubectl(t, "get", "leases", "-n", namespace, "--field-selector=metadata.name!=gpuwitness-controller", "-o", "jsonpath={..holderIdentity}"); len(strings.Fields(holders)) != want {
			return fmt.Errorf("the holders are %q", holders)
		}
		return nil
	})
}

// deployWithoutProbe runs a Deployment that asks to be evicted instead.
func (n *node) deployWithoutProbe(name string) *workload {
	n.t.Helper()
	deployment := fmt.Sprintf(`{"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": %[1]q}, "spec": {
		"selector": {"matchLabels": {"app": %[1]q}},
		"template": {"metadata": {"labels": {"app": %[1]q}, "annotations": {"gpuwitness.io/on-fault": "evict"}}, "spec": {"containers": [{
			"name": "main", "image": "busybox:e2e", "command": ["sh", "-c", "trap 'exit 143' TERM; sleep 3600 & wait"],
			"resources": {"limits": {"nvidia.com/gpu": 1}}}]}}}}`, name)
	if _, err := run(strings.NewReader(deployment), "kubectl", "apply", "-n", n.namespace, "-f", "-"); err != nil {
		n.t.Fatal(err)
	}
	return &workload{t: n.t, namespace: n.namespace, name: name}
}

// forbidEviction makes a PodDisruptionBudget of the workload's name, which its one pod cannot meet.
// With a minimum of 1, a pod that has just turned unready may go until the budget's status shows that.
func (w *workload) forbidEviction() {
	w.t.Helper()
	kubectl(w.t, "create", "pdb", w.name, "-n", w.namespace, "--selector=app="+w.name, "--min-available=2")
}

func TestRemediesGetWorkOffADeadGPUOnlyWhenThatIsSafe(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 3, podSecurity: "baseline"})
	addForeignMarks(t)
	n.enableRemedies()
	probeless := n.deployWithoutProbe("probeless")
	probeless.waitForPod()
	server := n.deploy("server")
	server.forbidEviction()
	n.settle(server) // by then the other is old enough too
	dead, onNode := server.gpu(), "node/"+nodeName

	// On a healthy GPU, a pod that asked is replaced, with no taint and no budget.
	gpu, err := n.sim.FindGPU(strings.TrimSpace(probeless.exec("sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES")))
	if err != nil {
		t.Fatal(err)
	}
	n.raise(gpu, 31, probeless.pid())
	wantDescribed(t, n.namespace, onNode, "GPUPodEvicted", probeless.pod, "Xid 31")
	probeless.awaitSuccessor()
	awaitTaint(t, false)
	awaitSlots(t, agentNamespace, 0)

	n.raise(dead, 79, 0)
	wantDescribed(t, n.namespace, onNode, "GPURemedyRefused", "budget of 0 is used up")

	n.stopAgent()
	kubectl(t, "set", "env", "-n", agentNamespace, agentDaemonSet, "GPUWITNESS_REMEDY_BUDGET-")
	n.startAgent()
	wantDescribed(t, n.namespace, onNode, "GPURemedyRefused", "last schedulable node")
	awaitTaint(t, false)

	addStandInNodes(t, "spare")
	wantDescribed(t, n.namespace, onNode, "GPUNodeTainted", dead.UUID)
	awaitTaint(t, true)
	server.wantDescribed("GPURemedyRefused", "PodDisruptionBudget", "server")

	// A new agent takes back nothing, and carries on.
	problem := awaitCondition(t, "GPUProblem", "True")
	n.stopAgent()
	n.startAgent()
	if pod := server.getPod(); pod.DeletionTimestamp != nil {
		t.Fatalf("%s was evicted against its PodDisruptionBudget", pod.Name)
	}
	kubectl(t, "delete", "pdb", "server", "-n", n.namespace)
	wantDescribed(t, n.namespace, onNode, "GPUPodEvicted", server.pod, dead.UUID)
	waitFor(t, "the server's only pod to be one that the taint keeps off", func() error {
		pods := listPods(t, n.namespace, "-l", "app=server")
		if len(pods) != 1 || pods[0].Spec.NodeName != "" || !hasLine(fmt.Sprint(pods[0].Status.Conditions), "untolerated taint") {
			return fmt.Errorf("it has %d pods", len(pods))
		}
		return nil
	})
	if now := awaitCondition(t, "GPUProblem", "True"); !now.LastTransitionTime.Equal(&problem.LastTransitionTime) {
		t.Errorf("the agent's restart moved lastTransitionTime from %v to %v", problem.LastTransitionTime, now.LastTransitionTime)
	}
	if described := kubectl(t, "describe", onNode); hasLine(described, "GPUNodeUntainted") {
		t.Errorf("the agent's restart lifted the taint:\n%s", described)
	}
	awaitSlots(t, agentNamespace, 1)

	n.repair(dead)
	awaitTaint(t, false)
	awaitSlots(t, agentNamespace, 0)
	server.awaitSuccessor()
	if pod := probeless.getPod(); pod.DeletionTimestamp != nil {
		t.Errorf("%s, on a healthy GPU, was evicted", pod.Name)
	}
}

// A member is a real agent, in this process, on a simulated node of its own.
type member struct {
	sim      *simnode.Node
	stateDir string
}

func startMember(t *testing.T, name string, budget int) member {
	t.Helper()
	sim := simnode.ForTest(t, simnode.Options{GPUs: 2})
	config := agent.DefaultConfig()
	config.NodeName, config.Listen, config.Kubeconfig, config.Log = name, "127.0.0.1:0", os.Getenv("KUBECONFIG"), slog.New(slog.DiscardHandler)
	config.Kmsg, config.NVMLLibrary, config.StateDir = sim.Kmsg(), agent.Off, sim.StateDir()
	config.PodResourcesDir, config.DevicePluginsDir = sim.PodResourcesDir(), sim.DevicePluginsDir()
	config.ProcRoot, config.SysRoot = sim.ProcRoot(), sim.SysRoot()
	config.Remedy, config.RemedyBudget = "taint,evict", strconv.Itoa(budget)
	config.CRISocket = agent.Off
	done := make(chan error)
	go func() { done <- agent.Run(t.Context(), config) }()
	t.Cleanup(func() {
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	return member{sim, config.StateDir}
}

func clearUpAfterMembers(t *testing.T) {
	t.Helper()
	t.Cleanup(func() {
		kubectl(t, "delete", "--raw", "/apis/coordination.k8s.io/v1/namespaces/default/leases")
		kubectl(t, "delete", "--raw", "/api/v1/namespaces/default/events")
	})
}

func TestRemediesMoveAPodThatNamesItsNodeOnlyOnceTheGPUIsWithheld(t *testing.T) {
	addStandInNodes(t, "lone")
	clearUpAfterMembers(t)
	m := startMember(t, "lone", 1)
	uid := kubectl(t, "run", "pinned", "-n", "default", "--image=busybox:e2e", "--annotations=gpuwitness.io/on-fault=evict",
		`--overrides={"spec": {"nodeName": "lone"}}`, "-o", "jsonpath={.metadata.uid}")
	t.Cleanup(func() { kubectl(t, "delete", "pod", "pinned", "-n", "default", "--force") })
	deletedAt := func(pod string) string {
		return kubectl(t, "get", "pod", pod, "-n", "default", "-o", "jsonpath={.metadata.deletionTimestamp}")
	}
	must(t, m.sim.Kubelet.AddPod(simnode.Pod{
		Namespace: "default", Name: "pinned", UID: uid, Containers: []simnode.Container{{Name: "pinned", Devices: []string{m.sim.GPUs[0].UUID}}},
	}))
	ignored := m.shareWithIgnoredPod(t)
	wantDescribed(t, "default", "node/lone", "GPUProblem", "False")

	must(t, m.sim.Raise(simnode.Xid{Code: 79, Via: simnode.ViaLog}))
	wantDescribed(t, "default", "node/lone", "GPUNodeTainted")
	wantDescribed(t, "default", "pod/pinned", "GPURemedyRefused", "names its node")
	if at := deletedAt("pinned"); at != "" {
		t.Fatalf("it was evicted at %s, while its GPU was still offered", at)
	}

	must(t, m.sim.Kubelet.Offer(simnode.GPUResource, m.sim.GPUs[1].UUID))
	wantDescribed(t, "default", "pod/pinned", "GPUPodEvicted")
	if deletedAt("pinned") == "" {
		t.Error("it was not evicted")
	}
	wantDescribed(t, "default", "pod/"+ignored, "GPURemedyRefused", "on-fault: ignore")
	if at := deletedAt(ignored); at != "" {
		t.Errorf("a pod that asked to be left alone was evicted at %s", at)
	}
}

// shareWithIgnoredPod gives the first GPU of node lone to a Job's pod too, which
// only its annotation keeps from eviction. It returns the pod's name.
func (m member) shareWithIgnoredPod(t *testing.T) (name string) {
	t.Helper()
	const job = `{"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "ignored"}, "spec": {"backoffLimit": 0, "template": {
		"metadata": {"annotations": {"gpuwitness.io/on-fault": "ignore"}},
		"spec": {"nodeName": "lone", "restartPolicy": "Never", "containers": [{"name": "main", "image": "busybox:e2e"}]}}}}`
	if _, err := run(strings.NewReader(job), "kubectl", "create", "-n", "default", "-f", "-"); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		kubectl(t, "delete", "job", "ignored", "-n", "default", "--wait=false")
		kubectl(t, "delete", "pods", "-l", "job-name=ignored", "-n", "default", "--force", "--wait=false")
	})
	waitFor(t, "the Job's pod", func() error {
		made := listPods(t, "default", "-l", "job-name=ignored")
		if len(made) == 0 {
			return errors.New("it has none")
		}
		name = made[0].Name
		return m.sim.Kubelet.AddPod(simnode.Pod{
			Namespace: "default", Name: name, UID: string(made[0].UID),
			Containers: []simnode.Container{{Name: "main", Devices: []string{m.sim.GPUs[0].UUID + "::1"}}},
		})
	})
	return name
}

// watchMostTainted follows every change to the stand-in nodes, in order.
func watchMostTainted(t *testing.T) *atomic.Int64 {
	t.Helper()
	watch := exec.CommandContext(t.Context(), "kubectl", "get", "nodes", "-l", standInLabel, "--watch", "-o", "json")
	changes, err := watch.StdoutPipe()
	if err == nil {
		err = watch.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = watch.Wait() })
	var most atomic.Int64
	go func() {
		tainted := map[string]bool{}
		for decoder := json.NewDecoder(changes); ; {
			var node corev1.Node
			if decoder.Decode(&node) != nil {
				return
			}
			if tainted[node.Name] = true; !isTainted(node) {
				delete(tainted, node.Name)
			}
			most.Store(max(most.Load(), int64(len(tainted))))
		}
	}()
	return &most
}

func TestTwentyAgentsThatFailAtOnceNeverExceedTheBudget(t *testing.T) {
	const fleet, budget = 20, 3
	names := make([]string, fleet)
	for i := range names {
		names[i] = fmt.Sprint("fleet-", i)
	}
	addStandInNodes(t, names...)
	clearUpAfterMembers(t)
	most, members := watchMostTainted(t), map[string]member{}
	for _, name := range names {
		members[name] = startMember(t, name, budget)
	}
	nodesWhere := func(what string, want int, is func(corev1.Node) bool) (found []string) {
		waitFor(t, fmt.Sprint(want, " nodes ", what), func() error {
			found = nil
			for _, node := range decode[corev1.NodeList](t, kubectl(t, "get", "nodes", "-l", standInLabel, "-o", "json")).Items {
				if is(node) {
					found = append(found, node.Name)
				}
			}
			if len(found) != want {
				return fmt.Errorf("there are %q", found)
			}
			return nil
		})
		return found
	}
	nodesWhere("with an agent", fleet, func(node corev1.Node) bool { return strings.Contains(node.Status.String(), "GPUProblem") })

	for _, m := range members {
		if err := m.sim.Raise(simnode.Xid{Code: 79, Via: simnode.ViaLog}); err != nil {
			t.Fatal(err)
		}
	}
	waitFor(t, "all the others to say why they wait", func() error {
		refusals := kubectl(t, "get", "events", "-n", "default", "--field-selector=reason=GPURemedyRefused", "-o", "jsonpath={..message}")
		if got := strings.Count(refusals, "budget of 3 is used up"); got != fleet-budget {
			return fmt.Errorf("%d have: %s", got, refusals)
		}
		return nil
	})
	first := nodesWhere("tainted", budget, isTainted)

	// Those that recover make way for as many others.
	for _, name := range first {
		if _, err := (api.Admin{StateDir: members[name].stateDir}).Clear(t.Context(), api.ClearRequest{All: true}); err != nil {
			t.Fatal(err)
		}
	}
	nodesWhere("tainted in their place", budget, func(node corev1.Node) bool {
		return isTainted(node) && !slices.Contains(first, node.Name)
	})
	awaitSlots(t, "default", budget)
	waitFor(t, "the watch to catch up", func() error {
		if got := most.Load(); got < budget {
			return fmt.Errorf("it has seen %d tainted nodes", got)
		}
		return nil
	})
	if got := most.Load(); got != budget {
		t.Errorf("at most %d nodes were tainted at once, want %d", got, budget)
	}
}
