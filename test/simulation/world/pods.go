package world

import (
	"slices"
	"strconv"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A slot is what the kubelet hands out: a GPU, a replica of one, or a MIG device.
type slot struct {
	gpu      *gpu
	instance int // 0 without MIG
	id       model.DeviceID
}

type pod struct {
	name, uid  string
	owner      string // its kind
	containers []*container
	// isFractional marks a pod whose GPU another pod holds for it.
	isFractional bool
	deleted      bool
	gone         bool // the kubelet has let its devices go
}

type container struct {
	name   string
	pod    *pod
	uses   *slot  // where its processes run
	holds  bool   // that slot is its own
	listed []slot // what podresources says of it
	idles  bool   // it starts no process on the GPU by itself
	// asksByName marks an httpGet probe, which sends neither UID nor age.
	asksByName bool
	runs       []*run
}

type run struct {
	id                string
	container         *container
	start, end        model.Uptime
	started, finished time.Time
	stopping          bool
	truth
}

func (r *run) String() string { return r.container.pod.name + "/" + r.container.name + "#" + r.id }

var podNames = []string{"web-0", "web-1", "train-0", "train-1", "batch"}

func (n *node) addGPUs() {
	for i := range n.gpus {
		number := strconv.Itoa(i)
		g := &gpu{index: i, pci: model.PCI("0000:1" + number + ":00"), uuid: "GPU-" + number}
		n.gpus[i] = g
		whole := slot{gpu: g, id: model.DeviceID{Resource: "nvidia.com/gpu", ID: g.uuid, UUID: g.uuid}}
		claimed := slot{gpu: g, id: model.DeviceID{Resource: model.DRADriver, ID: "gpu-" + number, Minor: model.Some(i), Replica: true}}
		for _, share := range [...]int{1, 2, 3} {
			part, suffix := whole, strconv.Itoa(share)
			switch n.Sharing {
			case TimeSliced, MPS:
				part.id.ID, part.id.Replica = g.uuid+"::"+suffix, true
			case MIG:
				part.instance, part.id = share, model.DeviceID{Resource: "nvidia.com/mig-2g.20gb", ID: "MIG-" + number + suffix, InstanceUUID: "MIG-" + number + suffix}
			case DRA, DRAWithMPS:
				part = claimed
			}
			if share == 1 || n.Sharing != Exclusive && n.Sharing != DRA {
				g.slots = append(g.slots, part)
			}
		}
	}
	n.addSystemPods()
}

// addSystemPods adds what each way of sharing brings with it.
func (n *node) addSystemPods() {
	system := func(name, owner string, listed ...slot) *container {
		p := &pod{name: name, uid: "uid-" + name, owner: owner}
		p.containers = []*container{{name: "main", pod: p, listed: listed, idles: true}}
		n.pods = append(n.pods, p)
		n.startRun(p.containers[0])
		return p.containers[0]
	}
	for _, g := range n.gpus {
		number := strconv.Itoa(g.index)
		switch n.Sharing {
		case MPS, DRAWithMPS:
			daemon := system("mps-"+number, map[Sharing]string{MPS: "DaemonSet", DRAWithMPS: "ReplicaSet"}[n.Sharing])
			g.server = n.spawn(daemon.runs[0], &slot{gpu: g})
			g.server.comm = "nvidia-cuda-mps"
		case Fractions:
			reservation := system("reservation-"+number, "", g.slots[0])
			reservation.uses, reservation.holds = &g.slots[0], true
		}
	}
	if n.Sharing == DRA && n.chance(50) {
		system("exporter", "DaemonSet", n.gpus[0].slots[0], n.gpus[1].slots[0]) // with admin access
	}
}

func (n *node) tenants() []*pod {
	return filter(n.pods, func(p *pod) bool { return !p.deleted && slices.Contains(podNames, p.name) })
}

func (n *node) freeSlots() (free []*slot) {
	for _, g := range n.gpus {
		for i := range g.slots {
			isTaken := slices.ContainsFunc(n.pods, func(p *pod) bool {
				return !p.gone && slices.Contains(podNames, p.name) && slices.ContainsFunc(p.containers, func(c *container) bool { return c.holds && c.uses == &g.slots[i] })
			})
			if !isTaken {
				free = append(free, &g.slots[i])
			}
		}
	}
	return free
}

func (n *node) freeName() string {
	return pick(n.dice, filter(podNames, func(name string) bool {
		return !slices.ContainsFunc(n.pods, func(p *pod) bool { return p.name == name && !p.gone })
	}))
}

func (n *node) addPod() { n.addPodNamed(n.freeName()) }

func (n *node) addPodNamed(name string) {
	free := n.freeSlots()
	if len(free) == 0 || name == "" {
		return
	}
	first := n.IntN(len(free))
	if n.chance(50) {
		first = 0 // as the kubelet packs them
	}
	p := n.newPod(name)
	p.isFractional = n.Sharing == Fractions
	slots := []*slot{free[first]}
	if free = slices.Delete(free, first, first+1); len(free) > 0 && n.chance(25) {
		slots = append(slots, pick(n.dice, free))
	}
	for i, own := range slots {
		c := n.addContainer(p, [...]string{"main", "second"}[i], own)
		c.holds, c.idles = true, n.chance(10)
		for _, other := range slots {
			// podresources gives each container all of a claim: see GetDynamicResources in the kubelet.
			if (other == own || own.id.IsDRA()) && !p.isFractional && !slices.Contains(c.listed, *other) {
				c.listed = append(c.listed, *other)
			}
		}
	}
	n.admit(p)
}

func (n *node) newPod(name string) *pod {
	return &pod{name: name, uid: "uid-" + strconv.Itoa(n.next()), owner: "StatefulSet"}
}

func (n *node) addContainer(p *pod, name string, uses *slot) *container {
	c := &container{name: name, pod: p, uses: uses, asksByName: n.API && n.chance(30)}
	p.containers = append(p.containers, c)
	return c
}

func (n *node) admit(p *pod) {
	n.pods, n.checkpointed = append(n.pods, p), n.now
	for _, c := range p.containers {
		n.say("pod %s (%s) is admitted: %s on %s, holds it: %t, asks by name: %t", p.name, p.uid, c.name, c.uses.id.ID, c.holds, c.asksByName)
		n.after(n.between(300*time.Millisecond, 2*time.Second), func() { n.startRun(c) })
	}
	n.publish(p)
	n.printk(kernel, "eth0: renamed from veth1", nil)
}

func (n *node) startRun(c *container) {
	if c.pod.deleted {
		return
	}
	r := &run{id: strconv.Itoa(n.next()), container: c, start: n.now, started: n.wall().Truncate(time.Second)}
	c.runs, n.runs = append(c.runs, r), append(n.runs, r)
	n.say("%s starts", r)
	n.noteStart(r)
	n.publish(c.pod)
	n.after(n.between(statusLag, time.Second), func() { n.probe(r) })
	if !c.idles {
		n.after(n.between(200*time.Millisecond, 2*time.Second), func() { n.startWorker(r) })
	}
}

// probe asks as the kubelet would, and has it kill a run that fails.
func (n *node) probe(r *run) {
	if r.end != 0 {
		return
	}
	c := r.container
	query := model.Query{Check: model.Liveness, Who: model.ContainerRef{Namespace: "ml", Pod: c.pod.name, Container: c.name}}
	if !c.asksByName {
		query.Who.UID, query.Age = c.pod.uid, model.Some((n.now - r.start).Truncate(time.Second))
	}
	if n.isAwake() && n.agent.Fails(query) {
		n.judgeFailure(r)
		if slices.Contains(podNames, c.pod.name) { // the system's own pods have no such probe
			n.after(n.upTo(12*time.Second), func() { n.stop(r) })
		}
		return
	}
	// All runs are probed together, and seldom once all is quiet, which saves the agent's snapshots.
	period := 2 * time.Second
	if n.now > n.busyTill+4*time.Second {
		period = 8 * time.Second
	}
	n.after(period-n.now%period, func() { n.probe(r) })
}

// stop ends a run once its processes are out of the driver, and starts the next.
func (n *node) stop(r *run) {
	if r.stopping {
		return
	}
	r.stopping = true
	var wait time.Duration
	for _, p := range n.processes {
		if p.run == r {
			wait = max(wait, p.stuckTill-n.now)
			n.exit(p)
		}
	}
	n.after(wait+20*time.Millisecond, func() {
		r.end, r.finished = n.now, n.wall().Truncate(time.Second)
		n.say("%s ends", r)
		n.publish(r.container.pod)
		n.after(n.between(1500*time.Millisecond, 4*time.Second), func() { n.startRun(r.container) })
	})
}

func (n *node) running() []*run {
	return filter(n.runs, func(r *run) bool { return !r.stopping && slices.Contains(podNames, r.container.pod.name) })
}

func (n *node) exitContainer() {
	if r := pick(n.dice, n.running()); r != nil {
		n.stop(r)
	}
}

func (n *node) deletePod() { n.delete(pick(n.dice, n.tenants()), func() {}) }

// replacePod does as a StatefulSet does: the same name, a new UID, and any GPU.
func (n *node) replacePod() {
	p := pick(n.dice, n.tenants())
	n.delete(p, func() { n.addPodNamed(p.name) })
}

func (n *node) delete(p *pod, then func()) {
	if p == nil {
		return
	}
	p.deleted = true
	n.say("pod %s is deleted", p.name)
	for _, r := range n.runs {
		if r.container.pod == p {
			n.stop(r)
		}
	}
	var finish func()
	finish = func() {
		if slices.ContainsFunc(n.runs, func(r *run) bool { return r.container.pod == p && r.end == 0 }) {
			n.after(time.Second, finish)
			return
		}
		p.gone = true
		n.publish(p)
		then()
	}
	n.after(n.between(100*time.Millisecond, time.Second), finish)
}
