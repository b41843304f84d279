// Package agent runs gpuwitness on one node.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/journal"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/probetracker"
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
	log := cmp.Or(config.Log, slog.Default())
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
	verdicts.IsAlive = func(process model.Process) bool { return isAlive(config.ProcRoot, process) }
	verdicts.NodeName = config.NodeName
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
	return serve(ctx, newServer(config, l, probes, reporter), listener)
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
