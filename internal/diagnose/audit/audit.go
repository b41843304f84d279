// Package audit says whether a cluster's GPU pool is fenced and watched. It does
// no I/O, and its work grows in step with the number of objects.
package audit

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/capacity"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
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

// Queries lists what Run needs from a live cluster.
func Queries(namespace string) []cluster.Query {
	namespaces := cluster.Namespaces
	if namespace != "" {
		namespaces = namespaces.Named(namespace)
	}
	return []cluster.Query{
		cluster.Nodes, namespaces,
		cluster.UnfinishedPods.In(namespace), cluster.DaemonSets.In(namespace), cluster.Budgets.In(namespace),
	}
}

// Run makes every check that the objects allow, and names those that they do not.
func Run(objects *cluster.Objects, options Options) *Report {
	e := newEstate(objects, options)
	report := &Report{Namespace: options.Namespace, GPUNodes: len(e.gpuNodes), Findings: []Finding{}, Incomplete: []Gap{}}
	for _, pod := range e.pods {
		if capacity.AsksForGPU(pod) {
			report.GPUPods++
		}
	}
	for _, c := range checks {
		if slices.Contains(options.Skip, c.name) || options.Namespace != "" && slices.Contains(c.needs, wholeCluster) {
			continue
		}
		for _, need := range c.needs {
			report.noteGap(e.lack(need), c.name)
		}
		// The others can only miss findings. These would make some up.
		if slices.Contains(c.needs, allPods) && !objects.HasAllPods {
			continue
		}
		found := findings{check: c, places: map[place]*Subject{}}
		c.find(e, &found)
		report.Findings = append(report.Findings, found.bySeverity()...)
	}
	slices.SortStableFunc(report.Findings, func(a, b Finding) int { return a.Severity.rank() - b.Severity.rank() })
	if options.Saved && len(objects.Budgets) == 0 && e.lack(budgets) == "" {
		report.Assumed = append(report.Assumed, "the file has no PodDisruptionBudgets, so the cluster is taken to have none")
	}
	return report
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

// A source is something that a check reads.
type source string

const (
	nodes        source = "nodes"
	pods         source = "pods"
	daemonSets   source = "daemonsets"
	budgets      source = "poddisruptionbudgets"
	allPods      source = "the pods of every namespace"
	wholeCluster source = "no -n"
)

// lack says why a source is missing or partial, or nothing if it is whole.
func (e *estate) lack(need source) string {
	if e.Saved {
		absent := map[source]bool{
			nodes: len(e.Nodes) == 0, pods: len(e.Pods) == 0, allPods: !e.HasAllPods, daemonSets: len(e.DaemonSets) == 0,
			// Many clusters have no budget. Whoever saved DaemonSets is taken to have saved all.
			budgets: len(e.Budgets) == 0 && len(e.DaemonSets) == 0,
		}
		if absent[need] {
			return "the file does not have " + string(need)
		}
		return ""
	}
	if need == allPods {
		need = pods
	}
	for _, note := range e.Unread {
		if strings.HasPrefix(note, string(need)) {
			return "could not read " + note
		}
	}
	return ""
}

// findings gathers one check's subjects. A workload's pods become one subject.
type findings struct {
	check
	places map[place]*Subject
}

type place struct {
	severity              Severity
	kind, namespace, name string
}

// add records a subject at the check's usual severity.
func (f *findings) add(s Subject) { f.addAt(f.severity, s) }

func (f *findings) addAt(severity Severity, s Subject) {
	key := place{severity, s.Kind, s.Namespace, s.Name}
	if known := f.places[key]; known != nil {
		known.Pods += s.Pods
	} else {
		f.places[key] = &s
	}
}

func (f *findings) bySeverity() []Finding {
	subjects := map[Severity][]Subject{}
	for key, subject := range f.places {
		subjects[key.severity] = append(subjects[key.severity], *subject)
	}
	var all []Finding
	for severity, list := range subjects {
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
	if owner := controllerOf(pod); owner != nil {
		s.Kind, s.Name = owner.Kind, owner.Name
		if name, ok := strings.CutSuffix(owner.Name, "-"+pod.Labels["pod-template-hash"]); ok && owner.Kind == "ReplicaSet" {
			s.Kind, s.Name = "Deployment", name
		}
	}
	return s
}
