package health

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func gauges(utilization, memory, watts int) model.Readings {
	return model.Readings{
		Utilization:     model.Some(model.Utilization{GPU: utilization, Memory: memory}),
		PowerMilliwatts: model.Some(watts * 1000), PowerLimitMilliW: model.Some(700_000),
	}
}

// A phase is what a pod's two GPUs show for a while.
type phase struct {
	length        time.Duration
	first, second model.Readings
}

// live goes through the phases, and returns the message of the stall at their end, and whether there ever was one.
func (n *node) live(phases ...phase) (message string, wasRaised bool) {
	for _, p := range phases {
		n.devices[0].Readings, n.devices[1].Readings = p.first, p.second
		for end := n.now.Boot + p.length; n.now.Boot < end; n.wait(20 * time.Second) {
			n.read()
			problems := n.snapshot().Problems
			message = ""
			if i := slices.IndexFunc(problems, func(p model.Problem) bool { return p.Code == "gpu-stalled" }); i >= 0 {
				message, wasRaised = problems[i].Explain(), true
			}
		}
	}
	return message, wasRaised
}

func TestOnlyALongWaitAfterWorkIsAStall(t *testing.T) {
	const minute = time.Minute
	busy, spinning, idle := gauges(100, 40, 620), gauges(100, 0, 110), gauges(0, 0, 75)
	underMIG := spinning
	underMIG.MIG = true
	training := phase{5 * minute, busy, busy}
	checkpoint := func(length time.Duration) phase { return phase{length, idle, spinning} }
	for name, test := range map[string]struct {
		phases []phase
		want   string
	}{
		"all wait":                      {[]phase{training, {11 * minute, spinning, spinning}}, "kubectl gpuwitness why -n ml trainer"},
		"one never joined":              {[]phase{training, checkpoint(11 * minute)}, "an idle one: GPU 0."},
		"a download or a compiler":      {[]phase{checkpoint(90 * minute), training}, ""},
		"checkpoints":                   {[]phase{training, checkpoint(9 * minute), training, checkpoint(15 * minute), training}, ""},
		"a hang after slow checkpoints": {[]phase{training, checkpoint(9 * minute), training, checkpoint(19 * minute)}, "Nothing is stopped"},
		"one rank evaluates":            {[]phase{training, {60 * minute, busy, spinning}}, ""},
		"an idle server":                {[]phase{training, {60 * minute, idle, idle}}, ""},
		"small kernels":                 {[]phase{training, {60 * minute, gauges(100, 4, 150), gauges(100, 4, 150)}}, ""},
		"MIG":                           {[]phase{training, {60 * minute, underMIG, underMIG}}, ""},
		"a GPU that tells nothing":      {[]phase{training, {60 * minute, spinning, model.Readings{}}}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.start("trainer", whole(0), whole(1))
			message, wasRaised := n.live(test.phases...)
			if wasRaised != (test.want != "") || !strings.Contains(message, test.want) {
				t.Errorf("raised is %t, with %q; want %q", wasRaised, message, test.want)
			}
			n.wantFailed()
			n.wantGPU(0, model.Healthy, model.NoAction)
			if message, _ := n.live(training); message != "" {
				t.Errorf("back at work, it has %q", message)
			}
		})
	}
}

func TestAStallIsOneRunsAndNeverASharedGPUs(t *testing.T) {
	busy, spinning := gauges(100, 40, 620), gauges(100, 0, 110)
	hang := []phase{{time.Minute, busy, busy}, {11 * time.Minute, spinning, spinning}}
	n := newNode(t)
	alone := n.start("alone", whole(0))
	n.start("first", whole(1, 0))
	n.start("second", whole(1, 1))
	n.live(hang...)
	if problems := n.snapshot().Problems; len(problems) != 1 || problems[0].Pod.Pod != "alone" || strings.Contains(problems[0].Message, "alone") {
		t.Fatalf("got %+v", problems)
	}
	n.restart(alone)
	if _, wasRaised := n.live(hang[1], hang[1]); wasRaised {
		t.Error("the next run's start counts as a stall")
	}
	n.live(hang...)
	n.remove(alone)
	if problems := n.snapshot().Problems; len(problems) != 0 {
		t.Errorf("the pod is gone, and there is still %+v", problems)
	}
}
