//go:build vm

package vm

import (
	"slices"
	"strings"
	"testing"
)

// addSoftRoCE makes rxe0, which is up, and rxe1, which never was. Each is on a veth, whose peer stands for the switch.
const addSoftRoCE = `
	set -e
	modprobe -a veth rdma_rxe ib_uverbs
	for i in 0 1; do
		ip link add roce$i type veth peer name switch$i
		ip link set roce$i up
	done
	ip link set switch0 up
	for i in 0 1; do rdma link add rxe$i type rxe netdev roce$i; done`

// rdmaUser has rxe0 open, as a job does. Being privileged, it needs no device plugin for that.
const rdmaUser = `{"spec": {"terminationGracePeriodSeconds": 0, "containers": [{
	"name": "rank", "image": "busybox:e2e", "securityContext": {"privileged": true},
	"command": ["sh", "-c", "exec sleep 3600 3<>/dev/infiniband/uverbs0"]
}]}}`

func TestASoftRoCEPortThatGoesDownAndFlapsIsToldToThePodThatUsesIt(t *testing.T) {
	n := newNode(t)
	events, before := n.newEvents(), len(n.agent.pastProblems())
	n.exec("sh", "-c", addSoftRoCE)
	n.agent.waitForSources("rdma")
	kubectl(t, "run", "rank", "-n", podNamespace, "--image=busybox:e2e", "--overrides", rdmaUser)
	waitFor(t, "the pod to open the device", func() error {
		_, err := run(nil, "./guest.sh", "exec", "pgrep", "--full", "^sleep 3600")
		return err
	})
	n.agent.waitForProblems()

	n.exec("ip", "link", "set", "switch0", "down")
	n.agent.waitForProblems("nic-port-down nic")
	events.waitFor(nodeName, "GPUNetworkDown", "rxe0")
	events.waitFor("rank", "GPUNetworkDown", "rxe0")
	n.waitForCondition("GPUNetworkProblem", "True")

	n.exec("ip", "link", "set", "switch0", "up")
	events.waitFor("rank", "GPUNetworkRecovered", "rxe0")
	n.waitForCondition("GPUNetworkProblem", "False")

	// While the agent is frozen, only the port's own counter can tell of these. The kernel notices a change once a second.
	signal := n.freezeAgent()
	n.exec("sh", "-c", `for state in down:DOWN up:ACTIVE down:DOWN up:ACTIVE; do
		ip link set switch0 "${state%:*}"
		until grep -q "${state#*:}" /sys/class/infiniband/rxe0/ports/1/state; do sleep 0.2; done
		sleep 1.5
	done`)
	signal("CONT")
	n.agent.waitForProblems("nic-flapping nic")
	events.waitFor("rank", "GPUNetworkDegraded", "flapping")
	table, _ := n.agent.get("/gpus?format=table")
	t.Log(table, n.exec("sh", "-c", "dmesg | grep -i rxe | tail"))

	n.clear("rxe0")
	events.waitFor(nodeName, "GPUNetworkRecovered", "nic-flapping")
	if got := n.agent.pastProblems()[before:]; !slices.Equal(got, []string{"nic-port-down", "nic-flapping"}) {
		t.Errorf("/incidents has %q", got)
	}
	for _, event := range events.list() {
		if strings.Contains(event.Message, "rxe1") {
			t.Errorf("a port that was never up got %s: %s", event.Reason, event.Message)
		}
	}
}
