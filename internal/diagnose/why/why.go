// Package why says which layer broke a pod or a workload. A Question reads a cluster or files;
// all the rest works on Facts, and does no I/O.
package why

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/pending"
)

// Facts is all that an answer rests on.
type Facts struct {
	cluster.Objects
	// Logs holds the tails of the logs that were read from the cluster.
	Logs map[Log]string
	// GivenLog is the log that the user brought.
	GivenLog string

	// Agents holds what each agent that was asked says of its GPUs, by node.
	Agents    map[string][]api.GPU
	Incidents []cluster.Incident

	// Now is zero for saved objects, which are then judged as of the latest time in them.
	Now time.Time
}

// A Log names the log of a container's current or previous run.
type Log struct {
	Namespace, Pod, Container string
	Previous                  bool
}

// A Target is what the user asked about. The empty one stands for whichever pods
// of a file are in trouble.
type Target struct {
	Kind, Namespace, Name string
}

const kindPod = "Pod"

func (t Target) String() string { return t.Kind + " " + t.Namespace + "/" + t.Name }

// A Verdict says whether there is an answer.
type Verdict string

// The verdicts.
const (
	Explained Verdict = "explained"
	Healthy   Verdict = "healthy"
	Unknown   Verdict = "unknown"
)

// An Answer is what why says. Its JSON is promised, and no array in it is null.
type Answer struct {
	Summary string  `json:"summary"`
	Verdict Verdict `json:"verdict"`
	// Findings has the most likely cause first.
	Findings []finding.Finding `json:"findings"`
	Clauses  []pending.Clause  `json:"clauses"`
	RuledOut []string          `json:"ruledOut"`
	Unread   []string          `json:"unread"`
}

// Explain answers for a target. Its only error is that the facts do not hold it.
func Explain(target Target, facts *Facts) (Answer, error) {
	az := newAnalyzer(facts)
	var found report
	var err error
	switch target.Kind {
	case "":
		found, err = az.explainTroubled(target.Namespace)
	case kindPod:
		found, err = az.explainNamed(target)
	default:
		found, err = az.explainWorkload(target)
	}
	return found.answer(facts.Unread), err
}

// A relevance says how much a finding matters now.
type relevance int

const (
	current relevance = iota
	past              // it happened, and the pod has got over it
	advice            // nothing has happened yet
	fine
)

// A rankedFinding is a finding, with what it takes to rank it.
type rankedFinding struct {
	finding.Finding
	relevance relevance
	// at is when a run broke. It is zero for trouble that broke none.
	at time.Time
	// mayFollow marks an end that a peer's failure can bring about.
	mayFollow bool
	// isSideNote marks what does not answer the question, so that the good news comes first.
	isSideNote bool
	fault      *fault
	// detail tells apart the findings of one cause that must not be merged, such as those of two GPUs.
	detail string
}

// A report collects the parts of an Answer.
type report struct {
	findings []rankedFinding
	// state is a sentence that stands in for a finding. With isWell, it is good news.
	state    string
	isWell   bool
	clauses  []pending.Clause
	ruledOut []string
	unread   []string
}

func (r *report) relevance() relevance {
	best := current
	if r.isWell {
		best = fine
	}
	for _, rf := range r.findings {
		best = min(best, rf.relevance)
	}
	return best
}

func (r *report) sort() {
	slices.SortStableFunc(r.findings, func(a, b rankedFinding) int { return cmp.Compare(a.relevance, b.relevance) })
}

func (r *report) answer(unread []string) Answer {
	a := Answer{
		Summary: r.state, Verdict: Unknown, Findings: []finding.Finding{},
		Clauses: append([]pending.Clause{}, r.clauses...), RuledOut: distinct(r.ruledOut), Unread: distinct(slices.Concat(unread, r.unread)),
	}
	for _, rf := range r.findings {
		rf.Evidence, rf.Fix = timeline(rf.Evidence), distinct(rf.Fix)
		a.Findings = append(a.Findings, rf.Finding)
	}
	switch {
	case len(r.findings) > 0 && (r.isWell || r.findings[0].relevance == current):
		a.Summary, a.Verdict = r.findings[0].Summary, Explained
		if r.findings[0].isSideNote {
			a.Summary = r.state + " " + a.Summary
		}
	case r.isWell:
		a.Verdict = Healthy
	}
	return a
}

// timeline puts evidence in order, with what has no time last.
func timeline(evidence []finding.Evidence) []finding.Evidence {
	evidence = slices.Clone(evidence)
	for i := range evidence {
		evidence[i].Time = evidence[i].Time.UTC().Truncate(time.Second)
	}
	slices.SortStableFunc(evidence, func(a, b finding.Evidence) int {
		return cmp.Or(finding.FalseFirst(a.Time.IsZero(), b.Time.IsZero()), a.Time.Compare(b.Time))
	})
	return distinct(evidence)
}

// distinct keeps the first of each item, and is never nil.
func distinct[Item comparable](items []Item) []Item {
	kept, seen := []Item{}, map[Item]bool{}
	for _, item := range items {
		if !seen[item] {
			kept, seen[item] = append(kept, item), true
		}
	}
	return kept
}

func evidencef(at time.Time, format string, args ...any) finding.Evidence {
	return finding.Evidence{Time: at, Text: strings.TrimSpace(fmt.Sprintf(format, args...))}
}

func stamp(at time.Time) string { return at.UTC().Format(time.RFC3339) }

func fullName(pod *corev1.Pod) string { return pod.Namespace + "/" + pod.Name }
