package agent

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/agent/internal/probetracker"
	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/pace"
	"github.com/gpuwitness/gpuwitness/internal/plain"
	"github.com/gpuwitness/gpuwitness/internal/source/kmsg"
	"github.com/gpuwitness/gpuwitness/internal/source/pcie"
	"github.com/gpuwitness/gpuwitness/internal/source/rdma"
	"github.com/gpuwitness/gpuwitness/internal/xid"
	"github.com/gpuwitness/gpuwitness/nvml"
	"github.com/gpuwitness/gpuwitness/podresources"
)

const (
	// startingDetail is for people. Code reads SourceStatus.Starting.
	startingDetail = "starting"

	firstRetry          = 100 * time.Millisecond
	defaultLongestRetry = 2 * time.Second
	// driverRetry is longer, since each try starts a process and wakes the driver.
	driverRetry = 10 * time.Second
	// After a source has run for steadyRun, its retries start from firstRetry again.
	steadyRun = time.Minute

	catchUpWait = 500 * time.Millisecond
	// backlogWait is within the second that a probe has by default.
	backlogWait = 800 * time.Millisecond
)

// A source is a row of the table of sources. Only Source and name are required.
type source struct {
	model.Source
	name model.SourceName
	// off says why the source does not run. It is empty if it does.
	off          string
	longestRetry time.Duration
	// startsAfter names sources to wait for, for up to catchUpWait.
	startsAfter []model.SourceName
	// hidden leaves it out of /gpus and /metrics, for a source that reports no status.
	hidden bool

	// holdsDriver has the driverManager stop the source whenever the driver must be free.
	// In the meantime, the first such source that works is polled.
	holdsDriver bool
	// releaseWarning is what `gpuwitness release` has to add about it.
	releaseWarning string
}

// sources is the table of sources, and those of them that the agent also calls.
type sources struct {
	table     []source
	pace      *pace.Pace
	kernelLog *kmsg.Log
	kubelet   *podresources.Kubelet
	bus       *pcie.Source
	nics      *rdma.Source
	pids      *pidCache
}

func newSources(config Config, cluster *watch.Watcher, position model.LogPosition, past kmsg.Past) sources {
	p := new(pace.Pace)
	kernelLog := kmsg.New(config.Kmsg, position, past, new(xid.Parser))
	kubelet := podresources.NewKubelet(config.PodResourcesDir, config.DevicePluginsDir)
	bus := pcie.New(config.SysRoot)
	kernelLog.Pace, kubelet.Pace, bus.Pace = p, p, p
	nics := &rdma.Source{
		SysRoot: config.SysRoot, ProcRoot: config.ProcRoot, Pace: p,
		LookUp: func(pid int) *model.Process { return podresources.LookUp(config.ProcRoot, pid) },
	}
	beforeLog := []model.SourceName{model.PCIe, model.RDMA} // they say which devices' lines count
	if position.Empty != 0 {
		// After a restart, the agent must know how the pods changed before it judges the faults that it missed.
		beforeLog = append(beforeLog, model.PodResources, model.Kubernetes)
	}

	// A new source needs one line here.
	table := []source{
		{name: model.KernelLog, Source: kernelLog, off: offBy("--kmsg", config.Kmsg), startsAfter: beforeLog},
		{
			name: model.NVML, Source: &nvml.Library{Path: config.NVMLLibrary, DriverRoot: config.DriverRoot, SysRoot: config.SysRoot, Pace: p},
			off: offBy("--nvml-library", config.NVMLLibrary), longestRetry: driverRetry, holdsDriver: true,
		},
		{
			name: model.DCGM, Source: &nvml.DCGM{Engine: config.DCGM, Path: config.DCGMLibrary, Pace: p},
			off: offBy("--dcgm", config.DCGM), longestRetry: driverRetry, holdsDriver: true,
			releaseWarning: "DCGM's host engine holds the driver too, and the agent does not stop it.",
		},
		{name: model.Kubernetes, Source: cluster, off: whyNoCluster(config, cluster), longestRetry: 30 * time.Second},
		{name: model.PodResources, Source: kubelet},
		{name: model.PCIe, Source: bus},
		{name: model.RDMA, Source: nics},
		{name: model.DriverFiles, Source: nvml.DriverFiles{ProcRoot: config.ProcRoot, SysRoot: config.SysRoot, Pace: p}, hidden: true},
	}
	return sources{table, p, kernelLog, kubelet, bus, nics, newPIDCache(config.ProcRoot, config.Kmsg)}
}

