package health

import (
	"maps"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// userMemory is how long a process is remembered after it was last seen on a GPU.
	userMemory = time.Minute
	// pidTurnaround is the least time that Linux is taken to need to give a pid out
	// again. It goes through all the others first, of which there are 32,000 or more.
	pidTurnaround = 5 * time.Second
)

// A user is a process that was seen on a GPU, by NVML or as the owner of a channel.
type user struct {
	model.Process
	seen      model.Uptime
	named     model.Uptime // when a fault last ended a channel of its
	mpsClient bool
	unplaced  bool // it exited before it could be looked up, so only its pid is known
	culprit   bool // its own code has faulted
}

// A processID tells apart the processes that have had one pid.
type processID struct {
	pid     int
	started model.Uptime
}

func idOf(process model.Process) processID { return processID{process.PID, process.Started} }

// observeUsers takes in NVML's list of a GPU's processes.
func (t *Tracker) observeUsers(g *gpu, device model.Device, at model.Uptime) {
	if !slices.EqualFunc(g.Users, device.Users, func(a, b model.User) bool { return a.PID == b.PID }) {
		t.lastChange = t.now.Boot
	}
	g.Users = device.Users
	g.seeUsers(at, !device.UsersUnknown)
	for _, listed := range g.Users {
		if listed.Process != nil {
			t.noteUse(g, *listed.Process)
		}
	}
}

// observeSameUsers takes each GPU's last list as given again. After a pause its pids may be other processes'.
// Whose they are is as it was, since any change of a pod or a holder brings a whole list.
func (t *Tracker) observeSameUsers(same model.SameUsers) {
	for _, g := range t.gpus {
		if !g.Lost && g.userWatch.goesOnAt(same.Began) {
			g.seeUsers(same.Began, true)
		}
	}
}

func (g *gpu) seeUsers(at model.Uptime, areAll bool) {
	g.userWatch.extend(at, areAll)
	for _, listed := range g.Users {
		process := listed.Process
		if process == nil {
			if before, ok := g.lastWith(listed.PID); !ok || at-before.seen > pidTurnaround || before.unplaced {
				g.users[processID{pid: listed.PID}] = user{Process: model.Process{PID: listed.PID}, seen: at, unplaced: true}
			}
			continue
		}
		known := g.see(*process, at)
		known.mpsClient = listed.MPSClient
		g.users[idOf(*process)] = known
	}
	g.forgetUsers(at)
}

func (g *gpu) see(process model.Process, at model.Uptime) user {
	known := g.users[idOf(process)]
	known.Process, known.seen = process, max(known.seen, at)
	g.users[idOf(process)], g.worked = known, max(g.worked, process.Started)
	return known
}

func (g *gpu) forgetUsers(now model.Uptime) {
	maps.DeleteFunc(g.users, func(_ processID, known user) bool { return now-known.seen > userMemory })
}

// lastWith returns the latest user that had a pid.
func (g *gpu) lastWith(pid int) (last user, ok bool) {
	for _, known := range g.users {
		if known.PID == pid && (!ok || known.seen > last.seen) {
			last, ok = known, true
		}
	}
	return last, ok
}

// findOwner looks for the process behind the pid of a channel. One that had the pid
// within a turnaround of the fault, before it and after it, is that process.
func (g *gpu) findOwner(a *attribution, fault model.Fault) {
	latestStart := min(a.read, max(a.after, fault.Earliest)+pidTurnaround)
	isOldEnough := func(p model.Process) bool { return p.Started <= latestStart }
	live := fault.Process
	if live != nil && isOldEnough(*live) {
		if _, isKnown := g.users[idOf(*live)]; !isKnown {
			g.forgetUsers(a.read)
		}
		g.see(*live, a.read)
		a.owner, a.alive = live, a.read
		return
	}
	// A process that faults has often exited by the time its line is read.
	known, wasSeen := g.lastWith(fault.PID)
	wasJustSeen := wasSeen && !known.unplaced && a.read-known.seen <= pidTurnaround
	switch {
	case wasJustSeen && isOldEnough(known.Process):
		a.owner, a.alive, a.after = &known.Process, known.seen, min(a.after, known.seen)
	case wasSeen:
		a.samePID, a.alive = &known.Process, known.seen
	case live != nil && live.Started <= a.read:
		a.samePID, a.alive = live, a.read
	}
}

func (g *gpu) noteNamed(a *attribution) {
	known := g.users[idOf(*a.owner)]
	known.named, known.culprit = a.read, known.culprit || a.role == model.Culprit
	g.users[idOf(*a.owner)] = known
}

// isCulprit reports whether a process, or another of its run, has faulted on g.
func (g *gpu) isCulprit(process model.Process) bool {
	for id, known := range g.users {
		isSameRun := id == idOf(process) || process.ContainerID != "" && known.ContainerID == process.ContainerID
		if known.culprit && isSameRun {
			return true
		}
	}
	return false
}
