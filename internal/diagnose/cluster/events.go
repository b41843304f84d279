package cluster

import (
	"cmp"
	"encoding/json"
	"regexp"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// LastSeen is when an Event last happened. Each recorder fills other fields.
func LastSeen(event *corev1.Event) time.Time {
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
	slices.SortStableFunc(events, OldestFirst)
	return events
}

// NodeEvents lists each node's Events, oldest first.
func (o *Objects) NodeEvents() map[string][]*corev1.Event {
	byNode := map[string][]*corev1.Event{}
	for i := range o.Events {
		if about := &o.Events[i].InvolvedObject; about.Kind == "Node" {
			byNode[about.Name] = append(byNode[about.Name], &o.Events[i])
		}
	}
	for _, events := range byNode {
		slices.SortStableFunc(events, OldestFirst)
	}
	return byNode
}

// OldestFirst compares Events by when they last happened.
func OldestFirst(a, b *corev1.Event) int { return LastSeen(a).Compare(LastSeen(b)) }

// Newest returns the last of some Events that has one of the reasons, or nil.
func Newest(events []*corev1.Event, reasons ...string) *corev1.Event {
	for _, event := range slices.Backward(events) {
		if slices.Contains(reasons, event.Reason) {
			return event
		}
	}
	return nil
}

// gpuName matches the forms of a model.GPUName: an index, a UUID, both, or a PCI address.
var gpuName = regexp.MustCompile(`\b(?:GPU (\d+) )?(GPU-[[:xdigit:]][[:xdigit:]-]{7,})|\bGPU (\d+)\b|\bGPU at PCI ([[:xdigit:]:.]+)`)

// GPUsNamedIn returns each GPU that a message names, once. It is for messages that
// have no annotation, such as a condition's.
func GPUsNamedIn(message string) (gpus []model.GPUName) {
	for _, match := range gpuName.FindAllStringSubmatch(message, -1) {
		gpu := model.GPUName{UUID: match[2]}
		gpu.PCI, _ = model.ParsePCI(match[4])
		if index, err := strconv.Atoi(match[1] + match[3]); err == nil {
			gpu.Index = model.Some(index)
		}
		isRepeat := func(seen model.GPUName) bool {
			return gpu.Index.Known && seen.Index == gpu.Index || gpu.ID() != "" && seen.ID() == gpu.ID()
		}
		if !slices.ContainsFunc(gpus, isRepeat) {
			gpus = append(gpus, gpu)
		}
	}
	return gpus
}

var changeByReason = map[string]api.GPUChange{
	api.ReasonFailed:    {State: model.Failed.String(), Action: model.RebootNode.String()},
	api.ReasonDegraded:  {State: model.Degraded.String(), Action: model.Inspect.String()},
	api.ReasonRecovered: {State: model.Healthy.String(), Action: model.NoAction.String()},
}

// GPUChangeOf reads a GPUFailed, GPUDegraded or GPURecovered Event. One without the
// annotation gives its GPU, the usual action for its state, and its message as the reason.
func GPUChangeOf(event *corev1.Event) (api.GPUChange, bool) {
	change, ok := changeByReason[event.Reason]
	if !ok {
		return change, false
	}
	var annotated api.GPUChange
	if json.Unmarshal([]byte(event.Annotations[api.AnnotationGPU]), &annotated) == nil && annotated.State != "" {
		return annotated, true
	}
	if gpus := GPUsNamedIn(event.Message); len(gpus) > 0 {
		change.GPU, change.GPUIndex = gpus[0].ID(), gpus[0].Index.Pointer()
	}
	change.Reasons = []string{event.Message}
	return change, true
}
