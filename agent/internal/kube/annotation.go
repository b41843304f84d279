package kube

import (
	"encoding/json"
	"slices"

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
	shown.Lines = nil
	if n.hit != nil {
		shown.Cause, shown.Containers = n.hit.Cause, []model.Involvement{*n.hit}
	} else {
		harmed := slices.DeleteFunc(slices.Clone(shown.Containers), func(c model.Involvement) bool { return c.Role == model.Bystander })
		shown.Containers = harmed[:min(len(harmed), mostAnnotated)]
	}
	text, err := json.Marshal(api.IncidentOf(&shown, api.OnNode))
	if err != nil {
		return nil // a time beyond the year 9999; the message says it all too
	}
	return map[string]string{api.AnnotationIncident: string(text)}
}
