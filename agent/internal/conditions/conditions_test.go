package conditions

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/agent/internal/watch"
	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// sighted returns the snapshot of an agent that sees one GPU and its plugin.
func sighted(state model.State, edits ...func(*model.Snapshot)) *model.Snapshot {
	snapshot := &model.Snapshot{
		Sources: map[model.SourceName]model.SourceStatus{
			model.KernelLog: {State: model.SourceOK}, model.NVML: {State: model.SourceOK}, model.DCGM: {State: model.SourceOff},
		},
		GPUs:   []model.GPU{{State: state, ReadAt: time.Unix(1, 0)}},
		Plugin: model.Plugin{State: model.PluginRegistered},
	}
	for _, edit := range edits {
		edit(snapshot)
	}
	return snapshot
}

func withDown(names ...model.SourceName) func(*model.Snapshot) {
	return func(s *model.Snapshot) {
		for _, name := range names {
			s.Sources[name] = model.SourceStatus{State: model.SourceDown}
		}
	}
}

func withPlugin(state model.PluginState) func(*model.Snapshot) {
	return func(s *model.Snapshot) {
		if s.Plugin.State = state; state == model.PluginDown {
			s.Problems = []model.Problem{{Check: model.Check{Condition: api.NodePluginProblem}, Reason: "Died", Message: "It died."}}
		}
	}
}

func TestNodeConditionsChangeOnlyOnEvidence(t *testing.T) {
	const repair = "AcceleratedHardwareReady"
	then := time.Now().Add(-time.Hour)
	w := NewNodeWriter(nil, RepairCondition{Type: repair}, nil)
	good := w.changes(sighted(model.Healthy), nil, then)
	bad := w.changes(sighted(model.Failed, withPlugin(model.PluginDown)), nil, then)
	w.changes(sighted(model.Healthy), nil, time.Now()) // the plugin has just been seen, whichever case runs first
	foreign := func(status corev1.ConditionStatus) []corev1.NodeCondition {
		return append(slices.Clone(good[:2]), corev1.NodeCondition{Type: repair, Status: status, Reason: "NvidiaFabricError"})
	}
	unsure, down := withPlugin(model.PluginUnknown), withPlugin(model.PluginDown)
	wasFailed := func(s *model.Snapshot) { s.GPUs[0].Was = model.Failed }
	starting := func(s *model.Snapshot) {
		s.Sources[model.KernelLog] = model.SourceStatus{State: model.SourceDown, Starting: true}
	}
	released := func(s *model.Snapshot) {
		s.Sources[model.NVML] = model.SourceStatus{State: model.SourceOff, Released: true}
	}
	type statuses = map[corev1.NodeConditionType]corev1.ConditionStatus
	allGood := statuses{api.NodeGPUProblem: "False", api.NodePluginProblem: "False", repair: "True"}

	for name, test := range map[string]struct {
		shown    []corev1.NodeCondition
		snapshot *model.Snapshot
		want     statuses
	}{
		"good from the start":           {nil, &model.Snapshot{}, allGood},
		"nothing new":                   {good, sighted(model.Healthy), nil},
		"still bad":                     {bad, sighted(model.Failed, down), nil},
		"draining is not failed":        {good, sighted(model.Draining), nil},
		"blind stays good":              {good, sighted(model.Unseen, unsure, withDown(model.KernelLog, model.NVML)), nil},
		"blind stays bad":               {bad, sighted(model.Degraded, unsure, withDown(model.KernelLog, model.NVML)), nil},
		"starting stays bad":            {bad, sighted(model.Healthy, unsure, starting), nil},
		"no journal and no driver":      {bad, sighted(model.Degraded, unsure, withDown(model.NVML)), nil},
		"no journal, driver released":   {bad, sighted(model.Degraded, unsure, released), nil},
		"unseen since the reboot":       {bad, sighted(model.Unseen, unsure, wasFailed), nil},
		"cleared with no driver":        {bad, sighted(model.Healthy, wasFailed, withDown(model.NVML)), allGood},
		"recovered":                     {bad, sighted(model.Healthy), allGood},
		"failed":                        {good, sighted(model.Failed), statuses{api.NodeGPUProblem: "True", repair: "False"}},
		"plugin down":                   {good, sighted(model.Healthy, down), statuses{api.NodePluginProblem: "True"}},
		"a removed one comes back":      {good[1:], sighted(model.Healthy), statuses{api.NodeGPUProblem: "False"}},
		"another's bad news stands":     {foreign("False"), sighted(model.Healthy), nil},
		"another's good news gives way": {foreign("True"), sighted(model.Failed), statuses{api.NodeGPUProblem: "True", repair: "False"}},
	} {
		got := statuses{}
		for _, change := range w.changes(test.snapshot, test.shown, time.Now()) {
			if change.Type != api.NodeGPUDegraded && change.Type != api.NodeNetworkProblem { // these have a test of their own
				got[change.Type] = change.Status
			}
			if !change.LastTransitionTime.After(then) {
				t.Errorf("%s: %s kept its transition time", name, change.Type)
			}
		}
		if !maps.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}

	reworded := sighted(model.Failed, down, func(s *model.Snapshot) { s.GPUs[0].Action = model.ReplaceGPU })
	if got := w.changes(reworded, bad, time.Now()); len(got) != 2 || !got[0].LastTransitionTime.Time.Equal(then) {
		t.Errorf("new words gave %v, want two changes that keep their transition time", got)
	}
	if got := w.changes(sighted(model.Failed, unsure), bad, time.Now().Add(2*unknownGrace)); len(got) != 1 || got[0].Status != "False" {
		t.Errorf("a plugin long unknown gave %v, want its condition to end", got)
	}
}

