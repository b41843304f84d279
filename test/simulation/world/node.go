package world

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// An Agent is what the model tests. Each call is made at the time that the last Tick gave.
type Agent interface {
	// Tick tells the time, and lets the agent act on what it has been told.
	Tick(now model.Moment)
	// Due returns when the agent next wants a Tick, if it does.
	Due() (model.Uptime, bool)
	// Start begins a new process, with what the last one stored unless that is lost.
	Start(lookUp func(pid int) *model.Process, journalLost bool)
	// Stop ends it. A crash loses its last moments.
	Stop(crashes bool)
	// ReadLog gives all records of /dev/kmsg that the process has not read.
	ReadLog(records []string)
	Observe(model.Observation)
	Fails(model.Query) bool
	// IsCalm reports whether the sources are to look seldom.
	IsCalm() bool
}

// settleTime is how long a story goes on after its last trouble.
const settleTime = 42 * time.Second

// A node is the state of one story.
type node struct {
	Setup
	dice
	agent  Agent
	result Result

	now      model.Uptime
	booted   time.Time // by the wall clock as it now stands
	agenda   []appointment
	busyTill model.Uptime
	serial   int

	gpus      [2]*gpu
	pods      []*pod
	runs      []*run
	processes []*process

	sources
	pace
	narrates bool
}

type appointment struct {
	at model.Uptime
	do func()
}

// Play runs a story against an agent. With narrate, the result tells what happened.
func Play(story Story, agent Agent, narrate bool) Result {
	source := rand.NewPCG(story.Seed, 1)
	n := &node{Setup: story.Setup, dice: dice{rand.New(source)}, agent: agent, now: story.Uptime, narrates: narrate}
	n.booted = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC).Add(-n.now + n.upTo(time.Second))
	n.say("%+v", story.Setup)
	n.addGPUs()
	n.startAgent(false)
	n.runFor(2 * time.Second)
	for _, step := range story.Steps {
		n.runFor(step.Pause)
		source.Seed(step.Seed, 2)
		acts[step.Act].do(n)
		n.keepBusy(0)
	}
	for n.now < n.busyTill+settleTime && n.result.Wrong == "" {
		n.runFor(n.busyTill + settleTime - n.now)
	}
	n.judgeSurvivors()
	return n.result
}

// after makes something happen later.
func (n *node) after(delay time.Duration, do func()) {
	at := n.now + delay
	i := len(n.agenda)
	for i > 0 && n.agenda[i-1].at > at {
		i--
	}
	n.agenda = slices.Insert(n.agenda, i, appointment{at, do})
}

// keepBusy puts the end of the story off.
func (n *node) keepBusy(d time.Duration) { n.busyTill = max(n.busyTill, n.now+d) }

func (n *node) runFor(d time.Duration) {
	for end := n.now + d; n.result.Wrong == ""; {
		n.keepPace()
		next := appointment{end, nil}
		if len(n.agenda) > 0 && n.agenda[0].at <= end {
			next = n.agenda[0]
		}
		if due, ok := n.agent.Due(); ok && n.isAwake() && due < next.at {
			n.now = max(n.now, due)
			n.tick()
			continue
		}
		if n.now = next.at; next.do == nil {
			return
		}
		n.agenda = n.agenda[1:]
		n.tick()
		next.do()
	}
}

func (n *node) tick() {
	if n.isAwake() {
		n.agent.Tick(model.Moment{Boot: n.now, Wall: n.wall()})
	}
}

func (n *node) wall() time.Time { return n.booted.Add(n.now) }

func (n *node) next() int {
	n.serial++
	return n.serial
}

func (n *node) say(format string, args ...any) {
	if n.narrates {
		n.result.Narrative = append(n.result.Narrative, fmt.Sprintf("%8.3f ", (n.now-n.Uptime).Seconds())+fmt.Sprintf(format, args...))
	}
}
