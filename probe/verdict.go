package probe

import (
	"context"
	"fmt"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func passed(format string, args ...any) model.Verdict {
	return model.Verdict{Outcome: model.OK, Reason: fmt.Sprintf(format, args...)}
}

func failed(format string, args ...any) model.Verdict {
	return model.Verdict{Outcome: model.Fail, Reason: fmt.Sprintf(format, args...)}
}

func unknown(format string, args ...any) model.Verdict {
	return model.Verdict{Outcome: model.Unknown, Reason: fmt.Sprintf(format, args...)}
}

func isFailure(verdict model.Verdict) bool { return verdict.Outcome == model.Fail }

// recovered turns a panic into "unknown". Left alone, it would end the program
// with status 2 and so kill the container.
func recovered(check func() model.Verdict) (verdict model.Verdict) {
	defer func() {
		if cause := recover(); cause != nil {
			verdict = unknown("the probe has a bug, please report it: %v", cause)
		}
	}()
	return check()
}

// start runs check in the background.
func start(check func() model.Verdict) <-chan model.Verdict {
	result := make(chan model.Verdict, 1)
	go func() { result <- recovered(check) }()
	return result
}

// within gives up on check after timeout, even if it is stuck in a system call.
func within(ctx context.Context, timeout time.Duration, what string, check func(context.Context) model.Verdict) model.Verdict {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	select {
	case verdict := <-start(func() model.Verdict { return check(ctx) }):
		return verdict
	case <-time.After(timeout):
		return unknown("no answer from %s within %s", what, timeout)
	}
}
