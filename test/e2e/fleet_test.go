//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// fleetHistory is what the test reads of `history -o json`.
type fleetHistory struct {
	Worst []struct {
		Node, GPU string
		Failures  int
	}
	Incidents []struct {
		From       string
		Codes      []int
		Containers []struct{ Pod, Role string }
	}
}

func TestStatusAndHistoryTellOfTheFleetWithWhateverRightsTheUserHas(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 2})
	holder := n.deploy("holder")
	addUnwatchedFleet(t)
	n.settle(holder)
	pod := n.namespace + "/" + holder.pod
	n.raise(holder.gpu(), 79, 0)

	wantFleetLines(t, []string{"status"},
		[]string{"Problems on 3 of 3 GPU nodes"},
		[]string{nodeName, "has failed", "Xid 79", "Held by " + pod, "reboot"},
		[]string{"kubectl cordon " + nodeName},
		[]string{"fleet-bare", "No agent runs there"},
		[]string{"Could not ask the agent on fleet-cut-off"},
		[]string{"GPUs", "18 present", "1 in use", "2 failed"})
	wantFleetLines(t, []string{"history", "-o", "wide", "-n", n.namespace, "deploy/holder"},
		[]string{"1 incident of Deployment/holder"},
		[]string{"Xid 79", pod + " (victim)", holder.gpu().UUID, "agent"},
		[]string{"Could not ask the agent on fleet-cut-off"})

	t.Log("With only a namespace's rights")
	kubectl(t, "create", "role", "reader", "-n", n.namespace, "--verb=get,list", "--resource=pods,events")
	kubectl(t, "create", "rolebinding", "reader", "-n", n.namespace, "--role=reader", "--serviceaccount="+n.namespace+":default")
	tenant := []string{"--kubeconfig", fleetTokenKubeconfig(t, n.namespace)}
	wantFleetLines(t, append([]string{"status"}, tenant...), []string{"you may not read nodes"})
	wantFleetLines(t, append([]string{"history"}, tenant...), []string{"Xid 79", pod + " (victim)"}, []string{"from Events alone"})
	history := decode[fleetHistory](t, kubectl(t, append([]string{"gpuwitness", "history", "-o", "json"}, tenant...)...))
	if len(history.Incidents) != 1 || history.Incidents[0].From != "events" || len(history.Worst) != 1 || history.Worst[0].GPU != holder.gpu().UUID {
		t.Errorf("the tenant's history is %+v, want one incident from Events, on %s", history, holder.gpu().UUID)
	}

	t.Log("With pods/proxy too, and no pods/portforward")
	kubectl(t, "create", "role", "fleet-proxy", "-n", agentNamespace, "--verb=get,list", "--resource=pods,pods/proxy")
	kubectl(t, "create", "rolebinding", "fleet-proxy", "-n", agentNamespace, "--role=fleet-proxy", "--serviceaccount="+n.namespace+":default")
	t.Cleanup(func() { kubectl(t, "delete", "role,rolebinding", "-n", agentNamespace, "fleet-proxy") })
	wantFleetLines(t, append([]string{"history", "-o", "wide", "--node", nodeName}, tenant...), []string{"Xid 79", "agent"}, []string{"by pods/proxy"})

	t.Log("Completion")
	linkFleetCompleter(t)
	for typed, want := range map[string]string{"sta": "status", "status fleet-b": "fleet-bare", "history -n kube-s": "kube-system", "status -o y": "yaml"} {
		offered := kubectl(t, append([]string{"__complete", "gpuwitness"}, strings.Fields(typed)...)...)
		if !slices.Contains(strings.Fields(offered), want) {
			t.Errorf("for %q, kubectl offers %q, want %q", typed, offered, want)
		}
	}
}

// wantFleetLines waits until the plugin prints a line with each set of words.
func wantFleetLines(t *testing.T, args []string, lines ...[]string) {
	t.Helper()
	var output string
	waitFor(t, "kubectl gpuwitness "+args[0], func() (err error) {
		// New rights take a moment to count.
		if output, err = run(nil, append([]string{"kubectl", "gpuwitness"}, args...)...); err != nil {
			return err
		}
		for _, words := range lines {
			if !hasLine(output, words...) {
				return fmt.Errorf("no line has all of %q in:\n%s", words, output)
			}
		}
		return nil
	})
	t.Logf("$ kubectl gpuwitness %s\n%s", strings.Join(args, " "), output)
}

// addUnwatchedFleet adds a GPU node with no agent, and one with a failed GPU whose
// agent cannot be reached, since the node has no address.
func addUnwatchedFleet(t *testing.T) {
	t.Helper()
	addStandInNodes(t, "fleet-bare", "fleet-cut-off")
	const gpus = `{"status": {"capacity": {"nvidia.com/gpu": 8}, "allocatable": {"nvidia.com/gpu": 8},
		"conditions": [{"type": "GPUProblem", "status": %q, "message": "GPU 1 has failed."}]}}`
	kubectl(t, "patch", "node", "fleet-bare", "--subresource=status", "-p", fmt.Sprintf(gpus, "False"))
	kubectl(t, "patch", "node", "fleet-cut-off", "--subresource=status", "-p", fmt.Sprintf(gpus, "True"))
	// In the agent's own namespace, it would be taken for a pod of the DaemonSet.
	const agent = `{"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "kube-system", "name": "fleet-agent", "labels": {"app.kubernetes.io/name": "gpuwitness"}},
		"spec": {"nodeName": "fleet-cut-off", "hostNetwork": true, "containers": [{"name": "agent", "image": "pause:e2e", "ports": [{"name": "http", "containerPort": 9479}]}]}}`
	t.Cleanup(func() {
		kubectl(t, "delete", "pod", "-n", "kube-system", "fleet-agent", "--force", "--ignore-not-found")
	})
	if _, err := run(strings.NewReader(agent), "kubectl", "create", "-f", "-"); err != nil {
		t.Fatal(err)
	}
	kubectl(t, "patch", "pod", "-n", "kube-system", "fleet-agent", "--subresource=status",
		"-p", `{"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}`)
}

// fleetTokenKubeconfig returns a kubeconfig for a namespace's default account.
func fleetTokenKubeconfig(t *testing.T, namespace string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "kubeconfig")
	if err := os.WriteFile(path, []byte(kubectl(t, "config", "view", "--minify", "--flatten")), 0o600); err != nil {
		t.Fatal(err)
	}
	token := strings.TrimSpace(kubectl(t, "create", "token", "default", "-n", namespace))
	kubectl(t, "config", "--kubeconfig", path, "set-credentials", "tenant", "--token", token)
	kubectl(t, "config", "--kubeconfig", path, "set-context", "--current", "--user=tenant", "--namespace", namespace)
	return path
}

func linkFleetCompleter(t *testing.T) {
	t.Helper()
	plugin, err := exec.LookPath("kubectl-gpuwitness")
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	if err := os.Symlink(plugin, filepath.Join(dir, "kubectl_complete-gpuwitness")); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir+string(os.PathListSeparator)+os.Getenv("PATH"))
}
