package health

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const (
	// stallTime is PyTorch's default timeout for a collective. A job that keeps that
	// never waits longer for a checkpoint or an evaluation, and lives.
	stallTime = 10 * time.Minute
	// longestStartUp is how old a run must be, when the agent starts, to count as having worked.
	longestStartUp = time.Hour
	// freshReading is how long a reading speaks for a GPU.
	freshReading = time.Minute
)

// Most hangs are not the hardware's, so this leaves the GPU's state alone and fails no run.
var gpuStalled = model.Check{Code: model.CodeStalled, Layer: model.LayerApplication, Action: model.Watch, Event: "GPUStalled"}

// A stallWatch follows the GPUs of one pod, from the start of its newest run.
type stallWatch struct {
	started model.Optional[model.Uptime]
	// hasWorked tells a hang from the waits of a start: for the other ranks, a download or a compiler.
	hasWorked    bool
	waitingSince model.Optional[model.Uptime]
	// longestWait is the longest from which it went back to work.
	longestWait time.Duration
}

// checkStalls raises a problem for each pod whose GPUs have long done nothing but wait.
func (t *Tracker) checkStalls() {
	held, starts := map[string][]*gpu{}, map[string][]model.Uptime{}
	for _, g := range t.gpus {
		for _, holder := range g.holders {
			uid := holder.ref.UID
			if uid != "" && !slices.Contains(held[uid], g) {
				held[uid] = append(held[uid], g)
			}
			if runs, _ := t.runsOf(holder.ref); len(runs) > 0 {
				starts[uid] = append(starts[uid], runs[len(runs)-1].start.After)
			}
		}
	}
	for uid, gpus := range held {
		var started model.Optional[model.Uptime]
		if len(starts[uid]) > 0 {
			started = model.Some(slices.Max(starts[uid]))
		}
		w := t.stalls[uid]
		if w == nil || w.started != started {
			w = &stallWatch{started: started, hasWorked: started.Known && t.began-started.Value > longestStartUp}
			t.stalls[uid] = w
		}
		waited := w.note(t.activityOf(uid, gpus), t.now.Boot)
		t.reportStall(uid, gpus, w.hasWorked && waited > max(stallTime, 2*w.longestWait))
	}
	maps.DeleteFunc(t.stalls, func(uid string, _ *stallWatch) bool {
		if held[uid] == nil {
			t.reportStall(uid, nil, false)
		}
		return held[uid] == nil
	})
}

// mayFindStall reports whether a pod is halfway to a stall. Rare readings can all fall between its bursts of work.
func (t *Tracker) mayFindStall() bool {
	for _, w := range t.stalls {
		if w.hasWorked && w.waitingSince.Known && t.now.Boot-w.waitingSince.Value > stallTime/2 {
			return true
		}
	}
	return false
}

// note returns for how long the pod has been waiting.
func (w *stallWatch) note(activity model.Activity, now model.Uptime) time.Duration {
	if activity == model.Spinning {
		if !w.waitingSince.Known {
			w.waitingSince = model.Some(now)
		}
		return now - w.waitingSince.Value
	}
	if activity == model.Working {
		if w.hasWorked && w.waitingSince.Known {
			w.longestWait = max(w.longestWait, now-w.waitingSince.Value)
		}
		w.hasWorked = true
	}
	w.waitingSince = model.Optional[model.Uptime]{}
	return 0
}

// activityOf is Spinning if some of a pod's GPUs spin and the rest idle. It is
// empty if any cannot be read, or shows a neighbour's work too.
func (t *Tracker) activityOf(uid string, gpus []*gpu) model.Activity {
	var seen []model.Activity
	for _, g := range gpus {
		isShared := slices.ContainsFunc(g.holders, func(other grant) bool { return other.ref.UID != uid })
		if isShared || g.Lost || t.now.Boot-g.answered.Value > freshReading {
			return ""
		}
		seen = append(seen, g.Readings.Activity())
	}
	for _, activity := range [...]model.Activity{"", model.Working, model.Spinning} {
		if slices.Contains(seen, activity) {
			return activity
		}
	}
	return model.Idle
}

func (t *Tracker) reportStall(uid string, gpus []*gpu, isStalled bool) {
	result := resultOf(gpuStalled, isStalled, "")
	result.Subject = model.Subject{Kind: model.SubjectPod, ID: uid}
	if isStalled {
		result.Message = fmt.Sprintf("A pod's GPUs have shown full utilisation at near-idle power for over %.0f minutes, "+
			"as they do while a collective waits. Nothing is stopped.", stallTime.Minutes())
		var idle []string
		for _, g := range gpus {
			if g.Readings.Activity() == model.Idle {
				idle = append(idle, g.Name().Short())
			}
		}
		if len(idle) > 0 {
			result.Message += " The others may be waiting for the rank on an idle one: " + strings.Join(idle, ", ") + "."
		}
		if known := t.pods[uid]; known != nil {
			result.Private = fmt.Sprintf("To find the rank, run: kubectl gpuwitness why -n %s %s", known.Namespace, workloadArgument(known.Pod))
		}
	}
	t.observeResults(model.Results{At: t.now.Boot, Results: []model.Result{result}})
}

// workloadArgument names the pod's Job if it has one, since the rank at fault may be in any of its pods.
func workloadArgument(pod model.Pod) string {
	if pod.Owner.Kind == "Job" {
		return "job/" + pod.Owner.Name
	}
	return pod.Name
}
