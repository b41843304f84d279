package health

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

// tb is what testing.T and rapid.T have in common.
type tb interface {
	Helper()
	Fatalf(format string, args ...any)
}

// A node plays the sources of a node with four GPUs, on a clock of its own.
type node struct {
	t       tb
	tracker *Tracker
	now     model.Moment
	parser  xid.Parser

	hasAPI      bool
	logIsBehind bool
	devices     []model.Device
	pods        []*testPod
	nextID      int

	bootID  string
	journal map[uint64]record.Incident
	news    []*model.Incident
}

// A testPod has one container, "main".
type testPod struct {
	model.Pod
	devices []model.DeviceID
	process model.Process // of its current run
}

func newNode(t tb) *node { return newNodeWith(t, Config{}, true) }

func newNodeWith(t tb, config Config, hasAPI bool) *node {
	n := &node{t: t, hasAPI: hasAPI, journal: map[uint64]record.Incident{}, now: model.Moment{Boot: time.Hour, Wall: time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)}}
	config.IsAlive = func(process model.Process) bool {
		return slices.ContainsFunc(n.pods, func(p *testPod) bool { return p.process == process })
	}
	n.tracker = NewTracker(config, n.now)
	for i := range 4 {
		n.devices = append(n.devices, model.Device{PCI: pci(i), UUID: uuid(i), Index: model.Some(i), Minor: model.Some(3 - i)})
	}
	n.read()
	for _, source := range []model.SourceName{model.KernelLog, model.NVML, model.PodResources} {
		n.set(source, model.SourceOK)
	}
	if hasAPI {
		n.set(model.Kubernetes, model.SourceOK)
	} else {
		n.set(model.Kubernetes, model.SourceOff)
	}
	return n
}

func pci(gpu int) model.PCI { return model.PCI(fmt.Sprintf("0000:%02x:00", 0x10+gpu)) }
func uuid(gpu int) string   { return fmt.Sprint("GPU-", gpu) }

// whole names a GPU, or with a number, one replica of it.
func whole(gpu int, replica ...int) model.DeviceID {
	return model.DeviceID{ID: fmt.Sprint(uuid(gpu), replica), UUID: uuid(gpu), Replica: len(replica) > 0}
}

func (n *node) observe(observation model.Observation) {
	n.tracker.Observe(n.now, observation)
	n.snapshot()
}

func (n *node) snapshot() *Snapshot {
	if n.tracker.works(model.KernelLog) && !n.logIsBehind {
		position := n.tracker.log.Value
		position.Empty = n.now.Boot
		n.tracker.Observe(n.now, position)
	}
	n.news = append(n.news, n.tracker.Advance(n.now)...)
	return n.tracker.Snapshot()
}

func (n *node) set(source model.SourceName, state model.SourceState) {
	n.observe(model.SourceStatus{Source: source, State: state})
}

// wait lets time pass, and wakes the tracker only when it asks, as the agent does.
func (n *node) wait(d time.Duration) {
	end := n.now.Boot + d
	for due, ok := n.tracker.NextDue(); ok && due <= end; due, ok = n.tracker.NextDue() {
		n.now = model.Moment{Boot: due, Wall: n.now.WallAt(due)}
		n.snapshot()
	}
	n.now = model.Moment{Boot: end, Wall: n.now.WallAt(end)}
}

// watch lets time pass while NVML and the kubelet answer, every two seconds.
func (n *node) watch(d time.Duration) {
	for end := n.now.Boot + d; n.now.Boot < end; {
		n.wait(min(2*time.Second, end-n.now.Boot))
		n.read()
		n.list()
	}
}

// read has NVML report n.devices.
func (n *node) read() {
	n.observe(model.Inventory{Source: model.NVML, Began: n.now.Boot, Devices: slices.Clone(n.devices)})
}

func (n *node) list() {
	listed := model.Allocations{Asked: n.now.Boot}
	for _, p := range n.pods {
		for _, id := range p.devices {
			listed.Claims = append(listed.Claims, model.Claim{Container: p.ref(), Device: id})
		}
	}
	n.observe(listed)
}

func (p *testPod) ref() model.ContainerRef {
	return model.ContainerRef{Namespace: p.Namespace, Pod: p.Name, UID: p.UID, Container: "main"}
}

// start runs a pod and lets it settle. startNow does not wait.
func (n *node) start(name string, devices ...model.DeviceID) *testPod {
	p := n.startNow(name, devices...)
	n.wait(2*time.Minute - 4*time.Second)
	n.watch(4 * time.Second)
	return p
}

func (n *node) startNow(name string, devices ...model.DeviceID) *testPod {
	n.nextID++
	p := &testPod{devices: devices, Pod: model.Pod{Namespace: "ml", Name: name, UID: fmt.Sprint("uid-", n.nextID)}}
	n.pods = append(n.pods, p)
	n.restart(p)
	n.list()
	return p
}

