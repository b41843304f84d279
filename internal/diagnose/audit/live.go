package audit

import (
	"context"
	"fmt"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/protection"
)

// Cluster audits a live cluster.
func Cluster(ctx context.Context, client *cluster.Client, options Options) (*Report, error) {
	var objects cluster.Objects
	namespace := options.Namespace
	err := client.Read(ctx, &objects, cluster.Nodes, cluster.Namespaces.Named(namespace), cluster.AgentEvents.In(namespace),
		cluster.UnfinishedPods.In(namespace).WithVolumes(), cluster.DaemonSets.In(namespace), cluster.Budgets.In(namespace))
	if err != nil {
		return nil, err
	}
	if !hasNamespace(&objects, options.Namespace) && !objects.CouldNotRead(cluster.Namespaces) {
		return nil, fmt.Errorf("there is no namespace %q", options.Namespace)
	}
	// Whoever audits one namespace may lack the right to see the agents, which leaves no check undone.
	withAgents := &objects
	if namespace != "" {
		withAgents = &cluster.Objects{}
		if err := client.Read(ctx, withAgents, cluster.AgentPods); err != nil {
			return nil, err
		}
	}
	index := newClusterIndex(&objects, options, cluster.AgentsAmong(withAgents.Pods), !withAgents.CouldNotRead(cluster.Pods))
	index.askAgents(ctx, client)
	index.lookFurther(ctx, client)
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	report := index.audit()
	for _, finding := range report.Findings {
		for i, subject := range finding.Subjects {
			finding.Subjects[i].Fix = client.WithClusterFlags(subject.Fix)
		}
	}
	return report, nil
}

// askAgents asks those of the nodes with GPU pods, and first where a GPU has failed.
func (index *clusterIndex) askAgents(ctx context.Context, client *cluster.Client) {
	var failed, others []cluster.Agent
	for _, name := range index.busyNodes {
		switch agent, exists := index.agents[name]; {
		case !exists || !agent.IsRunning():
		case index.gpuNode[name] != nil && hasFailed(index.gpuNode[name]):
			failed = append(failed, agent)
		default:
			others = append(others, agent)
		}
	}
	agents := slices.Concat(failed, others)
	for _, reply := range index.survey.Ask(ctx, client, agents[:min(len(agents), protection.MostAsked)]) {
		index.toldAll[reply.Agent.Node()] = reply.Err == nil && !reply.Nameless
	}
	index.findCovers()
}

// lookFurther reads what only a few clusters call for. What it cannot read stays unknown.
func (index *clusterIndex) lookFurther(ctx context.Context, client *cluster.Client) {
	asked := map[string]bool{}
	for _, pod := range index.stoppableJobPods() {
		agent, exists := index.agents[pod.Spec.NodeName]
		if !exists || asked[agent.User()] {
			continue
		}
		asked[agent.User()] = true
		if mayPatch, err := client.MayPatchPods(ctx, agent); err == nil {
			index.mayPatchPods[agent.User()] = mayPatch
		}
	}
	if index.Namespace == "" && len(index.remedyTaints()) > 0 {
		index.hasAutoscalerStatus = client.HasAutoscalerStatus(ctx)
	}
	if len(index.podsWithOnlyOurEmptyDir()) > 0 {
		index.operatorPolicy = client.OperatorPolicy(ctx)
	}
}
