package world

import (
	"slices"
	"strconv"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// pidTurnaround is the least time in which Linux gives a pid out again.
const pidTurnaround = 5 * time.Second

// A process has a context on a GPU from its start to its end.
type process struct {
	pid        int
	comm       string
	run        *run // nil on the host
	on         *slot
	start, end model.Uptime
	server     *process // if it is an MPS client

	faulted   *fault
	stuckTill model.Uptime // it cannot leave the driver before
	listedAt  model.Uptime // when NVML first showed it to the agent
}

func (p *process) wasListedBy(at model.Uptime) bool { return p.listedAt != 0 && p.listedAt <= at }

func (p *process) String() string {
	if p.run == nil {
		return "host process " + strconv.Itoa(p.pid)
	}
	return "process " + strconv.Itoa(p.pid) + " of " + p.run.String()
}

func (n *node) spawn(r *run, on *slot) *process {
	p := &process{pid: 1000 + n.next(), comm: "python3", run: r, on: on, start: n.now}
	reusable := filter(n.processes, func(old *process) bool {
		return !slices.ContainsFunc(n.processes, func(other *process) bool {
			return other.pid == old.pid && (other.end == 0 || n.now-other.end <= pidTurnaround)
		})
	})
	if len(reusable) > 0 && n.chance(50) {
		p.pid = pick(n.dice, reusable).pid
	}
	n.processes = append(n.processes, p)
	n.say("%s starts on GPU %d", p, on.gpu.index)
	return p
}

func (n *node) startWorker(r *run) *process {
	on := r.container.uses
	if r.stopping || on.gpu.isDead() {
		return nil
	}
	server := on.gpu.server
	if n.Sharing == TimeSliced && n.NVML && n.chance(15) { // a tenant's own
		server = n.spawn(r, on)
		server.comm = "nvidia-cuda-mps"
	}
	p := n.spawn(r, on)
	p.server = server
	return p
}

func (n *node) exit(p *process) {
	if p.end != 0 {
		return
	}
	if n.now < p.stuckTill {
		n.after(p.stuckTill-n.now, func() { n.exit(p) })
		return
	}
	if f := p.faulted; f != nil && !f.isWhole && n.Driver >= 570 && n.chance(30) {
		n.channelLine(f, 45, p, " caused by previous Xid "+strconv.Itoa(f.code))
	}
	p.end = n.now
	n.say("%s exits", p)
}

// lookUp is /proc.
func (n *node) lookUp(pid int) *model.Process {
	for _, p := range n.processes {
		if p.pid == pid && p.end == 0 {
			found := &model.Process{PID: pid, Started: p.start.Truncate(10 * time.Millisecond)}
			if p.run != nil {
				found.PodUID, found.ContainerID = p.run.container.pod.uid, p.run.id
			}
			return found
		}
	}
	if pid == monitorPID {
		return &model.Process{PID: pid, Started: time.Minute}
	}
	return nil
}

// workers returns the processes that have work on a GPU to lose.
func (n *node) workers() []*process {
	return filter(n.processes, func(p *process) bool { return p.end == 0 && p.faulted == nil && p.comm == "python3" })
}

func (n *node) forkWorker() {
	if r := pick(n.dice, n.running()); r != nil {
		if p := n.startWorker(r); p != nil && n.chance(50) {
			n.after(n.upTo(4*time.Second), func() { n.exit(p) })
		}
	}
}

func (n *node) endWorker() {
	if p := pick(n.dice, n.workers()); p != nil {
		n.exit(p)
	}
}

// anywhere returns a place for an outsider. MPS lets none onto its GPU.
func (n *node) anywhere() *slot {
	g := n.gpus[n.IntN(3)/2]
	if g.server != nil || g.isDead() {
		return nil
	}
	return &g.slots[n.IntN(len(g.slots))]
}

// addOutsider starts a process of the host, or a pod that uses a GPU without asking for one.
func (n *node) addOutsider() {
	on, name := n.anywhere(), n.freeName()
	switch {
	case on == nil:
	case name == "" || n.chance(50):
		n.spawn(nil, on)
	default:
		p := n.newPod(name)
		n.addContainer(p, "main", on)
		n.admit(p)
	}
}
