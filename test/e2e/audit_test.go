//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/rand"
)

// auditReply is what the test reads of `audit -o json`.
type auditReply struct {
	Findings []struct {
		Check    string `json:"check"`
		Subjects []struct {
			Name string `json:"name"`
			Fix  string `json:"fix"`
		} `json:"subjects"`
	} `json:"findings"`
	Incomplete []struct {
		Reason string `json:"reason"`
	} `json:"incomplete"`
}

// fixFor returns the fix that a check has for a subject, and whether it names it.
func (r auditReply) fixFor(check, subject string) (string, bool) {
	for _, finding := range r.Findings {
		for _, s := range finding.Subjects {
			if finding.Check == check && s.Name == subject {
				return s.Fix, true
			}
		}
	}
	return "", false
}

func runAudit(t *testing.T, stdin string, flags ...string) (auditReply, int) {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "kubectl", append([]string{"gpuwitness", "audit", "-o", "json"}, flags...)...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	output, err := cmd.Output()
	if len(output) == 0 {
		t.Fatalf("audit: %v: %s", err, &stderr)
	}
	return decode[auditReply](t, string(output)), cmd.ProcessState.ExitCode()
}

// The node has no kubelet, so its pods stay as they were created.
const auditedObjects = `
{apiVersion: v1, kind: Node, metadata: {name: audited, labels: {pool: audited}}, status: {
  conditions: [{type: Ready, status: "True"}], capacity: &all {nvidia.com/gpu: 2, cpu: 8, memory: 8Gi, pods: 10}, allocatable: *all}}
---
{apiVersion: v1, kind: Pod, metadata: {name: hog}, spec: {nodeName: audited, tolerations: [{operator: Exists}],
  containers: [{name: a, image: a, resources: {requests: {cpu: 7900m}}}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: trainer}, spec: {nodeName: audited, containers: [{name: a, image: a, resources: {limits: {nvidia.com/gpu: 1}}}]}}
---
{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: nvidia-plugin}, spec: {selector: {matchLabels: {a: b}},
  template: {metadata: {labels: {a: b}}, spec: {nodeSelector: {pool: audited}, containers: [{name: a, image: a}]}}}}
`

func TestAuditFindsTheHolesAndItsCommandsCloseThem(t *testing.T) {
	namespace := borrowNamespace(t, "audited-"+rand.String(5))
	t.Cleanup(func() {
		kubectl(t, "delete", "-n", namespace, "daemonset,pods", "--all", "--force")
		kubectl(t, "delete", "node", "audited")
		kubectl(t, "delete", "-n", namespace, "pods", "--all", "--force")
	})
	mustApplyText(t, auditedObjects, "-n", namespace)

	live, status := runAudit(t, "")
	saved, _ := runAudit(t, kubectl(t, "get", "nodes,namespaces,pods,daemonsets,pdb", "-A", "-o", "yaml"), "-f", "-")
	if status != 2 || len(live.Incomplete) > 0 {
		t.Errorf("exit status %d, incomplete %v; want 2 and none", status, live.Incomplete)
	}
	for check, subject := range map[string]string{
		"untainted-gpu-node": "audited", "toleration-without-gpu": "hog", "no-probe": "trainer", "no-memory-request": "trainer", "bare-pod": "hog",
	} {
		_, isLive := live.fixFor(check, subject)
		if _, isSaved := saved.fixFor(check, subject); !isLive || !isSaved {
			t.Errorf("%s names %s: live %t, from a file %t", check, subject, isLive, isSaved)
		}
	}
	if _, found := live.fixFor("stranded-gpus", "audited"); !found {
		t.Errorf("no GPU is stranded in %+v", live)
	}

	// Earlier tests leave the real node with a GPU resource of 0, and so no node for CPU-only pods.
	addStandInNodes(t, "audited-cpu")
	for _, step := range [][2]string{
		{"no-probe", "trainer"},
		{"untainted-gpu-node", "audited"},
		{"daemonset-lacks-pool-toleration", "nvidia-plugin"},
		{"daemonset-lacks-failure-toleration", "nvidia-plugin"},
	} {
		before, _ := runAudit(t, "")
		fix, _ := before.fixFor(step[0], step[1])
		if fix == "" {
			t.Fatalf("%s has no command for %s in %+v", step[0], step[1], before)
		}
		mustRun(t, "sh", "-c", fix)
		after, _ := runAudit(t, "")
		if _, stays := after.fixFor(step[0], step[1]); stays {
			t.Errorf("%s still names %s after: %s", step[0], step[1], fix)
		}
	}

	wantAuditToSeeTheAgentsRights(t, namespace)

	blind, status := runAudit(t, "", "--as", "nobody")
	reasons := fmt.Sprint(blind.Incomplete)
	if status != 3 || slices.ContainsFunc([]string{"nodes", "pods", "daemonsets", "poddisruptionbudgets"}, func(kind string) bool { return !hasLine(reasons, kind) }) {
		t.Errorf("with no rights: exit status %d, incomplete %s; want 3 and each kind", status, reasons)
	}
}

