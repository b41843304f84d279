package repair

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
)

const (
	reset, reboot, replace, test = v1alpha1.Resetting, v1alpha1.Rebooting, v1alpha1.AwaitingReplacement, v1alpha1.Testing

	out       = "gpuwitness.io/gpu-failed slot "
	rebooting = "gpuwitness.io/gpu-failed GPURebootRequired slot Rebooting"
	replaced  = "gpuwitness.io/gpu-failed GPUReplacementRequired slot AwaitingReplacement"
	verdict1  = batchv1.JobReasonPodFailurePolicy // an exit with status 1
)

func TestACrashAfterAnyWriteChangesNoOutcomeAndRunsNoJobTwice(t *testing.T) {
	for testEnds, want := range map[string][2]string{"": {"Done", ""}, verdict1: {"AwaitingReplacement", replaced}} {
		events := 0
		for crashAt, writes := 0, 1; crashAt <= writes && !t.Failed(); crashAt++ {
			w := newWorld(t, 2, false)
			w.crashAt, w.ends[test] = crashAt, testEnds
			name := w.fail("n0", 0, "reset-gpu")
			w.settle()
			if crashAt == 0 {
				writes, events = w.writes, len(w.events(api.ReasonRepair))
			}
			w.want(name, want[0], want[1])
			w.wantJobs(reset, test)
			if got := w.events(api.ReasonRepair); len(got) != events || events < 6 {
				t.Errorf("after a crash at write %d, the Events are %q", crashAt, got)
			}
			before := w.writes
			if w.crashAt = 0; crashAt == 0 {
				if w.settle(); w.writes != before {
					t.Errorf("it made %d writes with nothing to do", w.writes-before)
				}
			}
		}
	}
}

func TestARepairThatFailsOrDoesNotLastEscalatesOnce(t *testing.T) {
	t.Run("the reset fails", func(t *testing.T) {
		w := newWorld(t, 2, false)
		w.ends[reset] = verdict1
		name := w.fail("n0", 0, "reset-gpu")
		w.settle()
		w.want(name, "AwaitingReplacement", replaced, "The reset has failed", "kubectl logs -n own job/gpuwitness-reset-")
	})
	t.Run("it falls short, and so does its replacement", func(t *testing.T) {
		w := newWorld(t, 2, false)
		w.shortfall = "4 of its 18 NVLinks are down."
		name := w.fail("n0", 0, "reset-gpu")
		w.settle()
		w.want(name, "Verifying", out+"Verifying", w.shortfall)
		w.now = w.now.Add(time.Hour)
		w.settle()
		w.want(name, "AwaitingReplacement", replaced, w.shortfall)

		w.edit(name, func(i *v1alpha1.GPUIncident) { i.Spec.Progress.ReplacedBy = "GPU-new" })
		w.settle()
		w.now = w.now.Add(time.Hour)
		w.settle()
		w.want(name, "Verifying!", out+"Verifying", "once already")
		w.wantJobs(reset)
	})
	t.Run("it fails again", func(t *testing.T) {
		for after, want := range map[time.Duration][2]string{time.Hour: {"AwaitingReplacement", replaced}, 2 * relapseWindow: {"Done", ""}} {
			w := newWorld(t, 2, false)
			w.fail("n0", 0, "reset-gpu")
			w.settle()
			w.now = w.now.Add(after)
			again := w.fail("n0", 0, "reset-gpu")
			w.settle()
			w.want(again, want[0], want[1])
		}
	})
}

func TestWhatCouldNotRunIsNoVerdictEitherWay(t *testing.T) {
	w := newWorld(t, 2, false)
	w.ends[test] = batchv1.JobReasonDeadlineExceeded
	name := w.fail("n0", 0, "reset-gpu")
	w.settle()
	w.now = w.now.Add(100 * time.Hour)
	w.settle()
	w.want(name, "Testing!", out+"Testing", "no verdict", "gpuwitness.io/repair=retest")
	if stuck := w.events(api.ReasonRepairStuck); len(stuck) != 1 {
		t.Errorf("the warnings are %q", stuck)
	}

	w.ends[test] = ""
	w.order(name, " Retest\r\n")
	w.settle()
	w.want(name, "Done", "")
	w.wantJobs(reset, test, test)
}

func TestNothingIsResetOrEscalatedWithoutTheAgentsWord(t *testing.T) {
	w := newWorld(t, 2, false)
	name := w.fail("n0", 0, "reset-gpu")
	for _, step := range []string{"Draining", "Resetting", "Verifying"} {
		w.reconcile()
		w.now = w.now.Add(2 * time.Hour)
		w.reconcile()
		w.want(name, step+"!", out+step, "agent")
		if step == "Resetting" {
			w.wantJobs()
			w.answer()
			w.reconcile()
			w.endJobs()
		}
		w.answer()
	}
	w.settle()
	w.want(name, "Done", "")
}

