package why

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/pending"
)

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
	// followers are the pods whose findings were folded into this one.
	followers []string
	// peer is the address of the rank that a transport's error names.
	peer      string
	isFromLog bool
	// isSlowdown marks hardware that works badly, and is not known to have broken a run.
	isSlowdown bool
}

// A report collects the parts of an Answer.
type report struct {
	// subject is what the report is about. No fix tells the user to ask about that again.
	subject  Target
	findings []rankedFinding
	// state is a sentence that stands in for a finding. With isWell, it is good news.
	state    string
	isWell   bool
	clauses  []pending.Clause
	ruledOut []ruling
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
		Clauses: append([]pending.Clause{}, r.clauses...), RuledOut: distinct(r.standingRulings()), Unread: distinct(slices.Concat(unread, r.unread)),
	}
	for _, rf := range r.findings {
		rf.Evidence, rf.Fix = timeline(rf.Evidence), distinct(withoutStep(rf.Fix, r.subject.question()))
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
