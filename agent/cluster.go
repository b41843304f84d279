package agent

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A writers says what the agent writes to the cluster.
type writers struct {
	repair kube.RepairCondition
}

func (c Config) writers() (w writers, err error) {
	if w.repair, err = kube.ParseRepairCondition(c.RepairCondition); err != nil {
		return w, fmt.Errorf("--repair-condition: %w", err)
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

	// The victims' condition races with their end, so no Event goes before it.
	afterVictims := func() *model.Snapshot {
		saved := l.saved.latest()
		victims.Write(ctx, l.current.latest())
		return saved
	}
	changed := l.saved.subscribe()
	wg.Go(func() { reporter.Run(ctx, afterVictims, changed) })
}
