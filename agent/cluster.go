package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/conditions"
	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/probetracker"
	"github.com/gpuwitness/gpuwitness/agent/internal/remedy"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A writers says what the agent writes to the cluster.
type writers struct {
	repair   conditions.RepairCondition
	remedies remedy.Config
}

func (c Config) writers(hasCluster bool) (w writers, err error) {
	if w.repair, err = conditions.ParseRepairCondition(c.RepairCondition); err != nil {
		return w, fmt.Errorf("--repair-condition: %w", err)
	}
	if w.remedies, err = remedy.ParseConfig(c.Remedy, c.RemedyDryRun, c.RemedyBudget); err != nil {
		return w, err
	}
	if !hasCluster && (w.remedies.IsOn() || w.repair.Type != "") {
		return w, errors.New("--remedy and --repair-condition need the API server: " +
			"run in a cluster or give --kubeconfig, and do not use --kube=off")
	}
	return w, nil
}

// start gives each writer a goroutine, so that none waits for another's retries.
// The watches report through the loop, so a new snapshot is all that need wake them.
func (w writers) start(ctx context.Context, wg *sync.WaitGroup, cluster *watch.Watcher, reporter *events.Reporter, l *loop, log *slog.Logger) {
	follow := func(write func(context.Context, *model.Snapshot) time.Time) {
		changed := l.current.subscribe()
		wg.Go(func() {
			kube.Reconcile(ctx, changed, func(ctx context.Context) time.Time { return write(ctx, l.current.latest()) })
		})
	}
	victims, victimsChanged := conditions.NewPodWriter(cluster, log), l.current.subscribe()
	wg.Go(func() { victims.Run(ctx, l.current.latest, victimsChanged) })
	follow(conditions.NewNodeWriter(cluster, w.repair, log).Write)
	follow(events.NewUnlistedClaims(cluster, reporter.Record, log).Write)
	if w.remedies.IsOn() {
		agent := remedy.Agent{Node: cluster.NodeName, Latest: l.verdicts, Record: reporter.Record, Log: log}
		controller := remedy.NewController(w.remedies, remedy.APIServer{Watcher: cluster}, agent)
		follow(func(ctx context.Context, _ *model.Snapshot) time.Time {
			victims.Flush(ctx)
			return controller.Step(ctx)
		})
	}

	// Events report only what the journal holds, so that a restart repeats none.
	saved := func() *model.Snapshot {
		snapshot := l.saved.latest()
		victims.Flush(ctx)
		return snapshot
	}
	savedChanged := l.saved.subscribe()
	wg.Go(func() { reporter.Run(ctx, saved, savedChanged) })
}

func (l *loop) verdicts() (*model.Snapshot, func(model.Query) model.Verdict) {
	snapshot := l.Snapshot()
	return &snapshot.Snapshot, func(query model.Query) model.Verdict { return snapshot.Judge(query, clock.Uptime()) }
}

// reportSilentProbes tells, once, of each probe that never arrives, until ctx ends.
func reportSilentProbes(ctx context.Context, probes *probetracker.Tracker, reporter *events.Reporter, log *slog.Logger) {
	var told []model.ContainerRef
	kube.Reconcile(ctx, probes.Added(), func(context.Context) time.Time {
		silent, next := probes.Silent(time.Now())
		for _, ref := range silent {
			if !slices.Contains(told, ref) {
				log.Warn("a probe never arrives", "namespace", ref.Namespace, "pod", ref.Pod, "container", ref.Container)
				reporter.Record(silentProbeEvent(ref))
			}
		}
		told = silent
		return next
	})
}

func silentProbeEvent(ref model.ContainerRef) events.Event {
	return events.Event{
		Subject: ref.UID + ref.Container, Reason: api.ReasonProbeSilent,
		Pod: watch.Pod{Namespace: ref.Namespace, Name: ref.Pod, UID: ref.UID},
		Message: fmt.Sprintf("The gpuwitness probe of %s has never reached the agent, so a GPU fault will not restart it. "+
			"Look for a NetworkPolicy that blocks the node's address, or a missing GPUWITNESS_HOST. "+
			"To see which, run the probe's program in that container with `check` in place of `live`.", ref),
	}
}
