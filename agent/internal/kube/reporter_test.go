package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A cluster runs a Reporter on synctest's clock, and keeps what it writes.
type cluster struct {
	changed chan struct{}

	mu       sync.Mutex
	snapshot *model.Snapshot
	refuse   func(notice) error
	attempts int
	events   map[noticeKey]notice
}

func newCluster(ctx context.Context) *cluster {
	c := &cluster{changed: make(chan struct{}, 1), snapshot: &model.Snapshot{}, events: map[noticeKey]notice{}}
	reporter := NewReporter(&Client{node: "n1"}, slog.New(slog.DiscardHandler))
	reporter.write = c.write
	go reporter.Run(ctx, c.latest, c.changed)
	return c
}

func (c *cluster) latest() *model.Snapshot {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.snapshot
}

func (c *cluster) write(_ context.Context, n notice, _ bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.attempts++
	if c.refuse != nil {
		if err := c.refuse(n); err != nil {
			return err
		}
	}
	c.events[noticeKey{n.subject, n.reason, n.on}] = n
	return nil
}

// show publishes a snapshot, lets time pass, and returns the totals so far.
func (c *cluster) show(snapshot model.Snapshot, refuse func(notice) error, lasting time.Duration) (attempts int, events []notice) {
	c.mu.Lock()
	c.snapshot, c.refuse = &snapshot, refuse
	c.mu.Unlock()
	c.changed <- struct{}{}
	time.Sleep(lasting)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, event := range c.events {
		events = append(events, event)
	}
	return c.attempts, events
}

func showing(incidents ...*model.Incident) model.Snapshot {
	return model.Snapshot{Incidents: incidents}
}

func TestFloodBecomesACount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t.Context())
		incident := incidentOf(xidOf(31), model.Culprit)
		for count := range 500 {
			grown := *incident
			grown.Tallies = []model.Tally{{Signal: xidOf(31), Count: count + 1}}
			c.show(showing(&grown), nil, 100*time.Millisecond)
		}
		attempts, events := c.show(*c.latest(), nil, time.Hour)
		if attempts != 4 || len(events) != 2 || events[0].count != 500 || events[1].count != 500 {
			t.Errorf("%d writes made %+v", attempts, events)
		}
	})
}

func TestEventsWaitOutAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t.Context())
		var incidents []*model.Incident
		for i := range 100 {
			incidents = append(incidents, incidentOf(xidOf(31), model.Culprit))
			incidents[i].ID = fmt.Sprint(i)
		}
		attempts, _ := c.show(showing(incidents...), func(notice) error { return errors.New("connection refused") }, time.Minute)
		if attempts > writeBurst+60*writesASecond {
			t.Errorf("%d attempts in a minute", attempts)
		}
		if _, events := c.show(showing(incidents...), nil, 5*time.Minute); len(events) != 200 {
			t.Errorf("%d of 200 Events arrived", len(events))
		}
	})
}

func TestDeletedNamespaceBlocksNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t.Context())
		attempts, events := c.show(showing(incidentOf(xidOf(31), model.Culprit), incidentOf(xidOf(13), model.Culprit)), func(n notice) error {
			if n.on.namespace == "ml" {
				return apierrors.NewNotFound(schema.GroupResource{Resource: "namespaces"}, "ml")
			}
			return nil
		}, time.Hour)
		if attempts != 4 || len(events) != 2 {
			t.Errorf("%d writes made %+v", attempts, events)
		}
	})
}

func TestBlindnessIsToldOnlyIfItLasts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t.Context())
		c.show(model.Snapshot{Blindness: "a restart", BlindSince: time.Now()}, nil, 10*time.Second)
		c.show(model.Snapshot{}, nil, time.Minute)
		_, events := c.show(model.Snapshot{Blindness: "no source", BlindSince: time.Now()}, nil, time.Minute)
		if len(events) != 1 || events[0].reason != "GPUMonitoringBlind" || events[0].message != "gpuwitness is blind: no source" {
			t.Errorf("got %+v", events)
		}
	})
}
