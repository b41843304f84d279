package blackbox

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/internal/record"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestChaosKubeletRestartWithEmptyAnswersChangesNoVerdict(t *testing.T) {
	n := newNode(t, simnode.Options{LogFile: true})
	for i, name := range []string{"before", "during", "spared"} {
		n.addPod(name, n.GPUs[i].UUID)
	}
	cluster := n.startGateway(runningPod("before", nil), runningPod("during", nil), runningPod("spared", nil))
	n.startReady(allSources, cluster.flags...)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.awaitFailure("before")
	restarted := clock.Uptime()
	holdThroughAnswers := func(failed ...string) {
		t.Helper()
		enough := n.Kubelet.Lists() + 2 // the second is asked for once the first is queued
		n.await("the kubelet to be asked", func() bool {
			for _, pod := range failed {
				n.want("fail", "live", pod, oldRun)
			}
			n.want("ok", "live", "before", ageSince(restarted))
			n.want("ok", "live", "spared", oldRun)
			return t.Failed() || n.Kubelet.Lists() >= enough
		})
	}

	n.Kubelet.AnswerEmpty(true)
	n.must(n.Kubelet.Restart())
	holdThroughAnswers("before")
	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 48}))
	n.awaitEvent(cluster, "during", api.ReasonXid)

	n.kill() // the next agent has only the journal's word against the kubelet's
	n.startReady(allSources, cluster.flags...)
	holdThroughAnswers("before", "during")

	n.Kubelet.AnswerEmpty(false)
	holdThroughAnswers("before", "during")
	n.wantRoles(0, "before:victim")
	n.wantRoles(1, "during:victim")
	n.wantOneEventEach(cluster)
}

// No test may set the machine's clock. Instead, all that was dated before the
// step is dated by a clock that is off: the journal, and the pods' statuses.
func TestChaosWallClockStepRestartsNobody(t *testing.T) {
	for name, step := range map[string]time.Duration{"forwards": 3 * time.Hour, "backwards": -3 * time.Hour} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, simnode.Options{LogFile: true})
			for i, name := range []string{"failed", "restarted", "later"} {
				n.addPod(name, n.GPUs[i].UUID)
			}
			cluster := n.startGateway(runningPod("failed", nil), runningPod("restarted", nil), runningPod("later", nil))
			n.startReady(allSources, cluster.flags...)
			for i, name := range []string{"failed", "restarted"} {
				n.must(n.Raise(simnode.Xid{GPU: i, Code: 48}))
				n.awaitFailure(name)
			}
			n.stop()

			// By its status, a run that has just begun is now hours older or younger than the fault.
			restarted, pods := clock.Uptime(), cluster.pods
			cluster.setPods(pods[0], podStartedAt("restarted", time.Now().Add(-step)), podStartedAt("later", time.Now().Add(-time.Hour-step)))
			n.editJournal("state", "node", func(payload []byte) []byte {
				var state record.State
				n.must(json.Unmarshal(payload, &state))
				state.Saved.Wall = state.Saved.Wall.Add(-step)
				payload, err := json.Marshal(state)
				n.must(err)
				return payload
			})
			n.startReady(allSources, cluster.flags...)

			if journal := n.gpus().Journal; journal != (api.Source{State: "ok"}) {
				t.Fatalf("the edited journal is %+v", journal)
			}
			n.want("fail", "live", "failed")
			n.want("fail", "live", "failed", oldRun)
			n.want("ok", "live", "restarted")
			n.want("ok", "live", "restarted", ageSince(restarted))
			n.want("ok", "live", "later")

			n.letPass(time.Second) // a fault in the very moment that a run is first seen spares it
			n.must(n.Raise(simnode.Xid{GPU: 2, Code: 48}))
			n.awaitFailure("later")
			n.awaitEvent(cluster, "later", api.ReasonXid)
			n.wantOneEventEach(cluster)
		})
	}
}

