// Package why says which layer broke a pod, a workload or a node. A Question reads a cluster or files;
// all the rest works on Facts, and does no I/O.
package why

import (
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/pending"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/ras"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/saved"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// Facts is all that an answer rests on.
type Facts struct {
	cluster.Objects
	// Logs holds the tails of the logs that were read from the cluster.
	Logs map[Log]string
	// GivenLog is the log that the user brought.
	GivenLog string
	// SavedLogs holds the logs of a directory that the user brought, by pod.
	SavedLogs map[string]saved.Log
	// NCCL holds RAS's reports for each job that was asked, by the job's name.
	NCCL map[string][]ras.Report

	// Agents holds what each agent that was asked says of its GPUs, by node.
	Agents    map[string][]api.GPU
	Incidents []cluster.Incident
	// Reports holds each agent's whole answer, also if it is blind or may name no pod.
	Reports map[string]api.GPUs
	// Defaults holds what each agent does for a pod that asks for nothing.
	Defaults map[string]api.Policy
	// Episodes holds the past and present problems that each agent lists.
	Episodes map[string][]api.Episode

	// Now is zero for saved objects, which are then judged as of the latest time in them.
	Now time.Time
}

func (f *Facts) noteDefaults(agents map[string]cluster.Agent) {
	f.Defaults = map[string]api.Policy{}
	for node, agent := range agents {
		f.Defaults[node] = agent.Settings().Defaults
	}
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

const kindPod, kindNode = "Pod", "Node"

func (t Target) String() string { return t.Kind + " " + t.Namespace + "/" + t.Name }

// question returns the command that asks about the target, as fixes write it.
func (t Target) question() string {
	name := show.Quote(strings.ToLower(t.Kind) + "/" + t.Name)
	if t.Kind == kindNode {
		return "kubectl gpuwitness why " + name
	}
	return "kubectl gpuwitness why -n " + show.Quote(t.Namespace) + " " + name
}

// withoutStep removes a command from a fix, and the comment that leads up to it.
func withoutStep(fix []string, command string) []string {
	for i := slices.Index(fix, command); i >= 0; i = slices.Index(fix, command) {
		from := i
		if i > 0 && strings.HasPrefix(fix[i-1], "# ") && strings.HasSuffix(fix[i-1], ":") {
			from--
		}
		fix = slices.Concat(fix[:from], fix[i+1:])
	}
	return fix
}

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
	case kindNode:
		found, err = az.explainNode(target.Name)
	default:
		found, err = az.explainWorkload(target)
	}
	if found.subject == (Target{}) {
		found.subject = target
	}
	return found.answer(facts.Unread), err
}
