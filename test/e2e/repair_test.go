//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// One release serves them all, since they mostly wait. The nodes without a kubelet go beside the real one.
func TestRepair(t *testing.T) {
	s := newShop(t)
	t.Run("with the release installed", func(t *testing.T) {
		t.Run("a node goes back into service only when it is well", s.testRepairsInTurn)
		t.Run("new pods avoid the one failed GPU of a DRA node", s.testOneDeviceIsIsolated)
		t.Run("history outlives the node", s.testHistoryOutlivesTheNode)
		t.Run("tokens write only what they are for", s.testTokens)
		t.Run("each recipe is a Job that the cluster takes", s.testRecipes)
	})
	t.Logf("as a user sees it:\n%s%s", kubectl(t, "get", "gpuincidents"), kubectl(t, "events", "--for=node/"+nodeName))
	t.Run("an uninstall keeps only the history", s.testUninstall)
}

func (s shop) testRepairsInTurn(t *testing.T) {
	t.Parallel()
	n := *s.node
	n.t = t
	first, second := n.deploy("first"), n.deploy("second")
	n.settle(first, second)
	others := slices.DeleteFunc(slices.Clone(n.sim.GPUs), func(gpu simnode.GPU) bool { return gpu == first.gpu() || gpu == second.gpu() })

	t.Log("Xid 95 leads to a node in service with no human step")
	s.breakGPU(t, first.gpu()).finishUnaided(first)
	t.Log("and so it does with SIGKILL at each step")
	s.finishDespiteKills(t, second)
	t.Log("a GPU that fails its test stays out")
	s.breakGPU(t, others[0]).failTest()
	t.Log("and so does one with NVLinks missing")
	s.breakGPU(t, others[1]).loseLinks()
}

func (r repairCase) finishUnaided(holder *workload) {
	r.awaitJob(resetJob)
	r.wantNodeOut(v1alpha1.Resetting)
	wantDescribed(r.t, "default", "node/"+nodeName, "GPUPodEvicted", holder.pod)
	if pods := listPods(r.t, holder.namespace, "-l", "app="+holder.name, "--field-selector=status.phase=Running"); len(pods) > 0 {
		r.t.Errorf("%s runs during the reset", pods[0].Name)
	}
	if table := kubectl(r.t, "get", "gpuincidents"); !hasLine(table, nodeName, fmt.Sprint("GPU ", r.gpu.Index), "Xid 95", holder.pod, "Resetting") {
		r.t.Errorf("kubectl get gpuincidents prints:\n%s", table)
	}
	r.resetGPU()
	r.endJob(resetJob, 0)
	r.awaitJob(acceptanceJob)
	r.wantNodeOut(v1alpha1.Testing)
	r.endJob(acceptanceJob, 0)
	r.wantBackInService(resetJob, acceptanceJob)
	holder.awaitSuccessor()
}

// finishDespiteKills holds the repair at each step, so that the kills are sure to land there.
func (s shop) finishDespiteKills(t *testing.T, holder *workload) {
	t.Helper()
	holder.forbidEviction()
	holdNode(t, true)
	r := s.breakGPU(t, holder.gpu())
	killAt := func(step v1alpha1.Step) {
		r.awaitStep(step)
		sigkillAgentAndController(t)
	}
	killAt(v1alpha1.Isolating)
	holdNode(t, false)
	killAt(v1alpha1.Draining)
	kubectl(t, "delete", "pdb", holder.name, "-n", holder.namespace)
	r.awaitJob(resetJob)
	killAt(v1alpha1.Resetting)
	r.endJob(resetJob, 0)
	killAt(v1alpha1.Verifying)
	r.wantNodeOut(v1alpha1.Verifying)
	r.resetGPU()
	r.awaitJob(acceptanceJob)
	killAt(v1alpha1.Testing)
	r.wantNodeOut(v1alpha1.Testing)
	holdNode(t, true)
	r.endJob(acceptanceJob, 0)
	killAt(v1alpha1.Returning)
	holdNode(t, false)
	r.wantBackInService(resetJob, acceptanceJob)
	holder.awaitSuccessor()
}

func (r repairCase) failTest() {
	r.awaitJob(resetJob)
	r.resetGPU()
	r.endJob(resetJob, 0)

	r.endJob(acceptanceJob, 75)
	r.await("to be stuck at its test", func(repair v1alpha1.Repair) bool { return repair.Step == v1alpha1.Testing && repair.IsStuck })
	wantDescribed(r.t, "default", "node/"+nodeName, "GPURepairStuck", "no verdict")

	r.endJob(acceptanceJob, 1)
	r.order(v1alpha1.Retest)
	r.wantNodeOut(v1alpha1.AwaitingReplacement)
	if condition := awaitCondition(r.t, "GPUReplacementRequired", "True"); !hasLine(condition.Message, "failed its test", "exit code 1", "kubectl logs") {
		r.t.Errorf("the condition says: %s", condition.Message)
	}

	r.endJob(acceptanceJob, 0)
	r.order(v1alpha1.Retest)
	r.wantBackInService(resetJob, acceptanceJob, acceptanceJob, acceptanceJob)
	awaitCondition(r.t, "GPUReplacementRequired", "False")
}

func (r repairCase) loseLinks() {
	r.awaitJob(resetJob)
	r.resetGPU()
	must(r.t, r.sim.SetReadings(r.gpu.Index, simnode.Readings{simnode.LinkUp(0): 0, simnode.LinkUp(1): 0, simnode.LinkUp(2): 0, simnode.LinkUp(3): 0}))
	r.endJob(resetJob, 0)
	r.await("to tell of the links", func(repair v1alpha1.Repair) bool { return strings.Contains(repair.Message, "NVLinks are down") })
	wantDescribed(r.t, "default", "node/"+nodeName, "GPURepair", "stays out of service", "NVLink")
	r.wantNodeOut(v1alpha1.Verifying)
	r.wantRuns(resetJob)
}

func (s shop) testUninstall(t *testing.T) {
	before := kubectl(t, "get", "gpuincidents", "-o", "name")
	mustRun(t, "helm", "uninstall", helmRelease, "-n", helmNamespace)
	must(t, create(deviceRule("left", `"gpuwitness.io/repair-of": "0"`, oneDevice, "NoSchedule")))
	// A Job's pod on a node with no kubelet goes only by force.
	kubectl(t, "delete", "pods", "-n", helmNamespace, "--field-selector=spec.nodeName!="+nodeName, "--force")
	t.Log(mustRun(t, uninstallScript, "--keep-state"))

	// The agent may have added one before it stopped.
	after := kubectl(t, "get", "gpuincidents", "-o", "name")
	if slices.ContainsFunc(strings.Fields(before), func(name string) bool { return !strings.Contains(after, name) }) {
		t.Errorf("the incidents were\n%sand are\n%s", before, after)
	}
	for _, incident := range listIncidents(t) {
		if incident.Status.Repair.Step.IsUnderWay() {
			t.Errorf("the repair of %s is still at %s", incident.Name, incident.Status.Repair.Step)
		}
	}
	for _, node := range decode[corev1.NodeList](t, kubectl(t, "get", "nodes", "-o", "json")).Items {
		if marks := fmt.Sprint(node.Labels, node.Spec.Taints, node.Status.Conditions); strings.Contains(marks, "gpuwitness") || strings.Contains(marks, "GPU") {
			t.Errorf("%s still has %s", node.Name, marks)
		}
	}
	if left := kubectl(t, "get", "jobs,leases,devicetaintrules", "-n", helmNamespace, "-o", "name"); left != "" {
		t.Errorf("left: %s", left)
	}
}