func TestARebootIsAskedForUntilItHasCome(t *testing.T) {
	w := newWorld(t, 2, false)
	name := w.fail("n0", 0, "reboot-node")
	w.settle()
	w.want(name, "Rebooting", rebooting)
	if !slices.ContainsFunc(w.events(api.ReasonRepair), func(message string) bool { return strings.Contains(message, "all its GPU pods") }) {
		t.Error("the node was not drained first")
	}
	w.reboot()
	w.reconcile()
	w.want(name, "Verifying", out+"Verifying")
	w.settle()
	w.want(name, "Done", "")
	w.wantJobs(test)
}

func TestAnOperatorCanPauseARepairOrTakeItOver(t *testing.T) {
	w := newWorld(t, 2, false)
	w.ends[reset] = "never"
	name, sibling := w.fail("n0", 0, "reset-gpu"), w.fail("n0", 0, "reset-gpu")
	w.reconcile()
	for order, step := range map[string]string{"pause": "Draining", "puase": "Draining!"} {
		w.order(name, order)
		w.now = w.now.Add(10 * time.Hour)
		w.settle()
		w.want(name, step, out+"Paused", "It is paused")
	}
	w.order(name, "")
	w.settle()
	w.want(name, "Resetting", out+"Resetting")

	w.order(name, "return")
	w.settle()
	w.want(name, "Done", "")
	w.want(sibling, "Done", "", "taken over")
	var jobs batchv1.JobList
	if w.must(w.api.List(t.Context(), &jobs)); len(jobs.Items) > 0 {
		t.Error("the reset goes on in a node that is back in service")
	}
}

func TestAFaultOnEveryNodeKeepsToTheBudgetAndSparesTheLastNode(t *testing.T) {
	for size, want := range map[string]int{"20%": 2, "100%": 9, "0": 0} {
		w := newWorld(t, 10, false)
		w.ends[reset] = "never"
		w.plan.budget, _ = budget.ParseSize(size)
		for _, node := range w.nodes {
			w.fail(node, 0, "reset-gpu")
		}
		w.settle()
		if isOut := func(node string) bool { return w.marks(node) != "" }; len(w.jobs) != want || len(slices.DeleteFunc(slices.Clone(w.nodes), isOut)) != 10-want {
			t.Errorf("with a budget of %s, %d nodes are under repair, want %d", size, len(w.jobs), want)
		}
	}
}

func TestANodeThatAwaitsReplacementBlocksNoOtherAndItsIncidentOutlivesIt(t *testing.T) {
	w := newWorld(t, 3, false)
	worn, other := w.fail("n0", 0, "replace-gpu"), w.fail("n1", 0, "reset-gpu")
	w.settle()
	w.want(worn, "AwaitingReplacement", replaced)
	w.want(other, "Done", "")

	w.must(w.api.Delete(t.Context(), w.node("n0")))
	w.addNode("n0")
	w.settle()
	if incident := w.incident(worn); incident.Ended() == nil || incident.Status.Repair.Step != v1alpha1.Done || isMarked(w.node("n0")) {
		t.Errorf("its namesake has %q, and it is at %+v", w.marks("n0"), incident.Status)
	}
}

func TestASecondGPUsRepairFollowsWithoutTheNodeReturningInBetween(t *testing.T) {
	w := newWorld(t, 2, false)
	first, second := w.fail("n0", 0, "reset-gpu"), w.fail("n0", 1, "reset-gpu")
	for w.reconcile(); w.incident(second).Status.Repair.Step != v1alpha1.Done; w.reconcile() {
		if !strings.HasPrefix(w.marks("n0"), out) || w.writes > 200 {
			t.Fatalf("the node has %q after %d writes", w.marks("n0"), w.writes)
		}
		w.endJobs()
		w.answer()
	}
	w.want(first, "Done", "")
	w.wantJobs(reset, test, reset, test)
}

func TestADryRunTellsOfEachStepAndChangesNothing(t *testing.T) {
	w := newWorld(t, 2, false)
	w.plan.mode = dryRun
	name := w.fail("n0", 0, "reset-gpu")
	w.settle()
	w.want(name, "DryRun", "", "Isolating, Draining, Resetting, Verifying, Testing, Returning")
	if told := w.events(api.ReasonRepairDryRun); len(told) != 6 {
		t.Errorf("it told %q", told)
	}
	w.wantJobs()

	w.plan.mode = on
	w.settle()
	w.want(name, "Done", "")
}

