package why

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

const steps = "step 40\nstep 41\n"

func timeoutOf(rank int, operation string) string {
	return fmt.Sprintf("[rank%d]:[E301 08:19:00.1 ProcessGroupNCCL.cpp:632] [Rank %[1]d] Watchdog caught collective operation timeout: "+
		"WorkNCCL(SeqNum=42, OpType=%s, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600031 milliseconds before timing out.\n"+
		"[rank%[1]d]:[E301 08:19:00.2 ProcessGroupNCCL.cpp:2268] [PG ID 0 PG GUID 0(default_pg) Rank %[1]d]  failure detected by watchdog at work sequence id: 42 "+
		"PG status: last enqueued work: 42, last completed work: 41\n", rank, operation)
}

// indexed adds the indexed Job train, with four running pods that each have some GPUs.
func (s *fixture) indexed(gpus int) (pods []*testPod) {
	s.facts.Jobs = []batchv1.Job{{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "train"}, Spec: batchv1.JobSpec{Parallelism: new(int32(4)), Completions: new(int32(4))},
	}}
	for i := range 4 {
		p := s.addPod(fmt.Sprint("train-", i)).ownedBy("Job", "train")
		p.Annotations, p.Status.PodIP = map[string]string{batchv1.JobCompletionIndexAnnotation: strconv.Itoa(i)}, fmt.Sprint("10.0.0.", i)
		p.spec().Resources.Limits["nvidia.com/gpu"] = *resource.NewQuantity(int64(gpus), resource.DecimalSI)
		p.logged(steps)
		pods = append(pods, p)
	}
	return pods
}

// hung has every rank time out but some, and the pods that had a timeout end.
func (s *fixture) hung(gpus int, silent ...int) []*testPod {
	pods := s.indexed(gpus)
	for i, p := range pods {
		log := []string{steps}
		for rank := i * gpus; rank < (i+1)*gpus; rank++ {
			if !slices.Contains(silent, rank) {
				log = append(log, timeoutOf(rank, "ALLREDUCE"))
				p.finished(1, 20)
			}
		}
		p.logged(strings.Join(log, ""))
	}
	return pods
}

// A suspectCase wants the first finding's cause, and then its suspects as POD:RANK, or "nobody".
type suspectCase struct {
	name string
	act  func(*fixture)
	want string
}

func runSuspectCases(t *testing.T, target Target, cases []suspectCase) {
	t.Helper()
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			s := newFixture(t)
			c.act(s)
			s.checkPromises()
			answer, err := Explain(target, s.gather())
			if err != nil {
				t.Fatal(err)
			}
			got := string(answer.Verdict)
			if answer.Verdict == Explained {
				first := answer.Findings[0]
				if got = first.Cause; first.Suspects != nil && len(first.Suspects) == 0 {
					got += " nobody"
				}
				for _, suspect := range first.Suspects {
					if got += " " + suspect.Pod; suspect.Rank != nil {
						got += fmt.Sprint(":", *suspect.Rank)
					}
					if suspect.GPU != "" {
						got += " " + suspect.GPU
					}
				}
			}
			if got != c.want {
				var text strings.Builder
				Print(show.NewPrinter(&text), answer, true)
				t.Errorf("got %s, want %s:\n%s", got, c.want, &text)
			}
		})
	}
}

