package repair

import (
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

// These are the tests of a Node that is deleted, and registers again.

// registerAgain takes the Node's Lease with it, as the garbage collector does.
func (w *world) registerAgain() {
	w.must(w.api.Delete(w.t.Context(), w.node("n0")))
	w.must(w.api.DeleteAllOf(w.t.Context(), &coordinationv1.Lease{}, client.InNamespace("own")))
	w.addNode("n0")
}

// claim does what an agent does that still has the incident in its journal.
func (w *world) claim(name string) {
	w.edit(name, func(i *v1alpha1.GPUIncident) { i.Spec.NodeUID, i.Spec.Progress = w.node("n0").UID, v1alpha1.Progress{} })
}

func TestARepairGoesOnAfterARebootThatRegistersItsNodeAgain(t *testing.T) {
	for sign, meanwhile := range map[string]func(w *world, name, sibling string){
		"the controller was away":    func(*world, string, string) {},
		"it saw the Node go":         func(w *world, _, _ string) { w.reconcile() },
		"the GPU is well already":    func(w *world, name, _ string) { w.reconcile(); w.mend(name) },
		"a sibling is claimed first": func(w *world, _, sibling string) { w.reconcile(); w.claim(sibling); w.reconcile() },
	} {
		t.Run(sign, func(t *testing.T) {
			w := newWorld(t, 2, false)
			w.plan.jobs[reboot] = w.plan.jobs[reset]
			name, sibling := w.fail("n0", 0, "reboot-node"), w.fail("n0", 0, "reboot-node")
			w.settle()
			w.registerAgain()
			w.reboot()
			meanwhile(w, name, sibling)
			w.claim(name)
			w.claim(sibling)
			w.reconcile()
			w.want(name, "Verifying", out+"Verifying")
			w.mend(sibling)
			w.settle()
			w.want(name, "Done", "")
			w.wantJobs(reboot, test)
		})
	}
}

func TestANodeThatRegistersAgainBeforeItsRebootIsDrainedAgain(t *testing.T) {
	w := newWorld(t, 2, false)
	w.ends[reboot], w.plan.jobs[reboot] = "never", w.plan.jobs[reset]
	name := w.fail("n0", 0, "reboot-node")
	w.settle()
	w.registerAgain()
	w.settle() // in which pods may come
	w.claim(name)
	w.reconcile()
	w.want(name, "DrainingNode", out+"DrainingNode")
	w.settle()
	w.wantJobs(reboot, reboot) // the first was deleted with the Node, which withdrew its request
}

func TestAGPUThatFailedItsTestStaysOutWhenItsNodeRegistersAgain(t *testing.T) {
	w := newWorld(t, 2, false)
	w.ends[test], w.plan.jobs[replace] = verdict1, w.plan.jobs[reset]
	name := w.fail("n0", 0, "reset-gpu")
	w.settle()
	for order, marks := range map[string]string{"": replaced, "pause": out + "Paused"} {
		w.order(name, order)
		w.registerAgain()
		w.settle()
		w.want(name, "Done", "", "Its node is gone")
		w.claim(name)
		w.settle()
		w.want(name, "AwaitingReplacement", marks)
	}
	w.wantJobs(reset, test, replace)
}

func TestAGPUStaysWithItsOperatorWhenItsNodeRegistersAgain(t *testing.T) {
	w := newWorld(t, 2, false)
	name := w.fail("n0", 0, "reset-gpu")
	w.order(name, "return")
	w.settle()
	w.registerAgain()
	w.settle()
	w.claim(name)
	w.settle()
	w.want(name, "Done", "", "taken over")
	w.wantJobs()
}

func TestANodeThatComesBackWithoutItsJournalIsNotRebootedForEver(t *testing.T) {
	w := newWorld(t, 2, false)
	w.fail("n0", 0, "reboot-node")
	w.settle()
	w.registerAgain()
	w.now = w.now.Add(time.Hour)
	again := w.fail("n0", 0, "reboot-node")
	w.settle()
	w.want(again, "AwaitingReplacement", replaced, "failed again")
}
