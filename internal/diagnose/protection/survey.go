// Package protection says which GPU pods a fault would restart, and which pods a
// fault has left running. `status` and `audit` share it, and so agree.
package protection

import (
	"context"
	"maps"
	"net/url"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
)

// MostAsked bounds the wait for the agents of a large fleet.
const MostAsked = 256

// A Survey joins pods with their namespaces, their agents, and what those have said.
type Survey struct {
	// Agents are by node.
	Agents map[string]cluster.Agent
	// Answers has /gpus of each agent that Ask reached, by node.
	Answers map[string]*api.GPUs

	// knowsAgents says that a node which is not in Agents has none.
	knowsAgents bool
	settings    map[string]cluster.Settings // by node; the empty name has those for a pod with no node yet
	labels      map[string]map[string]string
	pods        map[string][]*corev1.Pod   // the running GPU pods, by node
	incidents   map[string][]api.Incident  // by node
	events      map[string][]*corev1.Event // by the node of the agent that wrote them, oldest first
}

// NewSurvey indexes objects, whose Events stand in for any agent that is not asked.
// knowsAgents says that no agent of the pods' nodes is left out of agents.
func NewSurvey(objects *cluster.Objects, agents map[string]cluster.Agent, knowsAgents bool) *Survey {
	s := &Survey{
		Agents: agents, Answers: map[string]*api.GPUs{}, knowsAgents: knowsAgents,
		settings: map[string]cluster.Settings{}, labels: map[string]map[string]string{},
		pods: map[string][]*corev1.Pod{}, incidents: map[string][]api.Incident{}, events: map[string][]*corev1.Event{},
	}
	for _, node := range slices.Sorted(maps.Keys(agents)) {
		s.settings[node] = agents[node].Settings()
		s.settings[""] = s.settings[node]
	}
	for i := range objects.Namespaces {
		s.labels[objects.Namespaces[i].Name] = objects.Namespaces[i].Labels
	}
	for i := range objects.Pods {
		pod := &objects.Pods[i]
		if pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil && capacity.AsksForGPU(pod) {
			s.pods[pod.Spec.NodeName] = append(s.pods[pod.Spec.NodeName], pod)
		}
	}
	for _, incident := range cluster.IncidentsOf(objects.Events) {
		s.incidents[incident.Node] = append(s.incidents[incident.Node], incident.Incident)
	}
	for i := range objects.Events {
		event := &objects.Events[i]
		s.events[event.Source.Host] = append(s.events[event.Source.Host], event)
	}
	for _, events := range s.events {
		slices.SortStableFunc(events, cluster.OldestFirst)
	}
	return s
}

// Settings returns those of a node's agent, or else those of another.
func (s *Survey) Settings(node string) cluster.Settings {
	if settings, ok := s.settings[node]; ok {
		return settings
	}
	return s.settings[""]
}

// HasPods reports whether a GPU pod runs on a node.
func (s *Survey) HasPods(node string) bool { return len(s.pods[node]) > 0 }

// Ask gets the agents' state, and the incidents that may have hit a running pod. It
// returns a reply for each agent, whose error may be that of either question.
func (s *Survey) Ask(ctx context.Context, client *cluster.Client, agents []cluster.Agent) []cluster.Reply[api.GPUs] {
	replies := client.GPUs(ctx, agents...)
	var busy []cluster.Agent
	places, since := map[string]int{}, time.Now()
	for i, reply := range replies {
		node := reply.Agent.Node()
		if reply.Err != nil {
			continue
		}
		s.Answers[node] = &replies[i].Answer
		if reply.Nameless || !s.HasPods(node) {
			continue
		}
		places[node], busy = i, append(busy, reply.Agent)
		for _, pod := range s.pods[node] {
			if created := pod.CreationTimestamp.Time; created.Before(since) {
				since = created
			}
		}
	}
	// The node's clock may be behind the API server's.
	filter := url.Values{"since": {since.Add(-time.Hour).UTC().Format(time.RFC3339)}}
	for _, reply := range client.Incidents(ctx, filter, busy...) {
		node := reply.Agent.Node()
		s.incidents[node] = append(reply.Answer.Incidents, s.incidents[node]...)
		replies[places[node]].Err = reply.Err
	}
	return replies
}

// Trouble returns the problems with one of the codes of api that keep on-fault from
// working on a node. Where the agent was not asked, they are what its Events last said.
func (s *Survey) Trouble(node, code string) (problems []api.Problem) {
	if answer := s.Answers[node]; answer != nil {
		return slices.DeleteFunc(slices.Clone(answer.Problems), func(p api.Problem) bool { return p.Code != code })
	}
	for _, event := range slices.Backward(s.events[node]) {
		about := event.InvolvedObject
		isRepeat := slices.ContainsFunc(problems, func(p api.Problem) bool { return p.Subject.ID == string(about.UID) })
		isGone := about.Kind == "Pod" && s.PodWithUID(node, string(about.UID)) == nil
		if codeOfEvent[[2]string{about.Kind, event.Reason}] == code && !isRepeat && !isGone {
			problems = append(problems, api.Problem{
				Code: code, Subject: api.Subject{ID: string(about.UID)}, Message: event.Message, Since: event.FirstTimestamp.Time,
			})
		}
	}
	return problems
}

// codeOfEvent is by the kind of an Event's object, and its reason.
var codeOfEvent = map[[2]string]string{
	{"Node", api.ReasonRestartFailed}: api.ProblemRuntimeUnreachable,
	{"Pod", api.ReasonRestartFailed}:  api.ProblemRestartStuck,
	{"Pod", api.ReasonRestartLimited}: api.ProblemRestartLimited,
}

// PodWithUID returns a GPU pod that runs on a node, or nil.
func (s *Survey) PodWithUID(node, uid string) *corev1.Pod {
	if i := slices.IndexFunc(s.pods[node], func(pod *corev1.Pod) bool { return string(pod.UID) == uid }); i >= 0 && uid != "" {
		return s.pods[node][i]
	}
	return nil
}
