// Package audit says whether a cluster's GPU pool is fenced and watched. Its work
// is linear in the number of objects.
package audit

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/saved"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// Options says what to audit.
type Options struct {
	// Namespace leaves out other namespaces, and the checks of nodes.
	Namespace string
	Skip      []string
	// Saved says that the objects are from a file, where a kind that is absent
	// may only have been left out.
	Saved bool
	Now   time.Time
}

// Run makes every check that the objects allow, and names those that they do not.
func Run(objects *cluster.Objects, options Options) *Report {
	return newClusterIndex(objects, options, cluster.AgentsAmong(objects.Pods), objects.HasAllPods).audit()
}

func (index *clusterIndex) audit() *Report {
	objects, options := index.Objects, index.Options
	report := &Report{Namespace: options.Namespace, GPUNodes: len(index.gpuNodes), Findings: []Finding{}, Incomplete: []Gap{}}
	for _, pod := range index.pods {
		if capacity.AsksForGPU(pod) {
			report.GPUPods++
			report.Pods.Add(index.covers[pod].State)
		}
	}
	for _, c := range checks {
		if slices.Contains(options.Skip, c.name) || options.Namespace != "" && slices.Contains(c.needs, wholeCluster) {
			continue
		}
		for _, need := range c.needs {
			report.noteGap(index.whyMissing(need), c.name)
		}
		// With some pods missing, such a check would report what is not so.
		if slices.Contains(c.needs, allPods) && !objects.HasAllPods {
			continue
		}
		found := findings{check: c, subjects: map[subjectKey]*Subject{}}
		c.find(index, &found)
		report.Findings = append(report.Findings, found.bySeverity()...)
	}
	slices.SortStableFunc(report.Findings, func(a, b Finding) int { return a.Severity.rank() - b.Severity.rank() })
	report.Assumed = index.assumptions()
	return report
}

// assumptions says what was taken for granted, for want of something that no check needs outright.
func (index *clusterIndex) assumptions() (assumed []string) {
	if index.Saved && len(index.Budgets) == 0 && index.whyMissing(budgets) == "" {
		assumed = append(assumed, "the file has no PodDisruptionBudgets, so the cluster is taken to have none")
	}
	if len(index.busyNodes) == 0 {
		return assumed
	}
	if index.Saved && len(index.Namespaces) == 0 {
		assumed = append(assumed, "the file has no Namespaces, so none is taken to have the label "+api.KeyOnFault)
	}
	if !index.knowsAgents && len(index.agents) == 0 {
		assumed = append(assumed, "the agents cannot be seen, so each node is taken to have one with the default settings")
	}
	untold := slices.DeleteFunc(slices.Clone(index.busyNodes), func(node string) bool { return index.toldAll[node] })
	if len(untold) > 0 {
		assumed = append(assumed, "no agent named its pods on "+show.Some(untold, 3)+", so what was hit there, and whether restarts work, "+
			"is taken from Events and conditions")
	}
	if len(index.stoppableJobPods()) > 0 && len(index.mayPatchPods) == 0 {
		assumed = append(assumed, "the agents are taken to have the right to patch pods, which keeps a fault from completing a Job; "+
			"checking that needs a cluster, and the right to create subjectaccessreviews")
	}
	return assumed
}

func (r *Report) noteGap(reason, check string) {
	if reason == "" {
		return
	}
	i := slices.IndexFunc(r.Incomplete, func(gap Gap) bool { return gap.Reason == reason })
	if i < 0 {
		i, r.Incomplete = len(r.Incomplete), append(r.Incomplete, Gap{Reason: reason})
	}
	r.Incomplete[i].Checks = append(r.Incomplete[i].Checks, check)
}

// An input is a kind of object that a check reads.
type input string

const (
	nodes        input = "nodes"
	pods         input = "pods"
	namespaces   input = "namespaces"
	daemonSets   input = "daemonsets"
	budgets      input = "poddisruptionbudgets"
	allPods      input = "the pods of every namespace"
	wholeCluster input = "no -n"
)

