package kube

import (
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// MaxBackoff is the longest that anything waits to be tried again, whatever the API server asks.
	MaxBackoff = 5 * time.Minute
	// WriteBurst is how many writes a writer of many objects may make at once.
	WriteBurst = 30
	// WritePeriod is the time between its writes after that.
	WritePeriod = 200 * time.Millisecond
)

// A Retry spaces out the attempts at one write. The zero Retry is due at once.
type Retry struct {
	Failures  int
	NotBefore time.Time
}

// Failed doubles the wait up to longest, or makes it as long as the API server asks.
func (r *Retry) Failed(err error, longest time.Duration) {
	delay := wait.Jitter(min(time.Second<<min(r.Failures, 10), longest)/2, 1)
	if asked, ok := RetryAfter(err); ok {
		delay = max(delay, asked)
	}
	r.Failures, r.NotBefore = r.Failures+1, time.Now().Add(delay)
}

// RetryAfter returns the wait that a refusal names, bounded and with jitter.
func RetryAfter(err error) (time.Duration, bool) {
	seconds, ok := apierrors.SuggestsClientDelay(err)
	return wait.Jitter(min(time.Duration(seconds)*time.Second, MaxBackoff), 0.2), ok
}

// IsDue reports whether the next attempt may be made.
func (r *Retry) IsDue() bool { return !time.Now().Before(r.NotBefore) }

// IsPermanent reports whether a write failed for good: the object or its namespace is
// going or gone, or the request itself is invalid.
func IsPermanent(err error) bool {
	return apierrors.IsNotFound(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) ||
		apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause)
}

// IsRefusal reports whether the API server has said no, so that to ask again soon is no use.
func IsRefusal(err error) bool { return IsPermanent(err) || apierrors.IsForbidden(err) }

// NewWriteLimiter returns a limiter with WriteBurst and WritePeriod.
func NewWriteLimiter() *rate.Limiter { return rate.NewLimiter(rate.Every(WritePeriod), WriteBurst) }
