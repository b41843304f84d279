package repair

import (
	"context"
	"errors"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
)

// reach takes a repair as far as a step, which its agent has not answered yet.
func (w *world) reach(name string, step v1alpha1.Step) {
	w.t.Helper()
	for range 12 {
		if w.reconcile(); w.incident(name).Status.Repair.Step == step {
			return
		}
		w.endJobs()
		w.answer()
	}
	w.t.Fatalf("the repair does not come to %s: %+v", step, w.incident(name).Status.Repair)
}

func TestAnAgentThatComesBackLateGetsItsTimeToVerify(t *testing.T) {
	w := newWorld(t, 2, false)
	name := w.fail("n0", 0, "reset-gpu")
	w.reach(name, v1alpha1.Verifying)
	w.now, w.shortfall = w.now.Add(time.Hour), "It is back, but is not yet verified."
	w.answer()
	w.settle()
	w.want(name, "Verifying", out+"Verifying")
	w.shortfall = ""
	w.settle()
	w.want(name, "Done", "")
}

func TestAnAnswerFromBeforeARepairByHandEscalatesNothing(t *testing.T) {
	onNode := func(change func(*corev1.NodeStatus)) func(*world, string) {
		return func(w *world, _ string) {
			node := w.node("n0")
			change(&node.Status)
			w.must(w.api.Status().Update(t.Context(), node))
		}
	}
	for sign, mend := range map[string]func(w *world, name string){
		"an order":  func(w *world, name string) { w.order(name, "retest") },
		"a reboot":  onNode(func(status *corev1.NodeStatus) { status.NodeInfo.BootID = "second" }),
		"power-off": onNode(func(status *corev1.NodeStatus) { status.Conditions[0].Status = corev1.ConditionUnknown }),
	} {
		t.Run(sign, func(t *testing.T) {
			w := newWorld(t, 2, false)
			w.shortfall = "4 of its 18 NVLinks are down."
			name := w.fail("n0", 0, "reset-gpu")
			w.settle()
			mend(w, name)
			for range 4 { // while its agent is away
				w.reconcile()
				w.now = w.now.Add(time.Hour)
			}
			w.want(name, "Verifying!", out+"Verifying", "nothing new")
			w.shortfall = ""
			w.settle()
			w.want(name, "Done", "")
		})
	}
}

func TestAGPUIsNotReplacedForAResetBesideOneThatNeedsAReboot(t *testing.T) {
	for _, lostAt := range []v1alpha1.Step{v1alpha1.Draining, v1alpha1.Resetting} {
		w := newWorld(t, 2, false)
		w.ends[reset] = verdict1
		peer := w.fail("n0", 0, "reset-gpu")
		w.reach(peer, lostAt)
		w.fail("n0", 1, "reboot-node")
		w.settle()
		w.want(peer, "Rebooting", rebooting)
	}
}

func TestAGPUThatIsHeldAgainIsNotReset(t *testing.T) {
	w := newWorld(t, 2, false)
	name := w.fail("n0", 0, "reset-gpu")
	w.reach(name, reset)
	w.answer()
	w.edit(name, func(i *v1alpha1.GPUIncident) { i.Spec.Progress.IsDrained = false }) // a pod tolerates the taint
	w.now = w.now.Add(2 * time.Hour)
	w.reconcile()
	w.wantJobs()
	w.want(name, "Resetting!", out+"Resetting", "Pods still hold it")
	w.settle()
	w.want(name, "Done", "")
}

func TestANodeThatWasMendedWhileTheControllerWasAwayGetsNoJob(t *testing.T) {
	for action, step := range map[string]v1alpha1.Step{"reboot-node": v1alpha1.Rebooting, "replace-gpu": v1alpha1.AwaitingReplacement} {
		w := newWorld(t, 2, false)
		w.plan.jobs[step] = w.plan.jobs[reset]
		name := w.fail("n0", 0, action)
		w.reconcile()
		w.answer()
		w.crashAt = w.writes + 2 // the step's Event, and the step
		w.reconcile()
		if got := w.incident(name).Status.Repair.Step; got != step {
			t.Fatalf("the controller died at %s", got)
		}
		w.mend(name)
		w.settle()
		w.want(name, "Done", "")
		w.wantJobs(test)
	}
}

