package why

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/ras"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// mostAtOnce bounds the nodes, logs and owners that one question reads.
const mostAtOnce = 64

// mostInGang bounds them for a distributed job, where any one rank may hold the answer.
const mostInGang = 2048

func limitFor(subjects []*podAnalyzer) int {
	if slices.ContainsFunc(subjects, (*podAnalyzer).isRankAtWork) {
		return mostInGang
	}
	return mostAtOnce
}

var nodeEvents = cluster.Events.In(metav1.NamespaceDefault).Where("involvedObject.kind", "Node")

// A gatherer reads the Facts about one target from a cluster.
type gatherer struct {
	*Facts
	client *cluster.Client
	target Target
}

// gatherFacts reads what it takes to explain TYPE/NAME in the client's namespace, and
// little else: only a pod that waits for a node makes it list the whole cluster.
func gatherFacts(ctx context.Context, client *cluster.Client, q Question) (Target, *Facts, error) {
	typeName, name := q.typeName, q.name
	facts := &Facts{
		Logs: map[Log]string{}, Agents: map[string][]api.GPU{}, Reports: map[string]api.GPUs{}, Episodes: map[string][]api.Episode{},
		GivenLog: q.Log, SavedLogs: q.Logs, NCCL: map[string][]ras.Report{}, Now: time.Now(),
	}
	g := &gatherer{Facts: facts, client: client, target: Target{kindPod, client.Namespace, name}}
	isPod := slices.Contains([]string{"po", "pod", "pods"}, typeName)
	if q.AskNCCL && (isPod || isNodeType(typeName)) {
		return g.target, nil, errors.New("--ask-nccl compares the ranks of a job: name the job, as in `why job/train --ask-nccl`")
	}
	if isNodeType(typeName) {
		g.target = Target{Kind: kindNode, Name: name}
		return g.target, facts, g.readNode(ctx)
	}
	if !isPod {
		mapping, err := client.Kind(typeName)
		if err != nil {
			return g.target, nil, err
		}
		if g.target.Kind = mapping.GroupVersionKind.Kind; mapping.Scope.Name() == meta.RESTScopeNameRoot {
			return g.target, nil, fmt.Errorf("a %s is not a pod, a workload or a node", g.target.Kind)
		}
	}
	var err error
	if g.target.Kind == kindPod {
		err = g.read(ctx, cluster.Pods.In(client.Namespace).Named(name), cluster.Events.In(client.Namespace).Where("involvedObject.name", name))
	} else {
		err = g.readWorkload(ctx, typeName)
	}
	if err == nil {
		err = g.readSurroundings(ctx)
	}
	if err == nil && q.AskNCCL {
		g.askNCCL(ctx, q.NCCLVersion)
	}
	return g.target, facts, err
}

func (g *gatherer) read(ctx context.Context, queries ...cluster.Query) error {
	return g.client.Read(ctx, &g.Objects, queries...)
}

func (g *gatherer) readWorkload(ctx context.Context, typeName string) error {
	namespace := g.target.Namespace
	found, err := g.client.Metadata(ctx, typeName, namespace, g.target.Name)
	switch {
	case err == nil:
		g.Others = append(g.Others, *found)
	case apierrors.IsForbidden(err):
		g.Unread = append(g.Unread, g.target.String()+": forbidden")
	case !apierrors.IsNotFound(err):
		return err
	}
	pods, events := cluster.Pods.In(namespace), cluster.Events.In(namespace)
	own, isBuiltIn := map[schema.GroupKind]cluster.Query{
		{Group: "batch", Kind: "Job"}: cluster.Jobs, {Group: "apps", Kind: "Deployment"}: cluster.Deployments,
		{Group: "apps", Kind: "StatefulSet"}: cluster.StatefulSets, {Group: "apps", Kind: "DaemonSet"}: cluster.DaemonSets,
		{Group: "apps", Kind: "ReplicaSet"}: cluster.ReplicaSets,
	}[found.GroupVersionKind().GroupKind()]
	if !isBuiltIn {
		if err := g.read(ctx, pods, events, cluster.Jobs.In(namespace), cluster.ReplicaSets.In(namespace), cluster.StatefulSets.In(namespace), cluster.Deployments.In(namespace)); err != nil {
			return err
		}
		g.readOwners(ctx)
		return nil
	}
	if err == nil {
		if err := g.read(ctx, own.In(namespace).Named(g.target.Name)); err != nil {
			return err
		}
	}
	selector := g.selector()
	queries := []cluster.Query{pods.Labelled(selector), events}
	if g.target.Kind == "Deployment" {
		queries = append(queries, cluster.ReplicaSets.In(namespace).Labelled(selector))
	}
	return g.read(ctx, queries...)
}

