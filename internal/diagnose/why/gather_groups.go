package why

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/pending"
)

// readGroups reads the PodGroups or Kueue Workloads that may hold the target back, and their Events.
func (g *gatherer) readGroups(ctx context.Context, subjects []*podAnalyzer) error {
	var kinds []schema.GroupKind
	for _, p := range subjects {
		if kind, ok := pending.GroupKindOf(p.pod); ok && p.isUnscheduled() {
			kinds = append(kinds, kind)
		}
	}
	hasPods := slices.ContainsFunc(subjects, func(p *podAnalyzer) bool { return !capacity.IsFinished(p.pod) })
	if g.target.Kind != kindPod && !hasPods {
		kinds = append(kinds, g.kindsHoldingWorkload()...)
	}
	var queries []cluster.Query
	for _, kind := range distinct(kinds) {
		g.client.ReadGroups(ctx, &g.Objects, kind, g.target.Namespace)
		if g.target.Kind == kindPod { // a workload's question has read all the namespace's Events
			queries = append(queries, cluster.Events.In(g.target.Namespace).Where("involvedObject.kind", kind.Kind))
		}
	}
	return g.read(ctx, queries...)
}

// kindsHoldingWorkload returns the kinds of group that can keep a workload from having any pods. Kueue
// suspends it. The operators that work with Volcano create none until the PodGroup is in its queue.
func (g *gatherer) kindsHoldingWorkload() (kinds []schema.GroupKind) {
	az := newAnalyzer(g.Facts)
	if slices.ContainsFunc(az.family(g.target), func(member Target) bool { return az.metaOf(member).Labels[pending.KueueQueueLabel] != "" }) {
		kinds = append(kinds, cluster.KueueWorkload)
	}
	isBuiltIn := slices.ContainsFunc(g.Workloads(), func(w cluster.Workload) bool { return w.Kind == g.target.Kind && w.Name == g.target.Name })
	if !isBuiltIn && az.owners[g.target] != nil {
		kinds = append(kinds, cluster.VolcanoPodGroup)
	}
	return kinds
}
