// Package rollcall finds the containers whose probe is set up and never arrives.
// Such a probe passes for ever, so nothing else would show that it is of no use.
package rollcall

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// grace covers a slow kubelet, and one that is restarting.
const grace = 30 * time.Second

// A Roll lists the containers that should be asking. It is safe for concurrent use.
type Roll struct {
	mu     sync.Mutex
	byUID  map[string]*pod
	byName map[podName]*pod
	added  chan struct{}
}

type podName struct{ namespace, name string }

type pod struct {
	name      podName
	addresses []netip.Addr
	entries   map[string]*entry // by container
}

type entry struct {
	// due is when its silence has lasted too long. It is zero while it does not run.
	due      time.Time
	patience time.Duration
	isHeard  bool
}

// New returns an empty Roll.
func New() *Roll {
	return &Roll{byUID: map[string]*pod{}, byName: map[podName]*pod{}, added: make(chan struct{}, 1)}
}

// Added receives when there is a new container to wait for.
func (r *Roll) Added() <-chan struct{} { return r.added }

// Observe follows the node's pods, and the kubelet that runs their probes.
func (r *Roll) Observe(observation model.Observation, now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch seen := observation.(type) {
	case model.Pod:
		r.expect(seen, now)
	case model.PodGone:
		r.forget(seen.UID)
	case model.PodList:
		for uid := range r.byUID {
			if !seen.UIDs[uid] {
				r.forget(uid)
			}
		}
	case model.SourceStatus:
		if seen.Source == model.PodResources && seen.State == model.SourceDown {
			r.postpone(now)
		}
	}
}

func (r *Roll) expect(seen model.Pod, now time.Time) {
	for _, container := range seen.Containers {
		if container.ProbeWithin == 0 && r.byUID[seen.UID] == nil {
			continue
		}
		e := r.entryOf(seen, container.Name)
		switch e.patience = container.ProbeWithin + grace; {
		case container.ProbeWithin == 0:
			e.due = time.Time{}
		case e.due.IsZero() && !e.isHeard:
			e.due = now.Add(e.patience)
			select {
			case r.added <- struct{}{}:
			default:
			}
		}
	}
}

func (r *Roll) entryOf(seen model.Pod, container string) *entry {
	known := r.byUID[seen.UID]
	if known == nil {
		known = &pod{name: podName{seen.Namespace, seen.Name}, entries: map[string]*entry{}}
		r.byUID[seen.UID], r.byName[known.name] = known, known
	}
	known.addresses = seen.Addresses
	if known.entries[container] == nil {
		known.entries[container] = &entry{}
	}
	return known.entries[container]
}

func (r *Roll) forget(uid string) {
	if gone := r.byUID[uid]; gone != nil && r.byName[gone.name] == gone {
		delete(r.byName, gone.name)
	}
	delete(r.byUID, uid)
}

// postpone starts each wait again: a kubelet that is away runs no probe.
func (r *Roll) postpone(now time.Time) {
	for _, known := range r.byUID {
		for _, e := range known.entries {
			if now.Before(e.due) {
				e.due = now.Add(e.patience)
			}
		}
	}
}

// Hear notes a probe's arrival. One that is not on the roll leaves no trace.
// Nor does one by name from another pod's address, which gets no verdict either.
// from is zero for the node itself.
func (r *Roll) Hear(who model.ContainerRef, from netip.Addr) {
	r.mu.Lock()
	defer r.mu.Unlock()
	asker := r.byUID[who.UID]
	if who.UID == "" {
		asker = r.byName[podName{who.Namespace, who.Pod}]
	}
	if asker == nil {
		return
	}
	if isGuess := who.UID == "" && from.IsValid() && !slices.Contains(asker.addresses, from); isGuess {
		return
	}
	for container, e := range asker.entries {
		if who.Container == "" || who.Container == container {
			e.isHeard, e.due = true, time.Time{}
		}
	}
}

// Silent returns the containers that are overdue, and when the next one will be.
func (r *Roll) Silent(now time.Time) (silent []model.ContainerRef, next time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for uid, known := range r.byUID {
		for container, e := range known.entries {
			switch {
			case e.due.IsZero():
			case !now.Before(e.due):
				silent = append(silent, model.ContainerRef{Namespace: known.name.namespace, Pod: known.name.name, UID: uid, Container: container})
			case next.IsZero() || e.due.Before(next):
				next = e.due
			}
		}
	}
	return silent, next
}
