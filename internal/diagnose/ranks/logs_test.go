package ranks

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

const steps = "step 40\nstep 41\n"

func timeoutLine(rank int) string {
	return fmt.Sprintf("[rank%d]:[E301 00:00:00.1 ProcessGroupNCCL.cpp:632] [PG ID 0 PG GUID 0(default_pg) Rank %[1]d] Watchdog caught collective operation timeout: "+
		"WorkNCCL(SeqNum=42, OpType=ALLREDUCE, Timeout(ms)=1800000) ran for 1800031 milliseconds before timing out.\n", rank)
}

func toldLine(rank, enqueued int) string {
	return fmt.Sprintf("[rank%d]:[E301 00:00:01.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank %[1]d] Received a dump signal due to a collective timeout "+
		"from  rank 0. Last enqueued NCCL work: %d, last completed NCCL work: 41.\n", rank, enqueued)
}

// atWork returns four pods with one rank each, an hour after midnight.
func atWork() Job {
	job := Job{SpansPods: true, Now: midnight.Add(time.Hour)}
	for i := range 4 {
		job.Pods = append(job.Pods, Pod{Name: fmt.Sprint("p", i), Index: i, GPUCount: 1, Log: steps, HasLog: true, Since: midnight.Add(-5 * time.Hour)})
	}
	return job
}

// waitedFor3 has the other ranks give up at midnight, after a timeout of half an hour.
func waitedFor3() Job {
	job := atWork()
	for i := range 3 {
		job.Pods[i].Log += timeoutLine(i)
		job.Pods[i].end(Failed, time.Minute)
	}
	return job
}

func (p *Pod) end(state State, after time.Duration) { p.State, p.End = state, midnight.Add(after) }

type logCase struct {
	change func(job *Job, last *Pod)
	want   string
}

func runLogCases(t *testing.T, start func() Job, cases map[string]logCase) {
	t.Helper()
	for name, c := range cases {
		job := start()
		if c.change(&job, &job.Pods[3]); strings.TrimSpace(named(job)) != c.want {
			t.Errorf("%s: got %q, want %q: %q", name, named(job), c.want, Find(job).Evidence)
		}
	}
}

func TestARankThatEndedAfterTheTimeoutsDidNotEndFirst(t *testing.T) {
	joined := func() Job {
		job := waitedFor3()
		job.Pods[3].Log += toldLine(3, 42)
		return job
	}
	runLogCases(t, joined, map[string]logCase{
		"an exception": {func(_ *Job, p *Pod) { p.Log += "[rank3]: ValueError: the loss is NaN\n"; p.end(Failed, time.Second) }, ""},
		"a crash":      {func(_ *Job, p *Pod) { p.end(Crashed, time.Second) }, ""},
		"a crash under torchrun": {func(_ *Job, p *Pod) {
			p.Log += "E0301 00:00:02.1 1 api.py:900] failed (exitcode: -11) local_rank: 0 (pid: 71) of binary: python\n"
			p.end(Failed, 2*time.Second)
		}, ""},
	})
}

func TestAnExceptionThatWasCaughtIsNoDeath(t *testing.T) {
	runLogCases(t, atWork, map[string]logCase{
		"one that was not": {func(_ *Job, p *Pod) { p.Log += "OSError: truncated image\n"; p.end(Failed, 0) }, "p3 3"},
		"before torchrun was stopped": {func(_ *Job, p *Pod) {
			p.Log += "OSError: truncated image\n" + steps + "W0301 00:00:00.1 1 api.py:900] Sending process 9 closing signal SIGTERM\n"
			p.end(Failed, 0)
		}, ""},
		"under --tee and --role rank": {func(_ *Job, p *Pod) { p.Log += "[rank0]:OSError: truncated image\n" }, ""},
	})
}

// A Job that fails deletes the pods that still run, and keeps those of its earlier attempts.
func TestAPodOfAnEarlierAttemptDoesNotStandInForOneThatIsGone(t *testing.T) {
	earlier := func(p *Pod, state State, log string) {
		p.Since, p.Log = midnight.Add(-9*time.Hour), p.Log+log
		p.end(state, -6*time.Hour)
	}
	runLogCases(t, waitedFor3, map[string]logCase{
		"one that was stopped": {func(_ *Job, p *Pod) { earlier(p, Stopped, "") }, ""},
		"one that failed":      {func(_ *Job, p *Pod) { earlier(p, Failed, "[rank3]: KeyError: 'label'\n") }, ""},
		"one that waited":      {func(j *Job, _ *Pod) { earlier(&j.Pods[2], Failed, "") }, ""},
	})
}
