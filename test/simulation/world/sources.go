package world

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	pollPeriod = 2 * time.Second
	heartbeat  = 250 * time.Millisecond
	// statusLag is how long a change takes to reach the agent through the API server.
	// The kubelet probes a run only after it has sent its status.
	statusLag = 300 * time.Millisecond
)

// Priorities of /dev/kmsg, whose facility tells who wrote a record.
const (
	kernel    = "4"
	userSpace = "12"
)

// sources is what lies between the node and the agent.
type sources struct {
	life        int // counts the agent's processes; zero while there is none
	lives       int
	frozenTill  model.Uptime
	stalledTill map[model.SourceName]model.Uptime
	isUp        map[model.SourceName]bool // as the agent has been told

	ring     []record
	sequence int
	read     int // records of the ring
	loses    int // so many of the next records are overwritten unread

	events      []event // that NVML has queued
	eventsEmpty model.Uptime
	lastList    model.Uptime // when NVML last listed processes
	samples     []event      // that DCGM holds
	sampled     int
	dcgmBusy    model.Window // its queue was empty before, and is again after

	unpublished  []*pod
	disturbances []disturbance
	wallStepped  bool
}

type record struct {
	text string
	told *told
}

type event struct {
	model.Fault
	fault *fault
}

func (n *node) isAwake() bool { return n.life != 0 && n.now >= n.frozenTill }

func (n *node) answers(source model.SourceName) bool {
	return n.isAwake() && n.now >= n.stalledTill[source]
}

// every repeats something for as long as the agent's process lives.
func (n *node) every(first, period time.Duration, do func()) {
	life := n.life
	var again func()
	again = func() {
		if n.life == life {
			do()
			n.after(period, again)
		}
	}
	n.after(first, again)
}

func (n *node) startAgent(journalLost bool) {
	n.lives++
	n.life, n.frozenTill, n.read, n.events, n.isUp = n.lives, 0, 0, nil, map[model.SourceName]bool{}
	n.pace = pace{}
	if n.stalledTill == nil {
		n.stalledTill = map[model.SourceName]model.Uptime{}
		n.printk(kernel, "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  "+n.driverVersion()+"  Mon Jan  5 10:00:00 UTC 2026", nil)
	}
	n.say("the agent starts; its journal is lost: %t", journalLost)
	n.tick()
	n.agent.Start(n.lookUp, journalLost)
	files := model.Inventory{Source: model.DriverFiles, DriverVersion: n.driverVersion()}
	for _, g := range n.gpus {
		files.Devices = append(files.Devices, model.Device{PCI: g.pci, UUID: g.uuid, Minor: model.Some(g.index)})
	}
	n.agent.Observe(files)
	for _, source := range [...]struct {
		name   model.SourceName
		isOn   bool
		period time.Duration
		poll   func()
	}{
		{model.KernelLog, n.Log, heartbeat, n.pollLog},
		{model.NVML, n.NVML, pollPeriod, n.pollNVML},
		{model.DCGM, n.DCGM, time.Second, n.pollDCGM},
		{model.PodResources, true, pollPeriod, n.pollKubelet},
		{model.Kubernetes, n.API, pollPeriod, n.readPods},
	} {
		status := model.SourceStatus{Source: source.name, State: model.SourceOff}
		if source.isOn {
			status.State, status.Starting = model.SourceDown, true
			first := n.upTo(1500 * time.Millisecond)
			n.stalledTill[source.name] = max(n.stalledTill[source.name], n.now+first)
			n.every(first, source.period, source.poll)
		}
		n.agent.Observe(status)
	}
	n.disturb(absence, 1500*time.Millisecond)
}

func (n *node) driverVersion() string { return strconv.Itoa(n.Driver) + ".10.01" }

func (n *node) setUp(source model.SourceName, isUp bool) {
	if n.isUp[source] != isUp && n.isAwake() {
		n.isUp[source] = isUp
		n.agent.Observe(model.SourceStatus{Source: source, State: map[bool]model.SourceState{true: model.SourceOK, false: model.SourceDown}[isUp]})
	}
}

