package world

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A Result is the judgement of one story.
type Result struct {
	// Wrong says what the agent got wrong, if anything.
	Wrong string
	// Failed counts the runs that lost their work and were failed for it.
	Failed int
	// Spared holds an excuse for each run that lost its work, lived on and was not.
	Spared []Excuse
	// Untellable counts the holders that were failed for an outsider whom no reading showed.
	Untellable int
	Narrative  []string
}

// An Excuse is why the evidence did not suffice.
type Excuse string

// The excuses.
const (
	Unreported   Excuse = "no source reported the fault"
	OrderUnknown Excuse = "the run was not known to have begun before the fault"
	Shared       Excuse = "no live process was named, and the GPU had other users"
	Unwatched    Excuse = "no live process was named, and the agent was not watching"
	LinesMissing Excuse = "the lines that tell how far the fault reached were missing"
	UserUnknown  Excuse = "the run was not known to use that GPU or MPS server"
	AlreadyDown  Excuse = "it could not be told from an earlier fault of that GPU"
)

// A fault is one thing that went wrong, however many lines it prints.
type fault struct {
	gpu     *gpu
	code    int
	at      model.Uptime
	process *process // that it hit first, unless it takes the whole GPU
	isWhole bool
	isFinal bool   // nothing runs on the GPU after it
	earlier *fault // the GPU's outage before

	// What reached the agent.
	hasLine, hasEvent bool
	hasInstance       bool
	named             []*process   // on a line that was read while they lived
	listBeforeNamed   model.Uptime // when NVML had last listed the GPU's processes by then
}

// told is what a line tells of a fault.
type told struct {
	fault *fault
	code  int
	owner *process
}

// truth is what really happened to a run.
type truth struct {
	losses []loss
	// exposed holds the faults that took the GPU or the node's MPS server from it, at work or idle.
	exposed  []*fault
	isFailed bool
}

type loss struct {
	fault   *fault
	process *process
}

func (n *node) newFault(g *gpu, code int) *fault {
	n.keepBusy(0)
	return &fault{gpu: g, code: code, at: n.now}
}

// lose ends a process's work. It then exits or hangs, and may take its container with it.
func (n *node) lose(f *fault, p *process) {
	p.faulted = f
	if p.run != nil {
		p.run.losses = append(p.run.losses, loss{f, p})
	}
	if n.chance(40) {
		return
	}
	endsRun := p.run != nil && n.chance(30)
	n.after(n.upTo(pick(n.dice, []time.Duration{time.Millisecond, time.Second, 8 * time.Second})), func() {
		if n.exit(p); endsRun {
			n.stop(p.run)
		}
	})
}

// exposeHolders marks the runs that held a fault's GPU, and those that were using it a moment before.
func (n *node) exposeHolders(f *fault) {
	lastReading := 5 * time.Second
	if f.isFinal && f.code != 79 {
		lastReading += 6 * time.Second // the firmware had been dead for a timeout before the line
	}
	for _, r := range n.runs {
		wasUsing := slices.ContainsFunc(n.processes, func(p *process) bool {
			return p.run == r && p.on.gpu == f.gpu && (p.end == 0 || n.now-p.end <= lastReading)
		})
		if r.end == 0 && (r.container.holds && r.container.uses.gpu == f.gpu || wasUsing && f.isWhole) {
			r.exposed = append(r.exposed, f)
		}
	}
}

// noteStart exposes a run that starts on a dead GPU, unless that fault has already restarted its container.
func (n *node) noteStart(r *run) {
	c := r.container
	if !c.holds || !c.uses.gpu.isDead() {
		return
	}
	if f := c.uses.gpu.outage; !slices.ContainsFunc(c.runs, func(before *run) bool { return before.failedOnlyFor(f) }) {
		r.exposed = append(r.exposed, f)
	}
}

