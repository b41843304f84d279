package blackbox

import (
	"fmt"
	"slices"
	"testing"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/test/simnode"
)

func TestChaosIncidentsOutlastAnAbsentAPIServer(t *testing.T) {
	// An incident belongs to a GPU or a switch, so it takes that many of them.
	gpus, switches := sized(8, 64), sized(4, 36)
	n := newNode(t, simnode.Options{GPUs: gpus, LogFile: true})
	s := newStream(n)
	// Two more victims of GPU 1, whose Events have nowhere to go.
	doomed := runningPod("doomed", nil)
	doomed.Namespace = terminating
	n.must(n.Kubelet.AddPod(simnode.Pod{
		Namespace: terminating, Name: doomed.Name, UID: string(doomed.UID),
		Containers: []simnode.Container{{Name: container, Devices: []string{n.GPUs[1].UUID + "::2"}}},
	}))
	n.addPod("deleted", n.GPUs[1].UUID+"::3")
	pods := append(slices.Clone(s.cluster.pods), doomed)
	s.cluster.setPods(append(pods, runningPod("deleted", nil))...)
	n.startReady(allSources, s.cluster.flags...)

	s.cluster.refuse()
	n.awaitSource("kubernetes", "down")
	for gpu := range gpus {
		if gpu == gpus/2 {
			n.kill()
			n.must(n.Kubelet.RemovePod(namespace, "deleted"))
			s.cluster.setPods(pods...)
			n.startReady(bothSources, s.cluster.flags...)
		}
		s.raiseAndCheck(gpu)
	}

	s.cluster.setBusy(true)
	s.cluster.open()
	for i := range switches {
		const clearOfTheGPUs = 0x60
		n.must(n.RaiseSXid(simnode.SXid{Port: simnode.Port{Switch: clearOfTheGPUs + i}, Code: 12028}))
	}
	n.await("every incident to open", func() bool { return len(n.incidents("")) == gpus+switches })
	n.await("some writes to get a 429", func() bool { return s.cluster.counts().throttled >= 3 })
	for _, pod := range s.sharers {
		if fails := s.check(pod); fails != s.isHit(pod) {
			t.Errorf("with the API server away, %s fails: %v", pod.name, fails)
		}
	}
	if events := s.cluster.eventsOn(simnode.Name, ""); len(events) != 0 {
		t.Fatalf("the API server was not away: %+v", events)
	}

	s.cluster.setBusy(false)
	if told := n.wantOneEventEach(s.cluster); told != gpus+switches {
		t.Errorf("%d incidents were told, want %d", told, gpus+switches)
	}
	failed := s.wantExactVerdicts()
	n.awaitEvent(s.cluster, "deleted", api.ReasonXid)
	n.await("the terminating namespace to refuse an Event", func() bool { return s.cluster.counts().forbidden > 0 })
	counts := s.cluster.counts()
	const doomedEvents = 2 // GPUXidError and GPUFailed
	if counts.forbidden > doomedEvents {
		t.Errorf("the terminating namespace was tried %d times", counts.forbidden)
	}
	figure(t, "%d incidents with one Event each, %d of %d runs failed, %d API writes (%d got a 429, %d a terminating namespace)",
		gpus+switches, failed, len(s.sharers), counts.writes, counts.throttled, counts.forbidden)
}

// raiseAndCheck opens one GPU's incident, and waits for its verdicts.
func (s *stream) raiseAndCheck(gpu int) {
	s.t.Helper()
	code := troubles[gpu%len(troubles)].codes[0]
	s.raiseCode(gpu, code)
	s.awaitXids(gpu, code, 1)
	for _, pod := range s.sharers[2*gpu:][:2] {
		if s.isHit(pod) {
			wantContains(s.t, s.awaitFailure(pod.name), fmt.Sprint("Xid ", code))
		}
		s.check(pod)
	}
}
