package health

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A problemSet turns the results of checks into problems: it debounces, keeps and ends
// them. The node has one and so has each GPU, whose ID may be learned only later.
type problemSet map[problemKey]*problem

type problemKey struct {
	code    string
	subject model.Subject // zero for the set's own GPU or node
}

// A problem is a check that has failed, perhaps not yet for long enough.
type problem struct {
	model.Problem
	firstFailed, lastFailed model.Uptime
	isRaised                bool
	// isHidden marks one that cannot be looked at now. It is left out, but not forgotten.
	isHidden bool
}

func keyOf(check model.Check) problemKey { return problemKey{code: check.Code} }

// report takes a result from a time, and says whether that raised or ended a problem.
func (s problemSet) report(result model.Result, at model.Moment) (isChanged bool) {
	key := problemKey{result.Code, result.Subject}
	known := s[key]
	if !result.Failing {
		if known == nil || known.isRaised && at.Boot-known.lastFailed < known.ClearAfter {
			return false
		}
		delete(s, key)
		return known.isRaised
	}
	if known == nil {
		known = &problem{firstFailed: at.Boot, Problem: model.Problem{Since: at.Wall}}
		s[key] = known
	}
	result.Since = cmp.Or(result.Since, known.Since)
	wasRaised := known.isRaised
	known.Problem, known.lastFailed, known.isHidden = result.Problem, at.Boot, false
	known.isRaised = wasRaised || at.Boot-known.firstFailed >= result.RaiseAfter
	return known.isRaised != wasRaised
}

// interrupt has a check that is not yet a problem wait its whole time again.
func (s problemSet) interrupt(check model.Check) {
	if !s.has(check) {
		delete(s, keyOf(check))
	}
}

func (s problemSet) hide(check model.Check) {
	if s.interrupt(check); s.has(check) {
		s[keyOf(check)].isHidden = true
	}
}

func (s problemSet) has(check model.Check) bool {
	return s[keyOf(check)] != nil && s[keyOf(check)].isRaised
}

func (s problemSet) shows(check model.Check) bool { return s.has(check) && !s[keyOf(check)].isHidden }

// raised returns the problems in the order of their codes.
func (s problemSet) raised() []*problem {
	if len(s) == 0 {
		return nil
	}
	raised := slices.DeleteFunc(slices.Collect(maps.Values(s)), func(p *problem) bool { return !p.isRaised })
	slices.SortFunc(raised, func(a, b *problem) int {
		return cmp.Or(cmp.Compare(a.Code, b.Code), cmp.Compare(a.Subject.ID, b.Subject.ID))
	})
	return raised
}

func (s problemSet) describe(owner model.Subject) (described []model.Problem) {
	for _, known := range s.raised() {
		if !known.isHidden {
			shown := known.Problem
			shown.Subject = cmp.Or(shown.Subject, owner)
			described = append(described, shown)
		}
	}
	return described
}

func resultOf(check model.Check, failing bool, message string) model.Result {
	return model.Result{Problem: model.Problem{Check: check, Message: message}, Failing: failing}
}

// report gives a set a result from a time.
func (t *Tracker) report(set problemSet, result model.Result, at model.Uptime) {
	isChanged := set.report(result, model.Moment{Boot: at, Wall: t.now.WallAt(at)})
	t.changed = t.changed || isChanged
}

// expire ends the problems of checks that have not failed for long enough.
func (t *Tracker) expire(set problemSet, checks ...model.Check) {
	for _, check := range checks {
		if set.has(check) {
			t.report(set, resultOf(check, false, ""), t.now.Boot)
		}
	}
}

// mostProblems bounds those of the node and its pods.
const mostProblems = 256

// forgetPodProblems ends the problems of pods that have been deleted.
func (t *Tracker) forgetPodProblems() {
	maps.DeleteFunc(t.problems, func(key problemKey, _ *problem) bool {
		return key.subject.Kind == model.SubjectPod && t.pods[key.subject.ID] == nil && t.works(model.Kubernetes)
	})
}

// observeResults takes in the checks of a source that this package knows nothing of.
func (t *Tracker) observeResults(results model.Results) {
	for _, result := range results.Results {
		set := t.problems
		switch subject := result.Subject; subject.Kind {
		case model.SubjectNode:
			result.Subject = model.Subject{}
		case model.SubjectPod:
			if result.Failing && len(set) >= mostProblems && set[problemKey{result.Code, subject}] == nil {
				continue
			}
		case model.SubjectGPU:
			if g := t.findGPU(func(g *gpu) bool { return !g.placeholder && g.Name().Matches(subject.ID) }); g != nil {
				set, result.Subject = g.problems, model.Subject{}
			}
		}
		t.report(set, result, results.At)
	}
}

// nodeProblems returns those that are no GPU's or NIC's own.
func (t *Tracker) nodeProblems() []model.Problem {
	problems := t.problems.describe(model.Subject{Kind: model.SubjectNode, ID: t.config.NodeName})
	for i, problem := range problems {
		if known := t.pods[problem.Subject.ID]; known != nil && problem.Subject.Kind == model.SubjectPod {
			problems[i].Pod = known.ref("")
		}
	}
	return problems
}

func (g *gpu) describeProblems() []model.Problem {
	return g.problems.describe(model.Subject{Kind: model.SubjectGPU, ID: g.Name().ID()})
}

func (n *nic) describeProblems() []model.Problem {
	return n.problems.describe(model.Subject{Kind: model.SubjectNIC, ID: n.Name})
}

func (t *Tracker) describeProblems() []model.Problem {
	problems := t.nodeProblems()
	for _, g := range t.gpus {
		problems = append(problems, g.describeProblems()...)
	}
	for _, n := range t.nics {
		problems = append(problems, n.describeProblems()...)
	}
	slices.SortStableFunc(problems, func(a, b model.Problem) int { return cmp.Compare(b.State, a.State) })
	return problems
}