// whyMissing says why an input is missing or partial, or nothing if it is whole.
func (index *clusterIndex) whyMissing(need input) string {
	if index.Saved {
		absent := map[input]bool{
			nodes: len(index.Nodes) == 0, pods: len(index.Pods) == 0, allPods: !index.HasAllPods, daemonSets: len(index.DaemonSets) == 0,
			// Many clusters have no budget. Whoever saved DaemonSets is taken to have saved all.
			budgets: len(index.Budgets) == 0 && len(index.DaemonSets) == 0,
		}
		if absent[need] {
			return "the file does not have " + string(need)
		}
		return ""
	}
	kinds := map[input]cluster.Query{
		nodes: cluster.Nodes, pods: cluster.Pods, allPods: cluster.Pods, daemonSets: cluster.DaemonSets, budgets: cluster.Budgets,
		namespaces: cluster.Namespaces,
	}
	if note := index.WhyUnread(kinds[need]); note != "" {
		return "could not read " + note
	}
	return ""
}

// findings gathers one check's subjects. A workload's pods become one subject.
type findings struct {
	check
	subjects map[subjectKey]*Subject
}

type subjectKey struct {
	severity              Severity
	kind, namespace, name string
}

// add records a subject at the check's usual severity.
func (f *findings) add(s Subject) { f.addAt(f.severity, s) }

func (f *findings) addAt(severity Severity, s Subject) {
	key := subjectKey{severity, s.Kind, s.Namespace, s.Name}
	if known := f.subjects[key]; known != nil {
		known.Pods += s.Pods
	} else {
		f.subjects[key] = &s
	}
}

func (f *findings) bySeverity() []Finding {
	grouped := map[Severity][]Subject{}
	for key, subject := range f.subjects {
		grouped[key.severity] = append(grouped[key.severity], *subject)
	}
	var all []Finding
	for severity, list := range grouped {
		slices.SortFunc(list, func(a, b Subject) int {
			return cmp.Or(b.Pods-a.Pods, cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Kind, b.Kind))
		})
		all = append(all, Finding{f.name, severity, show.Count(len(list), f.noun) + " " + f.summary, f.advice, list})
	}
	return all
}

func nodeSubject(node *capacity.Node, detail string) Subject {
	return Subject{Kind: "Node", Name: node.Name, Detail: detail}
}

// workloadSubject names what a person would edit to change a pod.
func workloadSubject(pod *corev1.Pod, detail string) Subject {
	s := Subject{Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, Pods: 1, Detail: detail}
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		s.Kind, s.Name = owner.Kind, owner.Name
		if name, ok := strings.CutSuffix(owner.Name, "-"+pod.Labels["pod-template-hash"]); ok && owner.Kind == "ReplicaSet" {
			s.Kind, s.Name = "Deployment", name
		}
	}
	return s
}

// SaveCommand saves what Files needs.
const SaveCommand = "kubectl get nodes,namespaces,pods,daemonsets,pdb,events -A -o json"

// Files audits saved objects. The path "-" stands for stdin.
func Files(paths []string, stdin io.Reader, options Options) (*Report, error) {
	contents, err := saved.Read(paths, stdin)
	if err != nil {
		return nil, err
	}
	if len(contents.Nodes)+len(contents.Pods) == 0 {
		return nil, errors.New("the input has no nodes and no pods: save them with `" + SaveCommand + "`")
	}
	if !hasNamespace(&contents.Objects, options.Namespace) {
		return nil, fmt.Errorf("the input has nothing of namespace %q", options.Namespace)
	}
	options.Saved = true
	return Run(&contents.Objects, options), nil
}

// hasNamespace keeps a misspelt namespace, which has no findings, from passing.
func hasNamespace(objects *cluster.Objects, name string) bool {
	return name == "" ||
		slices.ContainsFunc(objects.Namespaces, func(n corev1.Namespace) bool { return n.Name == name }) ||
		slices.ContainsFunc(objects.Pods, func(p corev1.Pod) bool { return p.Namespace == name })
}
