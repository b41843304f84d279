//go:build e2e

package e2e

import (
	"slices"
	"testing"
)

func TestPluginClearsAndDrillsOnlyWithTheRightToExec(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 2})
	named := n.deploy("named")
	n.settle(named)
	spare := n.sim.GPUs[0]
	if spare.UUID == named.gpu().UUID {
		spare = n.sim.GPUs[1]
	}
	n.raise(spare, 95, 0)
	n.wantState(spare, "failed")

	namespaces, account := []string{n.namespace, agentNamespace}, "--serviceaccount="+n.namespace+":default"
	grant := func(namespace, name string, rule ...string) {
		kubectl(t, append([]string{"create", "role", name, "-n", namespace}, rule...)...)
		kubectl(t, "create", "rolebinding", name, "-n", namespace, "--role="+name, account)
		t.Cleanup(func() { kubectl(t, "delete", "role,rolebinding", name, "-n", namespace) })
	}
	for _, namespace := range namespaces {
		grant(namespace, "on-call-reads", "--verb=get,list", "--resource=pods")
	}
	config := fleetTokenKubeconfig(t, n.namespace)
	plugin := func(args ...string) (string, error) {
		return run(nil, slices.Concat([]string{"kubectl", "gpuwitness", "--kubeconfig", config}, args)...)
	}
	wantRefusal := func(words string, args ...string) {
		t.Helper()
		waitFor(t, "a refusal with "+words, func() error {
			output, err := plugin(args...)
			if err == nil {
				t.Fatalf("%q succeeded: %s", args, output)
			} else if hasLine(err.Error(), words) {
				return nil
			}
			return err
		})
	}
	wantRefusal("the right to create pods/exec in namespace "+agentNamespace, "clear", nodeName, spare.UUID)
	wantRefusal("the right to create pods/exec in namespace "+agentNamespace, "drill", named.pod)
	n.wantState(spare, "failed")

	grant(agentNamespace, "on-call-acts", "--verb=create", "--resource=pods/exec")
	wantRefusal(`this node has no GPU "--all"`, "clear", nodeName, "--", "--all")
	for _, step := range []struct {
		args []string
		want string
	}{
		{[]string{"gpus", nodeName}, "failed"},
		{[]string{"release", nodeName}, "driver"},
		{[]string{"release", nodeName, "--resume"}, "driver"},
		{[]string{"clear", nodeName, spare.UUID}, "was failed, and is now healthy"},
		{[]string{"drill", named.pod}, "Drill raised"},
	} {
		if output, err := plugin(step.args...); err != nil || !hasLine(output, step.want) {
			t.Fatalf("%q says %q, %v; want %q", step.args, output, err, step.want)
		}
	}
	n.wantState(spare, "healthy")
	if message := named.wantRestart(); !hasLine(message, "Drill") {
		t.Errorf("the termination message is %q, want it to say that this is a drill", message)
	}
}
