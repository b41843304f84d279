//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

func TestLosingTheAgentOrTheKubeletRestartsNoWorkload(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 2})
	survivor, untouched := n.deploy("survivor"), n.deploy("untouched")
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
	asker, other := n.deploy("asker"), n.deploy("other")
	n.settle(asker, other) // checks the name of each one's holder, from the node
	kubectl(t, "rollout", "status", "-n", agentNamespace, agentDaemonSet)
	asker.exec("/gpuwitness/gpuwitness-probe", "check", "--timeout=1m")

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
	for _, route := range []string{"/gpus", "/incidents", "/metrics"} {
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

	wantVerdictsOnlyForTheirOwnPod(t, asker, other)
	wantNamesInMetricsForTheToken(t, asker, other)
}

func wantVerdictsOnlyForTheirOwnPod(t *testing.T, asker, other *workload) {
	t.Helper()
	query := func(pod string) string { return "/probe/live?namespace=" + asker.namespace + "&pod=" + pod }
	fromPod := func(pod string) string {
		return asker.exec("sh", "-c", `wget -SqO- "http://$GPUWITNESS_HOST:9479`+query(pod)+`" 2>&1 | grep -v Date:`)
	}
	if own := fromPod(asker.pod); !hasLine(own, "X-Gpuwitness-Verdict: ok") {
		t.Errorf("a pod that gives its own name gets:\n%s", own)
	}
	guess, nobody := fromPod(other.pod), fromPod("no-such-pod")
	if guess != nobody || !hasLine(guess, "200 OK") || !hasLine(guess, "X-Gpuwitness-Verdict: unknown") {
		t.Errorf("a neighbour's name gets:\n%s\nand that of no pod:\n%s", guess, nobody)
	}
	// The kubelet may call any of the node's addresses.
	for _, host := range []string{"localhost", asker.getPod().Status.HostIP} {
		if answer := mustRun(t, "curl", "-si", "--noproxy", "*", net.JoinHostPort(host, "9479")+query(asker.pod)); !hasLine(answer, "X-Gpuwitness-Verdict: ok") {
			t.Errorf("the node, at %s, gets:\n%s", host, answer)
		}
	}
}

// wantNamesInMetricsForTheToken makes the Secret while the agent runs, as the manual says to.
func wantNamesInMetricsForTheToken(t *testing.T, asker, other *workload) {
	t.Helper()
	const secret, token = "gpuwitness-metrics", "only-for-this-test"
	isTold := func(token string) bool {
		return strings.Contains(asker.exec("sh", "-c", `wget -qO- --header "Authorization: Bearer `+token+`" http://$GPUWITNESS_HOST:9479/metrics`), other.pod)
	}
	kubectl(t, "create", "secret", "generic", "-n", agentNamespace, secret, "--from-literal=token="+token)
	t.Cleanup(func() { kubectl(t, "delete", "secret", "-n", agentNamespace, secret) })
	waitFor(t, "the token to reach the agent", func() error {
		// A change to the pod spares the wait for the kubelet's next round.
		kubectl(t, "annotate", "pods", "-n", agentNamespace, "--all", "--overwrite", fmt.Sprint("poked=", time.Now().UnixNano()))
		if !isTold(token) {
			return errors.New("/metrics names no pod")
		}
		return nil
	})
	if isTold("another") {
		t.Error("any token shows pod names")
	}
}
