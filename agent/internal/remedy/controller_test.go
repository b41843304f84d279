package remedy

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// ages outlasts every back-off and grace.
const ages = 10 * time.Minute

func inFleet(t *testing.T, nodes int, test func(*fleet)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(newFleet(t, 0, nodes)) })
}

func (f *fleet) want(what string, got, want int) {
	f.t.Helper()
	if got != want {
		f.t.Errorf("%s: %d, want %d", what, got, want)
	}
}

func TestRacingAgentsKeepToTheBudgetAndLeaveOneNode(t *testing.T) {
	for seed := range uint64(10) {
		for _, test := range []struct{ nodes, budget, want int }{{20, 3, 3}, {2, 2, 1}, {4, 10, 3}, {1, 1, 0}, {2, 0, 0}} {
			synctest.Test(t, func(t *testing.T) {
				f := newFleet(t, seed, test.nodes)
				for i := range test.nodes {
					f.start(fmt.Sprint("n", i), Config{Taint: true, Evict: true, Budget: budget.Nodes(test.budget)}, twoGPUs(model.Failed))
				}
				time.Sleep(5 * time.Minute)
				f.want("evictions", f.wrote("evict"), test.want)
				f.locked(func() { f.want(fmt.Sprintf("most tainted with seed %d and %+v", seed, test), f.mostTainted, test.want) })
			})
		}
	}
}

func TestASlotOutlivesItsAgentButNotItsTaintOrItsNode(t *testing.T) {
	for _, end := range []func(*fleet){
		func(f *fleet) { delete(f.nodes, "n0") },
		func(f *fleet) { f.nodes["n0"].Spec.Taints = nil },
	} {
		inFleet(t, 3, func(f *fleet) {
			first := f.start("n0", both, twoGPUs(model.Failed))
			f.wantLater(time.Minute, "n0")
			first.stop()
			f.start("n1", both, twoGPUs(model.Failed))
			f.wantLater(ages, "n0")
			f.want("refusals", min(f.told(api.ReasonRemedyRefused, "budget of 1 is used up by n0"), 1), 1)
			f.locked(func() { end(f) })
			f.wantLater(ages, "n1")
		})
	}
}

func TestANodeThatEvictsWithoutATaintKeepsItsSlotUntilItRecovers(t *testing.T) {
	inFleet(t, 2, func(f *fleet) {
		withheld := twoGPUs(model.Failed)
		withheld.GPUs[0].Offered = model.Some(false)
		status := &f.nodes["n0"].Status
		status.Conditions = append(status.Conditions, corev1.NodeCondition{Type: api.NodeGPUProblem, Status: corev1.ConditionTrue})
		first := f.start("n0", onlyEvict, withheld)
		f.wantLater(time.Minute)
		f.start("n1", onlyEvict, withheld)
		f.wantLater(ages)
		f.want("evictions from n0", f.wrote("evict n0 a"), 1)
		f.want("evictions from n1", f.wrote("evict n1"), 0)

		first.change(func() { first.snapshot = twoGPUs(model.Healthy) })
		f.wantLater(ages)
		f.want("evictions from n1", f.wrote("evict n1 a"), 1)
	})
}

func TestANodeThatHasLongEvictedWithoutATaintIsNoSpare(t *testing.T) {
	inFleet(t, 2, func(f *fleet) {
		withheld := twoGPUs(model.Failed)
		withheld.GPUs[0].Offered = model.Some(false)
		for _, node := range f.nodes {
			node.Status.Conditions = append(node.Status.Conditions, corev1.NodeCondition{Type: api.NodeGPUProblem, Status: corev1.ConditionTrue})
		}
		for _, taints := range []bool{false, true} {
			config := Config{Taint: taints, Evict: true, Budget: budget.Nodes(2)}
			first, second := f.start("n0", config, withheld), f.start("n1", config, withheld)
			f.wantLater(ages)
			first.stop()
			second.stop()
		}
		f.want("refusals", min(f.told(api.ReasonRemedyRefused, "last schedulable node"), 1), 1)
	})
}

func TestANewAgentLiftsTheTaintOnlyOnceItSeesAndIsThenSilent(t *testing.T) {
	inFleet(t, 2, func(f *fleet) {
		old := f.start("n0", both, twoGPUs(model.Failed))
		f.wantLater(time.Minute, "n0")
		old.stop()

		starting := twoGPUs(model.Healthy)
		starting.Sources[model.KernelLog] = model.SourceStatus{State: model.SourceDown, Starting: true}
		m := f.start("n0", both, starting)
		f.wantLater(ages, "n0")
		m.change(func() { m.snapshot = twoGPUs(model.Healthy) })
		f.wantLater(time.Minute)
		f.want("reports", f.told(api.ReasonUntainted, "n0"), 1)

		m.change(func() { f.requests = 0 })
		f.wantLater(ages)
		f.locked(func() {
			f.want("slots", len(f.leases), 0)
			f.want("requests at rest", f.requests, 0)
		})
	})
}

