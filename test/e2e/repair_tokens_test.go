//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

const oneDevice = `"driver": "gpu.nvidia.com", "pool": "p", "device": "gpu-0"`

func incidentJSON(metadata, node, uuid string) string {
	return fmt.Sprintf(`{"apiVersion": "gpuwitness.io/v1alpha1", "kind": "GPUIncident", "metadata": {%s}, "spec": {"node": %q,
		"device": {"kind": "gpu", "name": "GPU 0", "uuid": %q}, "cause": "Xid 95", "layer": "hardware", "state": "failed", "action": "reset-gpu",
		"since": "2026-01-01T00:00:00Z", "hitCount": 0}}`, metadata, node, uuid)
}

func deviceRule(name, labels, selector, effect string) string {
	return fmt.Sprintf(`{"apiVersion": "resource.k8s.io/v1alpha3", "kind": "DeviceTaintRule", "metadata": {"name": %q, "labels": {%s}},
		"spec": {"deviceSelector": {%s}, "taint": {"key": %q, "effect": %q}}}`, name, labels, selector, ourTaint, effect)
}

func (shop) testTokens(t *testing.T) {
	t.Parallel()
	// Neither starts a repair: the first has ended, and there is no node of the second.
	own, others := v1alpha1.Name("spare", "own"), v1alpha1.Name("spare-2", "others")
	ended := strings.Replace(incidentJSON(`"name": "`+own+`"`, "spare", ""), `"since"`, `"until": "2999-01-01T00:00:00Z", "since"`, 1)
	createForTest(t, ended+incidentJSON(`"name": "`+others+`", "annotations": {"gpuwitness.io/repair": "pause", "note": "mine"}`, "spare-2", ""))
	for kubeconfig, writes := range map[string][]tokenWrite{nodeKubeconfig(t, "spare"): incidentWrites(own, others), os.Getenv("KUBECONFIG"): controllerWrites(others)} {
		for _, write := range writes {
			waitFor(t, "the API server's answer", func() error { return write.try(kubeconfig) })
		}
	}
}

func incidentWrites(own, others string) []tokenWrite {
	const (
		create, patch = "create --validate=false -f -", "patch --type=merge gpuincident "
		onlySpec      = "only an incident's spec"
		anotherNodes  = "an incident of another node"
		onlyOwnNames  = "only after that node"
	)
	named := func(name string) string { return `"name": "` + name + `"` }
	fresh := named(v1alpha1.Name("spare", "new"))
	with := func(metadata string) string { return incidentJSON(fresh+", "+metadata, "spare", "") }
	const order, cause = `"annotations": {"gpuwitness.io/repair": "return"}`, `{"spec": {"cause": "another"}}`
	return []tokenWrite{
		{create, incidentJSON(fresh, "spare", ""), ""},
		{create, incidentJSON(fresh, nodeName, ""), anotherNodes},
		{create, incidentJSON(named(v1alpha1.Name(nodeName, "new")), "spare", ""), onlyOwnNames},
		{create, incidentJSON(named(v1alpha1.Name("spare-2", "new")), "spare", ""), onlyOwnNames},
		{create, incidentJSON(named(v1alpha1.Name("spar", "new")), "spare", ""), onlyOwnNames},
		{create, incidentJSON(named("spare-1"), "spare", ""), onlyOwnNames},
		{create, with(order), onlySpec},
		{create, with(`"finalizers": ["example.com/stay"]`), onlySpec},
		{create, with(`"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "a", "uid": "b"}]`), onlySpec},
		{patch + own, cause, ""},
		{patch + others, cause, anotherNodes},
		{patch + others, `{"spec": {"node": "spare"}}`, "cannot move to another node"},
		{patch + own, `{"metadata": {` + order + `}}`, onlySpec},
		{patch + own, `{"spec": {"evidence": "` + strings.Repeat("x", v1alpha1.LongestEvidence+1) + `"}}`, "Too long"},
		{patch + own + " --subresource=status", `{"status": {"repair": {"step": "Resetting"}}}`, "forbidden"},
		{"delete gpuincident " + own, "", "forbidden"},
	}
}

func controllerWrites(ordered string) []tokenWrite {
	const (
		as           = " --as=" + controllerUser
		node, create = "patch node spare" + as, "create --validate=false -f -" + as
		label        = `"gpuwitness.io/repair-of": "0"`
		onlyNarrow   = "must name NVIDIA's driver, a pool and a device"
		onlyOrders   = "may only remove an incident's annotation"
	)
	incident := "patch --type=merge gpuincident " + ordered + as
	taint := func(key, effect string) string {
		return `{"spec": {"taints": [{"key": "` + key + `", "effect": "` + effect + `"}]}}`
	}
	return []tokenWrite{
		{node, taint(statusTaint, "NoSchedule"), ""},
		{node, taint(ourTaint, "NoExecute"), "no taint but"},
		{node, taint("example.com/theirs", "NoSchedule"), "no taint but"},
		{node, `{"metadata": {"labels": {"pool": "system"}}}`, "no label but"},
		{node, `{"metadata": {"labels": {"kubernetes.io/hostname": null}}}`, "no label but"},
		{node, `{"spec": {"unschedulable": true}}`, "only a node's labels, taints and conditions"},
		{incident, `{"metadata": {"annotations": {"gpuwitness.io/repair": null}}}`, ""},
		{incident, `{"metadata": {"annotations": {"gpuwitness.io/repair": "return"}}}`, onlyOrders},
		{incident, `{"metadata": {"annotations": {"note": null}}}`, onlyOrders},
		{incident, `{"metadata": {"finalizers": ["example.com/stay"]}}`, onlyOrders},
		{incident, `{"spec": {"action": "replace-gpu"}}`, onlyOrders},
		{create, deviceRule("new", label, oneDevice, "NoSchedule"), ""},
		{create, deviceRule("new", label, oneDevice, "NoExecute"), onlyNarrow},
		{create, deviceRule("new", label, "", "NoSchedule"), onlyNarrow},
		{create, deviceRule("new", label, `"driver": "gpu.nvidia.com", "pool": "p"`, "NoSchedule"), onlyNarrow},
		{create, deviceRule("new", "", oneDevice, "NoSchedule"), "only rules with the label"},
		{create, strings.Replace(budgetSlot("leader", "a"), `"`+agentNamespace+`"`, `"`+helmNamespace+`"`, 1), "only its own Lease"},
	}
}
