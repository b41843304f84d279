package remedy

import (
	"context"
	"errors"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
)

// A dry run takes nothing from a disruption budget, so two could pass where one eviction may.
// Jobs' pods therefore take turns, from the dry run to the eviction. An agent claims the turn
// with a Lease of its own, since confinement lets it write no other. Its label has the pod's UID.
const (
	turnPrefix = "gpuwitness-remedy-eviction-"
	turnLabel  = "gpuwitness.io/eviction-turn"
	// turnLapse ends the turn of an agent that has gone. It is well over stepTimeout.
	turnLapse = time.Minute
)

var errNoTurn = errors.New("the cluster's Job pods are evicted one at a time, and it is another's turn")

// takeTurn also renews one.
func (c *Controller) takeTurn(ctx context.Context, pod watch.Pod) error {
	self := c.cluster.Node()
	if self == nil {
		return errNotNeeded
	}
	claim, err := c.readClaim(ctx, pod)
	if err != nil {
		return err
	}
	claim.Name, claim.Labels = turnPrefix+self.Name, map[string]string{turnLabel: pod.UID}
	claim.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: self.Name, UID: self.UID}}
	claim.Spec = coordinationv1.LeaseSpec{HolderIdentity: &self.Name, RenewTime: new(metav1.NowMicro())}
	if err := c.cluster.PutLease(ctx, claim); err != nil {
		return err
	}
	// Of two agents that both found the turn free, at least one now sees the other's claim.
	if _, err = c.readClaim(ctx, pod); err != nil {
		c.endTurn(ctx, pod)
	}
	return err
}

// endTurn reports no error, since a turn lapses by itself.
func (c *Controller) endTurn(ctx context.Context, pod watch.Pod) {
	if claim, _ := c.readClaim(ctx, pod); claim.Labels[turnLabel] == pod.UID {
		_ = c.cluster.DeleteLease(ctx, claim)
	}
}

// readClaim returns this node's Lease if it has one, and errNoTurn if another pod has a claim that stands.
func (c *Controller) readClaim(ctx context.Context, pod watch.Pod) (own coordinationv1.Lease, err error) {
	claims, err := c.cluster.Leases(ctx, turnLabel)
	if err != nil {
		return own, err
	}
	for _, claim := range claims {
		isOwn := claim.Name == turnPrefix+c.agent.Node
		if isOwn {
			own = claim
		}
		// By Abs, a clock that is far ahead cannot keep the turn either.
		stands := claim.Spec.RenewTime != nil && time.Since(claim.Spec.RenewTime.Time).Abs() < turnLapse
		if stands && (!isOwn || claim.Labels[turnLabel] != pod.UID) {
			err = errNoTurn
		}
	}
	return own, err
}
