package blackbox

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/clock"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// troubles is what goes wrong on a GPU, by its index modulo their number. The
// first code is the root cause. Each GPU is shared by an owner, whose pid the
// lines name, and a neighbour.
var troubles = []struct {
	codes            []int
	owner, neighbour string // their roles
}{
	{[]int{31, 45}, "culprit", "bystander"},
	{[]int{48, 45}, "victim", "victim"},
	{[]int{43}, "culprit", "bystander"},
	{[]int{92}, "bystander", "bystander"},
}

// A sharer is a pod under the stream, and what is known of its verdict.
type sharer struct {
	name, role string
	gpu        int
	hasFailed  bool // a probe has said so
}

// A stream raises Xids, and knows the right answer to every question about them.
type stream struct {
	*node
	cluster *gateway
	random  *rand.Rand
	sharers []*sharer
	pids    []int           // of each GPU's owner
	raised  []map[int]int   // by GPU and code
	lastAt  []time.Duration // when each GPU's last fault was over
	probes  int
}

func newStream(n *node) *stream {
	s := &stream{node: n, random: newRandom(n.t), lastAt: make([]time.Duration, len(n.GPUs))}
	var pods []corev1.Pod
	for i, gpu := range n.GPUs {
		trouble := troubles[i%len(troubles)]
		owner, neighbour := fmt.Sprint("owner-", i), fmt.Sprint("neighbour-", i)
		s.pids, s.raised = append(s.pids, n.addPod(owner, gpu.UUID+"::0")), append(s.raised, map[int]int{})
		n.addPod(neighbour, gpu.UUID+"::1")
		s.sharers = append(s.sharers, &sharer{name: owner, role: trouble.owner, gpu: i}, &sharer{name: neighbour, role: trouble.neighbour, gpu: i})
		pods = append(pods, runningPod(owner, nil), runningPod(neighbour, nil))
	}
	s.cluster = n.startGateway(pods...)
	return s
}

// raise faults one of the three GPUs up to newest. As that moves on, incidents
// open and close throughout.
func (s *stream) raise(newest int) {
	gpu := max(newest-s.random.IntN(3), 0)
	codes := troubles[gpu%len(troubles)].codes
	code := codes[s.random.IntN(len(codes))]
	if len(s.raised[gpu]) == 0 {
		code = codes[0]
	}
	s.raiseCode(gpu, code)
}

func (s *stream) raiseCode(gpu, code int) {
	s.must(s.Raise(simnode.Xid{GPU: gpu, Code: code, PID: s.pids[gpu]}))
	s.raised[gpu][code]++
	s.lastAt[gpu] = clock.Uptime()
}

// flow raises faults at random gaps, and calls between after each.
func (s *stream) flow(faults, newest int, between func()) {
	for range faults {
		s.raise(newest)
		<-time.After(time.Duration(s.random.Int64N(int64(10 * time.Millisecond))))
		between()
	}
}

func (s *stream) isHit(pod *sharer) bool {
	return pod.role != "bystander" && len(s.raised[pod.gpu]) > 0
}

// check wants no failure of a run that was not hit, nor of one that began after
// the last fault. It reports whether the pod's old run fails.
func (s *stream) check(pod *sharer) (fails bool) {
	s.t.Helper()
	s.probes++
	if !s.isHit(pod) {
		s.wantNoFailure(pod.name, oldRun)
		return false
	}
	s.probes++
	s.wantNoFailure(pod.name, ageSince(s.lastAt[pod.gpu]))
	fails = s.probe("live", pod.name, oldRun).verdict == "fail"
	pod.hasFailed = pod.hasFailed || fails
	return fails
}

// checkFirstAnswers asks an agent that has just begun to listen. A failure that
// has an Event is in the journal, and must show at once. One that a probe alone
// saw, in the instant before the crash, must come back from the kernel log.
func (s *stream) checkFirstAnswers(hasEvent []*sharer) (reread int) {
	s.t.Helper()
	for _, pod := range hasEvent {
		if !s.check(pod) {
			s.t.Fatalf("after a restart, %s no longer fails: %+v", pod.name, s.probe("live", pod.name, oldRun))
		}
	}
	for _, pod := range s.sharers {
		if !slices.Contains(hasEvent, pod) && !s.check(pod) && pod.hasFailed {
			reread++
			s.awaitFailure(pod.name)
		}
	}
	return reread
}

func (s *stream) withEvents() []*sharer {
	return slices.DeleteFunc(slices.Clone(s.sharers), func(pod *sharer) bool { return len(s.cluster.eventsOn(pod.name, api.ReasonXid)) == 0 })
}

