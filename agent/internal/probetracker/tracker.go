// Package probetracker finds the containers whose probe is set up and never arrives.
// Such a probe passes for ever, so nothing else would show that it is of no use.
package probetracker

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// grace covers a slow kubelet, and one that is restarting.
const grace = 30 * time.Second

// A Tracker lists the containers that should be asking. It is safe for concurrent use.
type Tracker struct {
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
	wasSeen  bool
}

// New returns an empty Tracker.
func New() *Tracker {
	return &Tracker{byUID: map[string]*pod{}, byName: map[podName]*pod{}, added: make(chan struct{}, 1)}
}

// Added receives when there is a new container to wait for.
func (t *Tracker) Added() <-chan struct{} { return t.added }

// Observe follows the node's pods, and the kubelet that runs their probes.
func (t *Tracker) Observe(observation model.Observation, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch seen := observation.(type) {
	case model.Pod:
		t.expect(seen, now)
	case model.PodGone:
		t.forget(seen.UID)
	case model.PodList:
		for uid := range t.byUID {
			if !seen.UIDs[uid] {
				t.forget(uid)
			}
		}
	case model.SourceStatus:
		if seen.Source == model.PodResources && seen.State == model.SourceDown {
			t.postpone(now)
		}
	}
}

func (t *Tracker) expect(seen model.Pod, now time.Time) {
	for _, container := range seen.Containers {
		if container.ProbeWithin == 0 && t.byUID[seen.UID] == nil {
			continue
		}
		e := t.entryOf(seen, container.Name)
		switch e.patience = container.ProbeWithin + grace; {
		case container.ProbeWithin == 0:
			e.due = time.Time{}
		case e.due.IsZero() && !e.wasSeen:
			e.due = now.Add(e.patience)
			select {
			case t.added <- struct{}{}:
			default:
			}
		}
	}
}

func (t *Tracker) entryOf(seen model.Pod, container string) *entry {
	known := t.byUID[seen.UID]
	if known == nil {
		known = &pod{name: podName{seen.Namespace, seen.Name}, entries: map[string]*entry{}}
		t.byUID[seen.UID], t.byName[known.name] = known, known
	}
	known.addresses = seen.Addresses
	if known.entries[container] == nil {
		known.entries[container] = &entry{}
	}
	return known.entries[container]
}

func (t *Tracker) forget(uid string) {
	if gone := t.byUID[uid]; gone != nil && t.byName[gone.name] == gone {
		delete(t.byName, gone.name)
	}
	delete(t.byUID, uid)
}

// postpone starts each wait again: a kubelet that is away runs no probe.
func (t *Tracker) postpone(now time.Time) {
	for _, known := range t.byUID {
		for _, e := range known.entries {
			if now.Before(e.due) {
				e.due = now.Add(e.patience)
			}
		}
	}
}

// Seen notes that a probe arrived. It ignores a probe of an unknown pod, and one that
// names a pod without its UID from another pod's address, which gets no verdict either.
// from is zero for the node itself.
func (t *Tracker) Seen(who model.ContainerRef, from netip.Addr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	asker := t.byUID[who.UID]
	if who.UID == "" {
		asker = t.byName[podName{who.Namespace, who.Pod}]
	}
	if asker == nil {
		return
	}
	if isGuess := who.UID == "" && from.IsValid() && !slices.Contains(asker.addresses, from); isGuess {
		return
	}
	for container, e := range asker.entries {
		if who.Container == "" || who.Container == container {
			e.wasSeen, e.due = true, time.Time{}
		}
	}
}

// Silent returns the containers that are overdue, and when the next one will be.
func (t *Tracker) Silent(now time.Time) (silent []model.ContainerRef, next time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for uid, known := range t.byUID {
		for container, e := range known.entries {
			switch {
			case e.due.IsZero():
			case !now.Before(e.due):
				ref := model.ContainerRef{Namespace: known.name.namespace, Pod: known.name.name, UID: uid, Container: container}
				silent = append(silent, ref)
			case next.IsZero() || e.due.Before(next):
				next = e.due
			}
		}
	}
	return silent, next
}
