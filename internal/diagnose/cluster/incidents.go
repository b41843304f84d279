package cluster

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// An Incident is an agent's incident, and where it happened.
type Incident struct {
	Node string `json:"node"`
	api.Incident
}

// IncidentsOf returns the incidents that Events tell of, newest first. The Events
// of one incident, on its node, pods and workloads, become one.
func IncidentsOf(events []corev1.Event) []Incident {
	var fromNodes, fromOthers []Incident
	for i := range events {
		if told, ok := IncidentOf(&events[i]); ok && events[i].InvolvedObject.Kind == "Node" {
			fromNodes = append(fromNodes, told)
		} else if ok {
			fromOthers = append(fromOthers, told)
		}
	}
	// A pod's Event has the cause of that pod's part. The node's latest has the root cause.
	slices.SortStableFunc(fromNodes, func(a, b Incident) int { return cmp.Compare(b.Count, a.Count) })
	var incidents []Incident
	places := map[[2]string]int{}
	for _, told := range slices.Concat(fromNodes, fromOthers) {
		key := [2]string{told.Node, told.ID}
		if place, isKnown := places[key]; isKnown {
			incidents[place] = incidents[place].with(told)
		} else {
			places[key], incidents = len(incidents), append(incidents, told)
		}
	}
	slices.SortStableFunc(incidents, func(a, b Incident) int {
		return cmp.Or(b.FirstSeen.Compare(a.FirstSeen), cmp.Compare(a.Node, b.Node))
	})
	return incidents
}

func (i Incident) with(other Incident) Incident {
	i.Count = max(i.Count, other.Count)
	if other.LastSeen.After(i.LastSeen) {
		i.LastSeen = other.LastSeen
	}
	for _, c := range other.Containers {
		place := slices.IndexFunc(i.Containers, func(k api.Involved) bool {
			return k.Namespace == c.Namespace && k.Pod == c.Pod && k.Container.Container == c.Container.Container
		})
		if place < 0 {
			i.Containers = append(i.Containers, c)
			continue
		}
		known := &i.Containers[place]
		known.UID, known.Owner = cmp.Or(known.UID, c.UID), cmp.Or(known.Owner, c.Owner)
	}
	return i
}

// IncidentOf returns the incident that a GPUXidError or GPUSXidError Event tells
// of. Other programs write these Events too, in Flyte's grammar and without the
// annotation. Theirs give only the grammar's fields.
func IncidentOf(event *corev1.Event) (Incident, bool) {
	if event.Reason != api.ReasonXid && event.Reason != api.ReasonSXid {
		return Incident{}, false
	}
	fields := MessageFields(event.Message)
	incident := Incident{Node: cmp.Or(event.Source.Host, fields["node"], event.ReportingInstance)}
	if json.Unmarshal([]byte(event.Annotations[api.AnnotationIncident]), &incident.Incident) != nil || incident.ID == "" {
		var ok bool
		if incident.Incident, ok = incidentInMessage(event, fields); !ok {
			return Incident{}, false
		}
	}
	incident.Count = max(incident.Count, int(event.Count))
	incident.Containers, incident.Lines = append([]api.Involved{}, incident.Containers...), []string{}
	return incident, true
}

// MessageFields returns the key=value words that end a message.
func MessageFields(message string) map[string]string {
	fields := map[string]string{}
	for _, word := range slices.Backward(strings.Fields(message)) {
		key, value, ok := strings.Cut(word, "=")
		if !ok {
			break
		}
		fields[key] = value
	}
	return fields
}

var (
	// title is the start of a message in Flyte's grammar.
	title = regexp.MustCompile(`^\[gpu-health\] \[\w+\] (S?Xid \d+(?: \(.*?\))?) on `)

	reachOfSeverity = map[string]model.Reach{"user": model.ReachesCulprit, "critical": model.ReachesHolders}
	roleOfSeverity  = map[string]model.Role{"user": model.Culprit, "critical": model.Victim}
)

func incidentInMessage(event *corev1.Event, fields map[string]string) (api.Incident, bool) {
	code, err := strconv.Atoi(cmp.Or(fields["xid"], fields["sxid"]))
	if err != nil {
		return api.Incident{}, false
	}
	pci, _ := model.ParsePCI(fields["pci"])
	first := cmp.Or(event.FirstTimestamp.Time, event.EventTime.Time, event.CreationTimestamp.Time).UTC()
	incident := api.Incident{
		FirstSeen: first, LastSeen: cmp.Or(event.LastTimestamp.Time, first).UTC(),
		GPU: cmp.Or(fields["gpu_uuid"], string(pci)), PCI: string(pci),
		Switch: fields["sxid"] != "" && fields["gpu_uuid"] == "",
		Codes:  []int{code}, Count: 1,
		Cause: fmt.Sprintf("%s %d", strings.TrimSuffix(strings.TrimPrefix(event.Reason, "GPU"), "Error"), code),
		Reach: reachOfSeverity[fields["severity"]].String(),
	}
	incident.ID = fmt.Sprintf("%s/%d/%s", incident.GPU, code, first.Format(time.RFC3339))
	if index, err := strconv.Atoi(fields["gpu_index"]); err == nil {
		incident.GPUIndex = &index
	}
	if match := title.FindStringSubmatch(event.Message); match != nil {
		incident.Cause = match[1]
	}
	if on := event.InvolvedObject; on.Kind == "Pod" {
		hit := api.Container{Namespace: cmp.Or(on.Namespace, event.Namespace), Pod: on.Name, UID: string(on.UID)}
		incident.Containers = []api.Involved{{Container: hit, Role: roleOfSeverity[fields["severity"]].String()}}
	}
	return incident, true
}

// NameOfGPU puts together a GPU's name from the fields of an incident or a GPUChange.
func NameOfGPU(id string, index *int) (name model.GPUName) {
	if pci, isPCI := model.ParsePCI(id); isPCI {
		name.PCI = pci
	} else {
		name.UUID = id
	}
	if index != nil {
		name.Index = model.Some(*index)
	}
	return name
}

// GPUName names the GPU or NVSwitch of the incident.
func (i *Incident) GPUName() model.GPUName {
	name := NameOfGPU(i.GPU, i.GPUIndex)
	name.PCI, name.Switch = cmp.Or(model.PCI(i.PCI), name.PCI), i.Switch
	return name
}
