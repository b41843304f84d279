package agent

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/rollcall"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/source/kmsg"
	"github.com/gpuwitness/gpuwitness/nvml"
	"github.com/gpuwitness/gpuwitness/podresources"
)

const (
	starting   = model.Starting
	firstRetry = 100 * time.Millisecond
	// A source that ran this long was well, and its next retry is a quick one.
	steadyRun   = time.Minute
	catchUpWait = 500 * time.Millisecond
	// backlogWait is within the second that a probe has by default.
	backlogWait = 800 * time.Millisecond
)

// A source is a model.Source and how to look after it.
type source struct {
	model.Source // nil if it is off
	name         model.SourceName
	whyOff       string
	longestRetry time.Duration
}

type sources struct {
	all         []source
	files       nvml.DriverFiles
	kubelet     *podresources.Kubelet
	pids        *pidCache
	logPosition func() model.LogPosition
}

func newSources(config Config, cluster *kube.Client, kernelLog *kmsg.Log) sources {
	kubelet := podresources.NewKubelet(config.PodResourcesDir, config.DevicePluginsDir)
	log := source{name: model.KernelLog, whyOff: "--kmsg=off", longestRetry: 2 * time.Second}
	if !isOff(config.Kmsg) {
		log.Source = kernelLog
	}
	// Each try starts a process and wakes the driver.
	library := source{name: model.NVML, whyOff: "--nvml-library=off", longestRetry: 10 * time.Second}
	if !isOff(config.NVMLLibrary) {
		library.Source = &nvml.Library{Path: config.NVMLLibrary, DriverRoot: config.DriverRoot, SysRoot: config.SysRoot}
	}
	engine := source{name: model.DCGM, whyOff: "--dcgm=off", longestRetry: 10 * time.Second}
	if !isOff(config.DCGM) {
		engine.Source = &nvml.DCGM{Engine: config.DCGM, Path: config.DCGMLibrary}
	}
	api := source{name: model.Kubernetes, whyOff: "--kube=off: no Events are written", longestRetry: 30 * time.Second}
	if cluster != nil {
		api.Source = cluster
	} else if !isOff(config.Kube) {
		api.whyOff = kube.ErrNoCluster.Error() + ": no Events are written"
	}
	return sources{
		all: []source{
			log, library, engine, api,
			{Source: kubelet, name: model.PodResources, longestRetry: 2 * time.Second},
		},
		files:       nvml.DriverFiles{ProcRoot: config.ProcRoot, SysRoot: config.SysRoot},
		kubelet:     kubelet,
		logPosition: kernelLog.Position,
		pids:        newPIDCache(config.ProcRoot, config.Kmsg),
	}
}

func (s sources) initialStatuses() (statuses []model.SourceStatus) {
	for _, src := range s.all {
		status := model.SourceStatus{Source: src.name, State: model.SourceDown, Detail: starting, Starting: true}
		if src.Source == nil {
			status.State, status.Detail, status.Starting = model.SourceOff, src.whyOff, false
		}
		statuses = append(statuses, status)
	}
	return statuses
}

// start runs the sources, and returns the custodian of those that hold the driver.
func (s sources) start(ctx context.Context, wg *sync.WaitGroup, l *loop, roll *rollcall.Roll, releaseUntil model.Moment) *custodian {
	var c *custodian
	// This runs on the source's goroutine, and keeps I/O out of the loop.
	report := func(observation model.Observation) {
		c.notice(observation)
		roll.Observe(observation, time.Now())
		s.pids.resolve(observation)
		l.enqueue(ctx, observation)
		switch observation.(type) {
		case model.Fault, model.Faults, model.Pod, model.PodGone:
			s.kubelet.Nudge() // who holds what matters now, or has just changed
		case model.DriverLoaded:
			c.pollSoon() // which may find a GPU well again
		}
	}
	c = newCustodian(l, report, releaseUntil)
	for _, src := range s.all {
		switch {
		case src.Source == nil:
		case src.name == model.NVML, src.name == model.DCGM:
			c.children = append(c.children, src)
		default:
			wg.Go(func() {
				if src.name == model.KernelLog && s.logPosition().Empty != 0 {
					// What changed while the agent was away comes before the faults of that time.
					awaitSources(ctx, l, catchUpWait, model.PodResources, model.Kubernetes)
				}
				src.supervise(ctx, report)
			})
		}
	}
	wg.Go(func() { _ = s.files.Watch(ctx, report) }) // it never fails
	wg.Go(func() { c.run(ctx) })
	return c
}

// awaitSources returns when none of the sources is still starting, or after patience.
func awaitSources(ctx context.Context, l *loop, patience time.Duration, names ...model.SourceName) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	isStarting := func(name model.SourceName) bool { return l.Snapshot().Sources[name].Detail == starting }
	for ctx.Err() == nil && slices.ContainsFunc(names, isStarting) {
		time.Sleep(5 * time.Millisecond)
	}
}

func (s source) statusAfter(err error) model.SourceStatus {
	return model.SourceStatus{Source: s.name, State: model.SourceDown, Detail: plain.Line(err.Error())}
}

func (s source) supervise(ctx context.Context, report func(model.Observation)) {
	for delay := firstRetry; ; delay = min(2*delay, s.longestRetry) {
		began := time.Now()
		err := s.Watch(ctx, report)
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			report(s.statusAfter(err))
		}
		if time.Since(began) > steadyRun {
			delay = firstRetry
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay):
		}
	}
}
