package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

// A cluster runs a Reporter on synctest's clock, and keeps what it writes.
type cluster struct {
	changed chan struct{}

	mu       sync.Mutex
	snapshot *model.Snapshot
	refuse   func(notice) error
	attempts int
	reports  map[string]record.Report
	events   map[string]notice
}

func newCluster(ctx context.Context) *cluster {
	c := &cluster{changed: make(chan struct{}, 1), snapshot: &model.Snapshot{}, events: map[string]notice{}, reports: map[string]record.Report{}}
	c.startReporter(ctx)
	return c
}

func (c *cluster) startReporter(ctx context.Context) {
	c.mu.Lock()
	defer c.mu.Unlock()
	reporter := NewReporter(&Client{node: "n1"}, maps.Clone(c.reports), c, slog.New(slog.DiscardHandler))
	reporter.write = c.write
	go reporter.Run(ctx, c.latest, c.changed)
}

func (c *cluster) Remember(key string, report record.Report) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reports[key] = report
}

func (c *cluster) Forget(key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.reports, key)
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
	c.events[n.key()] = n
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

func TestRestartWritesNothingAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, stop := context.WithCancel(t.Context())
		c := newCluster(first)
		snapshot := showing(incidentOf(xidOf(31), model.Culprit))
		snapshot.GPUs = []model.GPU{{Was: model.Failed, Since: time.Now()}}
		before, _ := c.show(snapshot, nil, 24*time.Hour)
		stop()

		c.show(model.Snapshot{}, nil, time.Second) // as while the sources start
		c.startReporter(t.Context())
		if after, _ := c.show(snapshot, nil, time.Hour); before != 3 || after != before {
			t.Errorf("%d writes before the restart, and %d in all", before, after)
		}
	})
}

func TestFailedGPUOutlastsTheEventTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t.Context())
		_, events := c.show(model.Snapshot{GPUs: []model.GPU{{State: model.Failed, Since: time.Now()}}}, nil, 3*time.Hour)
		if len(events) != 1 || time.Since(events[0].last) > standingPeriod || events[0].count < 2 {
			t.Errorf("got %+v", events)
		}
	})
}

func TestThrottledReporterWaitsAsItIsTold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t.Context())
		snapshot := showing(incidentOf(xidOf(31), model.Culprit), incidentOf(xidOf(13), model.Culprit))
		if attempts, _ := c.show(snapshot, func(notice) error { return apierrors.NewTooManyRequests("busy", 20) }, 19*time.Second); attempts != 1 {
			t.Errorf("%d attempts within Retry-After", attempts)
		}
		if _, events := c.show(snapshot, nil, time.Minute); len(events) != 4 {
			t.Errorf("%d of 4 Events arrived", len(events))
		}
	})
}

// crowded returns an incident with some victims.
func crowded(victims int) *model.Incident {
	incident := incidentOf(xidOf(79), model.Victim)
	incident.Containers = nil
	for n := range victims {
		incident.Containers = append(incident.Containers, involved(fmt.Sprintf("notebook-with-a-long-name-%d", n), model.Victim, incident.Cause))
	}
	return incident
}

func TestNoCrowdHoldsUpTheNews(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const failedGPUs = 2
		incident, harmless := crowded(3*writeBurst), incidentOf(xidOf(45), model.Bystander)
		snapshot := showing(incident, harmless)
		for n := range failedGPUs {
			gpu := model.GPU{State: model.Failed, Since: time.Now().Add(-time.Duration(n))}
			for _, victim := range incident.Containers {
				gpu.Holders = append(gpu.Holders, model.Holder{ContainerRef: victim.ContainerRef})
			}
			snapshot.GPUs = append(snapshot.GPUs, gpu)
		}
		_, events := newCluster(t.Context()).show(snapshot, nil, time.Millisecond)
		first := map[string]int{}
		for _, event := range events {
			first[event.reason+" on "+cmp.Or(event.on.kind, "Node")]++
		}
		want := map[string]int{"GPUFailed on Node": failedGPUs, "GPUXidError on Node": 1, "GPUXidError on Pod": writeBurst - failedGPUs - 1}
		if !maps.Equal(first, want) {
			t.Errorf("the first Events are %v, want %v", first, want)
		}
	})
}

// The journal keeps these. With others, an upgrade would write old Events again.
func TestAnEventsKeyAndDigestStayTheSame(t *testing.T) {
	incident := incidentOf(xidOf(31), model.Culprit)
	w := want(notice{subject: "subject", reason: api.ReasonXid, message: "message", incident: incident})[0]
	if got := w.key + " " + w.digest; got != "f4b4d942a0d09291 1924dae8db54d86e" {
		t.Errorf("they are %s", got)
	}
}

func TestVictimBeyondTheMessageReachesTheAnnotation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t.Context())
		c.show(showing(crowded(20)), nil, time.Minute)
		_, events := c.show(showing(crowded(21)), nil, time.Minute)
		onNode := events[slices.IndexFunc(events, func(n notice) bool { return n.on == target{} })]
		if annotation := onNode.annotations()[api.AnnotationIncident]; !strings.Contains(annotation, "name-20") {
			t.Errorf("the last victim is not in %s", annotation)
		}
	})
}

func TestWritesAreRememberedForAsLongAsTheirIncident(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t.Context())
		incident := incidentOf(xidOf(31), model.Culprit)
		c.show(showing(incident), nil, 5*reportMemory)
		if attempts, _ := c.show(showing(new(*incident)), nil, time.Minute); attempts != 2 {
			t.Errorf("%d writes for two Events", attempts)
		}
		c.show(showing(), nil, 2*reportMemory)
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.reports) != 0 {
			t.Errorf("%+v outlast their incident", c.reports)
		}
	})
}
