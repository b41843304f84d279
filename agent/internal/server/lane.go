package server

import (
	"context"
	"net/http"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

const (
	// longestWait is less than Prometheus and our own clients wait for an answer.
	longestWait = 8 * time.Second
	// longestStall is how long an unread answer keeps a place that another caller wants.
	longestStall = time.Second
)

// A lane bounds how many long answers are under way. Probes go through none.
type lane struct {
	places chan struct{}
	pace   *rate.Limiter

	mu        sync.Mutex
	answering map[*conn]bool
}

func newLane(places int, perSecond rate.Limit) *lane {
	const burst = 20
	return &lane{places: make(chan struct{}, places), pace: rate.NewLimiter(perSecond, burst), answering: map[*conn]bool{}}
}

// serve answers a request when its turn comes, or with a 429 if that takes too long.
func (l *lane) serve(w http.ResponseWriter, request *http.Request, answer http.Handler) {
	c := connOf(request)
	ctx, cancel := context.WithTimeout(request.Context(), longestWait)
	defer cancel()
	if !c.isNode() {
		// With one request of each address in line, addresses take turns.
		select {
		case c.peer.turn <- struct{}{}:
			defer func() { <-c.peer.turn }()
		case <-ctx.Done():
			replyBusy(w)
			return
		}
	}
	if !l.enter(ctx, c) {
		replyBusy(w)
		return
	}
	defer l.leave(c)
	// The write timeout starts again, so that waiting does not use it up.
	_ = c.SetWriteDeadline(time.Now().Add(writeTimeout)) // if it is closed, the write says so
	answer.ServeHTTP(w, request)
}

func (l *lane) enter(ctx context.Context, c *conn) bool {
	if l.pace.Wait(ctx) != nil {
		return false
	}
	// Shedding has its own goroutine, since this one would lose its place in line if it woke.
	waitEnded := make(chan struct{})
	defer close(waitEnded)
	go l.shedStalledUntil(waitEnded)
	select {
	case l.places <- struct{}{}:
		l.mu.Lock()
		defer l.mu.Unlock()
		l.answering[c] = true
		return true
	case <-ctx.Done():
		return false
	}
}

func (l *lane) leave(c *conn) {
	l.mu.Lock()
	delete(l.answering, c)
	l.mu.Unlock()
	<-l.places
}

func (l *lane) shedStalledUntil(done <-chan struct{}) {
	for {
		select {
		case <-done:
			return
		case <-time.After(longestStall / 4):
			l.shedStalled()
		}
	}
}

// shedStalled cuts off the callers who hold a place and do not read.
func (l *lane) shedStalled() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for c := range l.answering {
		if c.stalledFor() > longestStall {
			c.shed()
		}
	}
}

func replyBusy(w http.ResponseWriter) {
	w.Header().Set("Retry-After", "5")
	http.Error(w, "too many callers are waiting for this route: try again", http.StatusTooManyRequests)
}
