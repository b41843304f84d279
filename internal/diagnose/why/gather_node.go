package why

import (
	"context"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
)

// readNode reads a node and its pods, asks its agent, and looks closer at the few pods that are in trouble.
func (g *gatherer) readNode(ctx context.Context) error {
	name := g.target.Name
	if g.GivenLog != "" || g.SavedLogs != nil {
		return errLogOfNode
	}
	err := g.read(ctx, cluster.Nodes.Named(name), nodeEvents.Where("involvedObject.name", name), cluster.Pods.OnNode(name))
	if err != nil {
		return err
	}
	az := newAnalyzer(g.Facts)
	var subjects []*podAnalyzer
	var queries []cluster.Query
	for _, pod := range az.troubledPodsOn(name) {
		subjects = append(subjects, az.forPod(pod.DeepCopy()))
		queries = append(queries, cluster.Events.In(pod.Namespace).Where("involvedObject.name", pod.Name))
	}
	if node := az.nodes[name]; node != nil && capacity.HasStableDRA(node) && capacity.AmountsOf(node.Status.Allocatable).GPUs() == 0 {
		queries = append(queries, cluster.DeviceClasses)
	}
	if err := g.read(ctx, queries...); err != nil {
		return err
	}
	g.Unread = append(g.Unread, g.readLogs(ctx, subjects)...)
	agents := cluster.AgentsAmong(g.Pods)
	if len(agents) == 0 && g.CouldNotRead(cluster.Pods) {
		g.Unread = append(g.Unread, "the agent on "+name+": you may not list its pod")
		return nil
	}
	g.queryAgents(ctx, g.takeAgentsOf([]string{name}, agents), nil)
	return nil
}
