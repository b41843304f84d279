package probe

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/probe/guard"
)

// startApplicationChecks starts --also and -- COMMAND. The channel has room for
// exactly one verdict from each, which comes promptly once ctx ends.
func (p program) startApplicationChecks(ctx context.Context, check model.ProbeKind, opts options) <-chan model.Verdict {
	var checks []func(context.Context) model.Verdict
	for _, target := range opts.also {
		checks = append(checks, func(ctx context.Context) model.Verdict { return checkURL(ctx, p.withHost(*target)) })
	}
	if len(opts.command) > 0 {
		checks = append(checks, func(ctx context.Context) model.Verdict { return checkCommand(ctx, check, opts.command) })
	}
	verdicts := make(chan model.Verdict, len(checks))
	for _, run := range checks {
		go func() {
			ctx, cancel := context.WithCancelCause(ctx)
			defer cancel(nil)
			go func() {
				ticker := time.NewTicker(patienceStep)
				defer ticker.Stop()
				spend(ctx, opts.alsoTimeout, ticker.C)
				cancel(fmt.Errorf("no answer within %s (--also-timeout)", opts.alsoTimeout))
			}()
			verdicts <- recovered(func() model.Verdict { return run(ctx) })
		}()
	}
	return verdicts
}

const patienceStep = 50 * time.Millisecond

// spend waits until timeout is used up, or ctx ends. It counts ticks and not the
// clock, so that time in which the probe itself was stalled, as by a busy disk or a
// CPU limit, is not held against the application.
func spend(ctx context.Context, timeout time.Duration, ticks <-chan time.Time) {
	for ; timeout > 0; timeout -= patienceStep {
		select {
		case <-ticks:
		case <-ctx.Done():
			return
		}
	}
}

// withHost gives a URL with no host the pod's address, which the kubelet would dial.
func (p program) withHost(target url.URL) *url.URL {
	if target.Hostname() == "" {
		target.Host = net.JoinHostPort(cmp.Or(strings.TrimSpace(p.getenv(podIPVariable)), "localhost"), target.Port())
	}
	return &target
}

// checkURL judges target as the kubelet judges an httpGet probe. Like the
// kubelet it keeps the body, which may be private, out of the Event.
func checkURL(ctx context.Context, target *url.URL) model.Verdict {
	transport := directTransport()
	transport.TLSClientConfig = &tls.Config{InsecureSkipVerify: true}
	response, err := get(ctx, &http.Client{Transport: transport, CheckRedirect: FollowOnSameHost}, target.String())
	if err != nil {
		return failed("the application's check %s failed: %v", target.Redacted(), err)
	}
	defer response.Body.Close()
	if response.StatusCode < http.StatusOK || response.StatusCode >= http.StatusBadRequest {
		return failed("the application's check %s answered %s", target.Redacted(), response.Status)
	}
	return passed("%s answered %s", target.Redacted(), response.Status)
}

// FollowOnSameHost is the kubelet's rule for redirects, in probes and hooks alike.
func FollowOnSameHost(next *http.Request, earlier []*http.Request) error {
	switch {
	case next.URL.Hostname() != earlier[0].URL.Hostname():
		return http.ErrUseLastResponse
	case len(earlier) >= 10:
		return errors.New("stopped after 10 redirects")
	default:
		return nil
	}
}

// checkCommand judges argv as the kubelet judges an exec probe.
func checkCommand(ctx context.Context, check model.ProbeKind, argv []string) model.Verdict {
	var output prefixWriter
	command := exec.CommandContext(ctx, argv[0], argv[1:]...)
	command.Env, command.Stdout, command.Stderr = guard.Environ(), &output, &output
	// When its timeout passes, the kubelet kills only the probe.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	command.WaitDelay = 100 * time.Millisecond // for a background child that holds the output open
	if err := command.Start(); err != nil {
		// A command that cannot start neither restarts a container nor makes it ready.
		verdict := unknown("cannot start the application's check (%v); correct the command after --", err)
		if check == model.Readiness {
			verdict.Outcome = model.Fail
		}
		return verdict
	}

	exited := make(chan error, 1)
	go func() { exited <- command.Wait() }()
	select {
	case err := <-exited:
		if command.ProcessState.Success() {
			return passed("%s exited with status 0", argv[0])
		}
		if ctx.Err() == nil {
			return failed("the application's check %s failed (%v)%s", argv[0], err, output.suffix())
		}
	case <-ctx.Done():
		// Not waited for: a command that is stuck in a sick driver outlives SIGKILL.
	}
	_ = syscall.Kill(-command.Process.Pid, syscall.SIGKILL) // the group may be gone
	return failed("the application's check %s failed: %v", argv[0], context.Cause(ctx))
}

// A prefixWriter keeps the start of a command's output, and discards the rest.
type prefixWriter []byte

func (h *prefixWriter) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), maxReason-len(*h))]...)
	return len(p), nil
}

// suffix returns the output as the end of a one-line reason.
func (h *prefixWriter) suffix() string {
	words := strings.Fields(string(*h))
	if len(words) == 0 {
		return ""
	}
	return ": " + strings.Join(words, " ")
}
