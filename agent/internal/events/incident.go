package events

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// faultReasons leaves out the faults that have no number. GPUFailed speaks for those.
var faultReasons = map[model.FaultKind]string{model.Xid: api.ReasonXid, model.SXid: api.ReasonSXid}

func isSilent(incident *model.Incident) bool {
	return !incident.Drill && (incident.Historic || incident.Action == model.NoAction)
}

// incidentEvents reports an incident on the node, and on the pod and workload
// of each container that lost its work. Bystanders get none.
func incidentEvents(node string, incident *model.Incident) []desiredEvent {
	if isSilent(incident) {
		return nil
	}
	if incident.Drill {
		return drillEvents(node, incident)
	}
	var events []desiredEvent
	add := func(on corev1.ObjectReference, hit *model.Involvement, message string) {
		about, cause := "", incident.Cause
		if hit != nil {
			about, cause = hit.UID+hit.Container, hit.Cause
		}
		tally := incident.TallyOf(cause.Signal)
		if hit != nil && hasOtherCulprit(incident, *hit) {
			tally.Count = 1 // the rest may be a neighbour's, which is not this pod's to know
		}
		events = append(events, desiredEvent{
			subject: fmt.Sprint(incident.ID, cause.Signal, about), on: on, reason: faultReasons[cause.Kind], message: message,
			count: max(tally.Count, 1), first: cmp.Or(tally.First, incident.First), last: cmp.Or(tally.Last, incident.Last),
			incident: incident, hit: hit,
		})
	}
	text := xidMessage{node: node, incident: incident}
	if faultReasons[incident.Cause.Kind] != "" {
		add(corev1.ObjectReference{}, nil, text.forNode())
	}
	for _, hit := range incident.Containers {
		isKnownPod := hit.UID != "" && hit.Pod != ""
		if hit.Role == model.Bystander || !isKnownPod || faultReasons[hit.Cause.Kind] == "" {
			continue
		}
		add(podTarget(hit.ContainerRef), &hit, text.forContainer(hit, "container "+hit.Container))
		if owner := hit.Owner; owner.UID != "" {
			workload := corev1.ObjectReference{
				APIVersion: owner.APIVersion, Kind: owner.Kind, Namespace: hit.Namespace, Name: owner.Name, UID: types.UID(owner.UID),
			}
			add(workload, &hit, text.forContainer(hit, "container "+hit.Container+" of pod "+hit.Pod))
		}
	}
	return events
}

func hasOtherCulprit(incident *model.Incident, hit model.Involvement) bool {
	return hit.Role == model.Culprit && slices.ContainsFunc(incident.Containers, func(other model.Involvement) bool {
		return other.Role == model.Culprit && other.UID != hit.UID
	})
}

// drillEvents stays out of Flyte's grammar, so that nothing takes it for a fault.
func drillEvents(node string, drill *model.Incident) []desiredEvent {
	event := desiredEvent{subject: drill.ID, reason: api.ReasonDrill, count: 1, first: drill.First, last: drill.Last}
	event.message = fmt.Sprintf("This is a drill on node %s. %s", node, drill.Cause.Meaning)
	if len(drill.Containers) == 0 {
		return []desiredEvent{event}
	}
	named := drill.Containers[0].ContainerRef
	event.message += fmt.Sprintf(" It hits %s, which on-fault or its probe should restart once.", named)
	if named.UID == "" {
		return []desiredEvent{event}
	}
	onPod := event
	onPod.on = podTarget(named)
	return []desiredEvent{event, onPod}
}