func TestANodeDoesNotReturnWithARebootStillToCome(t *testing.T) {
	w := newWorld(t, 2, false)
	w.plan.jobs[v1alpha1.Rebooting] = w.plan.jobs[reset]
	name := w.fail("n0", 0, "reboot-node")
	w.settle()
	w.mend(name)
	w.settle()
	w.want(name, "Rebooting", rebooting)
}

func TestAFaultAfterATakeOverIsNoRelapse(t *testing.T) {
	w := newWorld(t, 2, false)
	name := w.fail("n0", 0, "reset-gpu")
	w.reach(name, reset)
	w.order(name, "return")
	w.reconcile()
	w.wantJobs()
	again := w.fail("n0", 0, "reset-gpu")
	w.reach(again, reset)
}

func TestAnOrderOnAGPUsOtherIncidentIsObeyed(t *testing.T) {
	w := newWorld(t, 2, false)
	name, sibling := w.fail("n0", 0, "reset-gpu"), w.fail("n0", 0, "reset-gpu")
	w.reconcile()
	w.order(sibling, "pause")
	w.settle()
	w.want(name, "Draining", out+"Paused", sibling)
	w.order(sibling, "return")
	w.settle()
	w.want(name, "Done", "")
	w.wantJobs()
	if order := orderOf(w.incident(sibling)); order != "" {
		t.Errorf("the order %q is left", order)
	}
}

func TestASlotThatLapsedDuringACrashDoesNotExceedTheBudget(t *testing.T) {
	w := newWorld(t, 3, false)
	w.ends[reset] = "never"
	name := w.fail("n1", 0, "reset-gpu")
	w.crashAt = 3 // the slot, the first step's Event, and that step
	w.reconcile()
	w.want(name, "Isolating", "slot")
	var slots coordinationv1.LeaseList
	w.must(w.api.List(t.Context(), &slots))
	slots.Items[0].Spec.RenewTime = new(metav1.NewMicroTime(time.Now().Add(-time.Hour)))
	w.must(w.api.Update(t.Context(), &slots.Items[0]))

	other := w.fail("n0", 0, "reset-gpu")
	w.controller = nil
	w.settle()
	w.want(other, "Resetting", out+"Resetting")
	w.want(name, "Waiting", "", "budget")
}

func TestARepairThatIsRefusedShowsAsStuck(t *testing.T) {
	for step, isRefused := range map[string]func(client.Object) bool{
		"Waiting":   func(object client.Object) bool { _, is := object.(*coordinationv1.Lease); return is },
		"Resetting": func(object client.Object) bool { _, is := object.(*batchv1.Job); return is },
	} {
		w := newWorld(t, 2, false)
		name := w.fail("n0", 0, "reset-gpu")
		refusing := w.plan.newReconciler(interceptor.NewClient(w.api, interceptor.Funcs{
			Create: func(ctx context.Context, c client.WithWatch, object client.Object, _ ...client.CreateOption) error {
				if isRefused(object) {
					return apierrors.NewForbidden(v1alpha1.Resource.GroupResource(), "", errors.New("exceeded quota"))
				}
				return c.Create(ctx, object)
			},
		}), w.api)
		for range 4 {
			_, _ = refusing.Reconcile(t.Context(), reconcile.Request{NamespacedName: client.ObjectKey{Name: "n0"}})
			w.answer()
		}
		w.want(name, step+"!", w.marks("n0"), "exceeded quota")
		if !refusing.gauge.DeleteLabelValues("n0", step, "true") {
			t.Errorf("at %s, the metric does not show it", step)
		}
		w.settle()
		w.want(name, "Done", "")
	}
}

func TestAJobThatARebootCutShortFailsNoGPU(t *testing.T) {
	incident := &v1alpha1.GPUIncident{Status: v1alpha1.Status{Repair: v1alpha1.Repair{Step: test}}}
	fails := newWorld(t, 1, false).plan.jobFor(incident).Spec.PodFailurePolicy.Rules[1].OnExitCodes
	for _, code := range fails.Values {
		if code == 255 && fails.Operator == batchv1.PodFailurePolicyOnExitCodesOpNotIn {
			return
		}
	}
	t.Errorf("the status 255 is a verdict by %+v", fails)
}

