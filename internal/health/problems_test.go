package health

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/record"
)

func (n *node) wantProblems(want ...string) {
	n.t.Helper()
	var got []string
	for _, p := range n.snapshot().Problems {
		got = append(got, p.Code+" "+string(p.Subject.Kind)+" "+p.Subject.ID)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		n.t.Fatalf("the problems differ:\n%s", diff)
	}
}

func TestAnotherSourcesCheckIsDebouncedStoredAndEnded(t *testing.T) {
	n := newNode(t)
	check := model.Check{Code: "fan-stopped", Layer: model.LayerHardware, State: model.Degraded, Action: model.Inspect, RaiseAfter: time.Minute, ClearAfter: time.Hour}
	tell := func(isFailing bool) {
		n.observe(model.Results{At: n.now.Boot, Results: []model.Result{
			{Problem: model.Problem{Check: check, Subject: model.Subject{Kind: model.SubjectGPU, ID: string(pci(1))}, Message: "Its fan has stopped."}, Failing: isFailing},
			{Problem: model.Problem{Check: check, Subject: model.Subject{Kind: "nic", ID: "mlx5_0"}}, Failing: isFailing},
		}})
	}
	began := n.now.Wall
	tell(true)
	n.wantProblems()
	n.wait(time.Minute)
	tell(true)
	n.restartAgent(func() {})
	tell(false)
	n.wantProblems("fan-stopped nic mlx5_0", "fan-stopped gpu GPU-1")
	n.wantGPU(1, model.Degraded, model.Inspect)
	if since := n.snapshot().Problems[0].Since; !since.Equal(began) {
		t.Errorf("it began at %s, not %s", began, since)
	}
	n.wait(time.Hour)
	tell(false)
	n.wantProblems()
	n.wantGPU(1, model.Healthy, model.NoAction)
}

func TestTheAgentsOwnTroublesAreProblems(t *testing.T) {
	n := newNodeWith(t, Config{NodeName: "n1"}, true)
	n.set(model.PodResources, model.SourceDown)
	n.observe(model.SourceStatus{Source: model.Journal, State: model.SourceDown, Detail: "the disk is full"})
	n.wantProblems("journal-down node n1")
	n.wait(30 * time.Second)
	n.wantProblems("journal-down node n1", "blind node n1")
	n.set(model.PodResources, model.SourceOK)
	n.set(model.Journal, model.SourceOK)
	n.wantProblems()
}

func TestReleasedJournalsConditionsBecomeProblems(t *testing.T) {
	state := record.State{BootID: "first", GPUs: []record.GPU{{PCI: string(pci(0)), UUID: uuid(0), State: "failed", Was: "healthy", Conditions: []record.Problem{
		{Name: "heat", State: "degraded", Action: "inspect"},
		{Name: "dcgm-pcie", State: "degraded", Action: "inspect"},
		{Name: "sram", State: "failed", Action: "replace-gpu"},
	}, Offer: record.Offer{Most: 1}}}}
	for bootID, want := range map[string][]string{
		"first":  {"sram-worn-out gpu GPU-0", "dcgm-pcie gpu GPU-0", "too-hot gpu GPU-0"},
		"second": {"sram-worn-out gpu GPU-0"},
	} {
		n := newNode(t)
		n.tracker = NewTracker(Config{BootID: bootID}, n.now)
		n.tracker.Restore(state, nil)
		n.wantProblems(want...)
		n.wantGPU(0, model.Failed, model.ReplaceGPU)
	}
}

func TestReleasedJournalsFabricConditionsEnd(t *testing.T) {
	for _, name := range []string{"fabric", "fabric-joining", "fabric-health"} {
		n := newNode(t)
		state := n.tracker.saveState()
		state.GPUs[0].Conditions = []record.Problem{{Name: name, State: "degraded", Action: "inspect"}}
		n.tracker = NewTracker(n.tracker.config, n.now)
		n.tracker.Restore(state, nil)
		n.wantGPU(0, model.Degraded, model.Inspect)
		n.readFor(2*time.Minute, model.Readings{Fabric: model.Some(model.FabricCompleted)})
		if problems := n.tracker.gpus[0].problems; len(problems) > 0 {
			t.Errorf("%s has not ended: %v", name, problems)
		}
	}
}

// Release 0.1.0 reads the same format, and ends a condition only under the name that it knows.
func TestProblemsAreStoredUnderTheirReleasedNames(t *testing.T) {
	n := newNode(t)
	n.readFor(2*time.Second, model.Readings{Repairs: model.Repairs{Pending: model.Some(true)}})
	if saved := n.tracker.saveState().GPUs[0].Conditions; len(saved) != 1 || saved[0].Name != "repair-pending" {
		t.Errorf("stored %+v", saved)
	}
	n.restartAgent(func() {})
	n.wantProblems("remap-pending gpu GPU-0")
}

func TestTakingASnapshotChangesNothing(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	n.xid(0, 31, &chat.process)
	n.tracker.Observe(n.now, n.fault(xidLine(1, 79, nil), nil))
	n.tracker.Advance(n.now)
	n.tracker.Save()
	before := n.tracker.saveState()
	n.tracker.Snapshot()
	if diff := cmp.Diff(before, n.tracker.saveState()); diff != "" || n.tracker.Unsaved() {
		t.Errorf("it changed the tracker:\n%s", diff)
	}
}