func TestTheRankThatTheOthersWaitedForIsNamed(t *testing.T) {
	noAnswer := func(peer int) string {
		return steps + fmt.Sprintf("t:1:9 [0] NCCL WARN NET/IB: Got completion from peer 10.0.0.%d<4711> with status=12 opcode=0 len=0 vendor err 129 (Recv)\n", peer)
	}
	runSuspectCases(t, train, []suspectCase{
		{"the silent one, with its GPU", func(s *fixture) { s.hung(1, 2)[2].holds(5, model.Healthy, "") }, "rank-never-joined train-2:2 " + uuid(5)},
		{"one of eight in a pod", func(s *fixture) { s.hung(8, 21) }, "rank-never-joined train-2:21"},
		{"a pod in which all are silent", func(s *fixture) { s.hung(2, 2, 3) }, "rank-never-joined train-1"},
		{"while all still run", func(s *fixture) {
			for _, p := range s.hung(1, 0) {
				p.runsSince(1).Status.Phase = corev1.PodRunning
			}
		}, "rank-never-joined train-0:0"},
		{"after the Job stopped it", func(s *fixture) { s.hung(1, 3)[3].finished(143, 21) }, "rank-never-joined train-3:3"},
		{"after torchrun was stopped, and exited with 1", func(s *fixture) {
			s.hung(1, 3)[3].finished(1, 21).logged(steps + "W0301 08:20:30.1 1 api.py:900] Sending process 9 closing signal SIGTERM\nSignalException: Process 1 got signal: 15\n")
		}, "rank-never-joined train-3:3"},
		{"one whose peers saw it hang up", func(s *fixture) {
			pods := s.indexed(1)
			for _, p := range pods[:3] {
				p.finished(1, 9).logged(steps + "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.3]:4711\n")
			}
			pods[3].finished(0, 9)
		}, "rank-died train-3:3"},
		{"after the others were restarted", func(s *fixture) {
			for i, p := range s.indexed(1)[:3] {
				p.crashed(134, 1, 20)
				p.logged(steps + timeoutOf(i, "ALLREDUCE"))
			}
		}, "rank-never-joined train-3:3"},
		{"in the attempt that failed, not its replacement", func(s *fixture) {
			pods := s.hung(1, 1)
			pods[1].finished(143, 21)
			for _, old := range pods {
				p := s.addPod(old.Name+"-again").ownedBy("Job", "train").runsSince(23)
				p.Annotations, p.CreationTimestamp = old.Annotations, at(22)
				p.logged("")
			}
		}, "rank-never-joined train-1:1"},
		{"before a peer's hot GPU", func(s *fixture) { s.hung(1, 2)[0].holds(6, model.Degraded, "It is too hot.") }, "rank-never-joined train-2:2"},
		{"another collective", func(s *fixture) { s.hung(1)[1].logged(steps + timeoutOf(1, "BROADCAST")) }, "collective-mismatch train-1:1"},
		{"an OOM kill", func(s *fixture) {
			s.hung(1, 2)[2].finished(137, 9).status().State.Terminated.Reason = "OOMKilled"
		}, "host-out-of-memory train-2:2"},
		{"a GPU fault", func(s *fixture) { s.hung(1)[3].hit(9, 79, 5, model.Victim).onPod() }, "hardware-fault train-3:3 " + uuid(5)},
		{"a dead link", func(s *fixture) {
			pods := s.indexed(1)
			pods[1].finished(1, 5).logged(noAnswer(2))
			pods[3].finished(1, 5).logged(noAnswer(2))
		}, "rank-unreachable train-2:2"},
		{"a slow GPU", func(s *fixture) {
			s.indexed(1)[1].holds(6, model.Degraded, "It is too hot.")
			hot := api.Problem{Code: "too-hot", Layer: "hardware", Subject: api.Subject{Kind: "gpu", ID: uuid(6)}, Since: at(2).Time}
			s.facts.Episodes = map[string][]api.Episode{"n1": {{Problem: hot}}}
		}, "gpu-degraded train-1:1 " + uuid(6)},
	})
}

func TestNoRankIsNamedWithoutProof(t *testing.T) {
	const nobody = "nccl-timeout nobody"
	runSuspectCases(t, train, []suspectCase{
		{"a job at work", func(s *fixture) { s.indexed(1) }, "healthy"},
		{"all in one collective", func(s *fixture) { s.hung(1) }, nobody},
		{"two silent", func(s *fixture) { s.hung(1, 1, 2) }, nobody},
		{"a log that was not read", func(s *fixture) { s.hung(1, 2); delete(s.facts.Logs, Log{"ml", "train-2", "main", false}) }, nobody},
		{"another's log that was not read", func(s *fixture) { s.hung(1, 2); delete(s.facts.Logs, Log{"ml", "train-0", "main", false}) }, "exit-error nobody"},
		{"a log that is cut off", func(s *fixture) { s.hung(1, 2)[2].logged("step 40\nste") }, nobody},
		{"a log that was rotated", func(s *fixture) { s.hung(1, 2)[2].finished(143, 21).logged("") }, nobody},
		{"a log that begins after the timeouts", func(s *fixture) { s.hung(1, 2)[2].logged("08:19:30 waiting for data\n") }, nobody},
		{"a pod that is gone", func(s *fixture) { s.remove(s.hung(1, 2)[3]) }, nobody},
		{"a silent replacement", func(s *fixture) { s.hung(1, 2)[2].runsSince(15).CreationTimestamp = at(14) }, nobody},
		{"a rank that its launcher stopped at once", func(s *fixture) {
			s.hung(2, 5)[2].logged(steps + timeoutOf(4, "ALLREDUCE") + "W0301 08:19:01.3 1 api.py:900] Sending process 9 closing signal SIGTERM\n")
		}, nobody},
		{"two against two", func(s *fixture) {
			for i, p := range s.hung(1)[:2] {
				p.logged(steps + timeoutOf(i, "BROADCAST"))
			}
		}, "collective-mismatch nobody"},
		{"errors that a job has got over", func(s *fixture) {
			for i, p := range s.indexed(1)[:3] {
				p.logged(timeoutOf(i, "ALLREDUCE") + strings.Repeat(steps, 100))
			}
		}, "healthy"},
	})
}

