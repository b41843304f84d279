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
	IsCalm                      bool
	DroppedRecords              uint64
	EventsWritten, EventsFailed uint64
}

// An Exporter answers /metrics.
type Exporter struct {
	// Public never names a pod, and Authorized does unless it was told not to.
	Authorized, Public http.Handler
	probes             *prometheus.CounterVec
}

// New returns an Exporter that calls read for each scrape.
func New(node string, podLabels bool, read func() State) *Exporter {
	probes := prometheus.NewCounterVec(
		prometheus.CounterOpts{Name: "gpuwitness_probes_total", Help: "Probes answered."}, []string{"check", "verdict"})
	for _, check := range [...]model.ProbeKind{model.Liveness, model.Readiness} {
		for _, outcome := range [...]model.Outcome{model.OK, model.Unknown, model.Fail} {
			probes.WithLabelValues(string(check), string(outcome))
		}
	}
	process := collectors.NewProcessCollector(collectors.ProcessCollectorOpts{})
	handler := func(isAuthorized bool) http.Handler {
		collect := prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
			s := &scrape{State: read(), podLabels: podLabels && isAuthorized, series: map[seriesKey]series{}}
			s.showAll(isAuthorized)
			s.send(out)
		})
		registry := prometheus.NewRegistry()
		prometheus.WrapRegistererWith(prometheus.Labels{"hostname": node}, registry).MustRegister(collect, probes, process)
		// A compressor would cost more memory than the whole answer.
		return promhttp.HandlerFor(registry, promhttp.HandlerOpts{DisableCompression: true})
	}
	return &Exporter{Authorized: handler(true), Public: handler(false), probes: probes}
}

// CountProbe counts one answer.
func (e *Exporter) CountProbe(check model.ProbeKind, outcome model.Outcome) {
	e.probes.WithLabelValues(string(check), string(cmp.Or(outcome, model.Unknown))).Inc()
}
