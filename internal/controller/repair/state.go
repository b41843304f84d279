package repair

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/budget"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A repair that a failure follows within relapseWindow did not last.
const relapseWindow = 24 * time.Hour

// A nodeState is one node and its incidents, oldest first.
type nodeState struct {
	name      string
	node      *corev1.Node // nil if it is gone
	incidents []*v1alpha1.GPUIncident
}

// cachedState may lag, even behind the controller's own writes. It only says whether to look closer.
func cachedState(ctx context.Context, cache client.Reader, name string) (*nodeState, error) {
	n := &nodeState{name: name}
	var list v1alpha1.GPUIncidentList
	if err := cache.List(ctx, &list, client.MatchingFields{nodeField: name}); err != nil {
		return nil, err
	}
	for i := range list.Items {
		n.incidents = append(n.incidents, &list.Items[i])
	}
	slices.SortFunc(n.incidents, func(a, b *v1alpha1.GPUIncident) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	return n, n.readNode(ctx, cache)
}

func (n *nodeState) readNode(ctx context.Context, from client.Reader) error {
	n.node = &corev1.Node{}
	err := from.Get(ctx, client.ObjectKey{Name: n.name}, n.node)
	if err != nil {
		n.node = nil
	}
	return client.IgnoreNotFound(err)
}

// refresh reads, whole and up to date, the node and each incident that could be acted on.
func (n *nodeState) refresh(ctx context.Context, server client.Reader) error {
	var incidents []*v1alpha1.GPUIncident
	for _, incident := range n.incidents {
		if matters(incident) {
			key := client.ObjectKeyFromObject(incident)
			incident = &v1alpha1.GPUIncident{}
			if err := server.Get(ctx, key, incident); apierrors.IsNotFound(err) {
				continue
			} else if err != nil {
				return err
			}
		}
		incidents = append(incidents, incident)
	}
	n.incidents = incidents
	return n.readNode(ctx, server)
}

func isOpen(step v1alpha1.Step) bool { return step.IsUnderWay() || step == v1alpha1.Waiting }

// matters reports whether an incident lasts, or has a repair to finish.
func matters(i *v1alpha1.GPUIncident) bool {
	return i.Spec.Until == nil || isOpen(i.Status.Repair.Step) || i.Status.Repair.LeftAt != ""
}

// mustResume reports whether a repair that had begun waits to go on.
func mustResume(repair v1alpha1.Repair) bool {
	return repair.Step == v1alpha1.Waiting && repair.LeftAt.IsUnderWay()
}

// isHere reports whether an incident is of the node that has the name now.
func (n *nodeState) isHere(incident *v1alpha1.GPUIncident) bool {
	return n.node != nil && (incident.Spec.NodeUID == "" || incident.Spec.NodeUID == n.node.UID)
}

// misdated returns the incidents whose status is wrong about whether their node is gone.
func (n *nodeState) misdated() []*v1alpha1.GPUIncident {
	return n.where(func(i *v1alpha1.GPUIncident) bool { return matters(i) && n.isHere(i) == (i.Status.NodeGone != nil) })
}

func (n *nodeState) where(holds func(*v1alpha1.GPUIncident) bool) []*v1alpha1.GPUIncident {
	return slices.DeleteFunc(slices.Clone(n.incidents), func(i *v1alpha1.GPUIncident) bool { return !holds(i) })
}

// failures returns the incidents that keep a GPU failed.
func (n *nodeState) failures() []*v1alpha1.GPUIncident {
	return n.where(func(i *v1alpha1.GPUIncident) bool {
		return i.Spec.IsGPUFailure() && i.Ended() == nil && n.isHere(i)
	})
}

func (n *nodeState) underWay(except *v1alpha1.GPUIncident) []*v1alpha1.GPUIncident {
	return n.where(func(i *v1alpha1.GPUIncident) bool { return i != except && i.Status.Repair.Step.IsUnderWay() })
}

func isAt(step v1alpha1.Step) func(*v1alpha1.GPUIncident) bool {
	return func(i *v1alpha1.GPUIncident) bool { return i.Status.Repair.Step == step }
}

func isolatesNode(i *v1alpha1.GPUIncident) bool { return i.Status.Repair.IsolatesNode }

// isStranded reports whether a node that is well has the label of no repair, as when someone
// deletes the incident. Its agent lifts nothing while the label is there.
func (n *nodeState) isStranded() bool {
	return n.node != nil && n.node.Labels[v1alpha1.KeyRepair] != "" && isFoundWell(n.node) && len(n.due()) == 0
}

// isFoundWell reports whether the node's agent says that no GPU is failed.
func isFoundWell(node *corev1.Node) bool {
	return hasCondition(node, api.NodeGPUProblem, corev1.ConditionFalse)
}

func hasCondition(node *corev1.Node, name corev1.NodeConditionType, status corev1.ConditionStatus) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == name && c.Status == status })
}

