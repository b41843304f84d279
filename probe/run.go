package probe

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// probe runs the live and ready commands.
func (p program) probe(ctx context.Context, check model.ProbeKind, opts options) int {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	application := p.startApplicationChecks(ctx, check, opts)

	verdicts := p.gpuVerdicts(ctx, check, opts)
	for range cap(application) {
		if slices.ContainsFunc(verdicts, isFailure) {
			// An application whose GPU died often hangs. Waiting for its answer would
			// lose the reason to the kubelet's timeout.
			cancel()
			<-application
			continue
		}
		verdicts = append(verdicts, <-application)
	}
	return p.report(verdicts)
}

// gpuVerdicts runs the probe's own checks, within --timeout.
func (p program) gpuVerdicts(ctx context.Context, check model.ProbeKind, opts options) []model.Verdict {
	if len(opts.mistakes) > 0 {
		return []model.Verdict{unknown("%v", opts.mistakes[0])}
	}
	var devices <-chan model.Verdict
	if opts.devices {
		devices = start(func() model.Verdict { return p.deviceVerdict(ctx, opts) })
	}
	verdicts := []model.Verdict{within(ctx, opts.timeout, "the agent", func(ctx context.Context) model.Verdict {
		return p.agentVerdict(ctx, check, opts)
	})}
	if devices != nil {
		verdicts = append(verdicts, <-devices)
	}
	// The application's failures are not recorded. They may pass before the
	// failureThreshold, and would then stand as the cause of a later exit.
	if i := slices.IndexFunc(verdicts, isFailure); i >= 0 && check == model.Liveness {
		verdicts = append(verdicts, p.record(ctx, verdicts[i].Reason, opts.who))
	}
	return verdicts
}

func (p program) agentVerdict(ctx context.Context, check model.ProbeKind, opts options) model.Verdict {
	agent, err := p.findAgent(opts)
	if err != nil {
		return unknown("%v", err)
	}
	subject, err := p.subject(opts.who)
	if err != nil {
		return unknown("%v", err)
	}
	age, _ := p.age(subject, opts) // the age is optional; the check command shows the error
	verdict, err := subject.ask(ctx, agent, model.Query{Check: check, Who: subject.who, Age: age, FailOn: opts.failOn})
	if err != nil {
		return unknown("%v", err)
	}
	return verdict
}

// record leaves the reason for a restart in the termination log. It does not
// wait long for a slow disk: the reason is printed in any case.
func (p program) record(ctx context.Context, reason string, flags model.ContainerRef) model.Verdict {
	return within(ctx, time.Second, "the termination log", func(context.Context) model.Verdict {
		subject, err := p.subject(flags)
		if err == nil {
			err = subject.leaveReason(oneLine(reason))
		}
		if err != nil {
			return unknown("the reason is not in the termination log: %v", err)
		}
		return model.Verdict{Outcome: model.OK}
	})
}

// report prints failures on standard output, which the kubelet puts first in
// its Event, and returns the exit status.
func (p program) report(verdicts []model.Verdict) int {
	status := exitOK
	for _, verdict := range verdicts {
		if isFailure(verdict) {
			fmt.Fprintln(p.stdout, oneLine(verdict.Reason))
			status = exitFailed
		}
	}
	for _, verdict := range verdicts {
		switch {
		case verdict.Outcome == model.Unknown:
			p.complain("warning: " + verdict.Reason)
		case status == exitOK:
			fmt.Fprintln(p.stdout, oneLine(verdict.Reason))
		}
	}
	return status
}