func TestNoRemedyRunsWhileTheBudgetCannotBeRead(t *testing.T) {
	inFleet(t, 2, func(f *fleet) {
		f.leaseError = errors.New("forbidden")
		withheld := twoGPUs(model.Failed)
		withheld.GPUs[0].Offered = model.Some(false)
		f.start("n0", both, withheld)
		f.wantLater(ages)
		f.want("writes", f.wrote(""), 0)
		f.want("refusals", min(f.told(api.ReasonRemedyRefused, "deploy/remedies.yaml"), 1), 1)
		f.locked(func() { f.leaseError = nil })
		f.wantLater(ages, "n0")
	})
}

func TestADisruptionBudgetIsReportedAndAskedAgainEverMoreSlowly(t *testing.T) {
	inFleet(t, 2, func(f *fleet) {
		refusal := apierrors.NewTooManyRequests("Cannot evict pod", 0)
		refusal.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: policyv1.DisruptionBudgetCause, Message: "chat needs 1"}}
		f.evictError = refusal
		f.start("n0", both, twoGPUs(model.Failed))
		f.wantLater(ages, "n0")
		if asked := f.told(api.ReasonRemedyRefused, "a PodDisruptionBudget forbids it (chat needs 1)"); asked < 10 || asked > 30 {
			f.t.Errorf("it asked %d times in ten minutes", asked)
		}
		f.locked(func() { f.evictError = nil })
		f.wantLater(ages, "n0")
		f.want("evictions", f.told(api.ReasonEvicted, "team/a"), 1)
	})
}

func TestPodsThatAskAreReplacedOneAtATimeAndNeedNoBudget(t *testing.T) {
	inFleet(t, 1, func(f *fleet) {
		f.leaseError = errors.New("forbidden")
		m := f.start("n0", onlyEvict, twoGPUs(model.Healthy))
		m.change(func() {
			m.hit = "ab"
			for uid, pod := range m.pods {
				pod.Policy.OnFault = api.OnFaultEvict
				m.pods[uid] = pod
			}
		})
		f.wantLater(ownerPeriod - time.Second)
		f.want("writes", f.wrote(""), 1)
		f.want("refusals", f.told(api.ReasonRemedyRefused, "team/b"), 1)
		f.wantLater(time.Minute)
		f.want("evictions", f.wrote("evict"), 2)
	})
}

func TestADryRunWritesNothingAndSaysEachStepOnce(t *testing.T) {
	inFleet(t, 2, func(f *fleet) {
		m := f.start("n0", Config{Taint: true, Evict: true, DryRun: true, Budget: budget.Nodes(1)}, twoGPUs(model.Failed))
		f.wantLater(ages)
		m.change(func() { m.snapshot = twoGPUs(model.Healthy) })
		f.wantLater(ages)
		f.want("writes", f.wrote(""), 0)
		for _, words := range []string{"Dry run: Would taint node n0", "Would evict pod team/a", "Would lift the taint"} {
			f.want(words, f.told(api.ReasonRemedyDryRun, words), 1)
		}
		f.locked(func() { f.want("Events", len(f.events), 3) })
	})
}

func TestALastingRefusalIsRepeatedOnlyToOutliveItsEvent(t *testing.T) {
	inFleet(t, 1, func(f *fleet) {
		f.start("n0", onlyEvict, twoGPUs(model.Failed))
		f.wantLater(59 * time.Minute)
		f.want("refusals", f.told(api.ReasonRemedyRefused, "not known to be withheld"), 2)
		f.want("writes", f.wrote(""), 0)
	})
}

func TestNoRefusalIsToldThatTheControllerEndsAMomentLater(t *testing.T) {
	inFleet(t, 2, func(f *fleet) {
		f.start("n0", onlyEvict, twoGPUs(model.Failed))
		f.wantLater(2 * time.Second)
		f.locked(func() { f.nodes["n0"].Labels = map[string]string{v1alpha1.KeyRepair: string(v1alpha1.Draining)} })
		f.wantLater(time.Minute)
		f.want("evictions", f.wrote("evict n0 a"), 1)
		f.want("refusals", f.told(api.ReasonRemedyRefused, ""), 0)
	})
}

func TestDegradedNodesHaveTheirOwnTaintAndBudgetAndKeepTheirPods(t *testing.T) {
	inFleet(t, 4, func(f *fleet) {
		config := Config{Taint: true, Evict: true, TaintDegraded: true, Budget: budget.Nodes(1)}
		slow := f.start("n0", config, twoGPUs(model.Degraded))
		f.wantLater(time.Minute, "n0")
		portDown := twoGPUs(model.Healthy)
		portDown.Problems = []model.Problem{{Check: model.Check{Condition: api.NodeNetworkProblem}, Message: "A port is down."}}
		f.start("n1", config, portDown)
		f.start("n2", config, twoGPUs(model.Failed))
		f.wantLater(ages, "n0", "n2")
		f.want("evictions", f.wrote("evict"), f.wrote("evict n2"))
		f.want("reports", f.told(api.ReasonTainted, "n0 with gpuwitness.io/degraded:NoSchedule"), 1)

		slow.change(func() { slow.snapshot = twoGPUs(model.Healthy) })
		f.wantLater(ages, "n1", "n2")
	})
}

