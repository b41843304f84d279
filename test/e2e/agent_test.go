//go:build e2e

package e2e

import (
	"strings"
	"sync"
	"syscall"
	"testing"
)

func TestLosingTheAgentOrTheKubeletRestartsNoWorkload(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 2})
	survivor, untouched := n.deploy(execExample, "survivor"), n.deploy(execExample, "untouched")
	n.settle(survivor, untouched)

	// This comes before any restart of a container. A starting kubelet looks at
	// one of a container's runs at random, and if that one has exited, it rejects
	// the pod for want of a device plugin.
	t.Log("restarting the kubelet")
	mustRun(t, "./cluster.sh", "restart-kubelet")
	wantUndisturbed(t, enoughProbes, survivor, untouched)
	n.waitForAgent()

	// Each new agent will find this fault in the log, and must not charge it again.
	n.raise(survivor.gpu(), 31, survivor.pid())
	survivor.wantRestart()

	t.Log("deleting the agent's pod")
	kubectl(t, "delete", "pod", "-n", agentNamespace, n.agentPod().Name)
	n.waitForAgent()
	wantUndisturbed(t, probesPastBlame, survivor, untouched)

	t.Log("keeping the agent away")
	n.stopAgent()
	wantUndisturbed(t, enoughProbes, survivor, untouched)
	n.startAgent()

	t.Log("freezing the agent")
	thaw := freeze(t, hostPID(t, n.agentPod().Status.ContainerStatuses[0]))
	wantUndisturbed(t, enoughProbes, survivor, untouched)
	thaw()
	n.waitForAgent()

	untouched.wantNeverBlamed()

	t.Log("raising a new fault, which must still be caught")
	n.waitForAgent()
	n.wantHolder(untouched)
	n.raise(untouched.gpu(), 31, untouched.pid())
	untouched.wantRestart()
	wantUndisturbed(t, enoughProbes, survivor, untouched)
}

// freeze stops a process, whose sockets then accept calls and never answer.
func freeze(t *testing.T, pid int) (thaw func()) {
	t.Helper()
	if err := syscall.Kill(pid, syscall.SIGSTOP); err != nil {
		t.Fatal(err)
	}
	thaw = sync.OnceFunc(func() {
		if err := syscall.Kill(pid, syscall.SIGCONT); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(thaw)
	return thaw
}

func TestOnlyTheNodeIsToldWhoHoldsEachGPU(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 3})
	asker, other := n.deploy(execExample, "asker"), n.deploy(execExample, "other")
	n.settle(asker, other) // checks the name of each one's holder, from the node
	kubectl(t, "rollout", "status", "-n", agentNamespace, agentDaemonSet)
	asker.exec("/gpuwitness/gpuwitness-probe", "check")

	fromNode, err := n.gpus()
	if err != nil {
		t.Fatal(err)
	}
	holders := 0
	for _, gpu := range fromNode.GPUs {
		holders += len(gpu.Holders)
	}
	if fromNode.Node != nodeName || holders != 2 {
		t.Errorf("want node %s with 2 holders, got %+v", nodeName, fromNode)
	}

	if table := kubectl(t, "exec", "-n", agentNamespace, agentDaemonSet, "--", "gpuwitness", "gpus"); !strings.Contains(table, asker.pod) {
		t.Errorf("in the agent's pod, gpuwitness gpus leaves out %s:\n%s", asker.pod, table)
	}

	n.raise(other.gpu(), 31, other.pid())
	other.wantRestart()

	private := []string{n.namespace, asker.pod, other.pod, string(other.getPod().UID)}
	for _, route := range []string{"/gpus", "/incidents"} {
		if body := mustRun(t, "curl", "-fsS", "localhost:9479"+route); !strings.Contains(body, other.pod) {
			t.Errorf("from the node, %s leaves out %s:\n%s", route, other.pod, body)
		}
		body := asker.exec("sh", "-c", "wget -qO- http://$GPUWITNESS_HOST:9479"+route)
		if !strings.Contains(body, other.gpu().UUID) {
			t.Errorf("from a pod, %s leaves out %s:\n%s", route, other.gpu().UUID, body)
		}
		for _, name := range private {
			if strings.Contains(body, name) {
				t.Errorf("from a pod, %s gives away %q:\n%s", route, name, body)
			}
		}
	}
}
