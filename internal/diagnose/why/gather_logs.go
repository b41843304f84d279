package why

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// wantedLogs names the logs that can hold a cause.
func wantedLogs(subjects []*podAnalyzer) (logs []Log) {
	const fewPods = 8
	isGang := slices.ContainsFunc(subjects, (*podAnalyzer).isRankAtWork)
	for _, p := range subjects {
		if _, isSilent := p.nodeUnreachable(); isSilent || p.GivenLog != "" || p.SavedLogs != nil {
			continue
		}
		for _, c := range p.containers {
			log := Log{p.pod.Namespace, p.pod.Name, c.Name, false}
			isWanted := len(subjects) <= fewPods || isGang && c.Name == p.mainContainer().Name
			if c.isRunning() && !c.isInit && (isWanted || !c.status.Ready) {
				logs = append(logs, log)
			}
			ended := c.lastEnd()
			hasRun := ended != nil && !isStartError(ended) && ended.StartedAt.Unix() > 0
			if hasRun && (!p.isDone(c) || !c.isInit && isWanted) {
				log.Previous = c.status.State.Terminated == nil
				logs = append(logs, log)
			}
		}
	}
	return logs
}

func (g *gatherer) readLogs(ctx context.Context, subjects []*podAnalyzer) (unread []string) {
	logs := wantedLogs(subjects)
	if limit := limitFor(subjects); len(logs) > limit {
		unread, logs = append(unread, show.Count(len(logs)-limit, "log")+" of the pods that ended last: ask about such a pod by name"), logs[:limit]
	}
	tails, errs := make([]string, len(logs)), make([]error, len(logs))
	g.forEachLog(logs, func(i int) {
		tails[i], errs[i] = g.readLog(ctx, logs[i])
		// Among hundreds, one is likely to be slow, and without it no silent rank can be named.
		if len(logs) > mostAtOnce && errors.Is(errs[i], context.DeadlineExceeded) {
			tails[i], errs[i] = g.readLog(ctx, logs[i])
		}
	})
	const mostErrors = 8
	failures := 0
	for i, log := range logs {
		switch {
		case errs[i] == nil:
			g.Logs[log] = tails[i]
		case apierrors.IsForbidden(errs[i]):
			unread = append(unread, "pods/log in namespace "+log.Namespace+": forbidden")
		default:
			if failures++; failures <= mostErrors {
				unread = append(unread, fmt.Sprintf("the log of %s/%s: %s", log.Pod, log.Container, quote(errs[i].Error())))
			}
		}
	}
	if failures > mostErrors {
		unread = append(unread, show.Count(failures-mostErrors, "more log"))
	}
	return unread
}

// forEachLog calls read for some logs at a time, and shows how far it has come.
func (g *gatherer) forEachLog(logs []Log, read func(i int)) {
	var done atomic.Int64
	defer g.client.Progress(func() string { return fmt.Sprintf("Reading the logs: %d of %d", done.Load(), len(logs)) })()
	var group errgroup.Group
	group.SetLimit(mostAtOnce)
	for i := range logs {
		group.Go(func() error {
			defer done.Add(1)
			read(i)
			return nil
		})
	}
	_ = group.Wait() // read keeps its own errors
}

// readLog tries the other run too: between a crash and the restart, the kubelet may
// already have removed the run that the status calls the previous one.
func (g *gatherer) readLog(ctx context.Context, log Log) (string, error) {
	const removed = "unable to retrieve container logs"
	tail, err := g.client.LogTail(ctx, log.Namespace, log.Pod, log.Container, log.Previous)
	if err == nil && strings.HasPrefix(tail, removed) {
		tail, err = g.client.LogTail(ctx, log.Namespace, log.Pod, log.Container, !log.Previous)
	}
	if strings.HasPrefix(tail, removed) {
		return "", errors.New("the kubelet no longer has it")
	}
	return tail, err
}
