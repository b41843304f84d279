//go:build e2e

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"sigs.k8s.io/yaml"
)

const (
	pendingNamespace = "why-pending"
	pendingCaseLabel = "e2e.example.com/case"
)

// overQuota is a Deployment whose pod is never created.
var overQuota = pendingCase{
	name: "quota", layer: "scheduler", cause: "quota-exceeded", says: "it needs requests.nvidia.com/gpu=2",
	objects: `{apiVersion: v1, kind: ResourceQuota, metadata: {name: gpus}, spec: {hard: {requests.nvidia.com/gpu: 1},
		scopeSelector: {matchExpressions: [{scopeName: PriorityClass, operator: In, values: [NAME]}]}}}
---
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: NAME}, value: 0}`,
}

var overQuotaDeployment = `{apiVersion: apps/v1, kind: Deployment, metadata: {name: NAME}, spec: {selector: {matchLabels: {app: NAME}},
		template: {metadata: {labels: {app: NAME}}, spec: {priorityClassName: NAME, ` + asking("nvidia.com/gpu: 2") + `}}}}`

func TestWhyNamesWhatKeepsEachPodPending(t *testing.T) {
	setUpPendingCases(t)
	t.Run("quota", func(t *testing.T) { overQuota.await(t, "deployment/quota") })
	cures := map[string]string{}
	for _, c := range pendingCases {
		t.Run(c.name, func(t *testing.T) {
			if fix := c.await(t, c.name); c.isCured {
				cures[c.name] = fix[len(fix)-1]
			}
		})
	}
	t.Run("the fixes work as printed", func(t *testing.T) {
		for _, command := range cures {
			mustRun(t, "sh", "-c", command)
		}
		waitFor(t, "the pods to get nodes", func() error {
			for _, pod := range listPods(t, pendingNamespace) {
				if command, isCured := cures[pod.Name]; isCured && pod.Spec.NodeName == "" {
					return fmt.Errorf("%s still waits after: %s", pod.Name, command)
				}
			}
			return nil
		})
	})
}

// await returns the fix, once why puts the case's cause first.
func (c pendingCase) await(t *testing.T, target string) (fix []string) {
	t.Helper()
	type clause struct{ Cause string }
	type answer struct {
		Findings []struct {
			Layer, Cause, Summary string
			Fix                   []string
		}
		Clauses []clause
	}
	waitFor(t, "why to name "+c.cause, func() error {
		output := mustRun(t, "kubectl-gpuwitness", "why", "-n", pendingNamespace, target, "-o", "json")
		got := decode[answer](t, output)
		if len(got.Findings) == 0 || c.clause != "" && !slices.Contains(got.Clauses, clause{c.clause}) {
			return fmt.Errorf("want a finding, and the clause %q, in:\n%s", c.clause, output)
		}
		first := got.Findings[0]
		if first.Layer != c.layer || first.Cause != c.cause || !strings.Contains(first.Summary, c.says) {
			return fmt.Errorf("want %s: %s: %q first in:\n%s", c.layer, c.cause, c.says, output)
		}
		fix = first.Fix
		return nil
	})
	if os.Getenv("E2E_EXPLAIN") != "" {
		t.Logf("$ why %s\n%s", target, mustRun(t, "kubectl-gpuwitness", "why", "-n", pendingNamespace, target))
	}
	return fix
}

func setUpPendingCases(t *testing.T) {
	t.Helper()
	var nodes []*corev1.Node
	objects := overQuota.parse(t, "{apiVersion: v1, kind: ServiceAccount, metadata: {name: tester}}\n---\n"+overQuota.objects)
	waiting := overQuota.parse(t, overQuotaDeployment)
	for _, c := range pendingCases {
		for i, change := range c.nodes {
			nodes = append(nodes, c.node(t, i, change))
		}
		objects = append(objects, c.parse(t, c.objects)...)
		for i, spec := range c.others {
			objects = append(objects, c.newPod(t, fmt.Sprintf("%s-other-%d", c.name, i), spec))
		}
		waiting = append(waiting, c.newPod(t, c.name, c.pod))
	}
	kubectl(t, "create", "namespace", pendingNamespace)
	addFakeNodes(t, nodes...)
	t.Cleanup(func() {
		kubectl(t, "delete", "pods", "--all", "-n", pendingNamespace, "--force", "--wait=false")
		kubectl(t, "delete", "namespace", pendingNamespace, "--wait=false")
		kubectl(t, "delete", "persistentvolumes,priorityclasses,deviceclasses", "-l", pendingCaseLabel, "--wait=false")
	})
	must(t, submitObjects(objects, "create", "-n", pendingNamespace))
	// Admission passes over a quota that has no status yet.
	waitFor(t, "the quota's status", func() error {
		if !strings.Contains(kubectl(t, "get", "quota/gpus", "-n", pendingNamespace, "-o", "jsonpath={.status}"), "nvidia.com/gpu") {
			return errors.New("it has none")
		}
		return nil
	})
	must(t, submitObjects(waiting, "create", "-n", pendingNamespace))
}

func (c pendingCase) node(t *testing.T, index int, change string) *corev1.Node {
	t.Helper()
	node := fakeNode(fmt.Sprintf("%s-%d", c.name, index), 4)
	node.Labels[pendingCaseLabel] = c.name
	original, err := json.Marshal(node)
	if err != nil {
		t.Fatal(err)
	}
	changed, err := strategicpatch.StrategicMergePatch(original, c.toJSON(t, "{"+change+"}"), node)
	if err != nil {
		t.Fatal(err)
	}
	return new(decode[corev1.Node](t, string(changed)))
}

func (c pendingCase) newPod(t *testing.T, name, spec string) *unstructured.Unstructured {
	t.Helper()
	pod := c.parse(t, "{apiVersion: v1, kind: Pod, metadata: {name: "+name+"}, spec: {serviceAccountName: tester, "+spec+"}}")[0]
	if err := unstructured.SetNestedField(pod.Object, c.name, "spec", "nodeSelector", pendingCaseLabel); err != nil {
		t.Fatal(err)
	}
	return pod
}

// parse reads YAML documents, and labels each as the case's.
func (c pendingCase) parse(t *testing.T, documents string) (objects []*unstructured.Unstructured) {
	t.Helper()
	for document := range strings.SplitSeq(documents, "\n---\n") {
		if document != "" {
			object := decode[*unstructured.Unstructured](t, string(c.toJSON(t, document)))
			object.SetLabels(map[string]string{pendingCaseLabel: c.name, "app": c.name})
			objects = append(objects, object)
		}
	}
	return objects
}

func (c pendingCase) toJSON(t *testing.T, document string) []byte {
	t.Helper()
	converted, err := yaml.YAMLToJSON([]byte(strings.NewReplacer("NAME", c.name, "\t", " ").Replace(document)))
	if err != nil {
		t.Fatalf("%v in: %s", err, document)
	}
	return converted
}