// isolatedGPUs lists the UUIDs of those under repair, and of those that wait their turn.
func (n *nodeState) isolatedGPUs() (uuids []string) {
	failures := n.failures()
	for _, i := range n.incidents {
		repair := i.Status.Repair
		isOver := repair.Step == v1alpha1.Returning || repair.Step == v1alpha1.Done
		if !isOver && (repair.Step.IsUnderWay() || mustResume(repair) || slices.Contains(failures, i)) {
			uuids = append(uuids, i.Spec.Device.UUID, i.Spec.Progress.ReplacedBy)
		}
	}
	return uuids
}

// isSameSlot goes by the address, which a GPU that has lost its UUID still has, and so has its replacement.
func isSameSlot(a, b *v1alpha1.GPUIncident) bool {
	if a.Spec.Device.PCI != "" && b.Spec.Device.PCI != "" {
		return a.Spec.Device.PCI == b.Spec.Device.PCI
	}
	return a.Spec.Device.UUID == b.Spec.Device.UUID
}

func (p *Plan) situationOf(n *nodeState, incident *v1alpha1.GPUIncident, now time.Time) situation {
	s := situation{Plan: p, now: now, incident: incident, ordered: incident, isWell: true}
	if n.node != nil {
		s.bootID, s.isReady = n.node.Status.NodeInfo.BootID, hasCondition(n.node, corev1.NodeReady, corev1.ConditionTrue)
	}
	for _, failure := range n.failures() {
		if isSameSlot(failure, incident) {
			s.isWell, s.action = false, max(s.action, model.ParseAction(failure.Spec.Action))
			if orderOf(s.ordered) == "" {
				s.ordered = failure
			}
		} else {
			isTakenOver := failure.Status.Repair.Step == v1alpha1.Done
			s.anotherNeedsReboot = s.anotherNeedsReboot || !isTakenOver && failure.Spec.Action == model.RebootNode.String()
		}
	}
	s.isAnotherAtFault, s.hasRelapsed = n.isAnotherAtFault(incident), n.hasRelapsed(incident)
	return s
}

// isAnotherAtFault counts a GPU that has recovered during the present step, whose Job may have met it before that.
func (n *nodeState) isAnotherAtFault(incident *v1alpha1.GPUIncident) bool {
	return slices.ContainsFunc(n.incidents, func(other *v1alpha1.GPUIncident) bool {
		wasFailed := other.Ended() == nil || other.Ended().After(incident.Status.Repair.Since.Time)
		isAnother := other.Spec.IsGPUFailure() && n.isHere(other) && !isSameSlot(other, incident)
		return isAnother && (wasFailed || other.Status.Repair.Step == v1alpha1.AwaitingReplacement)
	})
}

// hasRelapsed knows a GPU by its UUID too, so that a node which comes back without its journal is not repaired for ever.
func (n *nodeState) hasRelapsed(incident *v1alpha1.GPUIncident) bool {
	uuid := incident.Spec.Device.UUID
	return incident.Spec.Action != model.InspectSwitch.String() && slices.ContainsFunc(n.incidents, func(earlier *v1alpha1.GPUIncident) bool {
		repair := earlier.Status.Repair
		isSameGPU := n.isHere(earlier) && isSameSlot(earlier, incident) || uuid != "" && earlier.Spec.Device.UUID == uuid
		wasRepaired := repair.Step == v1alpha1.Done && repair.Tried != "" && earlier.Spec.Progress.ReplacedBy == ""
		return isSameGPU && wasRepaired && incident.CreationTimestamp.Sub(repair.Since.Time) < relapseWindow
	})
}

// isMarked reports whether a node shows a remedy or a repair.
func isMarked(node *corev1.Node) bool {
	return node.Labels[v1alpha1.KeyRepair] != "" || isTainted(node)
}

func isTainted(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, budget.Failed.IsTaint)
}