func (r *run) failedOnlyFor(f *fault) bool {
	return r.isFailed && slices.Equal(r.exposed, []*fault{f}) && !slices.ContainsFunc(r.losses, func(l loss) bool { return l.fault != f })
}

func (n *node) noteRead(t *told) {
	if t == nil {
		return
	}
	f := t.fault
	f.hasLine = f.hasLine || t.code == f.code
	if t.owner != nil && t.owner.end == 0 {
		f.named, f.listBeforeNamed = append(f.named, t.owner), cmp.Or(f.listBeforeNamed, n.lastList)
	}
}

func (n *node) noteEvent(e event) {
	if !e.Historic {
		e.fault.hasEvent, e.fault.hasInstance = true, e.fault.hasInstance || e.GPUInstance.Known
	}
}

func (n *node) judgeFailure(r *run) {
	r.isFailed = true
	n.say("%s FAILS its probe", r)
	runs := r.container.runs
	switch {
	case len(r.losses) > 0:
		n.result.Failed++
	case len(r.exposed) > 0:
	case n.hadUntellableOutsider(r):
		n.result.Untellable++
	case len(runs) > 1 && runs[len(runs)-2].isFailed:
		n.result.Wrong = fmt.Sprintf("failed twice for one fault: %s", r)
	default:
		n.result.Wrong = fmt.Sprintf("an innocent run was failed: %s", r)
	}
}

// hadUntellableOutsider reports whether a process that no reading showed, and no line
// named while it lived, has faulted on a GPU that the run holds alone.
func (n *node) hadUntellableOutsider(r *run) bool {
	return r.container.holds && slices.ContainsFunc(n.processes, func(p *process) bool {
		f := p.faulted
		if f == nil || f.isWhole || f.gpu != r.container.uses.gpu || p.end != 0 && p.end < r.start || p.listedAt != 0 || slices.Contains(f.named, p) {
			return false
		}
		isOutsider := p.run == nil || !p.run.container.holds || p.run.container.pod.isFractional
		wasBrief := p.end != 0 && p.end-p.start <= 5*time.Second
		return isOutsider && (wasBrief || !n.NVML)
	})
}

// judgeSurvivors asks for an excuse for each run that lost its work and still passes.
func (n *node) judgeSurvivors() {
	for _, r := range n.runs {
		if len(r.losses) == 0 || r.isFailed || r.stopping || n.result.Wrong != "" {
			continue
		}
		for _, l := range r.losses {
			if n.excuse(r, l) == "" {
				n.result.Wrong = fmt.Sprintf("a fault was lost: %s passes after Xid %d", r, l.fault.code)
			}
		}
		n.result.Spared = append(n.result.Spared, n.excuse(r, r.losses[0]))
	}
}

// excuse returns none if the evidence against a run sufficed.
func (n *node) excuse(r *run, l loss) Excuse {
	f := l.fault
	switch {
	case !f.hasLine && !f.hasEvent && len(f.named) == 0:
		return Unreported
	case n.isOrderUnknown(r, l):
		return OrderUnknown
	case f.isWhole:
		return n.excuseWholeGPU(r, l)
	case slices.Contains(f.named, l.process):
		return n.excuseUnplaced(r)
	case l.process.server != nil && (slices.Contains(f.named, f.process) || slices.Contains(f.named, l.process.server)):
		return n.excuseMPS(r, l)
	default:
		return n.excuseOnlyUser(r, l)
	}
}

