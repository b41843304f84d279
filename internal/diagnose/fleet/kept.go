package fleet

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// This file adds the GPUIncident objects to a History.

// Kept is what only a GPUIncident tells of an incident or a problem. It is empty for one that has none.
type Kept struct {
	// Object is the GPUIncident's name.
	Object   string    `json:"object,omitempty"`
	Serial   string    `json:"serial,omitempty"`
	NodeGone time.Time `json:"nodeGone,omitzero"`
	// Repair is the step that its repair has come to.
	Repair v1alpha1.Step `json:"repair,omitempty"`
}

func keptOf(object *v1alpha1.GPUIncident) Kept {
	return Kept{Object: object.Name, Serial: object.Spec.Device.Serial, NodeGone: timeOf(object.Status.NodeGone), Repair: object.Status.Repair.Step}
}

func timeOf(at *metav1.Time) time.Time {
	if at == nil {
		return time.Time{}
	}
	return at.UTC()
}

// joinKept adds the faults that only objects tell of, and to the others what their objects know. They come out newest first.
func joinKept(incidents []Incident, objects []v1alpha1.GPUIncident) []Incident {
	places := map[[2]string]int{}
	for i := range incidents {
		places[[2]string{incidents[i].Node, incidents[i].ID}] = i
	}
	for i := range objects {
		object := &objects[i]
		if object.Spec.Code != "" {
			continue
		}
		told := incidentIn(object)
		place, isKnown := places[[2]string{told.Node, told.ID}]
		if !isKnown {
			place, incidents = len(incidents), append(incidents, Incident{Incident: told, From: fromObjects})
		}
		known := &incidents[place]
		known.Kept, known.Until = keptOf(object), timeOf(object.Spec.Until)
		lacksPods := len(known.Containers) < len(told.Containers) || slices.ContainsFunc(known.Containers, isNameless)
		if lacksPods && len(told.Containers) > 0 {
			known.Containers = told.Containers
		}
	}
	slices.SortStableFunc(incidents, func(a, b Incident) int { return b.FirstSeen.Compare(a.FirstSeen) })
	return incidents
}

// signalInTitle is the start of a cause, as the driver spells it.
var signalInTitle = regexp.MustCompile(`^S?Xid (\d+)`)

// incidentIn leaves empty what an object does not keep, such as the reach and the lines.
func incidentIn(object *v1alpha1.GPUIncident) cluster.Incident {
	spec, device := &object.Spec, object.Spec.Device
	incident := api.Incident{
		ID: cmp.Or(spec.ID, object.Name), FirstSeen: spec.Since.UTC(), LastSeen: spec.Since.UTC(), Count: 1,
		GPU: cmp.Or(device.UUID, device.PCI), GPUIndex: device.Index, PCI: device.PCI, Switch: device.Kind == string(model.PCISwitch),
		Cause: spec.Cause, Meaning: spec.Message, State: spec.State, Action: spec.Action,
		Codes: []int{}, Faults: []api.Tally{}, Evidence: []string{}, Containers: []api.Involved{}, Lines: []string{},
	}
	if match := signalInTitle.FindStringSubmatch(spec.Cause); match != nil {
		code, _ := strconv.Atoi(match[1])
		incident.Codes = []int{code}
	}
	for _, hit := range spec.Hit {
		incident.Containers = append(incident.Containers, api.Involved{Container: containerOf(hit), Role: cmp.Or(hit.Role, model.Victim.String())})
	}
	return cluster.Incident{Node: spec.Node, Incident: incident}
}

func containerOf(hit v1alpha1.Hit) api.Container {
	return api.Container{Namespace: hit.Namespace, Pod: hit.Pod, UID: hit.UID, Container: hit.Container, Owner: hit.Owner}
}

// joinKeptEpisodes does for problems what joinKept does for faults.
func joinKeptEpisodes(episodes []Episode, objects []v1alpha1.GPUIncident) []Episode {
	places := map[[2]string][]int{}
	for i := range episodes {
		key := [2]string{episodes[i].Node, episodes[i].Code}
		places[key] = append(places[key], i)
	}
	for i := range objects {
		if objects[i].Spec.Code == "" {
			continue
		}
		told := episodeIn(&objects[i])
		candidates := places[[2]string{told.Node, told.Code}]
		at := slices.IndexFunc(candidates, func(place int) bool { return episodes[place].isToldAgainBy(&told) })
		if at < 0 {
			episodes = append(episodes, told)
		} else if known := &episodes[candidates[at]]; known.From == fromEvents {
			*known = told
		} else if known.Kept = told.Kept; len(podsAmong(known.Containers)) == 0 {
			known.Containers = told.Containers
		}
	}
	slices.SortStableFunc(episodes, func(a, b Episode) int { return b.Since.Compare(a.Since) })
	return episodes
}

