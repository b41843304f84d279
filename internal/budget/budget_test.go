package budget

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A fleet has Leases and nodes. The agents' tests have a whole one.
type fleet struct {
	Cluster
	leases    []coordinationv1.Lease
	tainted   string
	nodeReads int
}

func (f *fleet) Leases(context.Context, string) ([]coordinationv1.Lease, error) {
	return slices.Clone(f.leases), nil
}

func (f *fleet) PutLease(ctx context.Context, lease coordinationv1.Lease) error {
	err := f.DeleteLease(ctx, lease)
	lease.ResourceVersion = fmt.Sprint(lease.Name, lease.Spec.RenewTime)
	f.leases = append(f.leases, lease)
	return err
}

func (f *fleet) DeleteLease(_ context.Context, lease coordinationv1.Lease) error {
	f.leases = slices.DeleteFunc(f.leases, func(other coordinationv1.Lease) bool { return other.Name == lease.Name })
	return nil
}

func (f *fleet) GetNode(_ context.Context, name string) (*corev1.Node, error) {
	f.nodeReads++
	node := nodeNamed(name)
	if name == f.tainted {
		node.Spec.Taints = []corev1.Taint{Failed.Taint(false)}
	}
	return node, nil
}

func nodeNamed(name string) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, UID: "uid"}}
}

// addOldSlot adds one that was last renewed long ago.
func (f *fleet) addOldSlot(holder string) {
	f.leases = append(f.leases, coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: Failed.freeName(f.leases)},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: &holder, RenewTime: new(metav1.NewMicroTime(time.Now().Add(-time.Hour)))},
	})
}

func TestANodeThatWritesManySlotsUsesUpOnlyOne(t *testing.T) {
	f := &fleet{tainted: "greedy"}
	for range 50 {
		f.addOldSlot("greedy")
	}
	slot, err := (&Budget{Cluster: f, Pool: Failed, Size: Nodes(2)}).Find(t.Context(), nodeNamed("other"))
	if err != nil || slot.lease.Name != Failed.prefix+"50" || f.nodeReads != 1 {
		t.Errorf("got the slot %q and %v, after %d reads", slot.lease.Name, err, f.nodeReads)
	}
}

func TestOfANewcomerAndANodeThatReturnsToItsAbandonedSlotOnlyOneGetsIn(t *testing.T) {
	for _, racers := range [][]string{{"old", "new"}, {"new", "old"}} {
		f := &fleet{}
		f.addOldSlot("old")
		budget := &Budget{Cluster: f, Pool: Failed, Size: Nodes(1)}
		first, err1 := budget.Find(t.Context(), nodeNamed(racers[0]))
		second, err2 := budget.Find(t.Context(), nodeNamed(racers[1]))
		won, err3 := budget.Take(t.Context(), first, false)
		if err := errors.Join(err1, err2, err3); err != nil {
			t.Fatal(err)
		}
		if owner := won.lease.OwnerReferences[0]; owner.Kind != "Node" || owner.Name != racers[0] || owner.UID != "uid" {
			t.Errorf("the slot would outlive its node: %+v", owner)
		}
		_, err := budget.Take(t.Context(), second, false)
		isLosers := func(lease coordinationv1.Lease) bool { return holderOf(lease) == racers[1] }
		if !errors.Is(err, ErrUnsettled) || slices.ContainsFunc(f.leases, isLosers) {
			t.Errorf("after %s, %s gets %v, and the Leases are %+v", racers[0], racers[1], err, f.leases)
		}
	}
}

func TestANodeWithAnAbandonedSlotCanStillTakeAnothersPods(t *testing.T) {
	for _, hasSlot := range []bool{false, true} {
		f := &fleet{tainted: "failed"}
		if f.addOldSlot("mended"); hasSlot {
			f.addOldSlot("failed")
		}
		node, _ := f.GetNode(t.Context(), "failed")
		mended := nodeNamed("mended")
		mended.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
		budget := &Budget{Cluster: f, Pool: Failed, Size: Nodes(1)}
		if _, err := budget.Find(t.Context(), node); err != nil || !budget.IsSpare(mended, node) {
			t.Errorf("with a slot %t, the mended node is no spare: %v", hasSlot, err)
		}
	}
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
		if got := CanTakePods(other, self); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
