package probetracker

import (
	"net/netip"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var (
	start     = time.Unix(1000, 0)
	node, own = netip.Addr{}, netip.MustParseAddr("10.0.0.5")
	byName    = model.ContainerRef{Namespace: "ml", Pod: "chat"}
)

func at(seconds int) time.Time { return start.Add(time.Duration(seconds) * time.Second) }

func probed(uid string, within time.Duration) model.Pod {
	return model.Pod{
		Namespace: "ml", Name: "chat", UID: uid, Addresses: []netip.Addr{own},
		Containers: []model.Container{{Name: "main", ProbeWithin: within}, {Name: "sidecar"}},
	}
}

func TestOnlyAProbeThatHadItsChanceIsSilent(t *testing.T) {
	kubeletDown := model.SourceStatus{Source: model.PodResources, State: model.SourceDown}
	for name, c := range map[string]struct {
		then     func(*Tracker)
		isSilent bool
	}{
		"nothing comes":        {func(*Tracker) {}, true},
		"its status changes":   {func(r *Tracker) { r.Observe(probed("a", 30*time.Second), at(50)) }, true},
		"its sidecar asks":     {func(r *Tracker) { r.Seen(model.ContainerRef{UID: "a", Container: "sidecar"}, node) }, true},
		"its namesake asks":    {func(r *Tracker) { r.Seen(model.ContainerRef{Namespace: "ml", Pod: "chat", UID: "b"}, node) }, true},
		"it asks by UID":       {func(r *Tracker) { r.Seen(model.ContainerRef{UID: "a", Container: "main"}, own.Next()) }, false},
		"it asks by name":      {func(r *Tracker) { r.Seen(byName, node) }, false},
		"it asks from its pod": {func(r *Tracker) { r.Seen(byName, own) }, false},
		"a neighbour asks":     {func(r *Tracker) { r.Seen(byName, own.Next()) }, true},
		"it stops running":     {func(r *Tracker) { r.Observe(probed("a", 0), at(50)) }, false},
		"it is deleted":        {func(r *Tracker) { r.Observe(model.PodGone{UID: "a"}, at(50)) }, false},
		"it is deleted unseen": {func(r *Tracker) { r.Observe(model.PodList{}, at(50)) }, false},
		"the kubelet is away":  {func(r *Tracker) { r.Observe(kubeletDown, at(50)) }, false},
	} {
		r := New()
		r.Observe(probed("a", 30*time.Second), start)
		if silent, next := r.Silent(at(59)); len(silent) > 0 || !next.Equal(at(60)) {
			t.Fatalf("before its time: %v, next at %v", silent, next)
		}
		c.then(r)
		if silent, _ := r.Silent(at(60)); (len(silent) == 1) != c.isSilent || len(silent) > 1 {
			t.Errorf("%s: silent are %v", name, silent)
		}
	}
}
