// Package world is a model of a GPU node that knows the truth: who faulted, and who
// lost work. It tells an agent only what the driver, NVML, DCGM, the kubelet and the
// API server would, and then judges the agent's verdicts.
//
// It uses none of the code that it judges. Its source for the driver is NVIDIA's
// open kernel modules, whose functions the comments name.
package world

import (
	"math/rand/v2"
	"slices"
	"time"
)

// Sharing is how a node hands out its GPUs.
type Sharing string

// The ways of sharing.
const (
	Exclusive  Sharing = "exclusive"
	TimeSliced Sharing = "time-slicing"
	MPS        Sharing = "MPS"
	MIG        Sharing = "MIG"
	DRA        Sharing = "DRA"
	DRAWithMPS Sharing = "DRA with MPS"
	Fractions  Sharing = "fractions"
)

// A Setup is what stays the same throughout a story.
type Setup struct {
	Sharing Sharing
	Driver  int // its major version
	// The sources that the operator has turned on.
	Log, NVML, DCGM, API bool
	// ReadsClaims says that the agent may read ResourceClaims.
	ReadsClaims bool
	// NamesMPSServer says whose pid a fault under MPS bears, which the source leaves open.
	NamesMPSServer bool

	Uptime time.Duration
	// The log's clock gains Drift parts in a million, and has stood still for Lag.
	Drift int
	Lag   time.Duration
}

// A Step is one thing that happens. Its seed decides the details, so that leaving out
// one step changes the others as little as possible.
type Step struct {
	Pause time.Duration // before it
	Act   int           // an index into acts
	Seed  uint64
}

// A Story is all that decides a run of the model.
type Story struct {
	Setup
	Seed  uint64
	Steps []Step
}

const (
	addPod = iota
	restartAgent
)

// acts are what can happen, and how often.
var acts = [...]struct {
	weight int
	do     func(*node)
}{
	addPod:       {10, (*node).addPod},
	restartAgent: {4, (*node).restartAgent},
	{4, (*node).deletePod},
	{4, (*node).replacePod},
	{4, (*node).exitContainer},
	{4, (*node).forkWorker},
	{2, (*node).endWorker},
	{4, (*node).addOutsider},

	{9, (*node).pageFault},
	{9, (*node).engineException},
	{3, (*node).outsiderFault},
	{4, (*node).containedMemoryError},
	{2, (*node).linkErrorOfOneProcess},
	{6, (*node).wholeGPUFault},
	{2, (*node).slowFirmware},
	{4, (*node).noise},
	{1, (*node).resetGPU},

	{3, (*node).freezeAgent},
	{2, (*node).overrunLog},
	{6, (*node).stallSource},
	{1, (*node).restartDCGM},
	{1, (*node).stepWallClock},
}

var pauses = []time.Duration{10 * time.Millisecond, 500 * time.Millisecond, 3 * time.Second, 3 * time.Second, 12 * time.Second, 20 * time.Second}

// NewStory returns the story of a seed.
func NewStory(seed uint64) Story {
	d := dice{rand.New(rand.NewPCG(seed, 0))}
	story := Story{Seed: seed, Setup: d.setup()}
	for range 1 + d.IntN(3) {
		story.Steps = append(story.Steps, Step{d.upTo(time.Second), addPod, d.Uint64()})
	}
	for i := range 3 + d.IntN(8) {
		pause := d.upTo(pick(d, pauses))
		if i == 0 {
			pause += 3 * time.Second
		}
		story.Steps = append(story.Steps, Step{pause, d.act(), d.Uint64()})
	}
	return story
}

// Leisurely returns the story with time for the node to grow calm before most steps.
func (s Story) Leisurely() Story {
	d := dice{rand.New(rand.NewPCG(s.Seed, 3))}
	s.Steps = slices.Clone(s.Steps)
	for i := range s.Steps {
		if d.chance(70) {
			s.Steps[i].Pause += 10*time.Second + d.upTo(30*time.Second)
		}
	}
	return s
}

// RestartsAgent reports whether the agent's stored state is ever read.
func (s Story) RestartsAgent() bool {
	return slices.ContainsFunc(s.Steps, func(step Step) bool { return step.Act == restartAgent })
}

// Shrink returns a shorter story that still fails.
func (s Story) Shrink(fails func(Story) bool) Story {
	for i, dropped := range slices.Backward(s.Steps) {
		shorter := s
		shorter.Steps = slices.Delete(slices.Clone(s.Steps), i, i+1)
		if i < len(shorter.Steps) {
			shorter.Steps[i].Pause += dropped.Pause
		}
		if fails(shorter) {
			return shorter.Shrink(fails)
		}
	}
	return s
}

type dice struct{ *rand.Rand }

func (d dice) setup() Setup {
	setup := Setup{
		Sharing: pick(d, []Sharing{Exclusive, Exclusive, Exclusive, TimeSliced, TimeSliced, MPS, MIG, MIG, DRA, DRAWithMPS, Fractions}),
		Driver:  pick(d, []int{535, 570, 580, 595}),
		Log:     d.chance(90), NVML: d.chance(90), DCGM: d.chance(25), API: d.chance(90),
		ReadsClaims: d.chance(60), NamesMPSServer: d.chance(50),
		Uptime: 2*time.Hour + d.upTo(pick(d, []time.Duration{time.Hour, 30 * 24 * time.Hour})),
	}
	if d.chance(50) {
		setup.Drift = d.IntN(1001) - 500
	}
	if d.chance(20) {
		setup.Lag = d.upTo(pick(d, []time.Duration{10 * time.Second, time.Hour}))
	}
	// These cannot be told from their IDs, or at all, without NVML or the API server.
	setup.NVML = setup.NVML || !slices.Contains([]Sharing{Exclusive, TimeSliced, MPS}, setup.Sharing)
	setup.API = setup.API || !slices.Contains([]Sharing{Exclusive, TimeSliced, MIG}, setup.Sharing)
	setup.DCGM = setup.DCGM || !setup.Log && !setup.NVML
	return setup
}

func (d dice) act() int {
	total := 0
	for _, act := range acts {
		total += act.weight
	}
	left := d.IntN(total)
	for i, act := range acts {
		if left -= act.weight; left < 0 {
			return i
		}
	}
	panic("unreachable")
}

func (d dice) chance(percent int) bool { return d.IntN(100) < percent }

func (d dice) upTo(most time.Duration) time.Duration { return time.Duration(d.Int64N(int64(most))) + 1 }

func (d dice) between(least, most time.Duration) time.Duration { return least + d.upTo(most-least) }

// pick returns the zero value if there is nothing to pick.
func pick[T any](d dice, from []T) (picked T) {
	if len(from) == 0 {
		return picked
	}
	return from[d.IntN(len(from))]
}

func filter[T any](all []T, keep func(T) bool) (kept []T) {
	for _, item := range all {
		if keep(item) {
			kept = append(kept, item)
		}
	}
	return kept
}