func TestChaosDriftingLogClockDatesNoVerdict(t *testing.T) {
	// The clock jumps from each reading to the next. It cannot be further behind than at zero.
	readings := []time.Duration{clock.Uptime() + 5*time.Hour, 0, clock.Uptime() + 100*time.Hour, clock.Uptime() / 2}
	faults := 2 * len(readings) // with the agent there, and away
	n := newNode(t, simnode.Options{GPUs: faults + 1, LogFile: true})
	pod := func(gpu int) string { return fmt.Sprint("pod-", gpu) }
	var pids []int
	for i, gpu := range n.GPUs {
		pids = append(pids, n.addPod(pod(i), gpu.UUID))
	}
	raise := func(gpu int) {
		n.must(n.SetLogClock(readings[gpu%len(readings)]))
		n.must(n.Raise(simnode.Xid{GPU: gpu, Code: []int{31, 48, 48}[gpu%3], PID: pids[gpu], Via: simnode.ViaLog}))
	}
	began, wallBegan := clock.Uptime(), time.Now()
	raise(faults) // history, though its stamp lies in the future
	n.startReady([]string{"kmsg"}, "--nvml-library=off")

	for gpu := range faults {
		if gpu == len(readings) {
			n.stop()
		}
		raise(gpu)
		if gpu < len(readings) {
			n.awaitFailure(pod(gpu))
		}
	}
	restarted := clock.Uptime()
	n.letPass(2 * time.Second) // so that the next runs are older than the next agent
	n.startReady([]string{"kmsg"}, "--nvml-library=off")

	for gpu := range faults {
		n.awaitFailure(pod(gpu))
		n.want("fail", "live", pod(gpu), ageSince(began-time.Minute))
		n.want("ok", "live", pod(gpu), ageSince(restarted))
		incidents := n.incidents("gpu=" + n.GPUs[gpu].UUID)
		if len(incidents) != 1 || incidents[0].Count != 1 || incidents[0].FirstSeen.Before(wallBegan) || incidents[0].LastSeen.After(time.Now()) {
			t.Errorf("want one fault, dated within this test: %+v", incidents)
		}
	}
	n.want("ok", "live", pod(faults), oldRun)
}

func TestChaosRingOverrunIsSaidAndFailsNobody(t *testing.T) {
	n := newNode(t, simnode.Options{LogFile: true})
	n.addPod("trainer", n.GPUs[0].UUID)
	n.addPod("neighbour", n.GPUs[1].UUID)
	n.must(n.Log("Linux version 6.8.0"))
	n.startReady(bothSources)
	awaitLoss := func(records string) {
		t.Helper()
		n.await(records+" to be lost", func() bool { return strings.Contains(n.gpus().Sources["kmsg"].Detail, "overwrote "+records) })
		n.await("the log to say so", func() bool { return strings.Contains(n.logged(), "overwrote "+records) })
		n.want("ok", "live", "neighbour", oldRun)
	}

	n.must(n.SkipRecords(500))
	n.must(n.Log("eth0: link up"))
	awaitLoss("500 records")
	n.want("ok", "live", "trainer", oldRun)

	// While the agent is away, the ring loses all that it had read, and more.
	n.stop()
	n.must(os.Truncate(n.Kmsg(), 0))
	n.must(n.SkipRecords(200))
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 48}))
	n.startReady(bothSources)
	awaitLoss("700 records")
	n.awaitFailure("trainer")
	n.awaitXids(0, 48, 1)
}

func TestChaosRebootRecoversOnceAndMissesAGPU(t *testing.T) {
	n := newNode(t, simnode.Options{GPUs: 4, LogFile: true})
	n.addPod("trainer", n.GPUs[0].UUID)
	n.addPod("chat", n.GPUs[1].UUID)
	cluster := n.startGateway(runningPod("trainer", nil), runningPod("chat", nil))
	n.must(n.Log(slices.Repeat([]string{"a line that moves the cursor"}, 100)...))
	n.startReady(allSources, cluster.flags...)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 79}))
	n.awaitEvent(cluster, simnode.Name, api.ReasonFailed)
	n.kill()

	n.must(n.Reboot())
	n.must(n.HideLastGPU())
	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 31, Via: simnode.ViaLog})) // before the agent is back: history
	n.start(cluster.flags...)
	n.await("the GPU to recover", func() bool {
		n.wantNoFailure("trainer", oldRun) // no run outlives a boot, whatever age it claims
		n.wantNoFailure("chat", oldRun)
		return n.gpu(0).State == "healthy"
	})
	wantContains(t, n.awaitEvent(cluster, simnode.Name, api.ReasonRecovered).Message, n.GPUs[0].UUID)
	n.await("the missing GPU's Event", func() bool { return len(cluster.eventsOn(simnode.Name, api.ReasonFailed)) == 2 })

	n.awaitSource("kmsg", "ok")
	n.stop()
	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 48})) // at a lower sequence number than the last boot reached
	n.startReady(allSources, cluster.flags...)
	n.awaitFailure("chat")
	n.want("ok", "ready", "trainer", oldRun)
	n.awaitEvent(cluster, "chat", api.ReasonXid)
	n.awaitEvent(cluster, "chat", api.ReasonFailed) // the node's is written before this
	n.awaitEvent(cluster, simnode.Name, api.ReasonRecovered)

	if events := cluster.eventsOn(simnode.Name, api.ReasonFailed); len(events) != 3 {
		t.Errorf("three GPUs have failed, and the Events are %+v", events)
	}
	missing := n.gpu(3)
	wantContains(t, missing.State+": "+strings.Join(missing.Reasons, " "), "failed: The GPU is missing since the node rebooted")
	if before, after := n.gpu(0).Xids, n.gpu(1).Xids; len(before) != 0 || !maps.Equal(after, map[int]int{31: 1, 48: 1}) {
		t.Errorf("the counts since the boot are %v and %v", before, after)
	}
	n.wantRoles(0, "trainer:victim")
}
