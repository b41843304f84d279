package repair

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// longestMessage is what the API server takes in an Event.
const longestMessage = 1024

func oneLine(text string) string { return plain.Cut(plain.Line(text), longestMessage) }

// move writes a repair's new state. Its Event goes first, under a name that a repeat would share.
func (r *reconciler) move(ctx context.Context, n *nodeState, incident *v1alpha1.GPUIncident, next v1alpha1.Repair) error {
	last := incident.Status.Repair
	next.Message, next.Next = oneLine(next.Message), oneLine(next.Next)
	switch {
	case next.IsStuck && (!last.IsStuck || next.Next != last.Next):
		r.record(ctx, n, incident, api.ReasonRepairStuck, fmt.Sprintf("The repair of %s is stuck at %s. %s", incident.Spec.Device.Name, next.Step, next.Next))
	case next.IsPaused && !last.IsPaused:
		r.record(ctx, n, incident, api.ReasonRepair, fmt.Sprintf("The repair of %s stops at %s. %s", incident.Spec.Device.Name, next.Step, next.Next))
	case next.Step != last.Step || next.Message != last.Message:
		r.record(ctx, n, incident, api.ReasonRepair, next.Message)
	}
	return r.setStatus(ctx, incident, v1alpha1.Status{NodeGone: incident.Status.NodeGone, Repair: next})
}

// setStatus fails with a conflict if the incident has changed since it was read.
func (r *reconciler) setStatus(ctx context.Context, incident *v1alpha1.GPUIncident, status v1alpha1.Status) error {
	if equality.Semantic.DeepEqual(incident.Status, status) {
		return nil
	}
	written := incident.DeepCopy()
	written.Status = status
	if err := r.client.Status().Update(ctx, written); err != nil {
		return err
	}
	*incident = *written
	return nil
}

// record puts an Event on the node. One that cannot be written holds up no repair.
func (r *reconciler) record(ctx context.Context, n *nodeState, incident *v1alpha1.GPUIncident, reason, message string) {
	logger, now := log.FromContext(ctx), metav1.NewTime(r.now())
	logger.Info("repair", "incident", incident.Name, "reason", reason, "detail", message)
	kind := corev1.EventTypeNormal
	if reason == api.ReasonRepairStuck {
		kind = corev1.EventTypeWarning
	}
	// kubectl lists the Events of one second by name, and several steps can share a second.
	name := fmt.Sprintf("%s.%04d.%s", v1alpha1.Name(n.name, string(incident.UID)), incident.Status.Repair.Serial, v1alpha1.Hash(message))
	err := r.client.Create(ctx, &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name},
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: n.name, UID: n.node.UID},
		Type:           kind, Reason: reason, Message: oneLine(message), Count: 1, FirstTimestamp: now, LastTimestamp: now,
		Source: corev1.EventSource{Component: "gpuwitness-controller"}, ReportingController: "gpuwitness.io/controller",
	})
	if client.IgnoreAlreadyExists(err) != nil {
		logger.Error(err, "cannot write an Event")
	}
}
