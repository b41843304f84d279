package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/remedy"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A writers says what the agent writes to the cluster.
type writers struct {
	node     string
	repair   kube.RepairCondition
	remedies remedy.Config
}

func (c Config) writers(hasCluster bool) (w writers, err error) {
	w.node = c.NodeName
	if w.repair, err = kube.ParseRepairCondition(c.RepairCondition); err != nil {
		return w, fmt.Errorf("--repair-condition: %w", err)
	}
	if w.remedies, err = remedy.ParseConfig(c.Remedy, c.RemedyDryRun, c.RemedyBudget); err != nil {
		return w, err
	}
	if !hasCluster && (w.remedies.IsOn() || w.repair.Type != "") {
		return w, errors.New("--remedy and --repair-condition need the API server: run in a cluster or give --kubeconfig, and do not use --kube=off")
	}
	return w, nil
}

// start gives each writer a goroutine, so that none waits for another's retries.
// The watches report through the loop, so a new snapshot is all that need wake them.
func (w writers) start(ctx context.Context, wg *sync.WaitGroup, cluster *kube.Client, reporter *kube.Reporter, l *loop, log *slog.Logger) {
	follow := func(write func(context.Context, *model.Snapshot) time.Time) {
		changed := l.current.subscribe()
		wg.Go(func() {
			kube.Reconcile(ctx, changed, func(ctx context.Context) time.Time { return write(ctx, l.current.latest()) })
		})
	}
	victims := kube.NewPodConditions(cluster, log)
	follow(victims.Write)
	follow(kube.NewNodeConditions(cluster, w.repair, log).Write)
	follow(kube.NewUnlistedClaims(cluster, reporter.Tell, log).Write)
	if w.remedies.IsOn() {
		controller := remedy.NewController(w.remedies, cluster, remedy.Agent{Node: w.node, Latest: l.verdicts, Tell: reporter.Tell, Log: log})
		follow(func(ctx context.Context, snapshot *model.Snapshot) time.Time {
			victims.Write(ctx, snapshot) // before an eviction ends them
			return controller.Step(ctx)
		})
	}

	// The victims' condition races with their end, so no Event goes before it.
	afterVictims := func() *model.Snapshot {
		saved := l.saved.latest()
		victims.Write(ctx, l.current.latest())
		return saved
	}
	changed := l.saved.subscribe()
	wg.Go(func() { reporter.Run(ctx, afterVictims, changed) })
}

func (l *loop) verdicts() (*model.Snapshot, func(model.Query) model.Verdict) {
	snapshot := l.Snapshot()
	return &snapshot.Snapshot, func(query model.Query) model.Verdict { return snapshot.Judge(query, clock.Uptime()) }
}
