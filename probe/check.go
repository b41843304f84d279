package probe

import (
	"cmp"
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// check runs the check command, which prints each step of the probe. It changes
// nothing but the marker file of --devices.
func (p program) check(ctx context.Context, opts options) int {
	problems := 0
	show := func(topic string, verdict model.Verdict) {
		mark := "ok"
		if verdict.Outcome != model.OK {
			mark = "PROBLEM"
			problems++
		}
		fmt.Fprintf(p.stdout, "%-7s  %-15s  %s\n", mark, topic, oneLine(verdict.Reason))
	}

	query := model.Query{FailOn: opts.failOn}
	subject, subjectErr := p.subject(opts.who)
	show("container", orError(subjectErr, describeSubject(subject)))
	if subjectErr == nil {
		age, err := p.age(subject, opts)
		query.Who, query.Age = subject.who, age
		show("age", orError(err, describeAge(query)))
	}
	if subject.own {
		show("termination log", p.checkTerminationLog(subject.terminationLog))
	}
	p.checkAgent(ctx, subject, query, opts, show)
	if opts.devices {
		show("devices", p.deviceVerdict(ctx, opts))
	}
	application := p.startApplicationChecks(ctx, model.Liveness, opts)
	for range cap(application) {
		show("application", <-application)
	}

	if problems > 0 {
		fmt.Fprintln(p.stdout, "\nThe probe is not wired up: see each PROBLEM above.")
		return exitFailed
	}
	fmt.Fprintln(p.stdout, "\nThe probe is wired up.")
	return exitOK
}

// checkAgent shows whether the agent answers and, if query names a pod, what.
func (p program) checkAgent(ctx context.Context, s subject, query model.Query, opts options, show func(string, model.Verdict)) {
	agent, err := p.findAgent(opts)
	if err != nil {
		show("agent", failed("%v", err))
		return
	}
	ctx, cancel := context.WithTimeoutCause(ctx, opts.timeout, fmt.Errorf("waited %s", opts.timeout))
	defer cancel()
	checks := []model.ProbeKind{model.Liveness, model.Readiness}
	verdicts := make([]model.Verdict, len(checks))
	for i, check := range checks {
		query.Check = check
		if verdicts[i], err = s.ask(ctx, agent, query); err != nil {
			break
		}
	}
	show("agent", orError(err, agent))
	if err != nil || query.Who == (model.ContainerRef{}) {
		return
	}
	for i, check := range checks {
		show(string(check), describeVerdict(verdicts[i]))
	}
}

func (p program) checkTerminationLog(path string) model.Verdict {
	if err := p.access(path, unix.W_OK); err != nil {
		return failed("cannot write %s (%v), so a restart's reason will be only in Events; mount no volume over terminationMessagePath", path, err)
	}
	return passed("%s", path)
}

func orError(err error, found string) model.Verdict {
	if err != nil {
		return failed("%v", err)
	}
	return passed("%s", found)
}

func describeSubject(s subject) string {
	pod := "the pod with UID " + s.who.UID
	if s.who.Pod != "" {
		pod = "pod " + s.who.Namespace + "/" + s.who.Pod
	}
	return cmp.Or(s.who.Container, "every container") + " in " + pod
}

func describeAge(query model.Query) string {
	if !query.Age.Known {
		return "not sent, since the flags may name another container; the agent goes by the pod's status"
	}
	return query.Age.Value.String()
}

// describeVerdict counts a failing verdict as good wiring.
func describeVerdict(verdict model.Verdict) model.Verdict {
	switch verdict.Outcome {
	case model.OK:
		return passed("passes: %s", verdict.Reason)
	case model.Fail:
		return passed("FAILS: %s", verdict.Reason)
	default:
		return unknown("the agent cannot tell, so the probe passes whatever happens (%s); "+
			"on the node, curl localhost:9479/gpus shows its sources and the holders it knows", verdict.Reason)
	}
}
