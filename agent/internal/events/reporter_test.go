package events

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

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

// A cluster runs a Reporter on synctest's clock, and keeps what it writes.
type cluster struct {
	changed chan struct{}

	mu       sync.Mutex
	snapshot *model.Snapshot
	refuse   func(desiredEvent) error
	attempts int
	reports  map[string]record.Report
	events   map[string]desiredEvent
}

func newCluster(ctx context.Context) *cluster {
	c := &cluster{changed: make(chan struct{}, 1), snapshot: &model.Snapshot{}, events: map[string]desiredEvent{}, reports: map[string]record.Report{}}
	c.startReporter(ctx)
	return c
}

func (c *cluster) startReporter(ctx context.Context) {
	c.mu.Lock()
	defer c.mu.Unlock()
	reporter := NewReporter(watch.New(&kube.Client{NodeName: "n1"}, watch.Config{}), maps.Clone(c.reports), c, slog.New(slog.DiscardHandler))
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

func (c *cluster) write(_ context.Context, e desiredEvent, _ bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.attempts++
	if c.refuse != nil {
		if err := c.refuse(e); err != nil {
			return err
		}
	}
	c.events[e.key()] = e
	return nil
}

// show publishes a snapshot, lets time pass, and returns the totals so far.
func (c *cluster) show(snapshot model.Snapshot, refuse func(desiredEvent) error, lasting time.Duration) (attempts int, events []desiredEvent) {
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
		attempts, _ := c.show(showing(incidents...), func(desiredEvent) error { return errors.New("connection refused") }, time.Minute)
		if attempts > kube.WriteBurst+int(time.Minute/kube.WritePeriod) {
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
		attempts, events := c.show(showing(incidentOf(xidOf(31), model.Culprit), incidentOf(xidOf(13), model.Culprit)), func(e desiredEvent) error {
			if e.on.Namespace == "ml" {
				return apierrors.NewNotFound(schema.GroupResource{Resource: "namespaces"}, "ml")
			}
			return nil
		}, time.Hour)
		if attempts != 4 || len(events) != 2 {
			t.Errorf("%d writes made %+v", attempts, events)
		}
	})
}

func TestAProblemIsAWarningThatIsRenewedUnlessItsCheckSaysOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		now := time.Now()
		_, events := newCluster(t.Context()).show(model.Snapshot{Problems: []model.Problem{
			{Check: model.Check{Code: "stopped", Event: "GPUFan"}, Since: now, Headline: "A fan stopped.", Message: "Fix it.", Private: "Ask x."},
			{Check: model.Check{Code: "loud", Event: "GPUFan", EventOnce: true}, Since: now, Message: "A fan is loud."},
			{Check: model.Check{Code: "dusty"}, Since: now, Message: "A fan is dusty."},
		}}, nil, 2*renewPeriod+time.Minute)
		got := map[string]int{}
		for _, e := range events {
			got[e.eventType()+" "+e.reason+" "+e.message] = e.count
		}
		want := map[string]int{"Warning GPUFan A fan stopped. Fix it. Ask x.": 3, "Warning GPUFan A fan is loud.": 1}
		if !maps.Equal(got, want) {
			t.Errorf("got %v", got)
		}
	})
}

func TestGPUKeepsItsEventWhenItsUUIDIsLearned(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, stop := context.WithCancel(t.Context())
		c := newCluster(first)
		gpu := model.GPU{Device: model.Device{PCI: "0000:3b:00"}, State: model.Degraded, Since: time.Now()}
		c.show(model.Snapshot{GPUs: []model.GPU{gpu}}, nil, time.Minute)
		gpu.UUID = "GPU-2f"
		c.show(model.Snapshot{GPUs: []model.GPU{gpu}}, nil, 3*eventTTL)
		stop()

		c.startReporter(t.Context())
		attempts, events := c.show(model.Snapshot{GPUs: []model.GPU{gpu}}, nil, time.Minute)
		if attempts != 2 || len(events) != 1 || !strings.Contains(events[0].message, "GPU-2f") {
			t.Errorf("%d writes made %+v", attempts, events)
		}
	})
}

func TestNewWordingAfterARestartReachesOnlyEventsThatStillExist(t *testing.T) {
	for age, want := range map[time.Duration]int{time.Minute: 2, 2 * eventTTL: 0} {
		synctest.Test(t, func(t *testing.T) {
			first, stop := context.WithCancel(t.Context())
			c, incident := newCluster(first), incidentOf(xidOf(31), model.Culprit)
			before, _ := c.show(showing(incident), nil, age)
			stop()

			reworded := *incident
			reworded.GPU.Index = model.Some(3)
			c.show(showing(), nil, time.Second)
			c.startReporter(t.Context())
			if after, _ := c.show(showing(&reworded), nil, 2*eventTTL); after-before != want {
				t.Errorf("after %v: %d more writes, want %d", age, after-before, want)
			}
		})
	}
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
		if len(events) != 1 || time.Since(events[0].last) > renewPeriod || events[0].count < 2 {
			t.Errorf("got %+v", events)
		}
	})
}

func TestThrottledReporterWaitsAsItIsTold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t.Context())
		snapshot := showing(incidentOf(xidOf(31), model.Culprit), incidentOf(xidOf(13), model.Culprit))
		if attempts, _ := c.show(snapshot, func(desiredEvent) error { return apierrors.NewTooManyRequests("busy", 20) }, 19*time.Second); attempts != 1 {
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
		incident, harmless := crowded(3*kube.WriteBurst), incidentOf(xidOf(45), model.Bystander)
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
			first[event.reason+" on "+cmp.Or(event.on.Kind, "Node")]++
		}
		want := map[string]int{"GPUFailed on Node": failedGPUs, "GPUXidError on Node": 1, "GPUXidError on Pod": kube.WriteBurst - failedGPUs - 1}
		if !maps.Equal(first, want) {
			t.Errorf("the first Events are %v, want %v", first, want)
		}
	})
}

// The journal keeps these. With others, an upgrade would write old Events again.
func TestAnEventsKeyAndDigestStayTheSame(t *testing.T) {
	incident := incidentOf(xidOf(31), model.Culprit)
	e := desiredEvent{subject: "subject", reason: api.ReasonXid, message: "message", incident: incident}
	if got := e.key() + " " + e.contentHash(); got != "f4b4d942a0d09291 1924dae8db54d86e" {
		t.Errorf("they are %s", got)
	}
}

func TestVictimBeyondTheMessageReachesTheAnnotation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t.Context())
		c.show(showing(crowded(20)), nil, time.Minute)
		_, events := c.show(showing(crowded(21)), nil, time.Minute)
		onNode := events[slices.IndexFunc(events, func(e desiredEvent) bool { return e.on.Kind == "" })]
		if annotation := onNode.annotations()[api.AnnotationIncident]; !strings.Contains(annotation, "name-20") {
			t.Errorf("the last victim is not in %s", annotation)
		}
	})
}

func TestWritesAreRememberedForAsLongAsTheirIncident(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t.Context())
		incident := incidentOf(xidOf(31), model.Culprit)
		c.show(showing(incident), nil, 5*eventTTL)
		if attempts, _ := c.show(showing(new(*incident)), nil, time.Minute); attempts != 2 {
			t.Errorf("%d writes for two Events", attempts)
		}
		c.show(showing(), nil, 2*eventTTL)
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.reports) != 0 {
			t.Errorf("%+v outlast their incident", c.reports)
		}
	})
}
