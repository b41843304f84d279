//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

// agentKubeconfig returns a kubeconfig with the very token that the kubelet gave a pod.
func agentKubeconfig(t *testing.T, pod corev1.Pod) string {
	t.Helper()
	mounts, _ := filepath.Glob("/var/lib/kubelet/pods/" + string(pod.UID) + "/volumes/kubernetes.io~projected/kube-api-access-*")
	if len(mounts) != 1 {
		t.Fatalf("the agent's token is in %q", mounts)
	}
	path := filepath.Join(t.TempDir(), "kubeconfig")
	config := fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "agent",
		"contexts": [{"name": "agent", "context": {"cluster": "e2e", "user": "agent"}}],
		"clusters": [{"name": "e2e", "cluster": {"server": %q, "certificate-authority": "%[2]s/ca.crt"}}],
		"users": [{"name": "agent", "user": {"tokenFile": "%[2]s/token"}}]}`,
		kubectl(t, "config", "view", "-o", "jsonpath={.clusters[0].cluster.server}"), mounts[0])
	if err := os.WriteFile(path, []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// A tokenWrite is a kubectl command, and words of its refusal if it is refused.
type tokenWrite struct {
	command, body string
	refusal       string
}

// try changes nothing, since admission judges a dry run as it does a write.
func (w tokenWrite) try(kubeconfig string) error {
	args := append([]string{"kubectl", "--kubeconfig=" + kubeconfig}, strings.Fields(w.command)...)
	if !strings.Contains(w.command, "dryRun=All") {
		args = append(args, "--dry-run=server")
	}
	if slices.Contains(args, "patch") {
		args = append(args, "--patch", w.body)
	}
	_, err := run(strings.NewReader(w.body), args...)
	if w.refusal == "" {
		return err
	}
	if err == nil || !strings.Contains(err.Error(), w.refusal) {
		return fmt.Errorf("kubectl %s %s: want a refusal with %q, got: %w", w.command, w.body, w.refusal, err)
	}
	return nil
}

func tokenWrites(ownPod corev1.Pod) []tokenWrite {
	condition := func(name string) string {
		return `{"status": {"conditions": [{"type": "` + name + `", "status": "False", "message": "new"}]}}`
	}
	addTaint := func(key, effect string) string {
		return `[{"op": "add", "path": "/spec/taints/-", "value": {"key": "` + key + `", "effect": "` + effect + `"}}]`
	}
	event := func(from, about, reason string) string {
		return fmt.Sprintf(`{"apiVersion": "v1", "kind": "Event", "metadata": {"name": "new", "namespace": "default"},
			"involvedObject": {"kind": "Node", "name": %[2]q}, "reason": %[3]q, "source": {"component": "gpuwitness", "host": %[1]q},
			"reportingComponent": "gpuwitness.io/agent", "reportingInstance": %[1]q}`, from, about, reason)
	}
	eviction := func(options string) string {
		return `{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "` + ownPod.Name + `"}, "deleteOptions": {` + options + `}}`
	}
	const (
		label      = `{"metadata": {"labels": {"app": "web"}}}`
		ownNode    = "patch node " + nodeName
		status     = " --subresource=status"
		jobsPod    = "patch pod -n default "
		create     = "create --validate=false -f -"
		notInANode = "only a node's taints and conditions"
		notInAJob  = "nothing in a Job's pod but"
		deadline   = `{"spec": {"activeDeadlineSeconds": 1}}`
		notInAPod  = "nothing in a pod but the condition"
	)
	pod := "patch pod -n " + agentNamespace + " " + ownPod.Name
	evict := "create -f - --raw /api/v1/namespaces/" + agentNamespace + "/pods/" + ownPod.Name + "/eviction?dryRun=All"
	byUID := `"preconditions": {"uid": "` + string(ownPod.UID) + `"}`
	return []tokenWrite{
		{ownNode + status, condition("GPUProblem"), ""},
		{ownNode + status, condition("AcceleratedHardwareReady"), ""},
		{ownNode + " --type=json", addTaint(ourTaint, "NoSchedule"), ""},
		{ownNode + status, condition("GPUDegraded"), ""},
		{ownNode + status, condition("GPUNetworkProblem"), ""},
		{ownNode + " --type=json", addTaint(statusTaint, "NoSchedule"), ""},
		{ownNode + " --type=json", addTaint("gpuwitness.io/degraded", "NoSchedule"), ""},
		{ownNode + " --type=json", addTaint("status-taint.cluster-autoscaler.kubernetes.io/theirs", "NoSchedule"), "no taint but"},
		{"patch node other" + status, condition("GPUProblem"), "may not change another node"},
		{"patch node other", `{"spec": {"taints": [{"key": "` + ourTaint + `", "effect": "NoSchedule"}]}}`, "may not change another node"},
		{ownNode + status, condition("Ready"), "no condition but"},
		{ownNode + status, `{"status": {"conditions": [{"type": "` + foreignCondition + `", "$patch": "delete"}]}}`, "no condition but"},
		{ownNode + status, `{"status": {"allocatable": {"nvidia.com/gpu": "99"}}}`, notInANode},
		{ownNode + status, label, notInANode},
		{ownNode, label, notInANode},
		{ownNode, `{"spec": {"unschedulable": true}}`, notInANode},
		{ownNode + " --type=json", addTaint(ourTaint, "NoExecute"), "no taint but"},
		{ownNode, `{"spec": {"taints": null}}`, "no taint but"},

		{pod + status, condition("gpuwitness.io/GPUFault"), ""},
		{"patch pod -n default elsewhere" + status, condition("gpuwitness.io/GPUFault"), "not on that node"},
		{"patch pod -n default unscheduled" + status, condition("gpuwitness.io/GPUFault"), "not on that node"},
		{pod + status, condition("Ready"), notInAPod},
		{pod + status, `{"status": {"phase": "Failed"}}`, notInAPod},
		{pod + status, label, notInAPod},

		{jobsPod + "here", deadline, ""},
		{jobsPod + "elsewhere", deadline, "not on that node"},
		{jobsPod + "unscheduled", deadline, "not on that node"},
		{pod, deadline, "only a Job's pod"},
		{jobsPod + "here", label, notInAJob},
		{jobsPod + "here", `{"metadata": {"finalizers": ["example.com/stay"]}}`, notInAJob},
		{jobsPod + "here", `{"spec": {"activeDeadlineSeconds": 1, "containers": [{"name": "main", "image": "other:1"}]}}`, notInAJob},

		{create, event(nodeName, nodeName, "GPUFailed"), ""},
		{create, event("other", "other", "GPUFailed"), "in its own name"},
		{create, event(nodeName, nodeName, "Rebooted"), "in its own name"},
		{create, event(nodeName, "other", "GPUFailed"), "about another node"},

		{create, budgetSlot("gpuwitness-remedy-1", nodeName), ""},
		{create, budgetSlot("gpuwitness-remedy-1", "other"), "only slots of the budget"},
		{create, budgetSlot("leader", nodeName), "only slots of the budget"},
		{"replace --validate=false -f -", budgetSlot("gpuwitness-remedy-0", nodeName), "only slots of the budget"},
		{"delete lease -n " + agentNamespace + " gpuwitness-remedy-0", "", "only slots of the budget"},

		{evict, eviction(byUID), ""},
		{evict, eviction(""), "only by its UID"},
		{evict, eviction(byUID + `, "gracePeriodSeconds": 0`), "whole grace period"},
	}
}

func budgetSlot(name, holder string) string {
	return fmt.Sprintf(`{"apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
		"metadata": {"name": %q, "namespace": %q}, "spec": {"holderIdentity": %q}}`, name, agentNamespace, holder)
}

func TestAgentsTokenWritesOnlyItsOwnMarksOnItsOwnNode(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 1})
	addForeignMarks(t)
	addStandInNodes(t, "other")
	// The remedies' rights are the most that it is ever given. kubectl, unlike the
	// agent, reads an object before it patches it.
	rights := `{"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "reader"},
			"rules": [{"apiGroups": ["", "coordination.k8s.io"], "resources": ["pods", "pods/status", "nodes/status", "leases"], "verbs": ["get"]}]}
		{"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": "reader"},
			"roleRef": {"kind": "ClusterRole", "name": "reader"}, "subjects": [{"kind": "ServiceAccount", "name": "gpuwitness", "namespace": "gpuwitness"}]}`
	// Kubernetes leaves alone the pods of a Job that another controller manages.
	owner, err := run(strings.NewReader(`{"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "owner"}, "spec": {"managedBy": "example.com/nobody",
		"template": {"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "busybox:e2e"}]}}}}`),
		"kubectl", "create", "-n", "default", "-f", "-", "-o", "jsonpath={.metadata.uid}")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { kubectl(t, "delete", "job", "owner", "-n", "default") })
	pod := `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": %q, "namespace": "default",
			"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "owner", "uid": "` + owner + `", "controller": true}]},
		"spec": {%s, "containers": [{"name": "main", "image": "busybox:e2e", "command": ["sleep", "3600"]}]}}`
	objects := rights + budgetSlot("gpuwitness-remedy-0", "other") + fmt.Sprintf(pod, "here", `"nodeName": "`+nodeName+`"`) +
		fmt.Sprintf(pod, "elsewhere", `"nodeName": "other"`) + fmt.Sprintf(pod, "unscheduled", `"schedulerName": "none"`)
	if _, err := run(strings.NewReader(objects), "kubectl", "create", "-f", remediesManifest, "-f", "-"); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if _, err := run(strings.NewReader(objects), "kubectl", "delete", "--force", "-f", remediesManifest, "-f", "-"); err != nil {
			t.Error(err)
		}
	})

	agent := n.agentPod()
	kubeconfig := agentKubeconfig(t, agent)
	for _, write := range tokenWrites(agent) {
		// New rights and policies take a moment to count.
		waitFor(t, "the API server's answer", func() error { return write.try(kubeconfig) })
	}

	_, err = run(nil, "kubectl", "--as=system:serviceaccount:gpuwitness:gpuwitness", "patch", "node", nodeName, "--dry-run=server", "--subresource=status",
		"-p", `{"status": {"conditions": [{"type": "GPUProblem", "status": "True"}]}}`)
	if err == nil || !strings.Contains(err.Error(), "the agent of (no node)") {
		t.Errorf("to the agent's account with no pod behind it, the API server says: %v", err)
	}
}
