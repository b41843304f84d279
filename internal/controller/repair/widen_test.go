package repair

import (
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
)

const lastNode = "the last that can take pods"

func askForReboot(i *v1alpha1.GPUIncident) { i.Spec.Action = "reboot-node" }

func TestARepairOfOneGPUDoesNotWidenToTheLastNode(t *testing.T) {
	for name, begin := range map[string]func(*world){
		"while it drains": (*world).reconcile,
		"after its reset": (*world).settle,
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 1, true)
			w.publish("n0")
			w.ends[reset] = "never"
			failure := w.fail("n0", 0, "reset-gpu")
			begin(w)
			w.edit(failure, askForReboot)
			w.ends[reset] = verdict1
			w.settle()
			w.want(failure, "Draining!", "slot Draining", lastNode)
			w.wantRules("gpu-0", "gpu-0-mig-1g-19-0")
			if told := w.events(api.ReasonRepairStuck); len(told) != 1 {
				t.Errorf("the Events are %q", told)
			}

			w.addNode("n1")
			w.settle()
			w.want(failure, "Rebooting", rebooting)
		})
	}
}

func TestARebootByHandMendsTheLastNode(t *testing.T) {
	w := newWorld(t, 1, true)
	w.publish("n0")
	failure := w.fail("n0", 0, "reset-gpu")
	w.reconcile()
	w.edit(failure, askForReboot)
	w.settle()
	w.reboot()
	w.settle()
	w.want(failure, "Done", "")
}

func TestOfTheLastTwoNodesOneWidensAndThenTheOther(t *testing.T) {
	w := newWorld(t, 2, true)
	w.plan.budget = budget.Nodes(2)
	w.publish("n0")
	w.publish("n1")
	first, second := w.fail("n0", 0, "reset-gpu"), w.fail("n1", 0, "reset-gpu")
	w.reconcile()
	w.edit(first, askForReboot)
	w.edit(second, askForReboot)
	w.settle()
	w.want(first, "Rebooting", rebooting)
	w.want(second, "Draining!", "slot Draining", lastNode)

	w.reboot()
	w.settle()
	w.want(first, "Done", "")
	w.want(second, "Rebooting", rebooting)
}

func TestARepairThatCannotWidenForWantOfASlotShowsAsStuck(t *testing.T) {
	w := newWorld(t, 3, true)
	w.publish("n0")
	failure := w.fail("n0", 0, "reset-gpu")
	w.reconcile()
	w.must(w.api.DeleteAllOf(t.Context(), &coordinationv1.Lease{}, client.InNamespace("own")))
	w.fail("n1", 0, "reboot-node")
	w.reconcile()
	w.edit(failure, askForReboot)
	w.now = w.now.Add(time.Hour)
	if _, err := w.controller.Reconcile(t.Context(), reconcile.Request{NamespacedName: client.ObjectKey{Name: "n0"}}); !isNoSlot(err) {
		t.Errorf("got %v", err)
	}
	w.want(failure, "Draining!", "Draining", "used up")
}
