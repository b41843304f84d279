package fleet

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// mostAsked bounds the wait when a whole fleet is in trouble.
const mostAsked = 64

// A Selection narrows a Status. The zero value is the whole fleet.
type Selection struct {
	// Nodes are asked about even if they show no problem.
	Nodes []string
	// Labels is a selector for nodes.
	Labels string
	// Namespace is that of the waiting pods.
	Namespace string
}

// Survey reads the fleet's state, and asks the agents of the nodes with problems.
func Survey(ctx context.Context, client *cluster.Client, selection Selection, now time.Time) (*Status, error) {
	var objects cluster.Objects
	if err := client.Read(ctx, &objects, selection.queries()...); err != nil {
		return nil, err
	}
	sites, err := sitesOf(&objects, selection, now)
	if err != nil {
		return nil, err
	}
	status := &Status{Problems: []Problem{}, Nodes: []Node{}, Waiting: waitingAmong(objects.Pods, selection.Namespace), Gaps: newGaps(objects.Unread)}
	status.nodesUnread = objects.CouldNotRead(cluster.Nodes)
	if !objects.CouldNotRead(cluster.Pods) && !status.nodesUnread {
		status.GPUs.InUse, status.GPUs.Free = new(int64), new(int64)
	}
	status.ask(ctx, client, status.worthAsking(sites, len(selection.Nodes) > 0))
	for _, site := range sites {
		problems := site.problems()
		for i := range problems {
			problems[i].Fix = client.WithClusterFlags(problems[i].Fix)
		}
		status.addNode(site.summary(), problems)
	}
	sortWorstFirst(status.Problems)
	if slices.ContainsFunc(sites, (*site).dividesGPUs) {
		status.Notes = append(status.Notes, "A shared or partitioned GPU counts once for each of its devices, except as failed.")
	}
	if slices.ContainsFunc(sites, (*site).usesDRA) {
		status.Notes = append(status.Notes, "GPUs that DRA hands out are not counted as offered, in use or free.")
	}
	return status, nil
}

func (s Selection) queries() []cluster.Query {
	queries := []cluster.Query{cluster.AgentEvents.In(metav1.NamespaceDefault).Where("involvedObject.kind", "Node")}
	if len(s.Nodes) == 0 {
		return append(queries, cluster.Nodes.Labelled(s.Labels), cluster.UnfinishedPods)
	}
	for _, name := range s.Nodes {
		queries = append(queries, cluster.Nodes.Named(name), cluster.UnfinishedPods.OnNode(name))
	}
	return append(queries, cluster.UnfinishedPods.OnNode(""))
}

func sitesOf(objects *cluster.Objects, selection Selection, now time.Time) ([]*site, error) {
	agents, knowsPods := cluster.AgentsAmong(objects.Pods), !objects.CouldNotRead(cluster.Pods)
	events := map[string][]*corev1.Event{}
	for i := range objects.Events {
		event := &objects.Events[i]
		events[event.InvolvedObject.Name] = append(events[event.InvolvedObject.Name], event)
	}
	var sites []*site
	for _, node := range capacity.Index(objects.Nodes, objects.Pods) {
		site := &site{Node: node, events: events[node.Name], knowsPods: knowsPods, now: now}
		if agent, ok := agents[node.Name]; ok {
			site.agent = &agent
		}
		if capacity.IsGPUNode(node.Node) || site.agent != nil {
			sites = append(sites, site)
		} else if len(selection.Nodes) > 0 {
			return nil, fmt.Errorf("node %s has no GPU resource, GPU label or agent: if it has GPUs, label it gpuwitness.io/enabled=true", node.Name)
		}
	}
	if objects.CouldNotRead(cluster.Nodes) {
		return sites, nil
	}
	if len(sites) == 0 && selection.Labels != "" {
		return nil, fmt.Errorf("no GPU node matches -l %q: `kubectl get nodes --show-labels` lists their labels", selection.Labels)
	}
	for _, name := range selection.Nodes {
		if !slices.ContainsFunc(sites, func(s *site) bool { return s.Name == name }) {
			return nil, noSuchNode(name)
		}
	}
	return sites, nil
}

func noSuchNode(name string) error {
	return fmt.Errorf("the cluster has no node %q: `kubectl gpuwitness status -o wide` lists those with GPUs", name)
}

// worthAsking leaves out agents that cannot answer, whose node has that problem already.
func (s *Status) worthAsking(sites []*site, areNamed bool) []*site {
	var suspects []*site
	ranks := map[*site]int{}
	for _, site := range sites {
		if site.agent == nil || !site.agent.IsRunning() || !site.isReady() && !areNamed {
			continue
		}
		if problems := site.problems(); len(problems) > 0 {
			suspects, ranks[site] = append(suspects, site), rankOf(problems[0].Cause)
		} else if areNamed || site.hasHint() {
			suspects, ranks[site] = append(suspects, site), len(checks)
		}
	}
	if areNamed || len(suspects) <= mostAsked {
		return suspects
	}
	s.Notes = append(s.Notes, fmt.Sprintf("Only the agents of the %d worst nodes were asked. Name a node to ask its agent.", mostAsked))
	slices.SortStableFunc(suspects, func(a, b *site) int { return cmp.Compare(ranks[a], ranks[b]) })
	return suspects[:mostAsked]
}

func (s *Status) ask(ctx context.Context, client *cluster.Client, sites []*site) {
	agents := make([]cluster.Agent, len(sites))
	for i, site := range sites {
		agents[i] = *site.agent
	}
	var nameless []string
	for i, reply := range client.GPUs(ctx, agents...) {
		if reply.Err != nil {
			s.Unreachable = append(s.Unreachable, Unreachable{sites[i].Name, reply.Err.Error()})
			continue
		}
		sites[i].details = &reply.Answer
		if reply.Nameless {
			nameless = append(nameless, sites[i].Name)
		}
	}
	s.noteNameless(nameless)
}

func (g *Gaps) noteNameless(nodes []string) {
	if len(nodes) > 0 {
		g.Notes = append(g.Notes, "Reached "+show.Some(nodes, mostNames)+
			" by pods/proxy, where an agent names no pods. For those, you need pods/portforward in the agents' namespace.")
	}
}

func waitingAmong(pods []corev1.Pod, namespace string) []WaitingPod {
	waiting := []WaitingPod{}
	for i := range pods {
		pod := &pods[i]
		if pod.Spec.NodeName == "" && pod.DeletionTimestamp == nil && (namespace == "" || pod.Namespace == namespace) && capacity.AsksForGPU(pod) {
			waiting = append(waiting, WaitingPod{pod.Namespace, pod.Name, capacity.Requests(pod).GPUs(), pod.CreationTimestamp.UTC()})
		}
	}
	slices.SortStableFunc(waiting, func(a, b WaitingPod) int { return cmp.Or(a.Since.Compare(b.Since), strings.Compare(a.Name, b.Name)) })
	return waiting
}