func TestChaosKillsLoseNothingAndDoubleNothing(t *testing.T) {
	kills := sized(16, 200)
	n := newNode(t, simnode.Options{GPUs: sized(8, 32), LogFile: true})
	s := newStream(n)
	n.startReady(allSources, s.cluster.flags...) // what is logged before the first start is history
	n.stop()

	reread := 0
	for kill := range kills {
		newest, hasEvent := kill*len(n.GPUs)/kills, s.withEvents()
		n.launch(s.cluster.flags...)
		if s.random.IntN(4) == 0 { // while it starts
			s.flow(s.random.IntN(8), newest, func() {})
		} else {
			n.awaitListening()
			reread += s.checkFirstAnswers(hasEvent)
			if s.random.IntN(2) == 0 {
				n.awaitStart("nvml")
			}
			s.flow(1+s.random.IntN(40), newest, func() { s.check(s.sharers[max(2*newest+1-s.random.IntN(6), 0)]) })
		}
		s.raise(newest) // the kill finds this one anywhere between the log and the API server
		<-time.After(time.Duration(s.random.Int64N(int64(5 * time.Millisecond))))
		n.kill()
		s.flow(s.random.IntN(4), newest, func() {})
	}
	n.awaitNoDrivers()

	n.startReady(allSources, s.cluster.flags...)
	faults, incidents := s.wantExactCounts(), n.wantOneEventEach(s.cluster)
	failed := s.wantExactVerdicts()
	figure(t, "%d kills, %d faults counted once, %d incidents with one Event each, %d of %d runs failed, %d probes and no wrong failure",
		kills, faults, incidents, failed, len(s.sharers), s.probes)
	figure(t, "%d failures were read again from the kernel log, %d Events were sent again under the same name", reread, s.cluster.counts().conflicts)
}

// wantExactCounts needs an agent that has caught up with the log.
func (s *stream) wantExactCounts() (faults int) {
	s.t.Helper()
	for i, raised := range s.raised {
		if got := s.gpu(i).Xids; !maps.Equal(got, raised) {
			s.t.Errorf("GPU %d has the counts %v, want %v", i, got, raised)
		}
		for _, count := range raised {
			faults += count
		}
	}
	inIncidents := 0
	for _, incident := range s.incidents("") {
		inIncidents += incident.Count
	}
	if inIncidents != faults {
		s.t.Errorf("the incidents hold %d faults, want %d", inIncidents, faults)
	}
	return faults
}

func (s *stream) wantExactVerdicts() (failed int) {
	s.t.Helper()
	for _, pod := range s.sharers {
		if !s.isHit(pod) {
			s.want("ok", "live", pod.name, oldRun)
			if events := s.cluster.eventsOn(pod.name, api.ReasonXid); len(events) != 0 {
				s.t.Errorf("%s was not hit, and has %+v", pod.name, events)
			}
			continue
		}
		failed++
		s.awaitFailure(pod.name)
		incidents := len(s.incidents("pod=" + pod.name))
		s.await(fmt.Sprintf("%s to have an Event for each of its %d incidents, and no more", pod.name, incidents), func() bool {
			return len(s.cluster.eventsOn(pod.name, api.ReasonXid)) == incidents
		})
		if pod.role == "victim" {
			s.awaitEvent(s.cluster, pod.name, api.ReasonFailed)
		}
	}
	return failed
}

func TestChaosXidsWhileDownReachThePodThatHeldTheGPUThen(t *testing.T) {
	n := newNode(t, simnode.Options{LogFile: true})
	chat := n.addPod("chat", n.GPUs[0].UUID+"::0")
	n.addPod("neighbour", n.GPUs[0].UUID+"::1")
	trainer, buggy := n.addPod("trainer", n.GPUs[1].UUID), n.addPod("buggy", n.GPUs[2].UUID)
	cluster := n.startGateway(runningPod("chat", nil), runningPod("neighbour", nil), runningPod("trainer", nil), runningPod("buggy", nil))
	n.startReady(allSources, cluster.flags...)
	n.stop()

	// A pod's status gives whole seconds, so what is to be told apart lies further apart.
	n.letPass(time.Second)
	n.must(n.Raise(simnode.Xid{GPU: 0, Code: 31, PID: chat}))
	n.must(n.Raise(simnode.Xid{GPU: 1, Code: 48}))
	n.must(n.Raise(simnode.Xid{GPU: 2, Code: 31, PID: buggy}))
	n.letPass(2 * time.Second)
	for name, pid := range map[string]int{"trainer": trainer, "buggy": buggy} {
		n.must(n.EndProcess(pid))
		n.must(n.Kubelet.RemovePod(namespace, name))
	}
	n.addPod("next-trainer", n.GPUs[1].UUID)
	n.addPod("next-buggy", n.GPUs[2].UUID)
	replaced := clock.Uptime()
	cluster.setPods(runningPod("chat", nil), runningPod("neighbour", nil), podStartedAt("next-trainer", time.Now()), podStartedAt("next-buggy", time.Now()))
	n.startReady(allSources, cluster.flags...)

	wantContains(t, n.awaitFailure("chat"), "Xid 31")
	for name, text := range map[string]string{"chat": "Xid 31", "trainer": "Xid 48"} {
		event := n.awaitEvent(cluster, name, api.ReasonXid)
		wantContains(t, event.Message, text)
		wantContains(t, string(event.InvolvedObject.UID), simnode.PodUID(namespace, name))
	}
	n.wantOneEventEach(cluster)
	n.wantRoles(0, "chat:culprit", "neighbour:bystander")
	n.wantRoles(1, "trainer:victim")
	n.wantRoles(2, "buggy:bystander") // its process is gone, and nobody was watching for others
	n.want("ok", "live", "neighbour", oldRun)
	for _, successor := range []string{"next-trainer", "next-buggy"} {
		n.want("ok", "live", successor, ageSince(replaced))
		n.want("ok", "live", successor) // by its status
		if events := cluster.eventsOn(successor, api.ReasonXid); len(events) != 0 {
			t.Errorf("%s began after the fault, and has %+v", successor, events)
		}
	}
	n.want("fail", "ready", "next-trainer")
}
