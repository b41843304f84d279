package fleet

import (
	"context"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// Where an incident or a problem was read.
const fromAgent, fromObjects, fromEvents = "agent", "objects", "events"

const shortLived = " Events are kept for an hour by default."

// History is what `history` says.
type History struct {
	Since time.Time `json:"since"`
	// Worst has the GPUs with hardware incidents among Incidents, worst first.
	Worst []Record `json:"worst"`
	// Incidents are newest first.
	Incidents []Incident `json:"incidents"`
	// Problems are those of GPUs and NICs that lasted into the time asked about, newest first.
	Problems []Episode `json:"problems"`
	// Answered counts the agents that did.
	Answered int `json:"answered"`
	Gaps

	// scope says what was asked for, as in " of Job/train in namespace ml".
	scope string
}

// An Incident is an agent's, with where it was read: from "agent", "events" or "objects".
type Incident struct {
	cluster.Incident
	Kept
	// Until is when its device was well again. Only an object says that.
	Until time.Time `json:"until,omitzero"`
	From  string    `json:"from"`
}

// ReadHistory gathers incidents and problems from the agents, and from Events and GPUIncident objects where those know more.
func ReadHistory(ctx context.Context, client *cluster.Client, filter Filter) (*History, error) {
	var objects cluster.Objects
	if err := client.Read(ctx, &objects, filter.queries()...); err != nil {
		return nil, err
	}
	maySearch := !objects.CouldNotRead(cluster.Pods)
	if !maySearch {
		var usual cluster.Objects
		if err := client.Read(ctx, &usual, cluster.AgentPods.In(cluster.UsualNamespace)); err != nil {
			return nil, err
		}
		objects.Pods = append(objects.Pods, usual.Pods...)
	}
	agents := cluster.AgentsAmong(objects.Pods)
	maps.DeleteFunc(agents, func(node string, _ cluster.Agent) bool { return !filter.coversNode(node) })

	h := &History{Since: filter.Since.UTC().Truncate(time.Second), Incidents: []Incident{}, Gaps: newGaps(objects.Unread), scope: filter.describe()}
	incidents, episodes, answered := h.ask(ctx, client, agents, filter)
	h.Answered, h.Problems = len(answered), []Episode{}
	for _, episode := range joinKeptEpisodes(joinEpisodes(episodes, answered, objects.Events), objects.Kept.Incidents) {
		if filter.matchesEpisode(&episode) {
			h.Problems = append(h.Problems, episode)
		}
	}
	for _, incident := range joinKept(join(incidents, cluster.IncidentsOf(objects.Events)), objects.Kept.Incidents) {
		if filter.matches(&incident) {
			h.Incidents = append(h.Incidents, incident)
		}
	}
	h.Worst = rank(h.Incidents)
	h.noteEvents(&objects, agents, filter, maySearch)
	h.noteKept(objects.Kept, agents, filter)
	h.noteForgotten(answered)
	if len(h.Incidents)+len(h.Problems) == 0 {
		h.noteAbsence(ctx, client, filter)
		return h, filter.checkNodes(ctx, client, agents, objects.Kept)
	}
	return h, nil
}

func (h *History) ask(ctx context.Context, client *cluster.Client, byNode map[string]cluster.Agent, filter Filter) (
	incidents []cluster.Incident, episodes []Episode, answered map[string]bool,
) {
	answered = map[string]bool{}
	agents := slices.SortedFunc(maps.Values(byNode), func(a, b cluster.Agent) int { return strings.Compare(a.Node(), b.Node()) })
	query := url.Values{"since": {h.Since.Format(time.RFC3339)}}
	if filter.GPU != "" {
		query.Set("gpu", filter.GPU)
	}
	var nameless, truncated []string
	for _, reply := range client.Incidents(ctx, query, agents...) {
		node := reply.Agent.Node()
		if reply.Err != nil {
			h.Unreachable = append(h.Unreachable, Unreachable{node, reply.Err.Error()})
			continue
		}
		answered[node] = true
		for _, episode := range reply.Answer.Problems {
			episodes = append(episodes, Episode{Node: node, Episode: episode, From: fromAgent})
		}
		for _, incident := range reply.Answer.Incidents {
			incidents = append(incidents, cluster.Incident{Node: node, Incident: incident})
		}
		if reply.Nameless && len(reply.Answer.Incidents)+len(reply.Answer.Problems) > 0 {
			nameless = append(nameless, node)
		}
		if reply.Answer.Truncated {
			truncated = append(truncated, node)
		}
	}
	h.noteNameless(nameless)
	if len(nameless) > 0 && filter.isByPod() {
		h.Notes = append(h.Notes, "So an incident there is listed only if it has a GPUIncident, or while it has an Event."+shortLived)
	}
	if len(truncated) > 0 {
		h.Notes = append(h.Notes, "The agents on "+show.Some(truncated,
			mostNames)+" have more incidents than one answer holds, and left out the oldest: narrow it with --gpu or --since.")
	}
	return incidents, episodes, answered
}

// join adds to the agents' incidents those that only Events tell of, and the pod
// names that an agent withheld.
func join(ofAgents, ofEvents []cluster.Incident) []Incident {
	incidents := make([]Incident, 0, len(ofAgents))
	byNode := map[string][]int{}
	for i, incident := range ofAgents {
		incidents, byNode[incident.Node] = append(incidents, Incident{Incident: incident, From: fromAgent}), append(byNode[incident.Node], i)
	}
	for _, reported := range ofEvents {
		places := byNode[reported.Node]
		i := slices.IndexFunc(places, func(place int) bool { return isSame(&incidents[place].Incident.Incident, &reported.Incident) })
		if i < 0 {
			incidents = append(incidents, Incident{Incident: reported, From: fromEvents})
		} else if known := &incidents[places[i]]; len(reported.Containers) > 0 && slices.ContainsFunc(known.Containers, isNameless) {
			known.Containers = reported.Containers
		}
	}
	return incidents
}

// isSame also knows an incident in an Event without the annotation, which has no ID
// of the agent's, and its time only in whole seconds.
func isSame(known, reported *api.Incident) bool {
	return known.ID == reported.ID || reported.Action == "" && known.GPU == reported.GPU && slices.Contains(known.Codes, reported.Codes[0]) &&
		!reported.FirstSeen.Before(known.FirstSeen.Truncate(time.Second)) && !reported.FirstSeen.After(known.LastSeen)
}

func isNameless(c api.Involved) bool { return c.Container == api.Container{} }

// noteAbsence warns of a workload that does not exist. It is no error:
// one that is gone still has a history.
func (h *History) noteAbsence(ctx context.Context, client *cluster.Client, filter Filter) {
	if w := filter.Workload; w != nil && filter.Namespace != "" {
		if _, err := client.Metadata(ctx, w.Kind, filter.Namespace, w.Name); apierrors.IsNotFound(err) {
			h.Notes = append(h.Notes, "There is no "+w.Kind+"/"+w.Name+" in that namespace now: check the name, or try -A.")
		}
	}
}

// noteEvents says where the answer does without an agent, and so may be short.
func (h *History) noteEvents(objects *cluster.Objects, agents map[string]cluster.Agent, filter Filter, maySearch bool) {
	unwatched := slices.DeleteFunc(slices.Clone(filter.Nodes), func(node string) bool { return agents[node].Pod != nil })
	rest := "from Events alone." + shortLived
	if objects.Kept.Unread == nil {
		rest = "from GPUIncidents and Events alone. An application's own fault has only an Event." + shortLived
	}
	switch {
	case len(agents) == 0 && !maySearch:
		h.Notes = append(h.Notes, "You may not look for the agents, so this is "+rest)
	case len(unwatched) > 0:
		h.Notes = append(h.Notes, "No agent was found on "+show.Some(unwatched, mostNames)+", so what happened there is "+rest)
	case len(agents) == 0:
		h.Notes = append(h.Notes, "No agent was found in the cluster, so this is "+rest)
	case len(h.Unreachable) > 0 && (!objects.CouldNotRead(cluster.Events) || objects.Kept.Unread == nil):
		h.Notes = append(h.Notes, "Where an agent did not answer, this is "+rest)
	}
}
