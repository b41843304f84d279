// Package agent runs gpuwitness on one node.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/incidents"
	"github.com/gpuwitness/gpuwitness/agent/internal/journal"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/metrics"
	"github.com/gpuwitness/gpuwitness/agent/internal/probetracker"
	"github.com/gpuwitness/gpuwitness/agent/internal/server"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/health"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/source/kmsg"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

// Run watches the node until ctx ends. It returns early only for settings that
// cannot work: a source that is missing or breaks is retried and shown as down.
func Run(ctx context.Context, config Config) error { return run(ctx, config) }

// run also watches the extra sources.
func run(ctx context.Context, config Config, extra ...source) error {
	config.Log = cmp.Or(config.Log, slog.Default())
	log := config.Log
	if err := config.validate(); err != nil {
		return err
	}
	verdicts, err := config.health()
	if err != nil {
		return err
	}
	writers, err := config.writers()
	if err != nil {
		return err
	}
	cluster, err := connect(config, writers)
	if err != nil {
		return err
	}
	if cluster != nil {
		defer cluster.Close()
	} else if err := writers.workWithoutCluster(); err != nil {
		return err
	}
	listener, unlock, err := claimNode(ctx, config)
	if errors.Is(err, context.Canceled) {
		return nil
	} else if err != nil {
		return err
	}
	defer unlock()
	log.Info("starting", "version", version.Version, "node", config.NodeName, "listen", listener.Addr().String())

	ctx, stop := context.WithCancel(ctx)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer stop()

	j, saved := journal.Open(config.StateDir)
	tracker := health.NewTracker(verdicts, clock.Now())
	var position model.LogPosition
	if saved.State != nil {
		position = tracker.Restore(*saved.State, saved.Incidents)
	}
	if saved.Lost {
		tracker.NoteLostState()
	}
	past := kmsg.History
	if tracker.Rejudging() {
		past = kmsg.Evidence
	}
	sources := newSources(config, cluster, position, past)
	sources.table = append(sources.table, extra...)
	writer := startJournalWriter(j)
	l := newLoop(tracker, writer, sources, log)
	wg.Go(func() { l.run(ctx) })
	note := newReleaseNote(config.StateDir, verdicts.BootID)
	probes := probetracker.New()
	driver := sources.start(ctx, &wg, l, probes, note.read(clock.Uptime()))
	var reporter *events.Reporter
	judge := l.judge
	if cluster != nil {
		objects := incidents.NewWriter(cluster, incidents.TakeReports(saved.Reports), writer, log)
		savedChanged := l.saved.subscribe()
		wg.Go(func() { objects.Run(ctx, l.saved.latest, savedChanged) })
		reporter = events.NewReporter(cluster, saved.Reports, writer, log)
		judge = writers.start(ctx, &wg, cluster, reporter, l, log).Judge
		wg.Go(func() { reportSilentProbes(ctx, probes, reporter, log) })
	}
	(&admin{loop: l, driver: driver, log: log, note: note}).start(ctx, &wg, config.StateDir)
	if position.Empty != 0 || past == kmsg.Evidence {
		// A verdict that the last agent gave but had not saved is in the log's backlog.
		awaitSources(ctx, l, backlogWait, model.KernelLog)
	}
	return newServer(config, l, judge, probes, reporter).Serve(ctx, listener)
}

// connect returns nil if the agent is to run without an API server.
func connect(config Config, w writers) (*watch.Watcher, error) {
	if isOff(config.Kube) {
		return nil, nil
	}
	client, err := kube.NewClient(config.NodeName, config.Kubeconfig)
	switch {
	case err == nil:
		return watch.New(client, watch.Config{OnFault: w.onFault, Taint: w.remedies.FailedTaint()}), nil
	case !errors.Is(err, kube.ErrNoCluster):
		return nil, err
	case strings.EqualFold(config.Kube, "on"):
		return nil, fmt.Errorf("--kube=on, but %w: give one, or use --kube=off", err)
	default:
		return nil, nil
	}
}

// newServer ties the routes to the rest of the agent. There may be no reporter.
func newServer(config Config, l *loop, judge func(model.Query) model.Verdict, probes *probetracker.Tracker, reporter *events.Reporter) *server.Server {
	exporter := metrics.New(config.NodeName, config.MetricsPodLabels, func() metrics.State {
		state := metrics.State{Snapshot: l.Snapshot(), DroppedRecords: l.position().Lost, IsCalm: l.pace.IsCalm()}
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
		Judge: judge,
		Answered: func(query model.Query, verdict model.Verdict) {
			probes.Seen(query.Who, query.From)
			exporter.CountProbe(query.Check, verdict.Outcome)
		},
		Metrics:          exporter.Authorized,
		PublicMetrics:    exporter.Public,
		MetricsTokenFile: config.MetricsTokenFile,
		Log:              config.Log,
	})
}
