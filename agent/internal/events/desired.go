package events

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A desiredEvent is an Event that ought to exist.
type desiredEvent struct {
	// subject is what it is about, and stays the same while its message and count change.
	subject string
	// formerSubject is what the subject was while less was known. An Event begun under it goes on.
	formerSubject string
	on            corev1.ObjectReference // empty for the node
	reason        string
	message       string
	count         int
	first, last   time.Time
	// renew marks what is still true, and so is written again before it expires.
	renew bool
	// These are for its annotation. On a pod or a workload, hit is the incident's container there.
	change   *api.GPUChange
	incident *model.Incident
	hit      *model.Involvement
	episode  *model.Episode
}

func podTarget(ref model.ContainerRef) corev1.ObjectReference {
	return corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: ref.Namespace, Name: ref.Pod, UID: types.UID(ref.UID)}
}

// key names the Event, here and in the journal.
func (e desiredEvent) key() string {
	return hash(e.subject + "\n" + e.reason + "\n" + string(e.on.UID))
}

func hash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:8])
}

func (e desiredEvent) eventType() string {
	switch e.reason {
	case api.ReasonRecovered, api.ReasonNetworkRecovered, api.ReasonPluginRecovered, api.ReasonDrill, api.ReasonUntainted:
		return corev1.EventTypeNormal
	default:
		return corev1.EventTypeWarning
	}
}

// maxAnnotated bounds the containers in a Node's Event.
const maxAnnotated = 32

// annotations gives programs what the message gives people. Like the message, on a
// pod it names no other pod.
func (e desiredEvent) annotations() map[string]string {
	switch {
	case e.change != nil:
		return annotation(api.AnnotationGPU, *e.change)
	case e.episode != nil:
		shown := *e.episode
		shown.Containers = shown.Containers[:min(len(shown.Containers), maxAnnotated)]
		return annotation(api.AnnotationProblem, api.EpisodeOf(shown, api.OnNode))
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

func annotation[T api.GPUChange | api.Incident | api.Episode](key string, value T) map[string]string {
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
	if e.episode != nil {
		parts = append(parts, fmt.Sprint(e.episode.Lasts(), min(len(e.episode.Containers), maxAnnotated)))
	}
	return hash(strings.Join(parts, "\n"))
}
