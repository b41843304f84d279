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

	blind, status := runAudit(t, "", "--as", "nobody")
	reasons := fmt.Sprint(blind.Incomplete)
	if status != 3 || slices.ContainsFunc([]string{"nodes", "pods", "daemonsets", "poddisruptionbudgets"}, func(kind string) bool { return !hasLine(reasons, kind) }) {
		t.Errorf("with no rights: exit status %d, incomplete %s; want 3 and each kind", status, reasons)
	}
}
