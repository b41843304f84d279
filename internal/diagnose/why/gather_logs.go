package why

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// wantedLogs names the logs that can hold a cause.
func wantedLogs(subjects []*podAnalyzer) (logs []Log) {
	const fewPods = 8
	for _, p := range subjects {
		if _, isSilent := p.nodeUnreachable(); isSilent || p.GivenLog != "" {
			continue
		}
		for _, c := range p.containers {
			log := Log{p.pod.Namespace, p.pod.Name, c.Name, false}
			if c.isRunning() && !c.isInit && (len(subjects) <= fewPods || !c.status.Ready) {
				logs = append(logs, log)
			}
			ended := c.lastEnd()
			hasRun := ended != nil && !isStartError(ended) && ended.StartedAt.Unix() > 0
			if hasRun && (!p.isDone(c) || !c.isInit && len(subjects) <= fewPods) {
				log.Previous = c.status.State.Terminated == nil
				logs = append(logs, log)
			}
		}
	}
	return logs
}

func (g *collector) readLogs(ctx context.Context, subjects []*podAnalyzer) (unread []string) {
	logs := wantedLogs(subjects)
	if len(logs) > mostAtOnce {
		unread, logs = append(unread, show.Count(len(logs)-mostAtOnce, "log")+" of the pods that ended last: ask about such a pod by name"), logs[:mostAtOnce]
	}
	tails, errs := make([]string, len(logs)), make([]error, len(logs))
	var group sync.WaitGroup
	for i, log := range logs {
		group.Go(func() { tails[i], errs[i] = g.readLog(ctx, log) })
	}
	group.Wait()
	for i, log := range logs {
		switch {
		case errs[i] == nil:
			g.Logs[log] = tails[i]
		case apierrors.IsForbidden(errs[i]):
			unread = append(unread, "pods/log in namespace "+log.Namespace+": forbidden")
		default:
			unread = append(unread, fmt.Sprintf("the log of %s/%s: %s", log.Pod, log.Container, quote(errs[i].Error())))
		}
	}
	return unread
}

// readLog tries the other run too: between a crash and the restart, the kubelet may
// already have removed the run that the status calls the previous one.
func (g *collector) readLog(ctx context.Context, log Log) (string, error) {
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