// selector returns that of the one workload that has been read, if any has.
func (g *gatherer) selector() string {
	for _, workload := range g.Workloads() {
		if selector, err := metav1.LabelSelectorAsSelector(workload.Selector); err == nil {
			return selector.String()
		}
	}
	return ""
}

// readOwners follows the pods' owners through the kinds that no list has, as from
// a RayCluster to its RayJob.
func (g *gatherer) readOwners(ctx context.Context) {
	tried := map[Target]bool{g.target: true}
	for isMore := true; isMore; {
		isMore = false
		az := newAnalyzer(g.Facts)
		for _, pod := range slices.SortedFunc(maps.Values(az.pods), byName) {
			chain := az.ancestors(&pod.ObjectMeta)
			if len(chain) == 0 || az.leadsTo(chain, g.target) {
				continue
			}
			top := chain[len(chain)-1]
			owner := Target{top.Kind, pod.Namespace, top.Name}
			if tried[owner] || az.owners[owner] != nil {
				continue
			}
			if tried[owner] = true; len(tried) > mostAtOnce {
				g.Unread = append(g.Unread, fmt.Sprintf("owners beyond the first %d in the namespace: some of the workload's pods may be missed", mostAtOnce))
				return
			}
			kind := schema.FromAPIVersionAndKind(top.APIVersion, top.Kind).GroupKind().String()
			if found, err := g.client.Metadata(ctx, kind, owner.Namespace, owner.Name); err == nil {
				g.Others, isMore = append(g.Others, *found), true
			} else if apierrors.IsForbidden(err) {
				g.Unread = append(g.Unread, kind+" in namespace "+owner.Namespace+": forbidden")
			}
		}
	}
}

// subjects returns copies of the target's pods, those that ended first at the front.
func (g *gatherer) subjects() (subjects []*podAnalyzer) {
	az := newAnalyzer(g.Facts)
	pods := az.podsOf(g.target)
	if g.target.Kind == kindPod {
		pods = slices.DeleteFunc([]*corev1.Pod{az.pods[g.target]}, func(pod *corev1.Pod) bool { return pod == nil })
	}
	for _, pod := range pods {
		subjects = append(subjects, az.forPod(pod.DeepCopy()))
	}
	slices.SortStableFunc(subjects, func(a, b *podAnalyzer) int {
		return cmp.Or(finding.FalseFirst(len(a.podFaults) == 0, len(b.podFaults) == 0),
			finding.FalseFirst(a.isReady(), b.isReady()), a.endedAt().Compare(b.endedAt()))
	})
	return subjects
}

// isSubject returns a test for the target's pods, which also knows one that is yet to be read.
func (g *gatherer) isSubject() func(*corev1.Pod) bool {
	az := newAnalyzer(g.Facts)
	return func(pod *corev1.Pod) bool {
		return targetOf(pod) == g.target || pod.Namespace == g.target.Namespace && az.leadsTo(az.ownersOf(pod), g.target)
	}
}

