package remedy

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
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
					f.start(fmt.Sprint("n", i), Config{Taint: true, Evict: true, Budget: test.budget}, twoGPUs(model.Failed))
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
				pod.OnFault = api.OnFaultEvict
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
		m := f.start("n0", Config{Taint: true, Evict: true, DryRun: true, Budget: 1}, twoGPUs(model.Failed))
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

func TestOnlyANodeThatCanTakeTheSamePodsCountsAsSchedulable(t *testing.T) {
	shared := corev1.Taint{Key: "nvidia.com/gpu", Effect: corev1.TaintEffectNoSchedule}
	self := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "self"}, Spec: corev1.NodeSpec{Taints: []corev1.Taint{shared}}}
	for name, test := range map[string]struct {
		spec  corev1.NodeSpec
		ready corev1.ConditionStatus
		want  bool
	}{
		"plain":         {corev1.NodeSpec{}, "True", true},
		"a GPU node":    {self.Spec, "True", true},
		"self":          {self.Spec, "True", false},
		"unreachable":   {corev1.NodeSpec{}, "Unknown", false},
		"cordoned":      {corev1.NodeSpec{Unschedulable: true}, "True", false},
		"control plane": {corev1.NodeSpec{Taints: []corev1.Taint{{Key: "node-role.kubernetes.io/control-plane", Effect: "NoSchedule"}}}, "True", false},
	} {
		other := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: test.spec}
		other.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: test.ready}}
		if got := canTakePods(other, self); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestALastingRefusalIsRepeatedOnlyToOutliveItsEvent(t *testing.T) {
	inFleet(t, 1, func(f *fleet) {
		f.start("n0", onlyEvict, twoGPUs(model.Failed))
		f.wantLater(59 * time.Minute)
		f.want("refusals", f.told(api.ReasonRemedyRefused, "not known to be withheld"), 2)
		f.want("writes", f.wrote(""), 0)
	})
}
