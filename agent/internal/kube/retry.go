package kube

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
)

// A Retry spaces out the attempts at one write. The zero Retry is due at once.
type Retry struct {
	Failures  int
	NotBefore time.Time
}

// Failed doubles the wait up to longest, or makes it as long as the API server asks.
func (r *Retry) Failed(err error, longest time.Duration) {
	delay := wait.Jitter(min(time.Second<<min(r.Failures, 10), longest)/2, 1)
	if asked, ok := askedDelay(err); ok {
		delay = max(delay, asked)
	}
	r.Failures, r.NotBefore = r.Failures+1, time.Now().Add(delay)
}

// askedDelay returns the wait that a refusal names, bounded and with jitter.
func askedDelay(err error) (time.Duration, bool) {
	seconds, ok := apierrors.SuggestsClientDelay(err)
	return wait.Jitter(min(time.Duration(seconds)*time.Second, longestHold), 0.2), ok
}

// IsDue reports whether the next attempt may be made.
func (r *Retry) IsDue() bool { return !time.Now().Before(r.NotBefore) }

// Reconcile runs pass after each change, and at the time that it returns unless
// that is zero, until ctx ends.
func Reconcile(ctx context.Context, changed <-chan struct{}, pass func(context.Context) time.Time) {
	repeat(ctx, changed, nil, pass)
}

// repeat is Reconcile with a second reason to run, which may be nil.
func repeat(ctx context.Context, changed, also <-chan struct{}, pass func(context.Context) time.Time) {
	for ctx.Err() == nil {
		var due <-chan time.Time
		if next := pass(ctx); !next.IsZero() {
			due = time.After(time.Until(next))
		}
		rested := time.Now().Add(passPause)
		select {
		case <-ctx.Done():
		case <-changed:
		case <-also:
		case <-due:
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Until(rested)):
		}
	}
}

// Sooner returns the earlier of two times, where zero means never.
func Sooner(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
