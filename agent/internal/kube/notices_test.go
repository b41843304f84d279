package kube

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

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

func summaries(notices []notice) (lines []string) {
	for _, n := range notices {
		lines = append(lines, n.reason+" "+n.on.kind+"/"+n.on.name+": "+n.message)
	}
	return lines
}

func TestApplicationFaultIsToldOnNodePodAndWorkload(t *testing.T) {
	incident := incidentOf(xidOf(31), model.Culprit)
	incident.PID, incident.Comm = 4242, "a xid=79 b"
	incident.Containers[0].Owner = model.Owner{Kind: "Job", Name: "tune", UID: "uid-job"}
	const (
		head = "[gpu-health] [USER] Xid 31 (GPU memory page fault) on GPU 2 GPU-2f. A GPU kernel used an illegal memory address, and its CUDA context is dead. "
		tail = " Restart the application; this fault needs no GPU reset. xid=31 severity=user gpu_uuid=GPU-2f gpu_index=2 pci=0000:3b:00.0 node=n1 pid=4242 process=a_xid_79_b"
	)
	want := []string{
		"GPUXidError /: " + head + "It hit ml/chat/main (culprit)." + tail,
		"GPUXidError Pod/chat: " + head + "It hit container main. The fault came from this container's own code." + tail,
		"GPUXidError Job/tune: " + head + "It hit container main of pod chat, on node n1. The fault came from this container's own code." + tail,
	}
	if diff := cmp.Diff(want, summaries(incidentNotices("n1", incident))); diff != "" {
		t.Error(diff)
	}
}

func TestSwitchFaultNamesSwitchAndGPU(t *testing.T) {
	const want = "GPUSXidError Pod/chat: [gpu-health] [CRITICAL] SXid 20034 on NVSwitch 0000:05:00.0. Its link leads to GPU 2 GPU-2f. " +
		"An NVSwitch port failed, which cuts off the GPU on that link. It hit container main. This container is not at fault. " +
		"A restart keeps the same GPU; only a new pod can get another. " +
		"Move work off this GPU, then reset it (nvidia-smi --gpu-reset) or reboot the node. " +
		"sxid=20034 severity=critical gpu_uuid=GPU-2f gpu_index=2 pci=0000:05:00.0 node=n1"
	if got := summaries(incidentNotices("n1", incidentOf(model.Signal{Kind: model.SXid, Code: 20034}, model.Victim))); got[1] != want {
		t.Errorf("got %s", got[1])
	}
}

func TestEventHasTheTimeOfItsOwnFaultAndNamesWhatAsksForMore(t *testing.T) {
	incident := incidentOf(xidOf(31), model.Culprit)
	later := incident.First.Add(20 * time.Second)
	incident.Tallies = []model.Tally{{Signal: xidOf(63), Count: 1}, {Signal: xidOf(31), Count: 2, First: later, Last: later}}
	incident.Action = model.ResetWhenIdle
	if got := incidentNotices("n1", incident)[0]; got.first != later || got.count != 2 ||
		!strings.Contains(got.message, "The GPU also reported Xid 63. Let running work finish") {
		t.Errorf("got %+v", got)
	}
}

func TestVictimIsToldNothingOfItsNeighbour(t *testing.T) {
	incident := incidentOf(xidOf(31), model.Victim)
	incident.PID, incident.Comm, incident.Containers[1].Role = 4242, "secret", model.Culprit
	if message := incidentNotices("n1", incident)[1].message; strings.Contains(message, "secret") || strings.Contains(message, "neighbour") {
		t.Errorf("got %s", message)
	}
}

func TestHistoryAndOrdinaryKillsRaiseNoEvent(t *testing.T) {
	historic := incidentOf(xidOf(79), model.Bystander)
	historic.Historic = true
	if got := slices.Concat(incidentNotices("n1", historic), incidentNotices("n1", incidentOf(xidOf(45), model.Bystander))); len(got) != 0 {
		t.Errorf("got %q", summaries(got))
	}
}

func TestLongMessageKeepsItsFields(t *testing.T) {
	incident := incidentOf(xidOf(48), model.Victim)
	for range 100 {
		incident.Containers = append(incident.Containers, involved(strings.Repeat("p", 253), model.Victim, incident.Cause))
	}
	node := strings.Repeat("n", 253)
	for _, n := range incidentNotices(node, incident) {
		if len(n.message) > longestMessage || !strings.Contains(n.message, " xid=48 ") || !strings.HasSuffix(n.message, node) {
			t.Fatalf("got %d bytes: %s", len(n.message), n.message)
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
		for _, n := range stateNotices("n1", model.GPU{State: test.state, Was: test.was, Since: time.Now(), Holders: holders}) {
			got = append(got, n.reason)
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("from %s to %s: got %v", test.was, test.state, got)
		}
	}
}
