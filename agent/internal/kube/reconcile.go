package kube

import (
	"context"
	"time"
)

// minInterval keeps a flood of changes from being handled one by one.
const minInterval = 20 * time.Millisecond

// Reconcile runs pass after each change, and at the time that it returns unless
// that is zero, until ctx ends.
func Reconcile(ctx context.Context, changed <-chan struct{}, pass func(context.Context) time.Time) {
	ReconcileEither(ctx, changed, nil, pass)
}

// ReconcileEither is Reconcile with a second channel of changes.
func ReconcileEither(ctx context.Context, changed, also <-chan struct{}, pass func(context.Context) time.Time) {
	for ctx.Err() == nil {
		var due <-chan time.Time
		if next := pass(ctx); !next.IsZero() {
			due = time.After(time.Until(next))
		}
		earliest := time.Now().Add(minInterval)
		select {
		case <-ctx.Done():
		case <-changed:
		case <-also:
		case <-due:
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Until(earliest)):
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
