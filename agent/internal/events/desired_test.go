package events

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/agent/internal/kube"
	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/xid"
)

func involved(pod string, role model.Role, cause model.Diagnosis) model.Involvement {
	return model.Involvement{ContainerRef: model.ContainerRef{Namespace: "ml", Pod: pod, UID: "uid-" + pod, Container: "main"}, Role: role, Cause: cause}
}

// incidentOf returns an incident on GPU 2 with a bystander, and one pod in a role.
func incidentOf(signal model.Signal, role model.Role) *model.Incident {
	cause := xid.Policy{}.Diagnose(model.Fault{Signal: signal, PCI: "0000:05:00"}, "")
	return &model.Incident{
		ID: signal.String(), GPU: model.GPUName{Index: model.Some(2), UUID: "GPU-2f", PCI: "0000:3b:00"},
		First: time.Now(), Last: time.Now(), Cause: cause, State: cause.State, Action: cause.Action,
		Tallies:    []model.Tally{{Signal: signal, Count: 1}},
		Containers: []model.Involvement{involved("chat", role, cause), involved("neighbour", model.Bystander, cause)},
	}
}

func xidOf(code int) model.Signal { return model.Signal{Kind: model.Xid, Code: code} }

func summaries(events []desiredEvent) (lines []string) {
	for _, e := range events {
		lines = append(lines, e.reason+" "+e.on.Kind+"/"+e.on.Name+": "+e.message)
	}
	return lines
}

func TestApplicationFaultIsToldOnNodePodAndWorkload(t *testing.T) {
	incident := incidentOf(xidOf(31), model.Culprit)
	incident.PID, incident.Comm = 4242, "a xid=79 b"
	incident.Containers[0].Evidence = model.ByChannel
	incident.Containers[0].Owner = model.Owner{Kind: "Job", Name: "tune", UID: "uid-job"}
	const (
		head   = "[gpu-health] [USER] Xid 31 (GPU memory page fault) on GPU 2. A GPU kernel used an illegal memory address, and its CUDA context is dead. "
		advice = " Restart the application; this fault needs no GPU reset. xid=31 severity=user"
		tail   = " evidence=channel action=restart-application gpu_uuid=GPU-2f gpu_index=2 pci=0000:3b:00.0 node=n1 pid=4242 process=a_xid_79_b"
	)
	want := []string{
		"GPUXidError /: " + head + "It hit ml/chat/main (culprit)." + advice + tail,
		"GPUXidError Pod/chat: " + head + "It came from container main." + advice + " role=culprit" + tail,
		"GPUXidError Job/tune: " + head + "It came from container main of pod chat." + advice + " role=culprit" + tail,
	}
	if diff := cmp.Diff(want, summaries(incidentEvents("n1", incident))); diff != "" {
		t.Error(diff)
	}
}

func TestSwitchFaultNamesSwitchAndGPU(t *testing.T) {
	const want = "GPUSXidError Pod/chat: [gpu-health] [CRITICAL] SXid 20034 on NVSwitch 0000:05:00.0. Its link leads to GPU 2. " +
		"An NVSwitch port failed, which cuts off the GPU on that link. It hit container main. This container is not at fault. " +
		"A restart keeps the same GPU; only a new pod can get another. " +
		"Move work off this GPU, then reset it (nvidia-smi --gpu-reset) or reboot the node. " +
		"sxid=20034 severity=critical role=victim action=reset-gpu gpu_uuid=GPU-2f gpu_index=2 pci=0000:05:00.0 node=n1"
	if got := summaries(incidentEvents("n1", incidentOf(model.Signal{Kind: model.SXid, Code: 20034}, model.Victim))); got[1] != want {
		t.Errorf("got %s", got[1])
	}
}

func TestEventHasTheTimeOfItsOwnFaultAndNamesWhatAsksForMore(t *testing.T) {
	incident := incidentOf(xidOf(31), model.Culprit)
	later := incident.First.Add(20 * time.Second)
	incident.Tallies = []model.Tally{{Signal: xidOf(63), Count: 1}, {Signal: xidOf(31), Count: 2, First: later, Last: later}}
	incident.Action = model.ResetWhenIdle
	if got := incidentEvents("n1", incident)[0]; got.first != later || got.count != 2 ||
		!strings.Contains(got.message, "The GPU also reported Xid 63. Let running work finish") {
		t.Errorf("got %+v", got)
	}
}

func TestVictimIsToldNothingOfItsNeighbour(t *testing.T) {
	incident := incidentOf(xidOf(31), model.Victim)
	incident.PID, incident.Comm, incident.Containers[1].Role = 4242, "secret", model.Culprit
	if message := incidentEvents("n1", incident)[1].message; strings.Contains(message, "secret") || strings.Contains(message, "neighbour") {
		t.Errorf("got %s", message)
	}
}

func TestHistoryAndOrdinaryKillsRaiseNoEvent(t *testing.T) {
	historic := incidentOf(xidOf(79), model.Bystander)
	historic.Historic = true
	if got := slices.Concat(incidentEvents("n1", historic), incidentEvents("n1", incidentOf(xidOf(45), model.Bystander))); len(got) != 0 {
		t.Errorf("got %q", summaries(got))
	}
}