// The agent only has to look like one.
const auditedJob = `
{apiVersion: v1, kind: Pod, metadata: {name: agent, labels: {app.kubernetes.io/name: gpuwitness}}, spec: {nodeName: audited, hostNetwork: true,
  containers: [{name: a, image: a, ports: [{name: http, containerPort: 9479}]}]}}
---
{apiVersion: batch/v1, kind: Job, metadata: {name: train}, spec: {template: {spec: {nodeName: audited, restartPolicy: Never,
  containers: [{name: a, image: a, resources: {limits: {nvidia.com/gpu: 1}}}]}}}}
`

// wantAuditToSeeTheAgentsRights needs a namespace that asks for restarts.
func wantAuditToSeeTheAgentsRights(t *testing.T, namespace string) {
	t.Helper()
	mustApplyText(t, auditedJob, "-n", namespace)
	defer kubectl(t, "delete", "job", "train", "-n", namespace)
	kubectl(t, "patch", "pod", "agent", "-n", namespace, "--subresource=status", "-p", `{"status": {"phase": "Running"}}`)
	await := func(want bool) {
		t.Helper()
		waitFor(t, "audit's word on the Job", func() error {
			report, _ := runAudit(t, "")
			if _, canComplete := report.fixFor("job-can-complete", "train"); canComplete != want {
				return fmt.Errorf("it names the Job: %t, want %t", canComplete, want)
			}
			return nil
		})
	}
	await(true)
	kubectl(t, "create", "clusterrole", namespace, "--verb=patch", "--resource=pods")
	kubectl(t, "create", "clusterrolebinding", namespace, "--clusterrole="+namespace, "--serviceaccount="+namespace+":default")
	defer kubectl(t, "delete", "clusterrole,clusterrolebinding", namespace)
	await(false)
}

const unprobedServer = `
{apiVersion: v1, kind: Pod, metadata: {name: server, labels: {app: server}}, spec: {containers: [{name: main, image: "busybox:e2e",
  command: [sh, -c, "trap 'exit 143' TERM; sleep 3600 & wait"], resources: {limits: {nvidia.com/gpu: 1}},
  livenessProbe: {exec: {command: ["true"]}, periodSeconds: 1, timeoutSeconds: 600}}]}}
`

func TestStatusAndAuditNameAPodThatAFaultLeftRunning(t *testing.T) {
	n := newNode(t, nodeOptions{gpus: 2, podSecurity: "baseline"})
	mustApplyText(t, unprobedServer, "-n", n.namespace)
	t.Cleanup(func() { kubectl(t, "delete", "pod", "server", "-n", n.namespace) })
	server := &workload{t: t, namespace: n.namespace, name: "server"}
	n.settle(server)
	wantAudit := func(check string, want bool) {
		t.Helper()
		report, _ := runAudit(t, "", "-n", n.namespace, "--request-timeout=1m") // by default an agent gets 3 s
		if _, got := report.fixFor(check, "server"); got != want {
			t.Errorf("%s names the pod: %t, want %t", check, got, want)
		}
	}
	status, pod := []string{"status", nodeName}, n.namespace+"/server"

	n.raise(server.gpu(), 31, server.pid())
	server.wantDescribed("GPUXidError")
	kubectl(t, "delete", "events", "-A", "--field-selector=source=gpuwitness")
	wantFleetLines(t, status, []string{pod, "was hit by Xid 31", "still runs"}, []string{"Pods", "0 protected, 1 not"})
	wantAudit("hit-still-running", true)

	kubectl(t, "label", "namespace", n.namespace, "gpuwitness.io/on-fault=restart")
	server.wantRestart()
	wantFleetLines(t, status, []string{"No problems seen"}, []string{"Pods", "1 protected, 0 not"})
	wantAudit("hit-still-running", false)
	wantAudit("no-probe", false)

	n.raise(server.gpu(), 79, 0)
	wantFleetLines(t, status, []string{pod, "is Ready, though its GPU", "has failed"})
}
