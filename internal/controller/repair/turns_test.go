package repair

import (
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

// These are the tests of a node with several failed GPUs.

const replacedAlone = "GPUReplacementRequired slot AwaitingReplacement" // where a rule isolates the GPU

func TestAGPUThatAwaitsReplacementHoldsUpNoOtherOfItsNodeWheneverTheControllerDies(t *testing.T) {
	for crashAt, writes := 0, 1; crashAt <= writes && !t.Failed(); crashAt++ {
		w := newWorld(t, 2, true)
		w.plan.jobs[replace] = w.plan.jobs[reset]
		w.publish("n0")
		worn := w.fail("n0", 0, "replace-gpu")
		w.fail("n0", 0, "reset-gpu") // the same GPU gets no second repair
		w.reach(worn, replace)

		w.writes, w.crashAt = 0, crashAt
		other := w.fail("n0", 1, "reboot-node")
		w.reach(other, reboot)
		w.reconcile()
		w.want(other, "Rebooting", "gpuwitness.io/gpu-failed GPUReplacementRequired GPURebootRequired slot Rebooting")
		w.reboot()
		w.reach(other, v1alpha1.Done)
		if w.reconcile(); crashAt == 0 {
			writes = w.writes
		}
		w.want(other, "Done", replacedAlone)
		w.want(worn, "AwaitingReplacement", replacedAlone)
		w.wantRules("gpu-0", "gpu-0-mig-1g-19-0")
		w.wantJobs(replace, test)
	}
}

func TestASecondRepairNeedsRoomInTheBudgetAndIsIsolatedOnlyWhileItFails(t *testing.T) {
	w := newWorld(t, 3, true)
	w.ends[reset] = "never"
	slice := w.publish("n0")
	w.fail("n0", 0, "replace-gpu")
	w.settle()
	w.fail("n1", 0, "reset-gpu")
	w.settle()
	second := w.fail("n0", 1, "reset-gpu")
	w.settle()
	w.want(second, "Waiting", replacedAlone, "budget")
	w.wantRules("gpu-0", "gpu-0-mig-1g-19-0", "gpu-1")

	w.must(w.api.Delete(t.Context(), slice)) // as a driver does while it restarts
	w.mend(second)
	w.settle()
	w.want(second, "Done", replacedAlone)
	w.wantRules("gpu-0", "gpu-0-mig-1g-19-0")
}

// waitBesideAReplacement has a second GPU of n0 fail while n1 has the budget.
func (w *world) waitBesideAReplacement() (worn, second string) {
	w.t.Helper()
	worn = w.fail("n0", 0, "replace-gpu")
	w.settle()
	w.fail("n1", 0, "inspect")
	w.settle()
	second = w.fail("n0", 1, "reset-gpu")
	w.settle()
	w.want(second, "Waiting", replaced, "budget")
	return worn, second
}

func TestAGPUThatRecoveredWhileAnotherHadTheNodeGetsNoRepair(t *testing.T) {
	w := newWorld(t, 3, false)
	worn, second := w.waitBesideAReplacement()
	w.order(worn, "retest")
	w.reconcile()
	w.mend(second)
	w.settle()
	w.want(second, "Done", "", "before its turn")
	w.wantJobs(test)
}

func TestAReplacementThatIsTakenOverIsNotAskedForWhileTheNextRepairWaits(t *testing.T) {
	w := newWorld(t, 3, false)
	worn, second := w.waitBesideAReplacement()
	w.order(worn, "return")
	w.settle()
	w.want(second, "Waiting", "", "budget")
}

func TestAPauseOfAReplacementHoldsUpTheNodesOtherRepairs(t *testing.T) {
	w := newWorld(t, 2, false)
	worn := w.fail("n0", 0, "replace-gpu")
	w.settle()
	w.order(worn, "pause")
	other := w.fail("n0", 1, "reset-gpu")
	w.settle()
	w.want(other, "", out+"Paused")
	w.order(worn, "")
	w.settle()
	w.want(other, "Done", replaced)
}

func TestOneRebootServesEachGPUThatHadFailedByThen(t *testing.T) {
	for shortfall, want := range map[string][2]string{"": {"Done", ""}, "It is missing.": {"AwaitingReplacement", replaced}} {
		w := newWorld(t, 2, false)
		w.shortfall, w.plan.jobs[test] = shortfall, nil
		w.plan.jobs[reboot] = w.plan.jobs[reset]
		names := []string{w.fail("n0", 0, "reboot-node"), w.fail("n0", 1, "reboot-node"), w.fail("n0", 2, "reset-gpu")}
		w.settle()
		w.reboot()
		for range 4 {
			w.settle()
			w.now = w.now.Add(time.Hour)
		}
		for _, name := range names {
			w.want(name, want[0], want[1])
		}
		w.wantJobs(reboot)
	}
}

func TestATestThatAnotherGPUMayHaveFailedEscalatesNothing(t *testing.T) {
	t.Run("that one has recovered since", func(t *testing.T) {
		w := newWorld(t, 2, false)
		w.ends[test] = verdict1
		name, other := w.fail("n0", 0, "reset-gpu"), w.fail("n0", 1, "reset-gpu")
		w.settle()
		w.mend(other)
		w.settle()
		w.want(name, "Testing!", out+"Testing", "another GPU")
	})
	t.Run("that one has failed its own", func(t *testing.T) {
		w := newWorld(t, 2, false)
		w.ends[test] = verdict1
		w.fail("n0", 1, "reset-gpu")
		w.settle()
		name := w.fail("n0", 0, "reset-gpu")
		w.settle()
		w.want(name, "Testing!", "gpuwitness.io/gpu-failed GPUReplacementRequired slot Testing", "another GPU")
	})
}