func TestTheAutoscalersKeyReplacesTheOrdinaryOne(t *testing.T) {
	inFleet(t, 2, func(f *fleet) {
		old := f.start("n0", onlyTaint, twoGPUs(model.Failed))
		f.wantLater(time.Minute, "n0")
		old.stop()
		next := f.start("n0", Config{Taint: true, StatusTaint: true, Budget: budget.Nodes(1)}, twoGPUs(model.Failed))
		f.wantLater(time.Minute, "n0")
		if taints := next.Node().Spec.Taints; len(taints) != 1 || !strings.HasPrefix(taints[0].Key, "status-taint.cluster-autoscaler.kubernetes.io/") {
			f.t.Errorf("the node has %v", taints)
		}
		next.stop()
		f.start("n0", onlyTaint, twoGPUs(model.Healthy))
		f.wantLater(time.Minute)
	})
}

func TestAPercentageIsOfTheFleetAndAFullBudgetIsAProblemWhileItLasts(t *testing.T) {
	for text, want := range map[string]int{"10%": 2, "1 %": 1, "0%": 0} {
		inFleet(t, 25, func(f *fleet) {
			size, err := budget.ParseSize(text)
			if err != nil {
				f.t.Fatal(err)
			}
			var members []*member
			for i := range 5 {
				members = append(members, f.start(fmt.Sprint("n", i), Config{Taint: true, Budget: size}, twoGPUs(model.Failed)))
			}
			wantRefused := func(want int) {
				time.Sleep(ages)
				f.locked(func() {
					f.want(text+" refused", len(slices.DeleteFunc(slices.Clone(members), func(m *member) bool { return !m.isRefused })), want)
				})
			}
			wantRefused(5 - want)
			for _, m := range members {
				m.change(func() { m.snapshot = twoGPUs(model.Healthy) })
			}
			wantRefused(0)
			f.locked(func() { f.want(text+" most tainted", f.mostTainted, want) })
		})
	}
	for _, text := range []string{"", "-1", "101%", "1.5%", "half"} {
		if _, err := budget.ParseSize(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestNodesThatAwaitReplacementAreCountedApartUpToATenthOfTheFleet(t *testing.T) {
	inFleet(t, 20, func(f *fleet) {
		wornOut := twoGPUs(model.Failed)
		wornOut.GPUs[0].Action = model.ReplaceGPU
		for i := range 5 {
			f.start(fmt.Sprint("n", i), onlyTaint, wornOut)
			time.Sleep(time.Minute)
		}
		f.wantLater(ages, "n0", "n1", "n2")
	})
}

func TestAnAbandonedSlotRefusesNothing(t *testing.T) {
	for age, wait := range map[time.Duration]time.Duration{0: ages, time.Hour: 5 * time.Second} {
		inFleet(t, 3, func(f *fleet) {
			first := f.start("n0", onlyTaint, twoGPUs(model.Failed))
			f.wantLater(5*time.Second, "n0")
			first.stop()
			f.locked(func() { f.nodes["n0"].Spec.Taints = nil })
			time.Sleep(age)
			f.start("n1", onlyTaint, twoGPUs(model.Failed))
			f.wantLater(wait, "n1")
			f.want("refusals", f.told(api.ReasonRemedyRefused, ""), 0)
		})
	}
}

func TestARepairHasTheAgentEvictAndKeepsItFromTheTaintAndTheSlot(t *testing.T) {
	inFleet(t, 2, func(f *fleet) {
		label := func(step string) { f.nodes["n0"].Labels = map[string]string{"gpuwitness.io/repair": step} }
		label("Draining") // with the GPU isolated by a rule
		m := f.start("n0", both, twoGPUs(model.Failed))
		f.wantLater(ages)
		f.want("evictions of the holder", f.wrote("evict n0 a"), 1)
		f.want("evictions of its neighbour", f.wrote("evict n0 b"), 0)

		m.change(func() {
			label("DrainingNode")
			f.nodes["n0"].Spec.Taints = []corev1.Taint{budget.Failed.Taint(false)}
		})
		f.wantLater(ages, "n0")
		f.want("evictions of its neighbour", f.wrote("evict n0 b"), 1)

		m.change(func() { label("Testing"); m.snapshot = twoGPUs(model.Healthy) })
		f.wantLater(ages, "n0")
		f.want("slots given back", f.wrote("release"), 0)
	})
}
