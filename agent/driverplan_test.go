package agent

import (
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A story steps a planner through time, on a node with one GPU and working sources.
type story struct {
	t *testing.T
	planner
	planInput
	gpu *model.GPU
}

func newStory(t *testing.T) *story {
	t.Helper()
	s := &story{t: t}
	s.sources = []model.SourceName{model.NVML, model.DCGM}
	s.began, s.now = time.Hour, time.Hour
	s.snapshot = &model.Snapshot{GPUs: []model.GPU{{Device: model.Device{Index: model.Some(3)}}}, Sources: map[model.SourceName]model.SourceStatus{}}
	s.gpu = &s.snapshot.GPUs[0]
	s.source(model.KernelLog, model.SourceOK, "")
	s.source(model.NVML, model.SourceOK, "")
	return s
}

func (s *story) source(name model.SourceName, state model.SourceState, detail string) {
	s.snapshot.Sources[name] = model.SourceStatus{State: state, Detail: detail}
}

// after lets time pass, during which a child that works goes on reading.
func (s *story) after(elapsed time.Duration, want mode, words string) plan {
	s.t.Helper()
	s.now += elapsed
	if s.snapshot.Sources[model.NVML].State == model.SourceOK {
		s.lastReading = s.now
	}
	got := s.step(s.planInput)
	if got.mode != want || !strings.Contains(got.why, words) {
		s.t.Fatalf("after %s: %+v, want mode %d with %q", s.now-s.began, got, want, words)
	}
	return got
}

func TestANewAgentWaitsBrieflyForTheNode(t *testing.T) {
	s := newStory(t)
	s.snapshot.Sources[model.Kubernetes] = model.SourceStatus{State: model.SourceDown, Starting: true}
	s.after(0, undecided, "")
	s.after(nodeWait, holding, "")

	s = newStory(t)
	s.source(model.Kubernetes, model.SourceDown, "no answer")
	s.after(0, holding, "")
}

func TestAReleaseOutranksPollsAndEndsByItself(t *testing.T) {
	s := newStory(t)
	s.gpu.Action = model.ResetGPU
	s.releaseUntil = model.Moment{Boot: s.now + time.Minute, Wall: time.Date(2026, 5, 1, 2, 10, 0, 0, time.UTC)}
	s.after(0, released, "until 2026-05-01T02:10:00Z")
	s.after(time.Minute-1, released, "")
	s.after(1, polling, "")
}

func TestAStuckLabelIsLoudButStillHonoured(t *testing.T) {
	s := newStory(t)
	s.pausedBy = "a=paused-for-b"
	s.after(0, released, s.pausedBy)
	s.after(longestPause-1, released, s.pausedBy)
	if status := s.after(1, polling, "restore the label").statusOf(model.NVML); status.State != model.SourceDown || status.Released {
		t.Errorf("status = %+v, want it down and not excused", status)
	}

	s.pausedBy = ""
	s.after(0, holding, "")
	s.pausedBy = "a=paused-for-c"
	s.after(0, released, s.pausedBy)
}

func TestAResetIsMadeRoomForOnceItsAftermathIsRead(t *testing.T) {
	s := newStory(t)
	s.gpu.Action, s.gpu.Holders = model.ResetGPU, []model.Holder{{}}
	s.after(0, holding, "")
	s.after(readAfterFault, polling, "GPU 3")
	s.source(model.NVML, model.SourceOff, "released")
	s.after(24*time.Hour, polling, "GPU 3")
	s.gpu.Action = model.NoAction
	s.after(0, holding, "")
}

func TestAResetWaitsForNoReadingFromADriverThatIsDown(t *testing.T) {
	s := newStory(t)
	s.gpu.Action = model.ResetGPU
	s.snapshot.Sources[model.NVML] = model.SourceStatus{State: model.SourceDown, Starting: true}
	s.after(0, holding, "")
	s.after(time.Minute, holding, "")
	s.source(model.NVML, model.SourceDown, "hung")
	s.after(0, polling, "")
}

func TestTheDriverIsHeldWhereNoResetWouldFollow(t *testing.T) {
	for name, arrange := range map[string]func(*story){
		"the GPU has a holder":        func(s *story) { s.gpu.Holders = []model.Holder{{}} },
		"the GPU has a process":       func(s *story) { s.gpu.Users = []model.User{{}} },
		"the GPU needs a reboot":      func(s *story) { s.gpu.Action = model.RebootNode },
		"nothing else would see Xids": func(s *story) { s.source(model.KernelLog, model.SourceOff, "") },
	} {
		t.Run(name, func(t *testing.T) {
			s := newStory(t)
			s.gpu.Action = model.ResetWhenIdle
			s.after(0, holding, "")
			s.after(readAfterFault, polling, "")
			arrange(s)
			s.after(0, holding, "")
			s.after(time.Hour, holding, "")
		})
	}
}

func TestOnlyAReleaseThatSomebodyAskedForIsRequested(t *testing.T) {
	s := newStory(t)
	s.gpu.Action = model.ResetGPU
	s.after(0, holding, "")
	if status := s.after(readAfterFault, polling, "").statusOf(model.NVML); !status.Released || status.Requested {
		t.Errorf("for a reset that is due: %+v", status)
	}
	s.releaseUntil.Boot = s.now + time.Minute
	if status := s.after(0, released, "").statusOf(model.NVML); !status.Released || !status.Requested {
		t.Errorf("after gpuwitness release: %+v", status)
	}
}

func TestFragileGPUsAreLetGoOnlyForTheOperator(t *testing.T) {
	s := newStory(t)
	s.fragile, s.gpu.Action = true, model.ResetGPU
	s.after(0, holding, "")
	s.after(time.Hour, holding, "")
	s.pausedBy = "a=paused-for-b"
	s.after(0, released, s.pausedBy)
}