func (e *Episode) isToldAgainBy(kept *Episode) bool {
	isOnNode := kept.Subject.Kind == string(model.SubjectNode)
	if isSameDevice := isOnNode || e.Subject == kept.Subject || e.PCI != "" && e.PCI == kept.PCI; !isSameDevice || e.Object != "" {
		return false
	}
	// An Event may be dated later than the problem that it tells of.
	isDuring := !e.Since.Before(kept.Since) && (kept.Until.IsZero() || !e.Since.After(kept.Until))
	return e.Since.Unix() == kept.Since.Unix() || e.From == fromEvents && isDuring
}

func episodeIn(object *v1alpha1.GPUIncident) Episode {
	spec, device := &object.Spec, object.Spec.Device
	episode := Episode{Node: spec.Node, Kept: keptOf(object), From: fromObjects}
	episode.Problem = api.Problem{
		Code: spec.Code, Layer: spec.Layer, Subject: api.Subject{Kind: device.Kind, ID: device.Name},
		State: spec.State, Action: spec.Action, Message: spec.Message, Since: spec.Since.UTC(),
	}
	if episode.isOnGPU() {
		episode.Subject.ID = cmp.Or(device.UUID, device.PCI)
	}
	episode.Until, episode.GPUIndex, episode.PCI, episode.Containers = timeOf(spec.Until), device.Index, device.PCI, []api.Container{}
	for _, hit := range spec.Hit {
		episode.Containers = append(episode.Containers, containerOf(hit))
	}
	return episode
}

func hasIncidentsOf(kept cluster.Kept, node string) bool {
	return slices.ContainsFunc(kept.Incidents, func(i v1alpha1.GPUIncident) bool { return i.Spec.Node == node })
}

// noteKept says what is lost with a node, given whether its hardware's incidents could be read.
func (h *History) noteKept(kept cluster.Kept, agents map[string]cluster.Agent, filter Filter) {
	if kept.Unread != nil {
		h.Notes = append(h.Notes, "Nodes that were deleted or replaced are missing, since "+kept.Unread.Error()+".")
		return
	}
	var gone []string
	isCapped := false
	for i := range kept.Incidents {
		object := &kept.Incidents[i]
		node, ended := object.Spec.Node, timeOf(object.Ended())
		if !filter.coversNode(node) || !ended.IsZero() && ended.Before(filter.Since) {
			continue
		}
		hasLostItsAgent := len(agents) > 0 && len(filter.Nodes) == 0 && agents[node].Pod == nil
		if object.Status.NodeGone != nil || hasLostItsAgent {
			gone = append(gone, node)
		}
		isCapped = isCapped || object.Spec.HitCount > len(object.Spec.Hit)
	}
	if slices.Sort(gone); len(gone) > 0 {
		h.Notes = append(h.Notes, "Deleted, replaced or with no agent now: "+show.Some(slices.Compact(gone), mostNames)+
			". What the hardware and the network did there is kept. Applications' own faults are not, since only the node's agent had them.")
	}
	if isCapped && filter.isByPod() {
		h.Notes = append(h.Notes, "A GPUIncident names only the first "+strconv.Itoa(v1alpha1.MostHit)+" containers that were hit.")
	}
}

// noteForgotten names the agents that lack an incident which an object tells of.
func (h *History) noteForgotten(answered map[string]bool) {
	var nodes []string
	for i := range h.Incidents {
		incident := &h.Incidents[i]
		if incident.From == fromObjects && answered[incident.Node] && incident.FirstSeen.After(h.Since) && incident.NodeGone.IsZero() {
			nodes = append(nodes, incident.Node)
		}
	}
	if slices.Sort(nodes); len(nodes) > 0 {
		h.Notes = append(h.Notes, "The agents on "+show.Some(slices.Compact(nodes), mostNames)+
			" lack some of these, as when a node's disk is replaced. So applications' own faults of that time may be missing.")
	}
}
