package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/fleet"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

func labelledNode(name string, step v1alpha1.Step, problems ...corev1.NodeCondition) *corev1.Node {
	node := fleetNode(name, 8, problems...)
	node.Labels[v1alpha1.KeyRepair] = string(step)
	return node
}

func controllerPod(ready corev1.ConditionStatus) *corev1.Pod {
	pod := fleetPod("gpuwitness", "controller", "cpu", 0)
	pod.Labels = map[string]string{"app.kubernetes.io/name": "gpuwitness-controller"}
	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: ready}}
	return pod
}

// withAgents gives each node an agent that knows of no trouble.
func withAgents(t *testing.T, objects ...runtime.Object) *fakecluster.Cluster {
	t.Helper()
	var agents []string
	for _, object := range objects {
		if node, isNode := object.(*corev1.Node); isNode {
			objects, agents = append(objects, installedAgent("gpuwitness", node.Name)), append(agents, "agent-"+node.Name)
		}
	}
	c := fakecluster.Start(t, objects...)
	for _, agent := range agents {
		c.Agents[agent] = answering(api.GPUs{})
	}
	return c
}

func causesIn(status fleet.Status) (causes []string) {
	for _, problem := range status.Problems {
		causes = append(causes, problem.Node+" "+problem.Cause)
	}
	return causes
}

func TestStatusShowsEachRepairsStepAndTheNextStuckOnesFirst(t *testing.T) {
	namesake := keptFailure("left", 30, 5, repaired(v1alpha1.Repair{Step: v1alpha1.Draining}))
	namesake.Spec.NodeUID = "an earlier node"
	objects := []runtime.Object{
		controllerPod(corev1.ConditionTrue), labelledNode("left", v1alpha1.Draining), namesake, fleetNode("hot", 8), fleetNode("remedied", 8),
		labelledNode("busy", v1alpha1.Resetting, twoGPUsFailed), labelledNode("stuck", v1alpha1.Testing), fleetNode("queued", 8, twoGPUsFailed),
		keptFailure("queued", 1, 9, repaired(v1alpha1.Repair{Step: v1alpha1.Waiting, Since: *hoursBack(9), Message: "It waits."})),
		keptFailure("busy", 10, 8, repaired(v1alpha1.Repair{Step: v1alpha1.Resetting, Since: *hoursBack(8), Message: "Resetting.", Next: "It is verified."})),
		keptFailure("stuck", 19, 7, wellSince(6), repaired(v1alpha1.Repair{Step: v1alpha1.Testing, Since: *hoursBack(5), IsStuck: true, Next: "Mend its Job."})),
	}
	c := withAgents(t, objects...)
	c.Agents["agent-hot"] = answering(api.GPUs{Problems: []api.Problem{{Code: api.ProblemDegradedBudgetFull, State: "healthy", Message: "It is full."}}})
	c.Agents["agent-remedied"] = answering(api.GPUs{Problems: []api.Problem{{Code: api.ProblemBudgetFull, State: "healthy", Message: "It is full."}}})
	want := []string{
		"stuck repair-stuck", "busy gpu-failed", "queued gpu-failed", "queued budget-full", "remedied budget-full", "hot degraded-budget-full", "left repair-left-behind",
	}
	if diff := cmp.Diff(want, causesIn(answerOf[fleet.Status](t, c, "status"))); diff != "" {
		t.Error(diff)
	}
	output := outputOf(t, c, "status", "-o", "wide")
	wantInOrder(t, output, "GPU 3 is stuck at Testing. Mend its Job.", "cordon queued", "label node left gpuwitness.io/repair-",
		"Repairs: 3", "stuck GPU 3: Testing, for 5h", "busy GPU 2: Resetting, for 8h. Resetting. Next: It is verified.", "queued GPU 1: Waiting")
	if strings.Contains(output, "cordon busy") || strings.Contains(output, "Controller down") {
		t.Errorf("it does not leave a repair to the controller:\n%s", output)
	}

	c = withAgents(t, objects...)
	c.Forbids = forbidsIncidents
	wantInOrder(t, outputOf(t, c, "status", "left"), "1 repair not yet over", "left: Draining.", "Could not read gpuincidents")
}

func TestStatusSaysWhenTheControllerIsDown(t *testing.T) {
	node := labelledNode("a", v1alpha1.Testing)
	due := func(hoursAgo int) runtime.Object {
		return keptFailure("a", 1, 9, wellSince(8), repaired(v1alpha1.Repair{Step: v1alpha1.Testing, Deadline: *hoursBack(hoursAgo)}))
	}
	tenants := controllerPod(corev1.ConditionFalse)
	tenants.Namespace = "ml"
	for want, objects := range map[string][]runtime.Object{
		"Controller down No pod of it is ready":         {fleetNode("a", 8), controllerPod(corev1.ConditionFalse)},
		"Controller down It has no pod":                 {node, due(-5)},
		"Controller down A repair is past its deadline": {node, due(1), controllerPod(corev1.ConditionTrue)},
		"1 repair not yet over":                         {node, due(-5), controllerPod(corev1.ConditionTrue)},
		"No problems seen":                              {fleetNode("a", 8), tenants},
	} {
		c := withAgents(t, objects...)
		wantInOrder(t, outputOf(t, c, "status"), want)
		wantInOrder(t, outputOf(t, c, "status", "a"), want)
	}
}

