package events

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// maxAnnotated bounds the containers in a Node's Event.
const maxAnnotated = 32

// annotations gives programs what the message gives people. Like the message, on a
// pod it names no other pod.
func (e desiredEvent) annotations() map[string]string {
	switch {
	case e.change != nil:
		return annotation(api.AnnotationGPU, *e.change)
	case e.incident != nil:
		shown := *e.incident
		shown.Lines, shown.Containers = nil, e.annotated()
		if e.hit != nil {
			shown.Cause = e.hit.Cause
		}
		return annotation(api.AnnotationIncident, api.IncidentOf(&shown, api.OnNode))
	default:
		return nil
	}
}

func annotation[T api.GPUChange | api.Incident](key string, value T) map[string]string {
	text, err := json.Marshal(value)
	if err != nil {
		return nil // a time beyond the year 9999; the message says it all too
	}
	return map[string]string{key: string(text)}
}

// annotated returns the containers that the annotation names.
func (e desiredEvent) annotated() []model.Involvement {
	switch {
	case e.incident == nil:
		return nil
	case e.hit != nil:
		return []model.Involvement{*e.hit}
	}
	harmed := slices.DeleteFunc(slices.Clone(e.incident.Containers), func(c model.Involvement) bool { return c.Role == model.Bystander })
	return harmed[:min(len(harmed), maxAnnotated)]
}

// contentHash changes when the Event must be written again. A message has room for
// fewer containers than the annotation.
func (e desiredEvent) contentHash() string {
	parts := []string{e.message}
	for _, c := range e.annotated() {
		parts = append(parts, fmt.Sprint(c.UID, c.Container, c.Role))
	}
	return hash(strings.Join(parts, "\n"))
}
