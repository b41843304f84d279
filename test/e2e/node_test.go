//go:build e2e

package e2e

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

const (
	manifest       = "../../deploy/gpuwitness.yaml"
	agentNamespace = "gpuwitness"
	agentDaemonSet = "daemonset/gpuwitness"
	agentStateDir  = "/var/lib/gpuwitness"
	agentLabel     = "gpuwitness.io/enabled"
)

// A node is the cluster's one node, with new GPUs, a new agent and a namespace
// for one test. Tests therefore run one at a time, and in any order.
type node struct {
	t         *testing.T
	sim       *simnode.Node
	namespace string
	// namespaces has that one, and any more of the test's.
	namespaces []string
}

type nodeOptions struct {
	gpus        int
	replicas    int    // how many pods may time-slice each GPU; by default one
	podSecurity string // by default restricted
	logIsPipe   bool   // so that, as with the kernel's log, a line wakes its reader

	// ownPlugin starts the device plugin in place of the usual one. It runs before
	// the agent, which would rightly miss the plugin of an earlier test.
	ownPlugin func(*node)
}

// gpusReply is what the tests read of /gpus. It is spelled out here, so that a
// change to the agent's own types cannot go unnoticed.
type gpusReply struct {
	Node    string `json:"node"`
	Sources map[string]struct {
		State  string `json:"state"`
		Detail string `json:"detail"`
	} `json:"sources"`
	DevicePlugin struct {
		State  string    `json:"state"`
		Detail string    `json:"detail"`
		Since  time.Time `json:"since"`
	} `json:"devicePlugin"`
	GPUs []gpuReply `json:"gpus"`
}

type gpuReply struct {
	UUID    string         `json:"uuid"`
	State   string         `json:"state"`
	Xids    map[string]int `json:"xids"`
	Holders []holderReply  `json:"holders"`
}

type holderReply struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	UID       string `json:"uid"`
	Container string `json:"container"`
}

func newNode(t *testing.T, options nodeOptions) *node {
	t.Helper()
	// A file, like the kernel's log, keeps what is written while no agent reads.
	sim, err := simnode.Create(t.TempDir(), simnode.Options{GPUs: options.gpus, LogFile: !options.logIsPipe})
	if err != nil {
		t.Fatal(err)
	}
	n := &node{t: t, sim: sim}
	if options.ownPlugin != nil {
		options.ownPlugin(n)
	} else {
		n.startPlugin(max(options.replicas, 1))
	}
	n.createNamespace(cmp.Or(options.podSecurity, "restricted"))
	t.Cleanup(n.tearDown)
	t.Cleanup(n.explainFailure)
	n.installAgent()
	n.startAgent()
	return n
}

func (n *node) startPlugin(replicas int) {
	n.t.Helper()
	ctx, stop := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- n.sim.RunPlugin(ctx, "/var/lib/kubelet", replicas, slog.New(slog.DiscardHandler)) }()
	n.t.Cleanup(func() {
		stop()
		if err := <-done; err != nil {
			n.t.Errorf("device plugin: %v", err)
		}
		n.waitForAllocatable(0)
	})
	n.waitForAllocatable(len(n.sim.GPUs) * replicas)
}

func (n *node) waitForAllocatable(want int) {
	n.t.Helper()
	waitFor(n.t, fmt.Sprint(want, " allocatable GPUs"), func() error {
		status := decode[corev1.Node](n.t, kubectl(n.t, "get", "node", nodeName, "-o", "json")).Status
		if got := status.Allocatable[simnode.GPUResource]; got.Value() != int64(want) {
			return fmt.Errorf("the node has %s", &got)
		}
		return nil
	})
}

func (n *node) createNamespace(podSecurity string) {
	n.t.Helper()
	n.namespace = n.addNamespace(podSecurity)
}

func (n *node) addNamespace(podSecurity string) string {
	n.t.Helper()
	created, err := run(strings.NewReader(`{"apiVersion": "v1", "kind": "Namespace", "metadata": {"generateName": "team-"}}`),
		"kubectl", "create", "-f", "-", "-o", "jsonpath={.metadata.name}")
	if err != nil {
		n.t.Fatal(err)
	}
	n.namespaces = append(n.namespaces, created)
	n.t.Cleanup(func() { kubectl(n.t, "delete", "namespace", created, "--wait=false", "--ignore-not-found") })
	kubectl(n.t, "label", "namespace", created, "pod-security.kubernetes.io/enforce="+podSecurity)
	kubectl(n.t, "wait", "-n", created, "--for=create", "serviceaccount/default", "--timeout=100s")
	return created
}

// installAgent applies the shipped manifest, and changes only the stand-ins'
// paths. No agent starts until the node has its label.
func (n *node) installAgent() {
	n.t.Helper()
	kubectl(n.t, "apply", "-f", manifest)
	kubectl(n.t, "set", "env", "-n", agentNamespace, agentDaemonSet,
		"GPUWITNESS_KMSG="+filepath.Join("/host", n.sim.Kmsg()),
		"GPUWITNESS_NVML_LIBRARY="+filepath.Join("/host", n.sim.Library()))
	kubectl(n.t, "rollout", "status", "-n", agentNamespace, agentDaemonSet)
}