// restart ends a pod's run, if it has one, and begins the next.
func (n *node) restart(p *testPod) {
	n.nextID++
	p.process = model.Process{PID: 1000 + n.nextID, Started: n.now.Boot, PodUID: p.UID, ContainerID: fmt.Sprint("run-", n.nextID)}
	second := n.now.Wall.Truncate(time.Second)
	runs := []model.Run{{ContainerID: p.process.ContainerID, Started: second}}
	if len(p.Containers) > 0 {
		previous := p.Containers[0].Runs[len(p.Containers[0].Runs)-1]
		previous.Finished = second
		runs = []model.Run{previous, runs[0]}
	}
	p.Containers = []model.Container{{Name: "main", Runs: runs}}
	if n.hasAPI {
		n.observe(p.Pod)
	}
}

func (n *node) remove(p *testPod) {
	n.pods = slices.DeleteFunc(n.pods, func(other *testPod) bool { return other == p })
	n.observe(model.PodGone{UID: p.UID})
	n.list()
}

// fault returns what the kernel log's reader makes of a line that it reads now.
func (n *node) fault(line string, process *model.Process) model.Fault {
	n.t.Helper()
	fault, ok := n.parser.Parse([]byte(line)).(model.Fault)
	if !ok {
		n.t.Fatalf("no fault in %q", line)
	}
	fault.Window, fault.Process = model.Window{After: n.now.Boot - 100*time.Millisecond, By: n.now.Boot}, process
	fault.Record.Stamp = n.now.Boot
	return fault
}

func (n *node) log(line string) { n.observe(n.fault(line, nil)) }

// xid logs an Xid, for a process or for none.
func (n *node) xid(gpu, code int, process *model.Process, detail ...string) {
	n.observe(n.fault(xidLine(gpu, code, process, detail...), process))
}

func xidLine(gpu, code int, process *model.Process, detail ...string) string {
	who := ""
	if process != nil {
		who = fmt.Sprintf("pid=%d, name=python3, ", process.PID)
	}
	if len(detail) == 0 {
		detail = []string{"Ch 00000008"}
	}
	return fmt.Sprintf("NVRM: Xid (PCI:%s): %d, %s%s", pci(gpu), code, who, strings.Join(detail, ""))
}

// event returns the same Xid as NVML gives it: with no pid and no words.
func (n *node) event(gpu, code int) model.Fault {
	return model.Fault{
		Signal: model.Signal{Kind: model.Xid, Code: code}, Source: model.NVML, PCI: pci(gpu),
		Window: model.Window{After: n.now.Boot - 100*time.Millisecond, By: n.now.Boot},
	}
}

// query is what the exec probe in a pod's current run asks.
func (n *node) query(p *testPod, check model.ProbeKind) model.Query {
	age := (n.now.Boot - p.process.Started).Truncate(time.Second)
	return model.Query{Check: check, Who: p.ref(), Age: model.Some(age)}
}

func (n *node) judge(query model.Query) model.Verdict { return n.snapshot().Judge(query, n.now.Boot) }

func (n *node) want(outcome model.Outcome, query model.Query) {
	n.t.Helper()
	if got := n.judge(query); got.Outcome != outcome {
		n.t.Fatalf("%+v: got %+v, want %s", query, got, outcome)
	}
}

// wantFailed checks that these pods fail their liveness probes, and no others do.
func (n *node) wantFailed(failed ...*testPod) {
	n.t.Helper()
	for _, p := range n.pods {
		if got := n.judge(n.query(p, model.Liveness)); (got.Outcome == model.Fail) != slices.Contains(failed, p) {
			n.t.Fatalf("the liveness of %s is %+v", p.Name, got)
		}
	}
}

func (n *node) gpu(index int) model.GPU {
	n.t.Helper()
	gpus := n.snapshot().GPUs
	return gpus[slices.IndexFunc(gpus, func(g model.GPU) bool { return g.PCI == pci(index) })]
}

func (n *node) wantGPU(index int, state model.State, action model.Action) {
	n.t.Helper()
	if got := n.gpu(index); got.State != state || got.Action != action {
		n.t.Fatalf("GPU %d is %s, %s (%q); want %s, %s", index, got.State, got.Action, got.Reasons, state, action)
	}
}

// wantIncidents checks each incident's cause, count and roles, oldest first.
func (n *node) wantIncidents(want ...string) {
	n.t.Helper()
	var got []string
	for _, incident := range n.snapshot().Incidents {
		words := []string{fmt.Sprintf("%s x%d", incident.Cause.Signal, incident.Count())}
		for _, involved := range incident.Containers {
			words = append(words, involved.Pod+":"+involved.Role.String())
		}
		got = append(got, strings.Join(words, " "))
	}
	if !slices.Equal(got, want) {
		n.t.Fatalf("the incidents are %q, want %q", got, want)
	}
}
