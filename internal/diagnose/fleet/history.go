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

// usualNamespace is where to look for agents when the cluster may not be searched.
const usualNamespace = "gpuwitness"

const shortLived = " Events are kept for an hour by default."

// History is what `history` says.
type History struct {
	Since time.Time `json:"since"`
	// Worst has the GPUs with hardware incidents among Incidents, worst first.
	Worst []Record `json:"worst"`
	// Incidents are newest first.
	Incidents []Incident `json:"incidents"`
	// Answered counts the agents that did.
	Answered int `json:"answered"`
	Gaps

	// scope says what was asked for, as in " of Job/train in namespace ml".
	scope string
}

// An Incident is an agent's, with where it was read: from "agent" or "events".
type Incident struct {
	cluster.Incident
	From string `json:"from"`
}

// ReadHistory gathers incidents from the agents, and from Events where those know more.
func ReadHistory(ctx context.Context, client *cluster.Client, filter Filter) (*History, error) {
	var objects cluster.Objects
	if err := client.Read(ctx, &objects, filter.queries()...); err != nil {
		return nil, err
	}
	maySearch := !objects.CouldNotRead(cluster.Pods)
	if !maySearch {
		var usual cluster.Objects
		if err := client.Read(ctx, &usual, cluster.AgentPods.In(usualNamespace)); err != nil {
			return nil, err
		}
		objects.Pods = append(objects.Pods, usual.Pods...)
	}
	agents := cluster.AgentsAmong(objects.Pods)
	maps.DeleteFunc(agents, func(node string, _ cluster.Agent) bool { return !filter.coversNode(node) })

	h := &History{Since: filter.Since.UTC().Truncate(time.Second), Incidents: []Incident{}, Gaps: newGaps(objects.Unread), scope: filter.describe()}
	for _, incident := range join(h.ask(ctx, client, agents, filter), cluster.IncidentsOf(objects.Events)) {
		if filter.matches(&incident.Incident) {
			h.Incidents = append(h.Incidents, incident)
		}
	}
	h.Worst = rank(h.Incidents)
	h.noteEvents(&objects, agents, filter, maySearch)
	if len(h.Incidents) == 0 {
		h.noteAbsence(ctx, client, filter)
		return h, filter.checkNodes(ctx, client, agents)
	}
	return h, nil
}

func (h *History) ask(ctx context.Context, client *cluster.Client, byNode map[string]cluster.Agent, filter Filter) (incidents []cluster.Incident) {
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
		h.Answered++
		for _, incident := range reply.Answer.Incidents {
			incidents = append(incidents, cluster.Incident{Node: node, Incident: incident})
		}
		if reply.Nameless && len(reply.Answer.Incidents) > 0 {
			nameless = append(nameless, node)
		}
		if reply.Answer.Truncated {
			truncated = append(truncated, node)
		}
	}
	h.noteNameless(nameless)
	if len(nameless) > 0 && filter.isByPod() {
		h.Notes = append(h.Notes, "So an incident there is listed only while it has an Event."+shortLived)
	}
	if len(truncated) > 0 {
		h.Notes = append(h.Notes, "The agents on "+show.Some(truncated,
			mostNames)+" have more incidents than one answer holds, and left out the oldest: narrow it with --gpu or --since.")
	}
	return incidents
}

// join adds to the agents' incidents those that only Events tell of, and the pod
// names that an agent withheld. They come out newest first.
func join(fromAgents, fromEvents []cluster.Incident) []Incident {
	incidents := make([]Incident, 0, len(fromAgents))
	byNode := map[string][]int{}
	for i, incident := range fromAgents {
		incidents, byNode[incident.Node] = append(incidents, Incident{incident, "agent"}), append(byNode[incident.Node], i)
	}
	for _, reported := range fromEvents {
		places := byNode[reported.Node]
		i := slices.IndexFunc(places, func(place int) bool { return isSame(&incidents[place].Incident.Incident, &reported.Incident) })
		if i < 0 {
			incidents = append(incidents, Incident{reported, "events"})
		} else if known := &incidents[places[i]]; len(reported.Containers) > 0 && slices.ContainsFunc(known.Containers, isNameless) {
			known.Containers = reported.Containers
		}
	}
	slices.SortStableFunc(incidents, func(a, b Incident) int { return b.FirstSeen.Compare(a.FirstSeen) })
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

// noteEvents says where the answer rests on Events alone, and so may be short.
func (h *History) noteEvents(objects *cluster.Objects, agents map[string]cluster.Agent, filter Filter, maySearch bool) {
	unwatched := slices.DeleteFunc(slices.Clone(filter.Nodes), func(node string) bool { return agents[node].Pod != nil })
	switch {
	case len(agents) == 0 && !maySearch:
		h.Notes = append(h.Notes, "You may not look for the agents, so this is from Events alone."+shortLived)
	case len(unwatched) > 0:
		h.Notes = append(h.Notes, "No agent was found on "+show.Some(unwatched, mostNames)+", so what happened there is from Events alone."+shortLived)
	case len(agents) == 0:
		h.Notes = append(h.Notes, "No agent was found in the cluster, so this is from Events alone."+shortLived)
	case len(h.Unreachable) > 0 && !objects.CouldNotRead(cluster.Events):
		h.Notes = append(h.Notes, "Where an agent did not answer, this is from Events alone."+shortLived)
	}
}
