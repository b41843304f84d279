package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/protection"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// A Selection narrows a Status. The zero value is the whole fleet.
type Selection struct {
	// Nodes are all asked about, however many they are.
	Nodes []string
	// Labels is a selector for nodes.
	Labels string
	// Namespace is that of the waiting pods.
	Namespace string
}

// Select checks the nodes that the user asked for, by name or by label.
func Select(names []string, selector string) (selection Selection, err error) {
	if len(names) > 0 && selector != "" {
		return selection, errors.New("give either node names or -l, not both")
	}
	if _, err := labels.Parse(selector); err != nil {
		return selection, fmt.Errorf("-l %q is not a label selector: %w", selector, err)
	}
	selection.Labels = selector
	selection.Nodes, err = nodeNames(names)
	return selection, err
}

// nodeNames takes NAME, or node/NAME as `kubectl get nodes -o name` prints it.
func nodeNames(args []string) (names []string, err error) {
	for _, arg := range args {
		name := strings.ToLower(strings.TrimSpace(arg))
		if kind, rest, _ := strings.Cut(name, "/"); rest != "" && slices.Contains([]string{"node", "nodes", "no"}, kind) {
			name = rest
		}
		if len(validation.IsDNS1123Subdomain(name)) > 0 {
			return nil, fmt.Errorf("%q is not the name of a node", arg)
		}
		names = append(names, name)
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

// ReadStatus reads the fleet's state, and asks the agents, worst node first.
func ReadStatus(ctx context.Context, client *cluster.Client, selection Selection, now time.Time) (*Status, error) {
	var objects cluster.Objects
	if err := client.Read(ctx, &objects, selection.queries()...); err != nil {
		return nil, err
	}
	survey := protection.NewSurvey(&objects, cluster.AgentsAmong(objects.Pods), !objects.CouldNotRead(cluster.Pods))
	nodes, err := nodeStatusesOf(&objects, survey, selection, now)
	if err != nil {
		return nil, err
	}
	status := &Status{Problems: []Problem{}, Nodes: []Node{}, Waiting: waitingAmong(objects.Pods, selection.Namespace), Gaps: newGaps(objects.Unread)}
	status.nodesUnread = objects.CouldNotRead(cluster.Nodes)
	if !objects.CouldNotRead(cluster.Pods) && !status.nodesUnread {
		status.GPUs.InUse, status.GPUs.Free = new(int64), new(int64)
	}
	status.ask(ctx, client, survey, status.nodesToAsk(nodes, len(selection.Nodes) > 0))
	if status.GPUs.InUse != nil && !objects.CouldNotRead(cluster.Namespaces) {
		status.countPods(nodes)
	}
	for _, ns := range nodes {
		problems := ns.problems()
		for i := range problems {
			problems[i].Fix = show.Each(problems[i].Fix, client.WithClusterFlags)
		}
		status.addNode(ns.summary(), problems)
	}
	sortWorstFirst(status.Problems)
	status.addRepairs(nodes)
	if stall := stallOf(&objects, survey.Agents, status.Repairs, now); stall != nil {
		status.ControllerDown = &Stall{stall.Summary, show.Each(stall.Fix, client.WithClusterFlags)}
	}
	if slices.ContainsFunc(nodes, (*nodeStatus).dividesGPUs) {
		status.Notes = append(status.Notes, "A shared or partitioned GPU counts once for each of its devices, except as failed.")
	}
	if slices.ContainsFunc(nodes, (*nodeStatus).usesDRA) {
		status.Notes = append(status.Notes, "GPUs that DRA hands out are not counted as offered, in use or free.")
	}
	return status, nil
}

func (s *Status) addRepairs(nodes []*nodeStatus) {
	s.Repairs = []Repair{}
	mayMissOne := false
	for _, ns := range nodes {
		s.Repairs = append(s.Repairs, ns.repairs()...)
		mayMissOne = mayMissOne || !ns.knowsIncidents && (ns.failed() > 0 || ns.refusesNewPods() || ns.isUnderRepair())
	}
	sortRepairs(s.Repairs)
	if mayMissOne {
		s.Unread = append(s.Unread, "gpuincidents, which tell of repairs: forbidden")
	}
}

func (s Selection) queries() []cluster.Query {
	queries := []cluster.Query{cluster.AgentEvents.In(metav1.NamespaceDefault).Where("involvedObject.kind", "Node"), cluster.Namespaces, cluster.GPUIncidents}
	if len(s.Nodes) == 0 {
		return append(queries, cluster.Nodes.Labelled(s.Labels), cluster.UnfinishedPods)
	}
	for _, name := range s.Nodes {
		queries = append(queries, cluster.Nodes.Named(name), cluster.UnfinishedPods.OnNode(name))
	}
	return append(queries, cluster.UnfinishedPods.OnNode(""), cluster.UnfinishedPods.Labelled(controllerLabel))
}

func nodeStatusesOf(objects *cluster.Objects, survey *protection.Survey, selection Selection, now time.Time) ([]*nodeStatus, error) {
	agents, knowsPods := survey.Agents, !objects.CouldNotRead(cluster.Pods)
	events, incidents := objects.NodeEvents(), incidentsOfNodes(objects)
	var nodes []*nodeStatus
	for _, node := range capacity.Index(objects.Nodes, objects.Pods) {
		ns := &nodeStatus{Node: node, survey: survey, events: events[node.Name], knowsPods: knowsPods, now: now}
		ns.incidents, ns.knowsIncidents = incidents[node.Name], !errors.Is(objects.Kept.Unread, cluster.ErrMayNotList)
		if agent, ok := agents[node.Name]; ok {
			ns.agent = &agent
		}
		if capacity.IsGPUNode(node.Node) || ns.agent != nil {
			nodes = append(nodes, ns)
		} else if len(selection.Nodes) > 0 {
			return nil, fmt.Errorf("node %s has no GPU resource, GPU label or agent: if it has GPUs, label it gpuwitness.io/enabled=true", node.Name)
		}
	}
	if objects.CouldNotRead(cluster.Nodes) {
		return nodes, nil
	}
	if len(nodes) == 0 && selection.Labels != "" {
		return nil, fmt.Errorf("no GPU node matches -l %q: `kubectl get nodes --show-labels` lists their labels", selection.Labels)
	}
	for _, name := range selection.Nodes {
		if !slices.ContainsFunc(nodes, func(s *nodeStatus) bool { return s.Name == name }) {
			return nil, noSuchNode(name)
		}
	}
	return nodes, nil
}

func noSuchNode(name string) error {
	return fmt.Errorf("the cluster has no node %q: `kubectl gpuwitness status -o wide` lists those with GPUs", name)
}

// nodesToAsk leaves out agents that cannot answer, whose node has that problem already.
// The others are all asked if they are few, since not every problem sets a condition, and Events expire.
func (s *Status) nodesToAsk(nodes []*nodeStatus, areNamed bool) []*nodeStatus {
	var suspects []*nodeStatus
	for _, ns := range nodes {
		if ns.agent == nil || !ns.agent.IsRunning() || !ns.Is(corev1.NodeReady) && !areNamed {
			continue
		}
		suspects = append(suspects, ns)
	}
	if areNamed || len(suspects) <= protection.MostAsked {
		return suspects
	}
	s.isPartial = true
	s.Notes = append(s.Notes, fmt.Sprintf("Only the agents of the %d worst nodes were asked. Name a node to ask its agent.", protection.MostAsked))
	ranks := map[*nodeStatus]int{}
	for _, ns := range suspects {
		ranks[ns] = ns.rank()
	}
	slices.SortStableFunc(suspects, func(a, b *nodeStatus) int { return cmp.Compare(ranks[a], ranks[b]) })
	return suspects[:protection.MostAsked]
}

func (s *Status) ask(ctx context.Context, client *cluster.Client, survey *protection.Survey, nodes []*nodeStatus) {
	agents := make([]cluster.Agent, len(nodes))
	for i, ns := range nodes {
		agents[i] = *ns.agent
	}
	var nameless []string
	for i, reply := range survey.Ask(ctx, client, agents) {
		if answer := survey.Answers[nodes[i].Name]; answer != nil {
			nodes[i].details, nodes[i].answered = *answer, true
		}
		if reply.Err != nil {
			s.Unreachable = append(s.Unreachable, Unreachable{nodes[i].Name, reply.Err.Error()})
		} else if reply.Nameless {
			nameless = append(nameless, nodes[i].Name)
			s.isPartial = s.isPartial || survey.HasPods(nodes[i].Name)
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
