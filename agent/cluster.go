package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/conditions"
	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/remedy"
	"github.com/gpuwitness/gpuwitness/agent/internal/restart"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/budget"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/podresources"
)

// A writers says what the agent writes to the cluster, and does to its pods.
type writers struct {
	repair   conditions.RepairCondition
	remedies remedy.Config
	onFault  api.OnFault
	restarts restart.Config
	procRoot string
}

func (c Config) writers() (w writers, err error) {
	if w.repair, err = conditions.ParseRepairCondition(c.RepairCondition); err != nil {
		return w, fmt.Errorf("--repair-condition: %w", err)
	}
	size, err := budget.ParseSize(c.RemedyBudget)
	if err != nil {
		return w, fmt.Errorf("--remedy-budget: %w", err)
	}
	w.remedies, err = remedy.ParseConfig(c.Remedy, remedy.Config{DryRun: c.RemedyDryRun, Budget: size, StatusTaint: c.RemedyStatusTaint})
	if err != nil {
		return w, err
	}
	if w.onFault, err = api.ParseOnFault(cmp.Or(c.OnFault, string(api.OnFaultNone))); err != nil {
		return w, fmt.Errorf("--on-fault: %w", err)
	}
	if w.onFault == api.OnFaultEvict && !w.remedies.Evict {
		return w, errors.New("--on-fault=evict needs --remedy=evict")
	}
	w.procRoot = c.ProcRoot
	w.restarts = restart.Config{
		Socket: c.CRISocket, NoRuntime: isOff(c.CRISocket), DryRun: c.RemedyDryRun, Evicts: w.remedies.Evict,
		StateDir: c.StateDir, BootID: bootID(c.ProcRoot),
	}
	return w, nil
}

func (w writers) workWithoutCluster() error {
	const cure = "run in a cluster or give --kubeconfig, and do not use --kube=off"
	switch {
	case w.remedies.IsOn() || w.repair.Type != "":
		return errors.New("--remedy and --repair-condition need the API server: " + cure)
	case w.onFault.Restarts():
		return errors.New("--on-fault=restart needs the API server, to see which pods are exempt: " + cure)
	default:
		return nil
	}
}

// start gives each writer a goroutine, so that none waits for another's retries.
// The watches report through the loop, so a new snapshot is all that need wake them.
func (w writers) start(
	ctx context.Context, wg *sync.WaitGroup, cluster *watch.Watcher, reporter *events.Reporter, l *loop, log *slog.Logger,
) *restart.Controller {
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
	report := func(observation model.Observation) { l.enqueue(ctx, observation) }
	agent := remedy.Agent{Node: cluster.NodeName, Latest: l.verdicts, Record: reporter.Record, Report: report, Log: log}
	for _, controller := range remedy.NewControllers(w.remedies, remedy.APIServer{Watcher: cluster}, agent) {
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

	restarts := restart.NewController(w.restarts, cluster, restart.Agent{
		Node: cluster.NodeName, Snapshot: l.Snapshot, Save: l.save, MarkVictims: victims.Flush,
		RunStarts: func(podUID string) map[string]model.Uptime { return podresources.RunStarts(w.procRoot, podUID) },
		Report:    report, Record: reporter.Record, Log: log,
	})
	snapshots := l.current.subscribe()
	wg.Go(func() { restarts.Run(ctx, snapshots) })
	return restarts
}
