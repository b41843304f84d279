//go:build vm

package vm

import (
	"net/url"
	"testing"
)

func TestAnAgentInANestedPIDNamespaceConvictsNobodyByTheLogsPIDs(t *testing.T) {
	n := newNode(t)
	culprit, neighbour := n.startPods(unprobed)

	// In the new namespace, the culprit's pid belongs to a process of the neighbour's.
	nested := agent{t: t, port: 9480}
	n.exec("cp", "-rT", "/proc/"+n.agentPID()+"/root/usr/local/bin", "/run/nested")
	n.exec("systemd-run", "--unit=nested", "--collect", "unshare", "--pid", "--fork", "--kill-child", "--mount-proc",
		"sh", "/opt/nested-agent.sh", culprit.pid(), neighbour.cgroup(),
		"/run/nested/gpuwitness", "agent", "--listen=:9480", "--kube=off", "--state-dir=/run/nested/state", "--nvml-library="+nvmlLibrary)
	t.Cleanup(func() { n.exec("sh", "-c", "systemctl stop nested && rm -r /run/nested") })
	nested.waitForSources("kmsg", "nvml", "podresources")
	nested.waitForHolders(culprit, neighbour)
	n.flushLog(nested)
	before := nested.count(31)

	culprit.log(pageFault)

	nested.waitForCount(31, before+1)
	culprit.wantVerdict("fail") // the agent on the host can tell
	query := url.Values{"namespace": {podNamespace}, "pod": {neighbour.name}, "container": {containerName}, "age": {"3600"}}
	if nested.verdict(query) == "fail" {
		t.Error("the nested agent fails the neighbour")
	}
	neighbour.wantNeverBlamed(nested)
}
