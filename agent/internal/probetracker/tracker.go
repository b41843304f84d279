// Package probetracker finds the containers whose probe is set up and never arrives.
// Such a probe passes for ever, so nothing else would show that it is of no use.
package probetracker

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
)

// grace covers a slow kubelet, and one that is restarting.
const grace = 30 * time.Second

// A Tracker lists the containers that should be asking. It is safe for concurrent use.
type Tracker struct {
	mu      sync.Mutex
	entries map[model.ContainerRef]*entry
	added   chan struct{}
}

type entry struct {
	addresses []netip.Addr // its pod's
	// due is when its silence has lasted too long. It is zero while it does not run.
	due      time.Time
	patience time.Duration
	wasSeen  bool
}

// New returns an empty Tracker.
func New() *Tracker {
	return &Tracker{entries: map[model.ContainerRef]*entry{}, added: make(chan struct{}, 1)}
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
		maps.DeleteFunc(t.entries, func(ref model.ContainerRef, _ *entry) bool { return ref.UID == seen.UID })
	case model.PodList:
		maps.DeleteFunc(t.entries, func(ref model.ContainerRef, _ *entry) bool { return !seen.UIDs[ref.UID] })
	case model.SourceStatus:
		if seen.Source == model.PodResources && seen.State == model.SourceDown {
			t.postpone(now)
		}
	}
}

func (t *Tracker) expect(pod model.Pod, now time.Time) {
	for _, container := range pod.Containers {
		ref := model.ContainerRef{Namespace: pod.Namespace, Pod: pod.Name, UID: pod.UID, Container: container.Name}
		e := cmp.Or(t.entries[ref], &entry{})
		e.addresses, e.patience = pod.Addresses, container.ProbeWithin+grace
		switch {
		case container.ProbeWithin == 0:
			e.due = time.Time{}
		case e.due.IsZero() && !e.wasSeen:
			e.due = now.Add(e.patience)
			t.entries[ref] = e
			pace.Nudge(t.added)
		}
	}
}

// postpone starts each wait again: a kubelet that is away runs no probe.
func (t *Tracker) postpone(now time.Time) {
	for _, e := range t.entries {
		if now.Before(e.due) {
			e.due = now.Add(e.patience)
		}
	}
}

// Seen notes that a probe arrived. It ignores a probe of an unknown pod, and one that
// names a pod without its UID from another pod's address, which gets no verdict either.
// from is zero for the node itself.
func (t *Tracker) Seen(who model.ContainerRef, from netip.Addr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for ref, e := range t.entries {
		isPod := who.UID == ref.UID
		if who.UID == "" {
			isFromPod := !from.IsValid() || slices.Contains(e.addresses, from)
			isPod = who.Namespace == ref.Namespace && who.Pod == ref.Pod && isFromPod
		}
		if isPod && (who.Container == "" || who.Container == ref.Container) {
			e.wasSeen, e.due = true, time.Time{}
		}
	}
}

// Silent returns the containers that are overdue, and when the next one will be.
func (t *Tracker) Silent(now time.Time) (silent []model.ContainerRef, next time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for ref, e := range t.entries {
		if now.Before(e.due) {
			next = kube.Sooner(next, e.due)
		} else if !e.due.IsZero() {
			silent = append(silent, ref)
		}
	}
	return silent, next
}