// readSurroundings reads the pods' nodes and logs, and asks the agents.
func (g *gatherer) readSurroundings(ctx context.Context) error {
	subjects, namespace := g.subjects(), g.target.Namespace
	var queries []cluster.Query
	var nodes []string
	for _, p := range subjects {
		if p.pod.Spec.NodeName != "" {
			nodes = append(nodes, p.pod.Spec.NodeName)
		}
	}
	nodes = distinct(append(nodes, g.nodesInEvents()...))
	if limit := limitFor(subjects); len(nodes) > limit {
		g.Unread = append(g.Unread, show.Count(len(nodes)-limit, "node")+" of the pods that ended last or not at all: ask about such a pod by name")
		nodes = nodes[:limit]
	}
	for _, node := range nodes {
		queries = append(queries, cluster.Nodes.Named(node))
	}
	if len(nodes) > mostAtOnce {
		queries = []cluster.Query{cluster.Nodes}
	}
	switch {
	case slices.ContainsFunc(subjects, (*podAnalyzer).isUnscheduled):
		queries = []cluster.Query{
			cluster.Nodes, cluster.UnfinishedPods.WholeIf(g.isSubject()), nodeEvents, cluster.Namespaces,
			cluster.Events.In(namespace).Where("involvedObject.kind", "PersistentVolumeClaim"),
		}
		queries = append(queries, claimQueries(subjects)...)
	case len(nodes) == 1:
		queries = append(queries, nodeEvents.Where("involvedObject.name", nodes[0]))
	case len(nodes) > 1:
		queries = append(queries, cluster.AgentEvents.In(metav1.NamespaceDefault))
	}
	if g.target.Kind == kindPod {
		queries = append(queries, cluster.Events.In(namespace).Where("reason", api.ReasonXid))
	}
	if slices.ContainsFunc(subjects, (*podAnalyzer).reliesOnLabel) {
		queries = append(queries, cluster.Namespaces.Named(namespace))
	}
	if err := g.read(ctx, queries...); err != nil {
		return err
	}
	if err := g.readGroups(ctx, subjects); err != nil {
		return err
	}
	if slices.ContainsFunc(subjects, g.mayWaitForDRA) {
		if err := g.read(ctx, cluster.DeviceClasses); err != nil {
			return err
		}
	}
	return g.askNodes(ctx, nodes)
}

// mayWaitForDRA reports whether a waiting pod asks for a GPU resource that some node
// has none of, and could get from a DeviceClass instead.
func (g *gatherer) mayWaitForDRA(p *podAnalyzer) bool {
	if !p.isUnscheduled() {
		return false
	}
	for _, name := range capacity.Requests(p.pod).GPUNames() {
		for i := range g.Nodes {
			if node := &g.Nodes[i]; node.Status.Allocatable.Name(name, "").IsZero() && capacity.HasStableDRA(node) {
				return true
			}
		}
	}
	return false
}

// askNodes reads the logs and asks the agents at once, since each waits for a node.
func (g *gatherer) askNodes(ctx context.Context, nodes []string) error {
	subjects := g.subjects()
	var unreadLogs []string
	var logs sync.WaitGroup
	logs.Go(func() { unreadLogs = g.readLogs(ctx, subjects) })
	err := g.askAgents(ctx, subjects, nodes)
	logs.Wait()
	g.Unread = append(g.Unread, unreadLogs...)
	return err
}

func claimQueries(subjects []*podAnalyzer) (queries []cluster.Query) {
	namespace := subjects[0].pod.Namespace
	hasVolumeClaim := func(p *podAnalyzer) bool {
		return slices.ContainsFunc(p.pod.Spec.Volumes, func(v corev1.Volume) bool { return v.PersistentVolumeClaim != nil || v.Ephemeral != nil })
	}
	if slices.ContainsFunc(subjects, hasVolumeClaim) {
		queries = append(queries, cluster.VolumeClaims.In(namespace), cluster.Volumes, cluster.StorageClasses)
	}
	if slices.ContainsFunc(subjects, func(p *podAnalyzer) bool { return len(p.pod.Spec.ResourceClaims) > 0 }) {
		queries = append(queries, cluster.ResourceClaims.In(namespace))
	}
	return queries
}

// nodesInEvents returns where the target's Events say that its pods were.
func (g *gatherer) nodesInEvents() (nodes []string) {
	for i := range g.Events {
		if event := &g.Events[i]; about(event) == g.target && event.Source.Host != "" {
			nodes = append(nodes, event.Source.Host)
		}
	}
	return nodes
}

// hasLostPods reports whether the target had pods that may have been on any node.
func (g *gatherer) hasLostPods(subjects []*podAnalyzer) bool {
	if g.target.Kind == kindPod {
		return len(subjects) == 0 && len(g.nodesInEvents()) == 0
	}
	job := g.job(g.target)
	finished := 0
	for _, p := range subjects {
		if capacity.IsFinished(p.pod) {
			finished++
		}
	}
	return len(subjects) == 0 || job != nil && int(job.Status.Failed+job.Status.Succeeded) > finished
}
