package why

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/cmd/kubectl-gpuwitness/internal/capacity"
	"github.com/gpuwitness/gpuwitness/cmd/kubectl-gpuwitness/internal/cluster"
	"github.com/gpuwitness/gpuwitness/cmd/kubectl-gpuwitness/internal/show"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// longestSweep is how long the search of a whole fleet's agents may take.
const longestSweep = 20 * time.Second

// askNodes reads the logs and asks the agents at once, since each waits for a node.
func (g *gathering) askNodes(ctx context.Context, nodes []string) error {
	subjects := g.subjects()
	var unreadLogs []string
	var logs sync.WaitGroup
	logs.Go(func() { unreadLogs = g.readLogs(ctx, subjects) })
	err := g.askAgents(ctx, subjects, nodes)
	logs.Wait()
	g.Unread = append(g.Unread, unreadLogs...)
	return err
}

// wantedLogs names the logs that can hold a cause.
func wantedLogs(subjects []*podCase) (logs []Log) {
	const fewPods = 8
	for _, p := range subjects {
		if _, isSilent := p.nodeSilence(); isSilent || p.GivenLog != "" {
			continue
		}
		for _, c := range p.containers {
			log := Log{p.pod.Namespace, p.pod.Name, c.Name, false}
			if c.isRunning() && !c.isInit && (len(subjects) <= fewPods || !c.status.Ready) {
				logs = append(logs, log)
			}
			ended := c.lastEnd()
			if ended != nil && !isStartError(ended) && ended.StartedAt.Unix() > 0 && (!p.isDone(c) || !c.isInit && len(subjects) <= fewPods) {
				log.Previous = c.status.State.Terminated == nil
				logs = append(logs, log)
			}
		}
	}
	return logs
}

func (g *gathering) readLogs(ctx context.Context, subjects []*podCase) (unread []string) {
	logs := wantedLogs(subjects)
	if len(logs) > mostAtOnce {
		unread, logs = append(unread, show.Count(len(logs)-mostAtOnce, "log")+" of the pods that ended last: ask about such a pod by name"), logs[:mostAtOnce]
	}
	tails, errs := make([]string, len(logs)), make([]error, len(logs))
	var group sync.WaitGroup
	for i, log := range logs {
		group.Go(func() { tails[i], errs[i] = g.readLog(ctx, log) })
	}
	group.Wait()
	for i, log := range logs {
		switch {
		case errs[i] == nil:
			g.Logs[log] = tails[i]
		case apierrors.IsForbidden(errs[i]):
			unread = append(unread, "pods/log in namespace "+log.Namespace+": forbidden")
		default:
			unread = append(unread, fmt.Sprintf("the log of %s/%s: %s", log.Pod, log.Container, quote(errs[i].Error())))
		}
	}
	return unread
}

// readLog tries the other run too: between a crash and the restart, the kubelet may
// already have removed the run that the status calls the previous one.
func (g *gathering) readLog(ctx context.Context, log Log) (string, error) {
	const removed = "unable to retrieve container logs"
	tail, err := g.client.LogTail(ctx, log.Namespace, log.Pod, log.Container, log.Previous)
	if err == nil && strings.HasPrefix(tail, removed) {
		tail, err = g.client.LogTail(ctx, log.Namespace, log.Pod, log.Container, !log.Previous)
	}
	if strings.HasPrefix(tail, removed) {
		return "", errors.New("the kubelet no longer has it")
	}
	return tail, err
}

func (g *gathering) askAgents(ctx context.Context, subjects []*podCase, nodes []string) error {
	hasLostPods := g.hasLostPods(subjects)
	usesGPU := len(subjects) == 0 || slices.ContainsFunc(subjects, func(p *podCase) bool { return p.usesGPU() || p.node != nil && capacity.IsGPUNode(p.node) })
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
	if len(found.Unread) > 0 && len(agents) == 0 {
		g.Unread = append(g.Unread, "the agents, which remember faults for longer than Events: you may not list pods outside namespace "+g.target.Namespace)
		return nil
	}
	var near, far []cluster.Agent
	var missing []string
	for _, node := range nodes {
		if agent, ok := agents[node]; ok {
			near = append(near, agent)
		} else if known := nodeNamed(g.Facts, node); known == nil || capacity.IsGPUNode(known) {
			missing = append(missing, node)
		}
		delete(agents, node)
	}
	if len(missing) > 0 {
		g.Unread = append(g.Unread, "GPU faults on "+show.Some(missing, 3)+": no gpuwitness agent runs there")
	} else if len(near)+len(agents) == 0 && hasLostPods {
		g.Unread = append(g.Unread, "GPU faults: no gpuwitness agent runs in this cluster")
	}
	// A workload's earlier pods may have been anywhere, and a small fleet is quickly asked.
	if hasLostPods || g.target.Kind != kindPod && len(agents) <= mostAtOnce {
		for _, node := range slices.Sorted(maps.Keys(agents)) {
			far = append(far, agents[node])
		}
	}
	g.hear(ctx, near, far)
	return nil
}

func nodeNamed(facts *Facts, name string) *corev1.Node {
	if i := slices.IndexFunc(facts.Nodes, func(node corev1.Node) bool { return node.Name == name }); i >= 0 {
		return &facts.Nodes[i]
	}
	return nil
}

// hear asks all the agents for incidents, and the near ones about their GPUs too.
func (g *gathering) hear(ctx context.Context, near, far []cluster.Agent) {
	ctx, cancel := context.WithTimeout(ctx, longestSweep)
	defer cancel()
	var gpus []cluster.Reply[api.GPUs]
	var asking sync.WaitGroup
	asking.Go(func() { gpus = g.client.GPUs(ctx, near...) })
	replies := g.client.Incidents(ctx, url.Values{}, slices.Concat(near, far)...)
	asking.Wait()

	failed := map[string][]string{}
	for i, reply := range replies {
		node := reply.Agent.Node()
		switch {
		case reply.Err != nil && ctx.Err() != nil:
			const why = "no answer in time; `kubectl gpuwitness history` waits for all"
			failed[why] = append(failed[why], node)
		case reply.Err != nil:
			failed[quote(reply.Err.Error())] = append(failed[quote(reply.Err.Error())], node)
		case reply.Nameless:
			const why = "only by pods/portforward does an agent say which pods were hit"
			failed[why] = append(failed[why], node)
		default:
			for _, incident := range reply.Answer.Incidents {
				g.Incidents = append(g.Incidents, cluster.Incident{Node: node, Incident: incident})
			}
			if i < len(near) && gpus[i].Err == nil {
				g.heardOf(node, gpus[i].Answer.GPUs)
			}
		}
	}
	for _, why := range slices.Sorted(maps.Keys(failed)) {
		g.Unread = append(g.Unread, fmt.Sprintf("the agent on %s: %s", show.Some(failed[why], 3), why))
	}
}

// heardOf takes no blind agent's word that all is well.
func (g *gathering) heardOf(node string, gpus []api.GPU) {
	if len(gpus) == 0 || slices.ContainsFunc(gpus, func(gpu api.GPU) bool { return gpu.State == model.Unseen.String() }) {
		g.Unread = append(g.Unread, "the GPUs of "+node+": its agent is blind; `kubectl gpuwitness status` says why")
		return
	}
	g.Agents[node] = gpus
}
