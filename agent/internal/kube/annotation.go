package kube

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// mostAnnotated bounds the containers in a Node's Event.
const mostAnnotated = 32

// annotations repeats a notice's incident as JSON. Like the message, on a pod it
// names no other pod.
func (n notice) annotations() map[string]string {
	if n.incident == nil {
		return nil
	}
	shown := *n.incident
	shown.Lines, shown.Containers = nil, n.annotated()
	if n.hit != nil {
		shown.Cause = n.hit.Cause
	}
	text, err := json.Marshal(api.IncidentOf(&shown, api.OnNode))
	if err != nil {
		return nil // a time beyond the year 9999; the message says it all too
	}
	return map[string]string{api.AnnotationIncident: string(text)}
}

// annotated returns the containers that a notice's annotation names.
func (n notice) annotated() []model.Involvement {
	switch {
	case n.incident == nil:
		return nil
	case n.hit != nil:
		return []model.Involvement{*n.hit}
	}
	harmed := slices.DeleteFunc(slices.Clone(n.incident.Containers), func(c model.Involvement) bool { return c.Role == model.Bystander })
	return harmed[:min(len(harmed), mostAnnotated)]
}

// gist changes when the Event must be written again. A message has room for
// fewer containers than the annotation.
func (n notice) gist() string {
	parts := []string{n.message}
	for _, c := range n.annotated() {
		parts = append(parts, fmt.Sprint(c.UID, c.Container, c.Role))
	}
	return digest(strings.Join(parts, "\n"))
}