func (n *node) printk(priority, text string, t *told) {
	n.sequence++
	if t != nil && (t.code == 79 || t.code == 119 || t.code == 120) { // see DcgmKmsgReader
		n.sample(event{model.Fault{Signal: model.Signal{Kind: model.Xid, Code: t.code}, PCI: t.fault.gpu.pci}, t.fault})
	}
	if n.loses > 0 {
		n.loses--
		n.say("lost: %s", text)
		n.disturb(overrun, 0)
		return
	}
	n.say("log: %s", text)
	stamp := n.now - n.Lag + n.now/1e6*time.Duration(n.Drift)
	n.ring = append(n.ring, record{priority + "," + strconv.Itoa(n.sequence) + "," + strconv.FormatInt(stamp.Microseconds(), 10) + ",-;" + text, t})
	n.after(n.upTo(2*time.Millisecond), n.readLog)
}

func (n *node) readLog() {
	if !n.Log || !n.answers(model.KernelLog) {
		return
	}
	var texts []string
	for _, r := range n.ring[n.read:] {
		texts = append(texts, r.text)
		n.noteRead(r.told)
	}
	n.read, n.logLooked = len(n.ring), n.now
	n.agent.ReadLog(texts)
	n.setUp(model.KernelLog, true)
	if len(texts) > 0 {
		n.after(n.upTo(heartbeat), n.askKubelet)
	}
}

func (n *node) raiseEvent(f *fault, signal model.Signal, instance int) {
	e := event{model.Fault{Signal: signal, PCI: f.gpu.pci}, f}
	if instance != 0 && !f.isWhole {
		e.GPUInstance, e.ComputeInstance = model.Some(instance), model.Some(0)
	}
	if signal.Kind == model.Xid {
		n.sample(e)
	}
	if n.life != 0 && n.isUp[model.NVML] { // there is no replay for a listener that comes later
		if len(n.events) == 0 && n.answers(model.NVML) && !n.isCalm {
			n.eventsEmpty = n.now - n.upTo(2*heartbeat)
		}
		n.events = append(n.events, e)
		if !n.isCalm {
			n.after(n.upTo(2*time.Millisecond), n.readEvents)
		}
	}
}

func (n *node) readEvents() {
	if !n.answers(model.NVML) {
		return
	}
	for _, e := range n.events {
		e.Source, e.Window = model.NVML, model.Window{After: n.eventsEmpty, By: n.now}
		n.say("NVML: %s on %s", e.Signal, e.PCI)
		n.noteEvent(e)
		n.agent.Observe(e.Fault)
	}
	n.events, n.eventsEmpty = nil, n.now
}

func (n *node) readNVML() {
	if !n.answers(model.NVML) {
		return
	}
	n.readEvents()
	inventory := model.Inventory{Source: model.NVML, Began: n.now, DriverVersion: n.driverVersion()}
	for _, g := range n.gpus {
		device := n.describe(g)
		for _, p := range n.processes {
			if p.on.gpu == g && p.end == 0 && !g.isDead() {
				p.listedAt = cmp.Or(p.listedAt, n.now)
				device.Users = append(device.Users, model.User{PID: p.pid, Process: n.lookUp(p.pid), MPSClient: p.server != nil})
			}
		}
		inventory.Devices = append(inventory.Devices, device)
	}
	n.lastList, n.nvmlRead, n.listed = n.now, n.now, n.onGPUs()
	n.agent.Observe(inventory)
	n.setUp(model.NVML, true)
}

func (n *node) describe(g *gpu) model.Device {
	device := model.Device{PCI: g.pci, UUID: g.uuid, Index: model.Some(g.index), Minor: model.Some(g.index)}
	if g.isDead() && g.recovery != model.RecoveryReset || g.isDead() && g.outage.code == 79 {
		device.Lost, device.Unresponsive = g.outage.code == 79, g.outage.code != 79
		return device
	}
	device.Readings.Recovery = model.Some(g.recovery)
	device.InstancesUnknown, device.UsersUnknown = g.recovery == model.RecoveryReset, g.isDead()
	if n.Sharing != MIG { // which hides the remapped rows
		device.Readings.Repairs.Pending = model.Some(g.remapPending)
	} else if !device.InstancesUnknown {
		for _, s := range g.slots {
			device.Instances = append(device.Instances, model.Instance{UUID: s.id.ID, GPUInstance: s.instance})
		}
	}
	return device
}

