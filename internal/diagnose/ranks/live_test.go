package ranks

import (
	"fmt"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/ras"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// running returns two pods with two ranks each.
func running() (job Job) {
	for i := range 2 {
		job.Pods = append(job.Pods, Pod{
			Name: fmt.Sprint("p", i), Index: i, Addresses: []string{address(i)}, GPUCount: 2, HasLog: true,
			GPUs: []GPU{{fmt.Sprint("GPU-", 2*i), model.Spinning}, {fmt.Sprint("GPU-", 2*i+1), model.Spinning}},
		})
	}
	return job
}

func named(job Job) (names string) {
	for _, suspect := range Find(job).Suspects {
		if names += suspect.Pod; suspect.Rank != nil {
			names += fmt.Sprint(" ", *suspect.Rank, " ", suspect.GPU)
		}
	}
	return names
}

func TestAnIdleGPUIsNamedOnlyWhereAllOthersHaveLongWaited(t *testing.T) {
	for name, c := range map[string]struct {
		change func(pods []Pod)
		want   string
	}{
		"one idle":            {func([]Pod) {}, "p1 3 GPU-3"},
		"a whole pod idle":    {func(pods []Pod) { pods[1].GPUs[0].Activity = model.Idle }, "p1"},
		"only for a moment":   {func(pods []Pod) { pods[0].IsStalled = false }, ""},
		"none idle":           {func(pods []Pod) { pods[1].GPUs[1].Activity = model.Spinning }, ""},
		"idle in two pods":    {func(pods []Pod) { pods[0].GPUs[0].Activity = model.Idle }, ""},
		"another at work":     {func(pods []Pod) { pods[1].GPUs[0].Activity = model.Working }, ""},
		"another is not read": {func(pods []Pod) { pods[0].GPUs = nil }, ""},
		"a new pod":           {func(pods []Pod) { pods[1].Since = midnight }, ""},
	} {
		job := running()
		job.Pods[0].IsStalled, job.Pods[1].GPUs[1].Activity = true, model.Idle
		if c.change(job.Pods); named(job) != c.want {
			t.Errorf("%s: got %q, want %q", name, named(job), c.want)
		}
	}
}

func TestARankThatLagsOnlyBecauseItWaitsElsewhereIsNotNamed(t *testing.T) {
	communicator := func(ranks []int, launched ...int64) ras.Communicator {
		c := ras.Communicator{Size: len(ranks)}
		for i, rank := range ranks {
			process := ras.Process{Host: address(rank / 2), PID: rank}
			c.Ranks = append(c.Ranks, ras.Rank{Rank: i, Process: process, Device: rank % 2, Launched: map[string]int64{"AllReduce": launched[i]}})
		}
		return c
	}
	// Rank 2 lags in the world because it waits for rank 3 in their own group.
	report := ras.Report{Communicators: []ras.Communicator{communicator([]int{0, 1, 2, 3}, 8, 8, 7, 7), communicator([]int{2, 3}, 90, 89)}}
	job := running()
	// A rank that reads a result, as rank 0 does to print the loss, launches no more while a collective hangs.
	if job.Reports = []ras.Report{report, report}; named(job) != "" {
		t.Errorf("got %q, whose GPU waits like the rest", named(job))
	}
	if job.Pods[1].GPUs[1].Activity = model.Idle; named(job) != "p1 3 GPU-3" {
		t.Errorf("got %q, want rank 3", named(job))
	}
	report.Communicators = append(report.Communicators, ras.Communicator{})
	if job.Reports = []ras.Report{report, report}; named(job) != "" {
		t.Errorf("got %q while a communicator is being set up", named(job))
	}
}