func TestANodeThatWasRebootedBeforeItsCureGetsNoOther(t *testing.T) {
	for action, step := range map[string]v1alpha1.Step{"reboot-node": v1alpha1.DrainingNode, "reset-gpu": reset} {
		w := newWorld(t, 2, false)
		name := w.fail("n0", 0, action)
		w.reach(name, step)
		w.reboot()
		w.settle()
		w.want(name, "Done", "")
		w.wantJobs(test)
	}
}

func TestAGPUThatWasMendedDuringAPauseIsNeitherResetNorReplaced(t *testing.T) {
	for _, jobs := range [][]v1alpha1.Step{{test}, {reset, test}} {
		w := newWorld(t, 2, false)
		w.ends[reset] = verdict1
		name := w.fail("n0", 0, "reset-gpu")
		if w.reach(name, reset); jobs[0] == reset {
			w.answer()
			w.reconcile()
		}
		w.order(name, "pause")
		w.settle()
		w.mend(name)
		w.order(name, "")
		w.settle()
		w.want(name, "Done", "")
		w.wantJobs(jobs...)
	}
}

func TestNoTestRunsOnAGPUThatAPodHolds(t *testing.T) {
	for _, drainsNode := range []bool{false, true} {
		w := newWorld(t, 2, false)
		w.plan.drainsNode = drainsNode // and so the test is of every GPU, of which another is held
		name := w.fail("n0", 0, "reset-gpu")
		w.reconcile()
		w.mend(name) // before any pod could be evicted
		w.reconcile()
		w.edit(name, func(i *v1alpha1.GPUIncident) { i.Spec.Progress = v1alpha1.Progress{Seen: test, IsDrained: drainsNode} })
		w.now = w.now.Add(2 * time.Hour)
		w.reconcile()
		w.wantJobs()
		w.want(name, "Testing!", out+"Testing", "Pods hold a GPU")
		w.settle()
		w.want(name, "Done", "")
	}
}

func TestAnAgentThatCannotReadTheDriverEscalatesNothing(t *testing.T) {
	w := newWorld(t, 2, false)
	name := w.fail("n0", 0, "reset-gpu")
	w.reach(name, v1alpha1.Verifying)
	w.edit(name, func(i *v1alpha1.GPUIncident) {
		i.Spec.Progress = v1alpha1.Progress{Seen: v1alpha1.Verifying, IsReleased: true}
		i.Generation++
	})
	for range 3 {
		w.reconcile()
		w.now = w.now.Add(time.Hour)
	}
	w.want(name, "Verifying!", out+"Verifying", "does not read the driver")
	w.shortfall = "It is back, but is not yet verified."
	w.settle()
	w.want(name, "Verifying", out+"Verifying")
}

func TestNoGPUIsReplacedForAnNVSwitchsFault(t *testing.T) {
	w := newWorld(t, 2, false)
	w.fail("n0", 0, "reset-gpu")
	w.settle()
	again := w.fail("n0", 0, "inspect-switch")
	w.settle()
	w.want(again, "Draining!", out+"Draining", "only a person")
	w.mend(again)
	w.reach(again, test)
	w.fail("n0", 0, "inspect-switch")
	w.settle()
	w.want(again, "Testing!", out+"Testing", "NVSwitch")
}

func TestARepairWhoseMarksWereRemovedNeedsItsSlotAgain(t *testing.T) {
	w := newWorld(t, 3, false)
	w.ends[reset] = "never"
	name := w.fail("n1", 0, "reset-gpu")
	w.settle()
	node := w.node("n1")
	node.Labels, node.Spec.Taints = nil, nil
	w.must(w.api.Update(t.Context(), node))
	w.must(w.api.DeleteAllOf(t.Context(), &coordinationv1.Lease{}, client.InNamespace("own")))
	other := w.fail("n0", 0, "reset-gpu")
	w.settle()
	w.want(other, "Resetting", out+"Resetting")
	w.want(name, "Waiting", "", "budget")
	var jobs batchv1.JobList
	if w.must(w.api.List(t.Context(), &jobs)); len(jobs.Items) != 1 {
		t.Error("the reset goes on in a node that is back in service")
	}

	w.ends[reset] = ""
	w.settle()
	w.settle()
	w.want(name, "Resetting!", out+"Resetting", "its Job was deleted")
	w.wantJobs(reset, reset, test)
}