func TestOnADRANodeOnlyTheFailedGPUAndItsMIGDevicesAreTainted(t *testing.T) {
	w := newWorld(t, 2, true)
	w.ends[test] = "never"
	w.publish("n0")
	w.publish("n1")
	name := w.fail("n0", 0, "reset-gpu")
	w.settle()
	w.want(name, "Testing", "slot Testing")
	w.wantRules("gpu-0", "gpu-0-mig-1g-19-0")
	w.ends[test] = ""
	w.settle()
	w.want(name, "Done", "")

	// An agent that names another node's GPU gets only its own node tainted.
	w.ends[reset] = "never"
	lie := w.fail("n0", 1, "reset-gpu")
	w.edit(lie, func(i *v1alpha1.GPUIncident) { i.Spec.Device.UUID = "GPU-n1-0" })
	w.settle()
	w.wantRules()
	if w.want(lie, "Resetting", out+"Resetting"); w.marks("n1") != "" {
		t.Errorf("the other node has %q", w.marks("n1"))
	}
}

func TestAJobRunsOnceOnItsNodeAndGetsNoneOfAnAgentsWords(t *testing.T) {
	path := filepath.Join(t.TempDir(), "job.yaml")
	load := func(text string) (*Plan, error) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return Config{Mode: "On", Budget: "1", ResetJob: path}.Load("own")
	}
	for text, want := range map[string]string{
		"":                                  "give one Job",
		"kind: Pod\nspec: {containers: []}": `its kind is "Pod"`,
		"kind: Job\nspec: {templte: {}}":    "templte",
		"kind: Job":                         "no container",
		strings.Repeat("#", 2<<20):          "larger than 1 MiB",
	} {
		if _, err := load(text); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "--reset-job") {
			t.Errorf("%.40q: got %v, want %q", text, err, want)
		}
	}
	plan, err := load("\ufeff---\r\nkind: Job\r\n\r\nspec:\r\n  backoffLimit: 6\r\n  ttlSecondsAfterFinished: 0\r\n  template: {spec: {nodeName: n9, containers: [{name: c}]}}\r\n")
	if err != nil {
		t.Fatal(err)
	}
	incident := &v1alpha1.GPUIncident{Spec: v1alpha1.Spec{Node: "n0", Device: v1alpha1.Device{UUID: "x; reboot", PCI: "0000:3b:00.0"}}}
	incident.Status.Repair.Step = reset
	job := plan.jobFor(incident).Spec
	pod := job.Template.Spec
	env := []corev1.EnvVar{{Name: "NODE_NAME", Value: "n0"}, {Name: "GPU_UUID"}, {Name: "GPU_PCI", Value: "0000:3b:00.0"}}
	node := pod.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms[0].MatchFields[0].Values[0]
	if *job.BackoffLimit != 0 || job.TTLSecondsAfterFinished != nil || pod.NodeName != "" || node != "n0" || !slices.Equal(pod.Containers[0].Env, env) {
		t.Errorf("got %+v", job)
	}
}

func TestDeletingARepairsIncidentStrandsNoNodeAndFreesNoFailedGPU(t *testing.T) {
	w := newWorld(t, 2, false)
	setProblem := func(status corev1.ConditionStatus) {
		node := w.node("n0")
		node.Status.Conditions[1].Status = status
		w.must(w.api.Status().Update(t.Context(), node))
		w.settle()
	}
	w.ends[reset] = "never"
	name := w.fail("n0", 0, "reset-gpu")
	setProblem(corev1.ConditionTrue)
	w.must(w.api.Delete(t.Context(), w.incident(name)))
	if w.settle(); !strings.Contains(w.marks("n0"), api.TaintGPUFailed) {
		t.Errorf("with its GPU still failed, the node has only %q", w.marks("n0"))
	}
	if setProblem(corev1.ConditionFalse); w.marks("n0") != "" {
		t.Errorf("with its GPU well, the node still has %q", w.marks("n0"))
	}
}

func TestANodeHasOneSeriesUntilItsRepairEnds(t *testing.T) {
	w := newWorld(t, 2, false)
	w.ends[test] = batchv1.JobReasonDeadlineExceeded
	name := w.fail("n0", 0, "reset-gpu")
	w.settle()
	if gauge := w.controller.gauge; !gauge.DeleteLabelValues("n0", "Testing", "true") || gauge.DeletePartialMatch(nil) > 0 {
		t.Error("a stuck test does not show as that alone")
	}
	w.ends[test] = ""
	w.order(name, "retest")
	if w.settle(); w.controller.gauge.DeletePartialMatch(nil) > 0 {
		t.Error("a series outlasts the repair")
	}
}

func TestEventsAreListedInTheOrderOfTheSteps(t *testing.T) {
	w := newWorld(t, 2, false)
	w.fail("n0", 0, "reset-gpu")
	w.settle()
	var verbs []string
	for _, message := range w.events(api.ReasonRepair) {
		verbs = append(verbs, strings.Fields(message)[0])
	}
	if got := strings.Join(verbs, " "); got != "Keeping Evicting Resetting Waiting Running Lifting The" {
		t.Errorf("they begin: %s", got)
	}
}
