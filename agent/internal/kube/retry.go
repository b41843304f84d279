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
	if seconds, ok := apierrors.SuggestsClientDelay(err); ok {
		delay = max(delay, wait.Jitter(min(time.Duration(seconds)*time.Second, longestHold), 0.2))
	}
	r.Failures, r.NotBefore = r.Failures+1, time.Now().Add(delay)
}

// IsDue reports whether the next attempt may be made.
func (r *Retry) IsDue() bool { return !time.Now().Before(r.NotBefore) }

// Reconcile runs pass after each change, and at the time that it returns unless
// that is zero, until ctx ends.
func Reconcile(ctx context.Context, changed <-chan struct{}, pass func(context.Context) time.Time) {
	for ctx.Err() == nil {
		var due <-chan time.Time
		if next := pass(ctx); !next.IsZero() {
			due = time.After(time.Until(next))
		}
		select {
		case <-ctx.Done():
		case <-time.After(passPause):
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-due:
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
