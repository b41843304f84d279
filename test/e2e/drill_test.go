//go:build e2e

package e2e

import "testing"

func TestDrillRestartsTheNamedPodOnceAndChangesNothingElse(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 1, replicas: 2})
	named, neighbour := n.deploy("named"), n.deploy("neighbour", "--fail-on=any")
	n.settle(named, neighbour)

	kubectl(t, "exec", "-n", agentNamespace, agentDaemonSet, "--", "gpuwitness", "drill", n.namespace+"/"+named.pod)

	if message := named.wantRestart(); !hasLine(message, "Drill") {
		t.Errorf("the termination message is %q, want it to say that this is a drill", message)
	}
	wantUndisturbed(t, enoughProbes, named, neighbour)
	named.wantReady(true)
	named.wantDescribed("GPUDrill", "drill")
	named.wantNeverBlamed()
	wantDescribed(t, n.namespace, "node/"+nodeName, "GPUDrill", named.pod)
	n.wantState(named.gpu(), "healthy")

	const alarms = `jsonpath={range .items[*]}{.spec.taints} {.status.conditions[?(@.status=="True")].type} {end}`
	got := kubectl(t, "get", "node/"+nodeName, "pod/"+named.pod, "-n", n.namespace, "-o", alarms)
	if !hasLine(got, "Ready") || hasLine(got, "GPU") || hasLine(got, "gpuwitness") {
		t.Errorf("the node's and the pod's taints and true conditions are %q", got)
	}
}