func offBy(flag, value string) string {
	if isOff(value) {
		return flag + "=off"
	}
	return ""
}

func whyNoCluster(config Config, cluster *watch.Watcher) string {
	if cluster != nil {
		return ""
	}
	return cmp.Or(offBy("--kube", config.Kube), kube.ErrNoCluster.Error()) + ": no Events are written"
}

func (s sources) initialStatuses() (statuses []model.SourceStatus) {
	for _, src := range s.table {
		switch {
		case src.hidden:
		case src.off != "":
			statuses = append(statuses, model.SourceStatus{Source: src.name, State: model.SourceOff, Detail: src.off})
		default:
			statuses = append(statuses, model.SourceStatus{Source: src.name, State: model.SourceDown, Detail: startingDetail, Starting: true})
		}
	}
	return statuses
}

// start runs the sources, and returns the manager of those that hold the driver.
func (s sources) start(ctx context.Context, wg *sync.WaitGroup, l *loop, probes *probetracker.Tracker, release model.Moment) *driverManager {
	driver := &driverManager{
		loop: l, known: planInput{releaseUntil: release},
		requests: make(chan chan plan), pollNow: make(chan struct{}, 1),
	}
	for _, gpu := range l.Snapshot().GPUs { // as the journal has them
		s.bus.Include(gpu.PCI)
	}
	s.nics.HasProblem = func() bool {
		return slices.ContainsFunc(l.Snapshot().NICs, func(nic model.NIC) bool { return nic.State >= model.Degraded })
	}
	// This runs on the source's goroutine, and keeps I/O out of the loop.
	driver.report = func(observation model.Observation) {
		driver.observe(observation)
		probes.Observe(observation, time.Now())
		s.pids.resolve(observation)
		l.enqueue(ctx, observation)
		// These ask for fresh readings, which must reach the loop after their cause.
		switch seen := observation.(type) {
		case model.Fault, model.Faults, model.Pod, model.PodGone:
			s.kubelet.Nudge() // who holds what matters now, or has just changed
		case model.DriverLoaded:
			pace.Nudge(driver.pollNow) // which may find a GPU well again
		case model.Inventory:
			for _, device := range seen.Devices {
				s.bus.Include(device.PCI)
			}
		}
	}
	for _, src := range s.table {
		if src.off == "" && src.holdsDriver {
			driver.sources = append(driver.sources, src)
		}
	}
	wg.Go(func() { driver.run(ctx) })
	for _, src := range s.table {
		if src.off == "" && !src.holdsDriver {
			wg.Go(func() {
				awaitSources(ctx, l, catchUpWait, src.startsAfter...)
				src.supervise(ctx, driver.report)
			})
		}
	}
	return driver
}

// awaitSources returns when none of the sources is still starting, or after patience.
func awaitSources(ctx context.Context, l *loop, patience time.Duration, names ...model.SourceName) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	isStarting := func(name model.SourceName) bool { return l.Snapshot().Sources[name].Starting }
	for ctx.Err() == nil && slices.ContainsFunc(names, isStarting) {
		time.Sleep(5 * time.Millisecond)
	}
}

func (s source) statusAfter(err error) model.SourceStatus {
	return model.SourceStatus{Source: s.name, State: model.SourceDown, Detail: plain.Line(err.Error())}
}

// supervise runs the source until ctx ends, and starts it again whenever it returns.
func (s source) supervise(ctx context.Context, report func(model.Observation)) {
	for delay := firstRetry; ; delay = min(2*delay, cmp.Or(s.longestRetry, defaultLongestRetry)) {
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