func (n *node) isOrderUnknown(r *run, l loss) bool {
	f := l.fault
	// An age is in whole seconds, and a fault is dated by the last look at its source.
	margin := 2 * time.Second
	if n.DCGM && !f.hasLine {
		margin = 20 * time.Second // its queue
	}
	if r.container.asksByName && n.wasDisturbed(r.start-time.Second, n.now, clockStep, lostJournal) || f.at-r.start < margin {
		return true
	}
	if f.isWhole && !r.container.holds && f.at-l.process.start < margin {
		return true // only that process ties the run to the GPU
	}
	mayBeForgotten := n.wasDisturbed(f.at, n.now, lostJournal) || n.wasDisturbed(f.at, f.at+time.Second+max(l.process.stuckTill-f.at, 0), absence)
	if !f.isWhole && l.process.end != 0 && mayBeForgotten {
		return true // its pid is all that is left
	}
	hasExactClock := n.Drift == 0 && n.Lag == 0
	if slices.Contains(f.named, l.process) && hasExactClock && f.at-l.process.start+pidTurnaround > n.Uptime/2000+time.Second {
		return false // the live process proves the order
	}
	if n.wasDisturbed(f.at, n.now, lostJournal) {
		return !hasExactClock || f.at-r.start < margin+f.at/2000
	}
	// An agent that crashes goes on from its last write, which may be half a minute old.
	wasRead := !n.wasDisturbed(f.at-time.Second, f.at+time.Second, absence, string(model.KernelLog), string(model.NVML))
	return !wasRead && (n.wasDisturbed(l.process.start-margin-pollPeriod, l.process.start+margin, absence, string(model.KernelLog), string(model.NVML)) ||
		n.wasDisturbed(r.start, f.at+time.Second, absence, string(model.KernelLog), string(model.NVML)) && n.lastLookBefore(f) < r.start+margin)
}

// lastLookBefore returns a time by which the agent had surely seen that a fault had not yet come.
func (n *node) lastLookBefore(f *fault) model.Uptime {
	look := f.at + time.Second
	for range n.disturbances {
		for _, d := range n.disturbances {
			if d.from <= look && look <= d.to+time.Second {
				look = d.from - time.Second
			}
		}
	}
	return look - 30*time.Second
}

func (n *node) excuseWholeGPU(r *run, l loss) Excuse {
	f, c := l.fault, r.container
	needsLine := f.code == 48 || f.code == 109 || f.code == 119 || f.code == 94
	switch {
	case f.earlier != nil && (f.earlier.code == f.code || f.earlier.earlier != nil || f.code != 79 && !l.process.wasListedBy(f.at)) && f.at-f.earlier.at <= 62*time.Second+n.spanOfAbsences():
		return AlreadyDown
	case (f.code == 119 || f.earlier != nil) && f.gpu.timedOut:
		return AlreadyDown
	case !f.hasLine && (needsLine || n.wasDisturbed(f.at-pollPeriod, f.at+20*time.Second)):
		return LinesMissing
	case needsLine && n.wasDisturbed(f.at-45*time.Second, n.now, overrun, reset):
		return LinesMissing
	case (f.code == 48 || f.code == 109) && n.resembledMilderFault(f):
		return LinesMissing
	case !c.holds, c.pod.isFractional && !l.process.wasListedBy(f.at), n.isClaimUnread(c) && !l.process.wasListedBy(f.at):
		if !l.process.wasListedBy(f.at) || n.wasDisturbed(r.start, f.at+settleTime) || f.code == 48 || f.code == 119 || !n.API || l.process.end != 0 {
			return UserUnknown
		}
	case (c.pod.isFractional || c.uses.id.IsDRA() || n.Sharing == MIG) && n.wasDisturbed(r.start, n.now):
		return UserUnknown
	}
	return ""
}

// isClaimUnread reports whether only a claim that the agent may not read tells a container's GPU from its sibling's.
func (n *node) isClaimUnread(c *container) bool {
	return !n.ReadsClaims && len(c.pod.containers) > 1 && c.uses.id.IsDRA()
}

func (n *node) spanOfAbsences() (total time.Duration) {
	for _, d := range n.disturbances {
		total += d.to - d.from
	}
	return total
}

// resembledMilderFault reports whether another fault's lines came close enough to explain this one's.
func (n *node) resembledMilderFault(f *fault) bool {
	return f.code == 48 && f.gpu.remapPending || slices.ContainsFunc(n.processes, func(p *process) bool {
		other := p.faulted
		return other != nil && f.code == 109 && other.code == 13 && other.gpu == f.gpu && other.at <= f.at+n.spanOfAbsences()+2*time.Second
	})
}

