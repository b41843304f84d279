package why

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/ranks"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/ras"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

const (
	// rasDeadline bounds all the queries of one question.
	rasDeadline = 90 * time.Second
	// rasGreeting is how long a rank may take to answer at all, with the port-forward to it.
	rasGreeting = 4 * time.Second
	// rasPause lets a job that is at work launch another collective between two reports.
	rasPause = 5 * time.Second
)

// askNCCL asks each of the target's running jobs for its status, where that is safe.
func (g *gatherer) askNCCL(ctx context.Context, givenVersion string) {
	az := newAnalyzer(g.Facts)
	gangs := az.gangsOf(az.podsOf(g.target))
	if len(gangs) == 0 {
		g.Unread = append(g.Unread, "NCCL, which was not asked: "+g.target.String()+" has no pods of a distributed job")
	}
	ctx, cancel := context.WithTimeoutCause(ctx, rasDeadline, fmt.Errorf("no answer in %s", rasDeadline))
	defer cancel()
	for _, gang := range gangs {
		running := slices.DeleteFunc(gang.latestAttempt(), func(p *podAnalyzer) bool { return !p.mainContainer().isRunning() })
		err := g.checkVersions(ctx, running, givenVersion)
		if err == nil {
			running, err = withOwnPort(running)
		}
		if err != nil {
			g.Unread = append(g.Unread, fmt.Sprintf("NCCL in %s, which was not asked: %s", gang.name, err))
		} else if g.NCCL[gang.name], err = g.reportsOf(ctx, running); err != nil {
			g.Unread = append(g.Unread, fmt.Sprintf("NCCL in %s: %s", gang.name, quote(err.Error())))
		}
	}
}

// checkVersions goes by what NCCL printed as it started. An image's NCCL_VERSION is no guide, since PyTorch brings its own.
func (g *gatherer) checkVersions(ctx context.Context, pods []*podAnalyzer, given string) error {
	if len(pods) == 0 {
		return errors.New("none of its pods is running")
	}
	logs := make([]Log, len(pods))
	for i, p := range pods {
		logs[i] = Log{p.pod.Namespace, p.pod.Name, p.mainContainer().Name, false}
	}
	// NCCL refuses to join ranks of different versions, and only some ranks print theirs.
	heads := logs[:min(len(logs), mostAtOnce)]
	printed := make([][]string, len(heads))
	g.forEachLog(heads, func(i int) {
		if head, err := g.client.LogHead(ctx, logs[i].Namespace, logs[i].Pod, logs[i].Container); err == nil {
			printed[i] = ras.VersionsIn(head)
		}
	})
	versions := slices.Concat(printed...)
	for _, log := range logs {
		versions = append(versions, ras.VersionsIn(g.Logs[log])...)
	}
	if given != "" {
		versions = append(versions, given)
	}
	if len(versions) == 0 {
		return errors.New("its version is not in the logs, and a query can crash some. NCCL_DEBUG=VERSION prints it, or give it with --nccl-version")
	}
	for _, version := range versions {
		if err := ras.CheckVersion(version); err != nil {
			return err
		}
	}
	return nil
}

// withOwnPort keeps the pods whose RAS port cannot be another job's, which may have any version.
func withOwnPort(pods []*podAnalyzer) ([]*podAnalyzer, error) {
	pods = slices.DeleteFunc(pods, func(p *podAnalyzer) bool { return p.pod.Spec.HostNetwork && !p.holdsAllGPUs() })
	if len(pods) == 0 {
		return nil, errors.New("its pods are on the host's network without all of a node's GPUs, so a query could reach another job")
	}
	return pods, nil
}

func (p *podAnalyzer) rasPort() int {
	_, text, _ := net.SplitHostPort(p.mainContainer().firstEnv("NCCL_RAS_ADDR"))
	if port, err := strconv.ParseUint(text, 10, 16); err == nil {
		return int(port)
	}
	return ras.DefaultPort
}

// reportsOf asks a second time only if ranks differ: those of a healthy job do at any one moment.
func (g *gatherer) reportsOf(ctx context.Context, pods []*podAnalyzer) (reports []ras.Report, err error) {
	defer g.client.Progress(func() string { return "Asking NCCL in " + show.Count(len(pods), "pod") })()
	client := ras.Client{GreetingTimeout: rasGreeting, ReportTimeout: rasDeadline}
	// Any rank answers for all, and a pod's only rank may be the one that is stopped.
	client.Dial = func(ctx context.Context, attempt int) (io.ReadWriteCloser, error) {
		p := pods[attempt%len(pods)]
		return g.client.Dial(ctx, p.pod, p.rasPort())
	}
	first, err := client.Status(ctx)
	if err != nil {
		return nil, err
	}
	reports = append(reports, first)
	if !ranks.IsUneven(first) {
		return reports, nil
	}
	if err := ras.CheckVersion(first.Version); err != nil {
		return reports, fmt.Errorf("not asked again, since %w", err)
	}
	select {
	case <-ctx.Done():
		return reports, context.Cause(ctx)
	case <-time.After(rasPause):
	}
	second, err := client.Status(ctx)
	if err != nil {
		return reports, err
	}
	return append(reports, second), nil
}
