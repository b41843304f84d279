package agent

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/events"
	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/probetracker"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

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