// sample has DCGM store an Xid. It takes one from the driver's queue each second: see DcgmCacheManager.
func (n *node) sample(e event) {
	if !n.DCGM {
		return
	}
	if n.dcgmBusy.By < n.now {
		n.dcgmBusy = model.Window{After: n.now - time.Second, By: n.now}
	}
	e.Source, e.Window = model.DCGM, n.dcgmBusy
	n.dcgmBusy.By += time.Second
	n.keepBusy(n.dcgmBusy.By - n.now)
	n.samples = append(n.samples, e)
}

func (n *node) readDCGM() {
	if !n.answers(model.DCGM) {
		return
	}
	for ; n.sampled < len(n.samples) && n.samples[n.sampled].Window.By <= n.now; n.sampled++ {
		e := n.samples[n.sampled]
		e.Historic = !n.isUp[model.DCGM]
		n.say("DCGM: %s on %s", e.Signal, e.PCI)
		n.noteEvent(e)
		n.agent.Observe(e.Fault)
	}
	if n.dcgmLooked = n.now; !n.NVML && !n.restsSince(n.dcgmRead, calmPeriod) {
		n.dcgmRead = n.now
		inventory := model.Inventory{Source: model.DCGM, Began: n.now, DriverVersion: n.driverVersion()}
		for _, g := range n.gpus {
			inventory.Devices = append(inventory.Devices, n.describe(g))
		}
		n.agent.Observe(inventory)
	}
	n.setUp(model.DCGM, true)
}

func (n *node) askKubelet() {
	if !n.answers(model.PodResources) {
		return
	}
	answer := model.Allocations{Asked: n.now, SameUntil: n.sameUntil}
	n.kubeletAsked, n.sameUntil = n.now, 0
	for _, p := range n.pods {
		for _, c := range p.containers {
			for _, s := range c.listed {
				ref := model.ContainerRef{Namespace: "ml", Pod: p.name, Container: c.name}
				if !s.id.IsDRA() { // the checkpoint has only a device plugin's
					ref.UID = p.uid
				}
				if !p.gone {
					answer.Claims = append(answer.Claims, model.Claim{Container: ref, Device: s.id})
				}
			}
		}
	}
	n.agent.Observe(answer)
	n.setUp(model.PodResources, true)
}

func (n *node) publish(p *pod) {
	n.after(n.upTo(statusLag), func() {
		if !slices.Contains(n.unpublished, p) {
			n.unpublished = append(n.unpublished, p)
		}
		n.readPods()
	})
}

func (n *node) readPods() {
	if !n.API {
		return
	}
	if !n.answers(model.Kubernetes) {
		n.setUp(model.Kubernetes, false)
		return
	}
	if !n.isUp[model.Kubernetes] {
		n.agent.Observe(model.Node{MPS: n.Sharing == MPS})
		n.unpublished = slices.Clone(n.pods)
	}
	for _, p := range n.unpublished {
		n.sendPod(p)
	}
	if len(n.unpublished) > 0 {
		n.after(n.upTo(heartbeat), n.askKubelet)
	}
	n.unpublished = nil
	n.setUp(model.Kubernetes, true)
}

func (n *node) sendPod(p *pod) {
	if p.gone {
		n.agent.Observe(model.PodGone{UID: p.uid})
		return
	}
	status := model.Pod{Namespace: "ml", Name: p.name, UID: p.uid, Owner: model.Owner{Kind: p.owner, Name: p.name}, Fractional: p.isFractional}
	grants := model.DRAGrants{PodUID: p.uid, Devices: map[string][]string{}}
	for _, c := range p.containers {
		listed := model.Container{Name: c.name}
		for _, r := range c.runs[max(len(c.runs)-2, 0):] {
			listed.Runs = append(listed.Runs, model.Run{ContainerID: r.id, Started: r.started, Finished: r.finished})
		}
		status.Containers = append(status.Containers, listed)
		if grants.Devices[c.name] = nil; c.holds {
			grants.Devices[c.name] = []string{c.uses.id.ID}
		}
	}
	n.agent.Observe(status)
	if n.ReadsClaims && (n.Sharing == DRA || n.Sharing == DRAWithMPS) {
		n.agent.Observe(grants)
	}
}
