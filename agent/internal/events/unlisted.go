package events

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// listingGrace outlasts a restart of the kubelet, and many of its answers.
	listingGrace = 30 * time.Second
	// unlistedPeriod renews the Event before the API server's usual hour is up.
	unlistedPeriod = 30 * time.Minute
)

// A podCache is the part of a *watch.Watcher that UnlistedClaims reads.
type podCache interface {
	Pods() map[string]watch.Pod
	RunningWithDRA() map[string]bool
}

// UnlistedClaims warns of pods that run with a GPU from DRA which the kubelet does
// not list. Nothing ties such a pod to its GPU, so it misses the faults that name no process.
type UnlistedClaims struct {
	node    string
	cluster podCache
	record  func(Event)
	log     *slog.Logger
	due     map[string]time.Time // when to warn of a pod, by UID
}

// NewUnlistedClaims returns a writer of that warning.
func NewUnlistedClaims(cluster *watch.Watcher, record func(Event), log *slog.Logger) *UnlistedClaims {
	return &UnlistedClaims{node: cluster.NodeName, cluster: cluster, record: record, log: log}
}

// Write warns of the pods that have been unlisted for a while, and returns when to run again.
func (w *UnlistedClaims) Write(_ context.Context, snapshot *model.Snapshot) (next time.Time) {
	earlier := w.due
	w.due = map[string]time.Time{}
	running := w.cluster.RunningWithDRA()
	canCompare := snapshot.Sources[model.PodResources].State == model.SourceOK && snapshot.Sources[model.Kubernetes].State == model.SourceOK
	if len(running) == 0 || !canCompare {
		return next
	}
	now := time.Now()
	for uid, pod := range w.cluster.Pods() {
		if !running[uid] || pod.IsEnding || isListed(snapshot, pod) {
			continue
		}
		due, isKnown := earlier[uid]
		if !isKnown {
			due = now.Add(listingGrace)
		} else if !now.Before(due) {
			w.warn(pod)
			due = now.Add(unlistedPeriod)
		}
		w.due[uid], next = due, kube.Sooner(next, due)
	}
	return next
}

func (w *UnlistedClaims) warn(pod watch.Pod) {
	const cure = "Upgrade the node to Kubernetes 1.34, or turn on the kubelet's feature gate KubeletPodResourcesDynamicResources."
	w.log.Warn("the kubelet does not list a pod's DRA devices, so the pod is not protected",
		"namespace", pod.Namespace, "pod", pod.Name, "cure", cure)
	w.record(Event{
		Subject: pod.UID, Pod: pod, Reason: api.ReasonClaimUnlisted,
		Message: fmt.Sprintf("Pod %s has a GPU from DRA that the kubelet of node %s does not list, so gpuwitness does not count it as a holder: "+
			"if that GPU fails, the pod may stay ready, and is not evicted. %s", pod, w.node, cure),
	})
}

func isListed(snapshot *model.Snapshot, pod watch.Pod) bool {
	isPods := func(ref model.ContainerRef) bool { return ref.Namespace == pod.Namespace && ref.Pod == pod.Name }
	holds := func(gpu model.GPU) bool {
		return slices.ContainsFunc(gpu.Holders, func(holder model.Holder) bool { return isPods(holder.ContainerRef) })
	}
	return slices.ContainsFunc(snapshot.GPUs, holds) ||
		slices.ContainsFunc(snapshot.Unresolved, func(claim model.Claim) bool { return isPods(claim.Container) })
}
