package cluster

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// EventTime is when an Event last happened. Each recorder fills other fields.
func EventTime(event *corev1.Event) time.Time {
	if event.Series != nil && !event.Series.LastObservedTime.IsZero() {
		return event.Series.LastObservedTime.UTC()
	}
	return cmp.Or(event.LastTimestamp.UTC(), event.EventTime.UTC(), event.FirstTimestamp.UTC(), event.CreationTimestamp.UTC())
}

// EventsAbout lists an object's Events, oldest first. Those of an earlier object of
// the same name are left out, where both sides have a UID.
func (o *Objects) EventsAbout(kind, namespace, name string, uid types.UID) []*corev1.Event {
	var events []*corev1.Event
	for i := range o.Events {
		about := &o.Events[i].InvolvedObject
		isNamesake := uid != "" && about.UID != "" && about.UID != uid
		if about.Name == name && about.Kind == kind && cmp.Or(about.Namespace, namespace) == namespace && !isNamesake {
			events = append(events, &o.Events[i])
		}
	}
	slices.SortStableFunc(events, func(a, b *corev1.Event) int { return EventTime(a).Compare(EventTime(b)) })
	return events
}