func TestRepairConditionIsATypeOfItsOwnAndAStatus(t *testing.T) {
	if got, err := ParseRepairCondition(" example.com/Broken = TRUE "); err != nil || got != (RepairCondition{"example.com/Broken", true}) {
		t.Errorf("got %v, %v", got, err)
	}
	for _, text := range []string{"Broken", "Broken=yes", "=True", "not a name=True", "ready=False", "GPUProblem=False"} {
		if _, err := ParseRepairCondition(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestOnlyRealVictimsAreMarkedAndOnlyOnce(t *testing.T) {
	pods := map[string]watch.Pod{"marked": {IsMarked: true}}
	for _, uid := range []string{"victim", "culprit", "bystander", "both", "drilled", "old"} {
		pods[uid] = watch.Pod{}
	}
	hit := func(uid string, role model.Role) model.Involvement {
		return model.Involvement{ContainerRef: model.ContainerRef{UID: uid}, Role: role}
	}
	snapshot := &model.Snapshot{Incidents: []*model.Incident{
		{Historic: true, Containers: []model.Involvement{hit("old", model.Victim)}},
		{Drill: true, Containers: []model.Involvement{hit("drilled", model.Victim)}},
		{Containers: []model.Involvement{
			hit("both", model.Culprit), hit("both", model.Victim), hit("victim", model.Victim), hit("culprit", model.Culprit),
			hit("bystander", model.Bystander), hit("marked", model.Victim), hit("gone", model.Victim),
		}},
	}}
	var w PodWriter
	if got := w.victims(snapshot, pods); len(got) != 1 || got["victim"] == "" {
		t.Errorf("got %q", got)
	}
	pods["gone"] = watch.Pod{}
	if got := w.victims(snapshot, pods); len(got) != 2 || got["gone"] == "" {
		t.Errorf("with a pod that the watch showed late, got %q", got)
	}
	later := append(slices.Clone(snapshot.Incidents), &model.Incident{Containers: []model.Involvement{hit("gone", model.Culprit)}})
	if got := w.victims(&model.Snapshot{Incidents: later}, pods); len(got) != 1 || got["victim"] == "" {
		t.Errorf("after that pod's own fault, got %q", got)
	}
}

func TestAnyProblemsConditionIsTrueWhileItLasts(t *testing.T) {
	w, check := NewNodeWriter(nil, RepairCondition{}, nil), model.Check{Condition: "FanProblem"}
	good := w.changes(sighted(model.Healthy), nil, time.Now())
	bad := w.changes(sighted(model.Healthy, func(s *model.Snapshot) {
		s.Problems = []model.Problem{
			{Reason: "NoCondition"},
			{Check: check, Reason: "Stopped", Headline: "For Events.", Message: "It stopped.", Private: "See pod x."},
			{Check: check, Reason: "Slow"},
		}
	}), good, time.Now())
	if len(bad) != 1 || bad[0].Type != "FanProblem" || bad[0].Status != "True" || bad[0].Reason != "Stopped" || bad[0].Message != "It stopped. See pod x." {
		t.Fatalf("while it lasts: %+v", bad)
	}
	if got := w.changes(sighted(model.Healthy), append(good, bad...), time.Now()); len(got) != 1 || got[0].Status != "False" {
		t.Errorf("once it has ended: %+v", got)
	}
}

func TestFlushWaitsUntilTheLatestVictimIsMarked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var latest atomic.Pointer[model.Snapshot]
		latest.Store(&model.Snapshot{})
		var messages []string
		w := NewPodWriter(watch.New(nil, watch.Config{}), nil)
		w.pods = func() map[string]watch.Pod { return map[string]watch.Pod{"uid": {UID: "uid"}} }
		w.patch = func(_ context.Context, _ watch.Pod, message string) error {
			time.Sleep(time.Second) // a slow API server
			messages = append(messages, message)
			return nil
		}
		go w.Run(t.Context(), latest.Load, nil)
		synctest.Wait()

		cause := model.Diagnosis{Signal: model.Signal{Kind: model.Xid, Code: 79}, Name: "GPU has fallen off the bus"}
		latest.Store(&model.Snapshot{Incidents: []*model.Incident{{
			GPU: model.GPUName{Index: model.Some(5), UUID: "GPU-2f"}, Action: model.RebootNode,
			Containers: []model.Involvement{{ContainerRef: model.ContainerRef{UID: "uid", Container: "main"}, Role: model.Victim, Cause: cause}},
		}}})
		want := []string{"Xid 79 (GPU has fallen off the bus) on GPU 5 hit container main. " +
			"xid=79 role=victim action=reboot-node gpu_uuid=GPU-2f container=main"}
		for range 2 {
			if w.Flush(t.Context()); !slices.Equal(messages, want) {
				t.Errorf("got %q", messages)
			}
		}
	})
}
