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

// ReadStatus reads the fleet's state, and asks the agents of the nodes with problems.
func ReadStatus(ctx context.Context, client *cluster.Client, selection Selection, now time.Time) (*Status, error) {
	var objects cluster.Objects
	if err := client.Read(ctx, &objects, selection.queries()...); err != nil {
		return nil, err
	}
	nodes, err := nodeStatusesOf(&objects, selection, now)
	if err != nil {
		return nil, err
	}
	status := &Status{Problems: []Problem{}, Nodes: []Node{}, Waiting: waitingAmong(objects.Pods, selection.Namespace), Gaps: newGaps(objects.Unread)}
	status.nodesUnread = objects.CouldNotRead(cluster.Nodes)
	if !objects.CouldNotRead(cluster.Pods) && !status.nodesUnread {
		status.GPUs.InUse, status.GPUs.Free = new(int64), new(int64)
	}
	status.ask(ctx, client, status.nodesToAsk(nodes, len(selection.Nodes) > 0))
	for _, ns := range nodes {
		problems := ns.problems()
		for i := range problems {
			problems[i].Fix = show.Each(problems[i].Fix, client.WithClusterFlags)
		}
		status.addNode(ns.summary(), problems)
	}
	sortWorstFirst(status.Problems)
	if slices.ContainsFunc(nodes, (*nodeStatus).dividesGPUs) {
		status.Notes = append(status.Notes, "A shared or partitioned GPU counts once for each of its devices, except as failed.")
	}
	if slices.ContainsFunc(nodes, (*nodeStatus).usesDRA) {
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

func nodeStatusesOf(objects *cluster.Objects, selection Selection, now time.Time) ([]*nodeStatus, error) {
	agents, knowsPods := cluster.AgentsAmong(objects.Pods), !objects.CouldNotRead(cluster.Pods)
	events := objects.NodeEvents()
	var nodes []*nodeStatus
	for _, node := range capacity.Index(objects.Nodes, objects.Pods) {
		ns := &nodeStatus{Node: node, events: events[node.Name], knowsPods: knowsPods, now: now}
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
func (s *Status) nodesToAsk(nodes []*nodeStatus, areNamed bool) []*nodeStatus {
	var suspects []*nodeStatus
	ranks := map[*nodeStatus]int{}
	for _, ns := range nodes {
		if ns.agent == nil || !ns.agent.IsRunning() || !ns.Is(corev1.NodeReady) && !areNamed {
			continue
		}
		if problems := ns.problems(); len(problems) > 0 {
			suspects, ranks[ns] = append(suspects, ns), rankOf(problems[0].Cause)
		} else if areNamed || ns.hasRecentTrouble() {
			suspects, ranks[ns] = append(suspects, ns), len(checks)
		}
	}
	if areNamed || len(suspects) <= mostAsked {
		return suspects
	}
	s.Notes = append(s.Notes, fmt.Sprintf("Only the agents of the %d worst nodes were asked. Name a node to ask its agent.", mostAsked))
	slices.SortStableFunc(suspects, func(a, b *nodeStatus) int { return cmp.Compare(ranks[a], ranks[b]) })
	return suspects[:mostAsked]
}

func (s *Status) ask(ctx context.Context, client *cluster.Client, nodes []*nodeStatus) {
	agents := make([]cluster.Agent, len(nodes))
	for i, ns := range nodes {
		agents[i] = *ns.agent
	}
	var nameless []string
	for i, reply := range client.GPUs(ctx, agents...) {
		if reply.Err != nil {
			s.Unreachable = append(s.Unreachable, Unreachable{nodes[i].Name, reply.Err.Error()})
			continue
		}
		nodes[i].details, nodes[i].answered = reply.Answer, true
		if reply.Nameless {
			nameless = append(nameless, nodes[i].Name)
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
