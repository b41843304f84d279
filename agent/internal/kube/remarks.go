package kube

import (
	"slices"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// mostRemarks bounds what waits for an API server that takes no Events.
const mostRemarks = 1000

// A Remark is an Event that no snapshot implies: something that the agent did,
// or would not do. It goes on the node, and on Pod if there is one.
type Remark struct {
	// Subject tells it from others of its reason. A repeat raises the Event's count.
	Subject         string
	Pod             Pod
	Reason, Message string
}

// remarks holds the Remarks of the last hour, oldest first.
type remarks struct {
	mu    sync.Mutex
	held  []wanted
	added chan struct{}
}

// Tell has a Remark written, at the pace of all other Events. It does not block.
func (r *Reporter) Tell(remark Remark) {
	now := time.Now()
	n := notice{subject: remark.Subject, reason: remark.Reason, message: plain.Cut(plain.Line(remark.Message), longestMessage), count: 1, first: now, last: now}
	r.remarks.add(n)
	if pod := remark.Pod; pod.UID != "" {
		n.on = target{"v1", "Pod", pod.Namespace, pod.Name, pod.UID}
		r.remarks.add(n)
	}
	select {
	case r.remarks.added <- struct{}{}:
	default:
	}
}

func (r *remarks) add(n notice) {
	r.mu.Lock()
	defer r.mu.Unlock()
	key := n.key()
	if i := slices.IndexFunc(r.held, func(w wanted) bool { return w.key == key }); i >= 0 {
		n.count, n.first = r.held[i].count+1, r.held[i].first
		r.held = slices.Delete(r.held, i, i+1)
	}
	r.held = append(r.held[max(len(r.held)+1-mostRemarks, 0):], want(n)...)
}

func (r *remarks) current(now time.Time) []wanted {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.held = slices.DeleteFunc(r.held, func(w wanted) bool { return now.Sub(w.last) > reportMemory })
	return slices.Clone(r.held)
}
