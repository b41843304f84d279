package why

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// searchTimeout is how long a large fleet is searched for pods that are gone.
const searchTimeout = 2 * time.Second

// askAgents asks the agents of the nodes, and others if the target's pods may have been elsewhere.
func (g *gatherer) askAgents(ctx context.Context, subjects []*podAnalyzer, nodes []string) error {
	hasLostPods := g.hasLostPods(subjects)
	isNearGPU := func(p *podAnalyzer) bool { return p.usesGPU() || p.node != nil && capacity.IsGPUNode(p.node) }
	usesGPU := len(subjects) == 0 || slices.ContainsFunc(subjects, isNearGPU)
	if !usesGPU || len(nodes) == 0 && !hasLostPods {
		return nil
	}
	query := cluster.AgentPods
	if g.target.Kind == kindPod && len(nodes) == 1 {
		query = query.OnNode(nodes[0])
	}
	var found cluster.Objects
	if err := g.client.Read(ctx, &found, query); err != nil {
		return err
	}
	agents := cluster.AgentsAmong(found.Pods)
	g.noteDefaults(agents)
	if len(found.Unread) > 0 && len(agents) == 0 {
		g.Unread = append(g.Unread, "the agents, which remember faults for longer than Events: you may not list pods outside namespace "+g.target.Namespace)
		return nil
	}
	if len(agents)+len(nodes) == 0 {
		g.Unread = append(g.Unread, "GPU faults: no gpuwitness agent runs in this cluster")
	}
	near := g.takeAgentsOf(nodes, agents)
	var far []cluster.Agent
	// A workload's earlier pods may have been anywhere, and a small fleet is quickly asked.
	if hasLostPods || g.target.Kind != kindPod && len(agents) <= mostAtOnce {
		// One that is not ready may be on a dead node, and hold up those behind it.
		far = slices.SortedFunc(maps.Values(agents), func(a, b cluster.Agent) int {
			return cmp.Or(finding.FalseFirst(!capacity.IsReady(a.Pod), !capacity.IsReady(b.Pod)), strings.Compare(a.Node(), b.Node()))
		})
	}
	g.queryAgents(ctx, near, far)
	return nil
}

// takeAgentsOf takes the nodes' agents out of agents, and notes the GPU nodes that have none.
func (g *gatherer) takeAgentsOf(nodes []string, agents map[string]cluster.Agent) (taken []cluster.Agent) {
	var missing []string
	for _, name := range nodes {
		isCPUNode := func(node corev1.Node) bool { return node.Name == name && !capacity.IsGPUNode(&node) }
		if agent, ok := agents[name]; ok {
			taken = append(taken, agent)
		} else if !slices.ContainsFunc(g.Nodes, isCPUNode) {
			missing = append(missing, name)
		}
		delete(agents, name)
	}
	if len(missing) > 0 {
		g.Unread = append(g.Unread, "GPU faults on "+show.Some(missing, 3)+": no gpuwitness agent runs there")
	}
	return taken
}

// queryAgents asks all the agents for their incidents, and those of the pods' nodes about their GPUs too.
func (g *gatherer) queryAgents(ctx context.Context, near, far []cluster.Agent) {
	var states []cluster.Reply[api.GPUs]
	var swept []cluster.Reply[api.Incidents]
	var asking sync.WaitGroup
	asking.Go(func() { states = g.client.GPUs(ctx, near...) })
	asking.Go(func() { swept = g.searchAgents(ctx, far) })
	replies := g.client.Incidents(ctx, url.Values{}, near...)
	asking.Wait()
	replies = append(replies, swept...)
	g.noteIncidents(replies)
	if len(swept) < len(far) {
		g.Unread = append(g.Unread, fmt.Sprintf("%s of nodes where none of its pods is now, for lack of time: `%s` asks them all",
			show.Count(len(far)-len(swept), "agent"), show.Shell("kubectl", "gpuwitness", "history", "-n", g.target.Namespace,
				strings.ToLower(g.target.Kind)+"/"+g.target.Name)))
	}

	// Whether a GPU that failed under a pod which is gone is still failed decides the fix.
	var former []cluster.Agent
	for _, reply := range swept {
		if len(former) < mostAtOnce && slices.ContainsFunc(reply.Answer.Incidents, g.mayHaveFailedUnderTarget) {
			former = append(former, reply.Agent)
		}
	}
	for _, reply := range slices.Concat(states, g.client.GPUs(ctx, former...)) {
		// An entry in Agents also means that the node's faults are known.
		listedFaults := func(r cluster.Reply[api.Incidents]) bool {
			return r.Agent == reply.Agent && r.Err == nil && !r.Nameless
		}
		if reply.Err == nil {
			g.Reports[reply.Agent.Node()] = reply.Answer
		}
		if reply.Err == nil && slices.ContainsFunc(replies, listedFaults) {
			g.noteGPUs(reply.Agent.Node(), reply.Answer.GPUs)
		}
	}
}

// searchAgents returns the replies of as many agents as there is time for: all, in a small fleet.
func (g *gatherer) searchAgents(ctx context.Context, agents []cluster.Agent) (replies []cluster.Reply[api.Incidents]) {
	if len(agents) > mostAtOnce {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, searchTimeout)
		defer cancel()
	}
	for wave := range slices.Chunk(agents, 2*mostAtOnce) {
		answers := g.client.Incidents(ctx, url.Values{}, wave...)
		if ctx.Err() != nil {
			return append(replies, slices.DeleteFunc(answers, func(reply cluster.Reply[api.Incidents]) bool { return reply.Err != nil })...)
		}
		replies = append(replies, answers...)
	}
	return replies
}

func (g *gatherer) noteIncidents(replies []cluster.Reply[api.Incidents]) {
	const mostReasons = 3
	failed := map[string][]string{}
	for _, reply := range replies {
		node, reason := reply.Agent.Node(), "only by pods/portforward does an agent say which pods were hit"
		// Without names, the Events know more of a pod's problems, but not of a node's.
		if reply.Err == nil && (!reply.Nameless || g.target.Kind == kindNode) {
			g.Episodes[node] = reply.Answer.Problems
			for _, incident := range reply.Answer.Incidents {
				g.Incidents = append(g.Incidents, cluster.Incident{Node: node, Incident: incident})
			}
		}
		if reply.Err == nil && !reply.Nameless {
			continue
		}
		if reply.Err != nil {
			reason = quote(reply.Err.Error())
		}
		if failed[reason] == nil && len(failed) >= mostReasons {
			reason = "`kubectl gpuwitness history` says why"
		}
		failed[reason] = append(failed[reason], node)
	}
	for _, reason := range slices.Sorted(maps.Keys(failed)) {
		g.Unread = append(g.Unread, fmt.Sprintf("the agent on %s: %s", show.Some(failed[reason], 3), reason))
	}
}

func (g *gatherer) mayHaveFailedUnderTarget(incident api.Incident) bool {
	return incident.State == model.Failed.String() && slices.ContainsFunc(incident.Containers, func(hit api.Involved) bool {
		return hit.Namespace == g.target.Namespace && strings.HasPrefix(hit.Pod, g.target.Name)
	})
}

// noteGPUs records a node's GPUs, unless its agent is blind and so could miss a failure.
func (g *gatherer) noteGPUs(node string, gpus []api.GPU) {
	if !seesAll(gpus) {
		g.Unread = append(g.Unread, "the GPUs of "+node+": its agent is blind; `kubectl gpuwitness status` says why")
		return
	}
	g.Agents[node] = gpus
}
