package report

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// gaps says where the figures may fall short. It takes incidents oldest first.
func (r *Report) gaps(objects *cluster.Objects, incidents []*incident) (notes []string) {
	noteNodes := func(before string, nodes []string, after string) {
		const mostNames = 5
		if slices.Sort(nodes); len(nodes) > 0 {
			notes = append(notes, before+show.Some(slices.Compact(nodes), mostNames)+after)
		}
	}
	var undated, unwatched, unrecorded []string
	hasFailure := map[string]bool{}
	for _, i := range incidents {
		if i.isEndUnknown && i.Spec.IsGPUFailure() {
			undated = append(undated, i.Spec.Node)
		}
		hasFailure[i.Spec.Node] = hasFailure[i.Spec.Node] || i.Spec.IsGPUFailure() && i.lasts()
	}
	agents := cluster.AgentsAmong(objects.Pods)
	for _, node := range capacity.Index(objects.Nodes, nil) {
		agent, hasAgent := agents[node.Name]
		isWatched := hasAgent && agent.IsRunning() && node.Is(corev1.NodeReady)
		if capacity.IsGPUNode(node.Node) && !isWatched && !objects.CouldNotRead(cluster.Pods) {
			unwatched = append(unwatched, node.Name)
		}
		if node.Is(api.NodeGPUProblem) && !hasFailure[node.Name] {
			unrecorded = append(unrecorded, node.Name)
		}
	}
	noteNodes("A GPU has failed on ", unrecorded, " and has no GPUIncident, so it is not counted. Read the agent's log.")
	noteNodes("No agent runs on ", unwatched, " now, so a failure or a recovery there may be missing.")
	noteNodes("Nothing says when ", undated, " left the cluster, so too few hours may be counted there. Check that the controller runs.")
	for _, unread := range objects.Unread {
		notes = append(notes, "Could not read "+unread+". So nodes that are gone or unwatched may go unnoticed.")
	}
	if len(incidents) == 0 {
		notes = append(notes, "The cluster has no GPUIncident at all. What happened before they were first written is missing.")
	} else if oldest := incidents[0].start; oldest.After(r.Since) {
		notes = append(notes, "The oldest GPUIncident is of "+date(oldest)+". Earlier ones may have expired, or never been written.")
	}
	return append(notes, "Applications' own faults are not counted: `kubectl gpuwitness history` has those.")
}