func (n *node) startAgent() {
	n.t.Helper()
	kubectl(n.t, "label", "node", nodeName, agentLabel+"=true")
	n.waitForAgent()
}

func (n *node) stopAgent() {
	n.t.Helper()
	kubectl(n.t, "label", "node", nodeName, agentLabel+"-")
	waitForNoPods(n.t, agentNamespace)
}

// waitForAgent waits until the agent sees every GPU and every source works.
func (n *node) waitForAgent() {
	n.t.Helper()
	waitFor(n.t, "the agent", func() error {
		reply, err := n.gpus()
		if err != nil {
			return err
		}
		for _, name := range []string{"kmsg", "nvml", "podresources", "kubernetes"} {
			if source := reply.Sources[name]; source.State != "ok" {
				return fmt.Errorf("source %s is %q: %s", name, source.State, source.Detail)
			}
		}
		if len(reply.GPUs) != len(n.sim.GPUs) {
			return fmt.Errorf("it sees %d GPUs of %d", len(reply.GPUs), len(n.sim.GPUs))
		}
		return nil
	})
}

func (n *node) agentPod() corev1.Pod {
	n.t.Helper()
	return agentPodIn(n.t, agentNamespace)
}

func agentPodIn(t *testing.T, namespace string) (pod corev1.Pod) {
	t.Helper()
	waitFor(t, "the agent's pod", func() error {
		pods := listPods(t, namespace, "--selector=app.kubernetes.io/name=gpuwitness", "--field-selector=status.phase=Running")
		if len(pods) != 1 {
			return fmt.Errorf("%d are running", len(pods))
		}
		pod = pods[0]
		return nil
	})
	return pod
}

// explainFailure logs what a person would look at.
func (n *node) explainFailure() {
	if !n.t.Failed() && os.Getenv("E2E_EXPLAIN") == "" {
		return
	}
	runner.Log(n.t, [][]string{
		{"cat", n.sim.Kmsg()},
		{"curl", "-sS", "-m", "5", "localhost:9479/gpus", "localhost:9479/incidents"},
		{"kubectl", "logs", "-n", agentNamespace, agentDaemonSet, "--tail=200"},
		{"kubectl", "describe", "pods", "-n", agentNamespace},
		{"kubectl", "describe", "deployments,pods", "-n", n.namespace},
		{"kubectl", "describe", "node", nodeName},
		{"kubectl", "events", "-n", n.namespace},
	})
}

// tearDown leaves nothing that the next test could take for its own.
func (n *node) tearDown() {
	for _, pod := range listPods(n.t, agentNamespace) {
		for _, container := range pod.Status.ContainerStatuses {
			if container.RestartCount > 0 {
				n.t.Errorf("the agent was restarted: %v", container.LastTerminationState.Terminated)
			}
		}
	}
	kubectl(n.t, "delete", "deployments", "-n", n.namespace, "--all")
	n.stopAgent()
	waitForNoPods(n.t, n.namespace)
	kubectl(n.t, "delete", "--raw", "/api/v1/namespaces/default/events")
	if err := os.RemoveAll(agentStateDir); err != nil {
		n.t.Error(err)
	}
}

func (n *node) gpus() (gpusReply, error) {
	n.t.Helper()
	body, err := run(nil, "curl", "-fsS", "-m", "30", "localhost:9479/gpus")
	if err != nil {
		return gpusReply{}, err
	}
	return decode[gpusReply](n.t, body), nil
}

// waitForGPU waits until check accepts what /gpus says of one GPU.
func (n *node) waitForGPU(gpu simnode.GPU, check func(gpuReply) error) {
	n.t.Helper()
	waitFor(n.t, "/gpus on "+gpu.UUID, func() error {
		reply, err := n.gpus()
		if err != nil {
			return err
		}
		for _, shown := range reply.GPUs {
			if shown.UUID == gpu.UUID {
				return check(shown)
			}
		}
		return fmt.Errorf("it is not among the %d GPUs", len(reply.GPUs))
	})
}

func (n *node) wantState(gpu simnode.GPU, want string) {
	n.t.Helper()
	n.waitForGPU(gpu, func(shown gpuReply) error {
		if shown.State != want {
			return fmt.Errorf("its state is %q, want %q", shown.State, want)
		}
		return nil
	})
}

// raise reports an Xid in both the kernel log and NVML, and waits until the
// agent has counted it. A pid of 0 names no process.
func (n *node) raise(gpu simnode.GPU, code, pid int) {
	n.t.Helper()
	key := strconv.Itoa(code)
	var before int
	n.waitForGPU(gpu, func(shown gpuReply) error {
		before = shown.Xids[key]
		return nil
	})
	if err := n.sim.Raise(simnode.Xid{GPU: gpu.Index, Code: code, PID: pid}); err != nil {
		n.t.Fatal(err)
	}
	n.waitForGPU(gpu, func(shown gpuReply) error {
		if got := shown.Xids[key]; got != before+1 {
			return fmt.Errorf("Xid %d is counted %d times, want %d", code, got, before+1)
		}
		return nil
	})
}