// excuseUnplaced covers a live process whose container has no name that its probe asks by.
func (n *node) excuseUnplaced(r *run) Excuse {
	c := r.container
	isAmbiguous := len(c.pod.containers) > 1 || c.asksByName
	hadNoStatus := !n.API || n.wasDisturbed(r.start-pollPeriod, n.now, string(model.Kubernetes), absence)
	// A GPU that awaits a reset does not list its instances to an agent that has forgotten them.
	isInstanceUnknown := n.Sharing == MIG && c.uses.gpu.outage != nil && n.wasDisturbed(c.uses.gpu.outage.at, n.now, lostJournal)
	if (isAmbiguous || isInstanceUnknown) && hadNoStatus {
		return UserUnknown
	}
	return ""
}

func (n *node) excuseMPS(r *run, l loss) Excuse {
	f := l.fault
	isKnownClient := n.Sharing == MPS || n.Sharing == DRAWithMPS && f.at-l.process.start > pollPeriod && f.at-f.process.start > pollPeriod
	isPrompt := !n.wasDisturbed(min(r.start, f.process.start)-pollPeriod, f.at+settleTime)
	hadLeftTheList := n.Sharing == DRAWithMPS && l.process.end != 0 && l.process.end <= f.listBeforeNamed
	if !isKnownClient || hadLeftTheList || !isPrompt || n.wasDisturbed(f.at, n.now, lostJournal) || n.Sharing == DRAWithMPS && f.code == 13 {
		return UserUnknown
	}
	return ""
}

func (n *node) excuseOnlyUser(r *run, l loss) Excuse {
	f, c := l.fault, r.container
	from, to := f.at-12*time.Second, f.at+8*time.Second
	if !f.hasLine || l.process != f.process {
		from, to = from-10*time.Second, to+20*time.Second // the events may come with the timeouts, and through DCGM's queue
	}
	isNear := func(on *slot) bool {
		return on != nil && on.gpu == f.gpu && (on.instance == c.uses.instance || !f.hasInstance || !n.NVML)
	}
	hasCompany := slices.ContainsFunc(n.pods, func(p *pod) bool {
		return slices.ContainsFunc(p.containers, func(other *container) bool {
			isLookalike := !n.API && p == c.pod && other.holds && other.uses.gpu == f.gpu // a process leads only to its pod
			return other != c && other.holds && (isNear(other.uses) || isLookalike || n.isClaimUnread(other)) && n.wasThere(other, from, to)
		})
	}) || slices.ContainsFunc(n.processes, func(p *process) bool {
		isStranger := p.run != r && (p.run == nil || !p.run.container.holds || isNear(p.on) || !n.API || p.run.end != 0)
		mayBeTheSameFault := p.faulted != nil && p.faulted.at <= f.at+11*time.Second
		return isStranger && p.on.gpu == f.gpu && (p.start <= to || mayBeTheSameFault) && (p.end == 0 || p.end >= from || p.pid == l.process.pid)
	})
	switch {
	case hasCompany || !c.holds || n.isClaimUnread(c) || len(c.runs) > 1 && r.start >= from:
		return Shared
	case n.wasDisturbed(from, to+10*time.Second) || n.wasDisturbed(f.at, n.now, lostJournal) || f.gpu.outage != nil || !f.hasLine && !n.NVML:
		return Unwatched
	case !f.hasLine && (f.code == 145 || l.process.stuckTill != 0 || l.process != f.process):
		return LinesMissing
	}
	return ""
}

func (n *node) wasThere(c *container, from, to model.Uptime) bool {
	return !c.pod.gone || len(c.runs) == 0 || c.runs[0].start <= to+pollPeriod && c.runs[len(c.runs)-1].end >= from-2*pollPeriod
}