func TestEachOwnerNumbersItsRanksItsOwnWay(t *testing.T) {
	const want = "rank-never-joined train-2:2"
	// With no rank in the others' lines, only the owner's numbering can give one.
	waitOn := func(s *fixture, place func(p *testPod, index string)) {
		for i, p := range s.hung(1, 2) {
			if p.Annotations, s.facts.Jobs = nil, nil; i != 2 {
				p.logged(steps + "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete\n")
			}
			place(p, strconv.Itoa(i))
		}
	}
	runSuspectCases(t, Target{"PyTorchJob", "ml", "llm"}, []suspectCase{{"PyTorchJob", func(s *fixture) {
		waitOn(s, func(p *testPod, index string) {
			p.ownedBy("PyTorchJob", "llm").spec().Env = []corev1.EnvVar{{Name: "PET_NODE_RANK", Value: index}}
		})
	}, want}})
	runSuspectCases(t, Target{"JobSet", "ml", "llm"}, []suspectCase{{"JobSet, beside a pod that fetched the data", func(s *fixture) {
		waitOn(s, func(p *testPod, index string) {
			p.ownedBy("Job", "llm-node-0").Labels = map[string]string{labelJobSet: "llm", batchv1.JobCompletionIndexAnnotation: index}
		})
		fetcher := s.addPod("fetch").ownedBy("Job", "llm-fetch-0").finished(0, 1)
		fetcher.Labels, fetcher.spec().Resources = map[string]string{labelJobSet: "llm"}, corev1.ResourceRequirements{}
	}, want}})
	runSuspectCases(t, Target{"LeaderWorkerSet", "ml", "llm"}, []suspectCase{{"LeaderWorkerSet, beside a group at work", func(s *fixture) {
		waitOn(s, func(p *testPod, index string) {
			p.ownedBy("LeaderWorkerSet", "llm").Labels = map[string]string{labelLWS: "llm", labelLWSGroup: "1", labelLWSWorker: index}
			other := s.addPod("other-"+index).ownedBy("LeaderWorkerSet", "llm")
			other.Labels = map[string]string{labelLWS: "llm", labelLWSGroup: "0", labelLWSWorker: index}
			other.logged(steps)
		})
	}, want}})
}

func TestPeersThatWereStoppedForAFaultAreNotBlamed(t *testing.T) {
	restarted := func(s *fixture, cause api.GangCause, code int, role model.Role) []*testPod {
		pods := s.indexed(1)
		mark := func(p *testPod, kind corev1.PodConditionType, reason, message string) {
			p.Status.Conditions = append(p.Status.Conditions,
				corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue, Reason: reason, Message: message, LastTransitionTime: at(10)})
		}
		forPeer := "Reworded, about Xid 79 on GPU 5: lost. " + api.GangFields{Pod: "train-2", Rank: "2", Node: "n1", GPUUUID: uuid(5)}.String()
		for i, p := range pods {
			p.finished(143, 10.1).Spec.ActiveDeadlineSeconds, p.Status.Reason = new(int64(1)), "DeadlineExceeded"
			if i == 2 {
				mark(p.finished(143, 10.5), api.PodGangFault, string(cause), api.WithFaultAge(p.hit(10, code, 5, role).probeReason(), time.Second))
				continue
			}
			if mark(p, api.PodGangPeer, string(cause), forPeer); cause == api.GangHardware {
				mark(p, api.PodGPUFault, "GangPeer", forPeer)
			}
		}
		return pods
	}
	hardware := func(s *fixture) { restarted(s, api.GangHardware, 79, model.Victim) }
	culprit := " train-2:2 " + uuid(5)
	runSuspectCases(t, train, []suspectCase{
		{"after a hardware fault", hardware, "hardware-fault" + culprit},
		{"after its own bug", func(s *fixture) { restarted(s, api.GangApplication, 31, model.Culprit) }, "own-gpu-fault" + culprit},
		{"when the pod that was hit is gone", func(s *fixture) { s.remove(restarted(s, api.GangHardware, 79, model.Victim)[2]) }, "stopped-with-gang" + culprit},
	})
	runCases(t, train, []testCase{{"they only followed", hardware, "hardware hardware-fault", []string{"3 other pods only followed", "!deadline-exceeded", "!train-0 lost"}}})
	runCases(t, Target{kindPod, "ml", "train-0"}, []testCase{{"a peer leads to the pod that was hit", hardware, "hardware stopped-with-gang", []string{"pod/train-2", "!cordon"}}})
}

func TestAStallLeadsToTheIdleGPU(t *testing.T) {
	stall := func(s *fixture, activities ...model.Activity) {
		for i, p := range s.indexed(1)[:len(activities)] {
			p.holds(i, model.Healthy, "")
			s.facts.Agents["n1"][i].Utilization.Activity = string(activities[i])
		}
		stall := api.Problem{Code: "gpu-stalled", Layer: "application", Subject: api.Subject{Kind: "pod", ID: "train-1-uid"}, Message: "It waits.", Since: at(9).Time}
		s.facts.Episodes = map[string][]api.Episode{"n1": {{Problem: stall}}}
	}
	const spins = model.Spinning
	runSuspectCases(t, train, []suspectCase{
		{"one idles", func(s *fixture) { stall(s, spins, spins, model.Idle, spins) }, "rank-never-joined train-2:2 " + uuid(2)},
		{"all spin", func(s *fixture) { stall(s, spins, spins, spins, spins) }, "gpu-stalled nobody"},
		{"one is not read", func(s *fixture) { stall(s, spins, spins, model.Idle) }, "gpu-stalled nobody"},
	})
}