func TestStatusFollowsARepairByHandDownToUncordon(t *testing.T) {
	cordoned := func(hoursAgo int, problems ...corev1.NodeCondition) *corev1.Node {
		node := fleetNode("a", 8, problems...)
		node.Spec = corev1.NodeSpec{Unschedulable: true, Taints: []corev1.Taint{{Key: corev1.TaintNodeUnschedulable, TimeAdded: hoursBack(hoursAgo)}}}
		return node
	}
	failure, pod := keptFailure("a", 2, 9), fleetPod("ml", "train", "a", 1)
	for name, test := range map[string]struct {
		objects []runtime.Object
		want    string
	}{
		"failed":               {[]runtime.Object{fleetNode("a", 8, twoGPUsFailed), failure, pod}, "cordon history drain"},
		"cordoned":             {[]runtime.Object{cordoned(8, twoGPUsFailed), failure, pod}, "history drain"},
		"drained":              {[]runtime.Object{cordoned(8, twoGPUsFailed), failure}, "history Reboot"},
		"to reset":             {[]runtime.Object{cordoned(8, twoGPUsFailed), keptFailure("a", 2, 9, asking("reset-gpu"))}, "history release nvidia-smi release"},
		"to replace":           {[]runtime.Object{cordoned(8, twoGPUsFailed), keptFailure("a", 2, 9, asking("replace-gpu"))}, "history report"},
		"recovered":            {[]runtime.Object{cordoned(8), keptFailure("a", 2, 9, wellSince(7))}, "uncordon"},
		"by an Event":          {[]runtime.Object{cordoned(8), fleetNodeEvent("a", api.ReasonRecovered, "", time.Minute)}, "uncordon"},
		"one of two recovered": {[]runtime.Object{cordoned(8), keptFailure("a", 3, 9, wellSince(7)), failure}, ""},
		"cordoned later":       {[]runtime.Object{cordoned(1), keptFailure("a", 2, 9, wellSince(7))}, ""},
		"back in service":      {[]runtime.Object{fleetNode("a", 8), keptFailure("a", 2, 9, wellSince(7))}, ""},
	} {
		var steps []string
		for _, problem := range answerOf[fleet.Status](t, withAgents(t, test.objects...), "status").Problems {
			steps = append(steps, slices.DeleteFunc(strings.Fields(strings.Join(problem.Fix, " ")), func(word string) bool {
				return !slices.Contains(strings.Fields("cordon history drain Reboot release nvidia-smi report uncordon"), word)
			})...)
		}
		if got := strings.Join(steps, " "); got != test.want {
			t.Errorf("%s: the steps are %q, want %q", name, got, test.want)
		}
	}
}

func TestStatusDropsTheAgentsAdviceToDrainOnceThatIsDone(t *testing.T) {
	c := withAgents(t, fleetNode("a", 8), fleetNode("b", 8), fleetPod("ml", "train", "b", 1))
	c.Agents["agent-a"] = answering(api.GPUs{GPUs: []api.GPU{{Index: new(2), State: "failed", Action: "reboot-node", Advice: "Drain it."}}})
	c.Agents["agent-b"] = c.Agents["agent-a"]
	wantInOrder(t, outputOf(t, c, "status", "a", "b"), "a: GPU 2 has failed. kubectl", "It is drained.", "b: GPU 2 has failed. Drain it.")
}

// manyIncidents has 10,000 on 1,000 nodes, each with 4 KiB of evidence. A tenth wait for their repair.
func manyIncidents(tb testing.TB) *fakecluster.Cluster {
	tb.Helper()
	var objects []runtime.Object
	evidence := strings.Repeat("| ECC errors | 0 |\n", 215)
	for i := range 10000 {
		name := fmt.Sprint("gpu-", i/10)
		incident := keptFailure(name, i, 9, wellSince(8))
		if incident.Spec.Evidence = evidence; i%10 == 0 {
			objects, incident.Spec.Until, incident.Status.Repair.Step = append(objects, fleetNode(name, 8, twoGPUsFailed)), nil, v1alpha1.Waiting
		}
		objects = append(objects, incident)
	}
	return fakecluster.Start(tb, objects...)
}

func TestStatusReadsManyIncidentsInFewRequestsAndStaysShort(t *testing.T) {
	c := manyIncidents(t)
	output := outputOf(t, c, "status")
	wantInOrder(t, output, "Repairs: 1000", "And 995 more")
	if lines, requests := strings.Count(output, "\n"), len(c.Requests()); lines > 45 || requests > 15 {
		t.Errorf("it made %d requests, and printed %d lines:\n%s", requests, lines, output)
	}
}

func BenchmarkManyIncidents(b *testing.B) {
	c := manyIncidents(b)
	for _, command := range []string{"status", "history", "report"} {
		b.Run(command, func(b *testing.B) {
			for b.Loop() {
				outputOf(b, c, command)
			}
		})
	}
}
