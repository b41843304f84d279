// Package agent runs gpuwitness on one node.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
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
	cluster, err := connect(config)
	if err != nil {
		return err
	}
	writers, err := config.writers(cluster != nil)
	if err != nil {
		return err
	}
	if cluster != nil {
		defer cluster.Close()
	}
	unlock, err := lockStateDir(config.StateDir)
	if err != nil {
		return err
	}
	defer unlock()
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", config.Listen)
	if err != nil {
		cause := cmp.Or(errors.Unwrap(err), err)
		return fmt.Errorf("--listen %s: %w: give a free address, such as :9479 or 127.0.0.1:9480", config.Listen, cause)
	}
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
	(&admin{loop: l, driver: driver, log: log, note: note}).start(ctx, &wg, config.StateDir)
	var reporter *events.Reporter
	if cluster != nil {
		reporter = events.NewReporter(cluster, saved.Reports, writer, log)
		writers.start(ctx, &wg, cluster, reporter, l, log)
		wg.Go(func() { reportSilentProbes(ctx, probes, reporter, log) })
	}
	if position.Empty != 0 || past == kmsg.Evidence {
		// A verdict that the last agent gave but had not saved is in the log's backlog.
		awaitSources(ctx, l, backlogWait, model.KernelLog)
	}
	return newServer(config, l, probes, reporter).Serve(ctx, listener)
}

// connect returns nil if the agent is to run without an API server.
func connect(config Config) (*watch.Watcher, error) {
	if isOff(config.Kube) {
		return nil, nil
	}
	client, err := kube.NewClient(config.NodeName, config.Kubeconfig)
	switch {
	case err == nil:
		return watch.New(client), nil
	case !errors.Is(err, kube.ErrNoCluster):
		return nil, err
	case strings.EqualFold(config.Kube, "on"):
		return nil, fmt.Errorf("--kube=on, but %w: give one, or use --kube=off", err)
	default:
		return nil, nil
	}
}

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
		Log:              config.Log,
	})
}

// lockStateDir keeps a second agent off the node, where it would report every
// fault again. If the directory is unusable, the agent runs without the lock.
func lockStateDir(dir string) (unlock func(), err error) {
	if err := os.MkdirAll(dir, 0o700); errors.Is(err, unix.ENOTDIR) {
		return nil, fmt.Errorf("--state-dir %s is not a directory: name one", dir)
	}
	locked, err := os.Open(dir)
	if err != nil {
		return func() {}, nil //nolint:nilerr // the journal reports it, and the agent works from memory
	}
	if err := unix.Flock(int(locked.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		_ = locked.Close()
		return nil, fmt.Errorf("another agent is using --state-dir %s: stop it, or give this one its own", dir)
	}
	return func() { _ = locked.Close() }, nil
}
