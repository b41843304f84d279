package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/metrics"
	"github.com/gpuwitness/gpuwitness/agent/internal/probetracker"
	"github.com/gpuwitness/gpuwitness/agent/internal/server"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// newServer ties the routes to the rest of the agent. There may be no reporter.
func newServer(config Config, l *loop, probes *probetracker.Tracker, reporter *events.Reporter) *server.Server {
	exporter := metrics.New(config.NodeName, config.MetricsPodLabels, func() metrics.State {
		state := metrics.State{Snapshot: l.Snapshot(), DroppedRecords: l.position().Lost}
		state.Queued, state.QueueCapacity = len(l.queue), cap(l.queue)
		state.SilentProbes, _ = probes.Silent(time.Now())
		if reporter != nil {
			state.EventsWritten, state.EventsFailed = reporter.Writes()
		}
		return state
	})
	return server.New(server.Config{
		Node:  config.NodeName,
		Agent: l,
		Answered: func(query model.Query, verdict model.Verdict) {
			probes.Seen(query.Who, query.From)
			exporter.CountProbe(query.Check, verdict.Outcome)
		},
		Metrics:          exporter.Authorized,
		PublicMetrics:    exporter.Public,
		MetricsTokenFile: config.MetricsTokenFile,
		Log:              cmp.Or(config.Log, slog.Default()),
	})
}

// An httpServer is the server of the port, or that of the admin socket.
type httpServer interface {
	Serve(net.Listener) error
	Close() error
}

func serve(ctx context.Context, routes httpServer, listener net.Listener) error {
	// Every answer is immediate, and a probe that is cut off passes.
	defer context.AfterFunc(ctx, func() { _ = routes.Close() })()
	if err := routes.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve %s: %w", listener.Addr(), err)
	}
	return nil
}
