// Package health turns observations into verdicts and incidents.
//
// It does no I/O and reads no clock: the caller says what time it is. Whatever
// it cannot establish counts in the workload's favour.
//
// A fault goes from faults.go, which counts it and opens its incident, to blame.go and
// wholegpu.go, which find whom it hit. That leaves an impact on its GPU, from which
// verdict.go answers probes. What lasts for a while is no fault but a problem: checks.go
// declares the kinds, and problems.go keeps those that are active.
package health

import (
	"maps"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/health/deviceplugin"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// Config is what a Tracker needs to be told.
type Config struct {
	NodeName string
	Policy   xid.Policy
	// FailOn is the default of probes that name none.
	FailOn model.FailOn
	// BootID tells this boot from the others in the journal.
	BootID string
	// MaxIncidents bounds the incidents that are kept. Zero keeps all.
	MaxIncidents int
	// IsAlive reports whether a process is still running. A Snapshot calls it, on the
	// asker's goroutine, to date a run that gives no age while the API server is away.
	IsAlive func(model.Process) bool
}

// A Tracker holds the state of one node. One goroutine must own it; what it
// publishes through Snapshot may go to any.
type Tracker struct {
	config Config
	began  model.Uptime
	now    model.Moment
	// wallSteady is since when the wall clock is known not to have stepped.
	wallSteady model.Uptime

	sources  map[model.SourceName]model.SourceStatus
	problems problemSet

	driverVersion string
	gpus          []*gpu
	enumerated    bool // NVML or DCGM has listed the GPUs
	remembered    int  // how many the journal knew

	log          model.Optional[model.LogPosition]
	logGap       model.Optional[instant] // the latest
	rejudging    bool
	lastLateLine model.Uptime // when a fault's line was last read late
	// resumed is when the journal was last written, if that was in this boot.
	resumed model.Optional[model.Uptime]
	// inHistory holds while old lines are read, of which later ones may undo the effect.
	inHistory bool

	// changed is set by whatever alters the stored state, and lasts until noteChange.
	changed, unsaved     bool
	lastChange, lastSave model.Uptime

	workloads
	network
	incidents incidents
	episodes  []model.Episode // oldest first

	plugin     deviceplugin.Watch
	scheduling model.Scheduling
	pausedBy   string

	deferred     []deferredFault
	attributions []*attribution
	escalations  []*escalation
	drills       []drill
	stalls       map[string]*stallWatch // by pod UID
	nodeImpacts  impacts                // as a pod that owns the whole node sees them
}

// NewTracker returns a Tracker that has seen nothing yet.
func NewTracker(config Config, now model.Moment) *Tracker {
	return &Tracker{
		config:     config,
		began:      now.Boot,
		now:        now,
		wallSteady: now.Boot,
		lastChange: now.Boot,
		sources:    map[model.SourceName]model.SourceStatus{},
		problems:   problemSet{},
		stalls:     map[string]*stallWatch{},
		workloads:  newWorkloads(),
		network:    newNetwork(),
		incidents:  newIncidents(config.MaxIncidents, config.BootID),
	}
}

// Observe takes in one observation.
func (t *Tracker) Observe(now model.Moment, observation model.Observation) {
	t.advance(now)
	defer t.noteChange()
	switch observation.(type) {
	case model.SourceStatus, model.LogPosition, model.Inventory, model.SameUsers, model.Allocations, model.Node, model.Attachment, model.Results,
		model.BusReading, model.NICReading, model.NICUsers, model.NICClaims, model.Pod:
		// These are routine, and say when they change anything.
	default:
		t.changed = true
	}
	switch seen := observation.(type) {
	case model.SourceStatus:
		t.observeStatus(seen)
	case model.LogPosition:
		t.observePosition(seen)
	case model.LogGap:
		t.logGap = model.Some(instant{model.Window{By: seen.By}, model.Some(seen.Before)})
	case model.NoAnswer:
		t.observeNoAnswer(seen)
	case model.DRAGrants:
		t.observeDRAGrants(seen)
	case model.Drill:
		t.startDrill(seen)
	case model.Clear:
		t.observeClear(seen)
	case model.PodList:
		t.keepOnlyPods(seen.UIDs)
	case model.Fault:
		t.observeFault(seen)
	case model.Faults:
		for _, fault := range seen {
			t.observeFault(fault)
		}
	case model.Announcement:
		t.observeAnnouncement(seen)
	case model.DriverLoaded:
		t.observeDriverLoad(seen)
	case model.Inventory:
		t.observeInventory(seen)
	case model.SameUsers:
		t.observeSameUsers(seen)
	case model.Allocations:
		t.observeAllocations(seen)
		t.observeRegistration(seen)
	case model.Pod:
		t.observePod(seen)
	case model.PodGone:
		t.forgetPod(seen.UID)
	case model.Node:
		t.observeNode(seen)
	case model.Results:
		t.observeResults(seen)
	case model.BusReading:
		t.observeBus(seen)
	case model.NICReading:
		t.observeNICs(seen)
	case model.NICUsers:
		t.nicUsers = seen
	case model.NICClaims:
		t.nicClaims = seen
	}
}

// Advance draws the conclusions that are due. It returns the incidents whose verdict
// has been reached since the last call.
func (t *Tracker) Advance(now model.Moment) (news []*model.Incident) {
	t.advance(now)
	t.confirmByFiles()
	t.grantDevices()
	t.releaseDeferred()
	t.settleEscalations()
	t.decideAttributions()
	t.assignRoles()
	t.noteNewestRun()
	t.checkBus()
	t.checkNICs()
	t.checkLogProblems()
	t.assessGPUs()
	for _, g := range t.gpus {
		t.checkOffer(g)
	}
	t.checkNode()
	t.checkStalls()
	t.forgetPodProblems()
	t.followIncidents()
	t.followProblems()
	t.incidents.publish()
	t.noteChange()
	return t.takeNews()
}

// Snapshot returns all that was known at the last Advance. It changes nothing.
func (t *Tracker) Snapshot() *Snapshot {
	return &Snapshot{
		Snapshot: model.Snapshot{
			Sources: maps.Clone(t.sources), DriverVersion: t.driverVersion, Unresolved: t.unresolved,
			GPUs:      record.Each(t.gpus, t.describeGPU),
			Incidents: record.Each(t.incidents.all, func(i *incident) *model.Incident { return i.published }),
			NICs:      t.describeNICs(),
			Problems:  t.describeProblems(),
			Episodes:  t.episodes,
			Plugin:    t.plugin.Describe(t.pluginsNode()),
			Blindness: t.blindness(),
		},
		failOn: t.config.FailOn, whyBlind: t.whyBlind(), isAlive: t.config.IsAlive, hasNoAPI: t.isTurnedOff(model.Kubernetes),
		targets: t.describeTargets(), wholeNode: t.describeWholeNode(), formerHolders: t.describeFormerHolders(),
	}
}

// NextDue returns when Advance next has a verdict to reach, with nothing new observed.
func (t *Tracker) NextDue() (due model.Uptime, ok bool) {
	consider := func(at model.Uptime) {
		if !ok || at < due {
			due, ok = at, true
		}
	}
	for _, waiting := range t.deferred {
		consider(max(waiting.lineDue(), t.now.Boot+logPoll))
	}
	for _, waiting := range t.escalations {
		consider(waiting.nextLook(t.now.Boot))
	}
	for _, waiting := range t.attributions {
		if waiting.due > t.now.Boot {
			consider(waiting.due)
		} else { // it waits for a source's answer, which brings a snapshot anyway
			consider(t.now.Boot + promptly)
		}
	}
	for _, waiting := range t.incidents.unlogged {
		if waiting.newsDue > t.now.Boot { // if not, it waits for an attribution
			consider(waiting.newsDue)
		}
	}
	return due, ok
}

func (t *Tracker) observeStatus(status model.SourceStatus) {
	t.changed = t.changed || status != t.sources[status.Source]
	t.sources[status.Source] = status
	t.inHistory = t.inHistory && status.Source != model.KernelLog
	if status.Source == model.DCGM && t.isTurnedOff(model.DCGM) {
		for _, g := range t.gpus {
			g.forgetAlerts()
		}
	}
	if status.Source == model.RDMA && status.State == model.SourceDown {
		t.forgetCounts()
	}
	if status.Source == model.Kubernetes && status.State == model.SourceOff {
		t.keepOnlyPods(nil) // nothing would ever say that they are gone
	}
}

func (t *Tracker) observeClear(order model.Clear) {
	if order.NIC != "" {
		t.clearNIC(order.NIC)
		return
	}
	if g := t.findGPU(func(g *gpu) bool { return g.Name().ID() == order.GPU }); g != nil {
		t.acceptBus(model.PCIFunction(g.PCI.BusID()))
		clear(g.linkErrors)
	}
	t.clear(order.GPU)
}

func (t *Tracker) advance(now model.Moment) {
	const tolerance = 500 * time.Millisecond
	if step := now.Wall.Sub(t.now.WallAt(now.Boot)); step.Abs() > tolerance {
		t.wallSteady = now.Boot
	}
	t.now = now
}

func (t *Tracker) works(source model.SourceName) bool {
	return t.sources[source].State == model.SourceOK
}

// isReleased reports whether the libraries are off only for a while, and on purpose.
func (t *Tracker) isReleased() bool {
	return t.sources[model.NVML].Released || t.sources[model.DCGM].Released
}

// isTurnedOff reports whether the operator has configured a source away.
func (t *Tracker) isTurnedOff(source model.SourceName) bool {
	return t.sources[source].State == model.SourceOff && !t.sources[source].Released
}

// awaitsPods reports whether the API server is away, and may know pods that the agent does not.
func (t *Tracker) awaitsPods() bool { return t.sources[model.Kubernetes].State == model.SourceDown }