func TestLongMessageKeepsItsFields(t *testing.T) {
	incident := incidentOf(xidOf(48), model.Victim)
	for range 100 {
		incident.Containers = append(incident.Containers, involved(strings.Repeat("p", 253), model.Victim, incident.Cause))
	}
	node := strings.Repeat("n", 253)
	for _, e := range incidentEvents(node, incident) {
		if len(e.message) > kube.MaxMessage || !strings.Contains(e.message, " xid=48 ") || !strings.HasSuffix(e.message, node) {
			t.Fatalf("got %d bytes: %s", len(e.message), e.message)
		}
	}
}

func TestChangeOfStateIsToldToNodeAndHolders(t *testing.T) {
	holders := []model.Holder{{ContainerRef: involved("chat", 0, model.Diagnosis{}).ContainerRef}}
	for _, test := range []struct {
		state, was model.State
		want       []string
	}{
		{model.Failed, model.Healthy, []string{"GPUFailed", "GPUFailed"}},
		{model.Draining, model.Healthy, []string{"GPUDegraded", "GPUDegraded"}},
		{model.Healthy, model.Failed, []string{"GPURecovered", "GPURecovered"}},
		{model.Healthy, model.Healthy, nil},
		{model.Unseen, model.Failed, nil},
	} {
		var got []string
		for _, e := range stateEvents("n1", model.GPU{State: test.state, Was: test.was, Since: time.Now(), Holders: holders}, nil) {
			got = append(got, e.reason)
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("from %s to %s: got %v", test.was, test.state, got)
		}
	}
}

func TestUUIDIsInTheMessageOnceEvenWithNoIndex(t *testing.T) {
	incident := incidentOf(xidOf(31), model.Culprit)
	incident.GPU.Index = model.Optional[int]{}
	if got := incidentEvents("n1", incident)[1].message; strings.Count(got, "GPU-2f") != 1 || !strings.Contains(got, "on GPU at PCI 0000:3b:00.0.") {
		t.Errorf("got %s", got)
	}
}

func TestChangeOfStateIsAnnotatedWithItsOwnProblems(t *testing.T) {
	gpu := model.GPU{
		Device: model.Device{Index: model.Some(2), UUID: "GPU-2f", PCI: "0000:3b:00"}, State: model.Degraded, Action: model.Inspect,
		Reasons: []string{"It is hot."}, Holders: []model.Holder{{ContainerRef: model.ContainerRef{UID: "uid"}}},
	}
	events := stateEvents("n1", gpu, []model.Problem{
		{Check: model.Check{Code: "hot"}, Subject: model.Subject{Kind: model.SubjectGPU, ID: "GPU-2f"}},
		{Check: model.Check{Code: "slow"}, Subject: model.Subject{Kind: model.SubjectGPU, ID: "GPU-30"}},
	})
	want := `{"gpu":"GPU-2f","gpuIndex":2,"pci":"0000:3b:00","state":"degraded","was":"healthy","action":"inspect",` +
		`"problems":["hot"],"reasons":["It is hot."],"advice":"` + model.Inspect.Advice() + `"}`
	for _, e := range []desiredEvent{events[0], events[1]} {
		if got := e.annotations()["gpuwitness.io/gpu"]; got != want {
			t.Errorf("got %s", got)
		}
	}
}

func TestEndedGapKeepsItsProblemsEventAndAddsANormalOne(t *testing.T) {
	began := time.Date(2026, 3, 1, 2, 0, 0, 0, time.UTC)
	down := problemEvent(model.Problem{
		Check: model.Check{Event: "GPUDevicePluginDown"}, Subject: model.Subject{Kind: model.SubjectNode, ID: "n1"}, Since: began,
		Headline: "The GPU device plugin on node n1 is down (Died).", Message: "It died.", Private: "OOM.",
	})
	back := gapEvents("n1", []model.PluginGap{
		{Began: began, Length: 92300 * time.Millisecond, Cause: "Died", Alarm: "It died. OOM.", Drops: 1},
		{Began: began.Add(time.Hour), Length: 2 * time.Second, AtMost: true, Drops: 1},
	})
	if len(back) != 3 || back[0].renew || back[0].key() != down.key() || back[0].message != down.message {
		t.Fatalf("once it is back: %+v", back)
	}
	if down.subject != "1772330400000000000" {
		t.Errorf("its subject is %q, so an upgrade would repeat it", down.subject)
	}
	for i, words := range []string{"gap of 1m32s, which began at 2026-03-01T02:00:00Z. The cause was Died.", "gap of at most 2s"} {
		if got := back[i+1]; got.eventType() != "Normal" || !strings.Contains(got.message, words) {
			t.Errorf("got %+v, want %q", got, words)
		}
	}
}

func TestAPodsEventDoesNotCountItsNeighboursFaults(t *testing.T) {
	incident := incidentOf(xidOf(31), model.Culprit)
	incident.Tallies[0].Count = 3
	counts := func() (counts []int) {
		for _, e := range incidentEvents("n1", incident) {
			counts = append(counts, e.count)
		}
		return counts
	}
	alone := counts()
	incident.Containers[1].Role = model.Culprit
	if shared := counts(); !slices.Equal(alone, []int{3, 3}) || !slices.Equal(shared, []int{3, 1, 1}) {
		t.Errorf("the node's and the pods' counts are %v with one culprit, and %v with two", alone, shared)
	}
}
