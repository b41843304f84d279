//go:build vm

package vm

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	nodeName       = "guest"
	simnodeDir     = "/run/simnode"
	nvmlLibrary    = simnodeDir + "/lib/libnvidia-ml.so.1"
	agentNamespace = "gpuwitness"
	agentDaemonSet = "daemonset/gpuwitness"
	agentLabel     = "gpuwitness.io/enabled"
)

// agentPatch is all that is changed in the shipped manifest: where the stand-in
// for NVML is, and how slow the agent may be before the kubelet restarts it.
const agentPatch = `{"spec": {"template": {"spec": {"containers": [{
	"name": "agent",
	"env": [{"name": "GPUWITNESS_NVML_LIBRARY", "value": "/host` + nvmlLibrary + `"}],
	"livenessProbe": {"timeoutSeconds": 60, "failureThreshold": 30}
}]}}}}`

// Lines as krcReportXid_IMPL prints them, in kernel_rc.c of NVIDIA's open kernel
// modules. The module in the guest puts the writer's pid in place of {pid}.
const (
	xidPrefix = "NVRM: Xid (PCI:0000:19:00): "

	pageFault = xidPrefix + "31, pid={pid}, name=sh, channel 0x00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS " +
		"GPC3 GPCCLIENT_T1_4 faulted @ 0x7f2c_5e000000. Fault is of type FAULT_PDE ACCESS_TYPE_VIRT_READ"
	warpException = xidPrefix + "13, Graphics SM Warp Exception on (GPC 2, TPC 1, SM 0): Out Of Range Address"
	offTheBus     = xidPrefix + "79, GPU has fallen off the bus."
	// channelRemoved, on its own, harms nobody.
	channelRemoved = xidPrefix + "45, pid={pid}, name=sh, channel 0x00000009"
)

// A node is the guest, with the shipped agent running on it.
type node struct {
	t     *testing.T
	agent agent
}

func newNode(t *testing.T) *node {
	t.Helper()
	n := &node{t: t, agent: agent{t: t, port: 9479}}
	t.Cleanup(n.deletePods)
	t.Cleanup(n.explainFailure)
	if kubectl(t, "get", "-n", agentNamespace, agentDaemonSet, "--ignore-not-found") == "" {
		kubectl(t, "apply", "-f", "../../deploy/gpuwitness.yaml")
		kubectl(t, "patch", "-n", agentNamespace, agentDaemonSet, "--patch", agentPatch)
		kubectl(t, "rollout", "status", "-n", agentNamespace, agentDaemonSet)
	}
	n.startAgent()
	n.waitForDevicePlugin()
	return n
}

// exec runs a command in the guest.
func (n *node) exec(command ...string) string {
	n.t.Helper()
	return strings.TrimSpace(mustRun(n.t, append([]string{"./guest.sh", "exec"}, command...)...))
}

// write writes a line to a file in the guest.
func (n *node) write(path, line string) {
	n.t.Helper()
	n.exec("sh", "-c", `echo "$1" >"$0"`, path, line)
}

// log has the kernel log a line, for a process of the host that then exits.
func (n *node) log(line string) {
	n.t.Helper()
	n.write("/proc/fakenvrm", line)
}

// notifyNVML has the stand-in for NVML report an Xid. After a 79, it says that the GPU is lost.
func (n *node) notifyNVML(code int) {
	n.t.Helper()
	n.exec("simnode", "xid", "--dir", simnodeDir, "--gpu", "0", "--via", "nvml", "--code", strconv.Itoa(code))
}

// flushLog returns once the agent has read all that the kernel has logged.
func (n *node) flushLog(a agent) {
	n.t.Helper()
	before := a.count(45)
	n.log(channelRemoved)
	a.waitForCount(45, before+1)
}

// setClock steps the guest's wall clock to so far ahead of the true time.
func (n *node) setClock(ahead time.Duration) {
	n.t.Helper()
	n.exec("date", "--set", fmt.Sprint("@", time.Now().Add(ahead).Unix()))
}

func (n *node) waitForDevicePlugin() {
	n.t.Helper()
	waitFor(n.t, "two shares of the GPU", func() error {
		// Just after a reboot, the Node still shows what it had before.
		if state := n.agent.gpus().DevicePlugin.State; state != "registered" {
			return fmt.Errorf("the device plugin is %s", state)
		}
		status := decode[corev1.Node](n.t, kubectl(n.t, "get", "node", nodeName, "-o", "json")).Status
		if shares := status.Allocatable["nvidia.com/gpu"]; shares.Value() != 2 {
			return fmt.Errorf("the node has %s", &shares)
		}
		return nil
	})
}

func (n *node) startAgent() {
	n.t.Helper()
	kubectl(n.t, "label", "node", nodeName, agentLabel+"=true")
	n.agent.waitForSources("kmsg", "nvml", "podresources", "kubernetes")
}

func (n *node) stopAgent() {
	n.t.Helper()
	kubectl(n.t, "label", "node", nodeName, agentLabel+"-")
	n.waitForNoPods(agentNamespace)
}

func (n *node) agentPID() string {
	n.t.Helper()
	return n.exec("pgrep", "--oldest", "--full", "^/usr/local/bin/gpuwitness agent")
}

// freezeAgent stops the agent's process, until it is sent the signal CONT or KILL.
func (n *node) freezeAgent() (signal func(name string)) {
	n.t.Helper()
	pid := n.agentPID()
	n.exec("kill", "-STOP", pid)
	frozen := true
	signal = func(name string) {
		if frozen {
			frozen = false
			n.exec("kill", "-"+name, pid)
		}
	}
	n.t.Cleanup(func() { signal("CONT") })
	return signal
}

func (n *node) deletePods() {
	n.t.Helper()
	kubectl(n.t, "delete", "pods", "-n", podNamespace, "--all", "--wait=false")
	n.waitForNoPods(podNamespace)
}

func (n *node) waitForNoPods(namespace string) {
	n.t.Helper()
	waitFor(n.t, "the pods of "+namespace+" to go", func() error {
		if names := kubectl(n.t, "get", "pods", "-n", namespace, "-o", "name"); names != "" {
			return fmt.Errorf("these are still there:\n%s", names)
		}
		return nil
	})
}

// explainFailure logs what a person would look at.
func (n *node) explainFailure() {
	if !n.t.Failed() {
		return
	}
	runner.Log(n.t, [][]string{
		{"./guest.sh", "exec", "sh", "-c", "dmesg | tail -n 40"},
		{"./guest.sh", "exec", "journalctl", "--lines=60"},
		{"./guest.sh", "exec", "busybox", "wget", "-qO-", "http://localhost:9479/gpus", "http://localhost:9479/incidents"},
		{"kubectl", "logs", "-n", agentNamespace, agentDaemonSet, "--tail=100"},
		{"kubectl", "describe", "pods", "--all-namespaces"},
	})
}
