// Package metrics shows the latest snapshot to Prometheus. Each scrape starts
// from the snapshot, so no series outlives what it tells of.
package metrics

import (
	"cmp"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// State is what one scrape shows.
type State struct {
	*health.Snapshot
	SilentProbes []model.ContainerRef

	Queued, QueueCapacity       int
	DroppedRecords              uint64
	EventsWritten, EventsFailed uint64
}

// An Exporter answers /metrics.
type Exporter struct {
	http.Handler
	probes *prometheus.CounterVec
}

// New returns an Exporter that calls read for each scrape.
func New(node string, podLabels bool, read func() State) *Exporter {
	probes := prometheus.NewCounterVec(
		prometheus.CounterOpts{Name: "gpuwitness_probes_total", Help: "Probes answered."}, []string{"check", "verdict"})
	for _, check := range [...]model.Check{model.Liveness, model.Readiness} {
		for _, outcome := range [...]model.Outcome{model.OK, model.Unknown, model.Fail} {
			probes.WithLabelValues(string(check), string(outcome))
		}
	}
	registry := prometheus.NewRegistry()
	prometheus.WrapRegistererWith(prometheus.Labels{"hostname": node}, registry).
		MustRegister(collector{podLabels, read}, probes, collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	// A compressor would cost more memory than the whole answer.
	return &Exporter{promhttp.HandlerFor(registry, promhttp.HandlerOpts{DisableCompression: true, MaxRequestsInFlight: 8}), probes}
}

// CountProbe counts one answer.
func (e *Exporter) CountProbe(check model.Check, outcome model.Outcome) {
	e.probes.WithLabelValues(string(check), string(cmp.Or(outcome, model.Unknown))).Inc()
}

type collector struct {
	podLabels bool
	read      func() State
}

// Describe describes nothing, since the label names depend on a setting.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	s := newScrape(c.read(), c.podLabels)
	s.showGPUs()
	s.showHolders()
	s.showIncidents()
	s.showAgent()
	s.send(out)
}
