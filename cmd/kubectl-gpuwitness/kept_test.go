package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/api/v1alpha1"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/fleet"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

var testsBegan = time.Now().Truncate(time.Second)

func hoursBack(hours int) *metav1.Time {
	return new(metav1.NewTime(testsBegan.Add(-time.Duration(hours) * time.Hour)))
}

type keptChange func(*v1alpha1.GPUIncident)

// keptFailure returns an Xid 79 that began some hours ago, and lasts.
func keptFailure(node string, gpu, hoursAgo int, changes ...keptChange) *v1alpha1.GPUIncident {
	id := fmt.Sprint(gpu, "-", hoursAgo)
	incident := &v1alpha1.GPUIncident{ObjectMeta: metav1.ObjectMeta{Name: node + "-" + id}, Spec: v1alpha1.Spec{
		Node: node, ID: id, Cause: "Xid 79 (GPU has fallen off the bus)", Layer: "hardware", State: "failed", Action: "reboot-node", Since: *hoursBack(hoursAgo),
		Device: v1alpha1.Device{
			Kind: "gpu", Name: fmt.Sprint("GPU ", gpu%8), Index: new(gpu % 8), UUID: historyUUID(gpu), PCI: fmt.Sprintf("0000:%02x:00", gpu%8), Serial: fmt.Sprint("SN", gpu),
		},
	}}
	for _, change := range changes {
		change(incident)
	}
	return incident
}

func wellSince(hoursAgo int) keptChange {
	return func(i *v1alpha1.GPUIncident) { i.Spec.Until = hoursBack(hoursAgo) }
}

func goneSince(hoursAgo int) keptChange {
	return func(i *v1alpha1.GPUIncident) { i.Status.NodeGone = hoursBack(hoursAgo) }
}

func asking(action string) keptChange {
	return func(i *v1alpha1.GPUIncident) { i.Spec.Action = action }
}

func repaired(repair v1alpha1.Repair) keptChange {
	return func(i *v1alpha1.GPUIncident) { i.Status.Repair = repair }
}

func overheated(i *v1alpha1.GPUIncident) {
	i.Spec.ID, i.Spec.Code, i.Spec.Cause, i.Spec.State, i.Spec.Action = "", "too-hot", "too-hot", "degraded", "inspect"
}

func hitTrainer(i *v1alpha1.GPUIncident) {
	i.Spec.Hit, i.Spec.HitCount = []v1alpha1.Hit{{Namespace: "ml", Pod: "train-0", Owner: "Job/train", Role: "victim"}}, 1
}

func forbidsIncidents(r fakecluster.Request) bool { return r.Resource == "gpuincidents" }

func TestHistoryOutlivesANode(t *testing.T) {
	c := fakecluster.Start(t, fleetNode("a", 8), fakecluster.AgentPod("a"), keptFailure("gone", 3, 9, hitTrainer, goneSince(2)),
		keptFailure("gone", 4, 8, overheated, goneSince(2)), keptFailure("gone", 5, 24*20, wellSince(24*19)), keptFailure("a", 6, 24*20))
	c.Agents["agent-a"] = agentWith()
	for _, subject := range [][]string{{"gone"}, {"node/gone"}, {"--node", "gone"}} {
		wantInOrder(t, outputOf(t, c, append([]string{"history"}, subject...)...), "1 incident on gone in the last 7d: 1 hardware. Also 1 lasting problem.",
			"SN3", "Xid 79", "ml/train-0 (victim)", "6h gone GPU 4 hardware too-hot", "Applications' own faults are not")
	}
	if got := incidentIDs(answerOf[fleet.History](t, c, "history")); got != "3-9 6-480" {
		t.Errorf("got %q, want those that began in the week or lasted into it", got)
	}
	if got := incidentIDs(answerOf[fleet.History](t, c, "history", "-n", "ml", "job/train")); got != "3-9" {
		t.Errorf("the Job's incidents are %q", got)
	}
}

func TestHistorySaysWhichAgentHasLostItsJournal(t *testing.T) {
	c := fakecluster.Start(t, fakecluster.AgentPod("a"), fakecluster.AgentPod("b"), keptFailure("a", 1, 9, wellSince(8)), keptFailure("b", 9, 24*20))
	c.Agents["agent-a"], c.Agents["agent-b"] = agentWith(), agentWith()
	wantInOrder(t, outputOf(t, c, "history"), "2 incidents", "The agents on a lack some of these")
}

func TestHistoryTellsOnceWhatAgentsEventsAndObjectsAllKnow(t *testing.T) {
	lost, hot := pastIncident("1-2", 2, 1, 79, "ml train-0 Job/train"), keptFailure("a", 2, 5, overheated)
	degraded := fleetNodeEvent("cut-off", api.ReasonDegraded, "", 3*time.Hour)
	change, _ := json.Marshal(api.GPUChange{GPU: historyUUID(10), State: "degraded", Problems: []string{"too-hot"}})
	degraded.Annotations = map[string]string{api.AnnotationGPU: string(change)}
	c := fakecluster.Start(t, fakecluster.AgentPod("a"), podEventOf(t, "a", lost), keptFailure("a", 1, 2, hitTrainer), hot, degraded,
		keptFailure("cut-off", 10, 4, overheated), keptFailure("a", 2, 7, overheated, wellSince(6)))
	c.Agents["agent-a"] = answering(api.Incidents{
		Incidents: []api.Incident{lost, pastIncident("bug", 3, 1, 31)},
		Problems: []api.Episode{{Problem: api.Problem{
			Code: "too-hot", Subject: api.Subject{Kind: "gpu", ID: historyUUID(2)}, Since: hot.Spec.Since.Add(300 * time.Millisecond),
		}}},
	})
	history := answerOf[fleet.History](t, c, "history")
	var got []string
	for _, incident := range history.Incidents {
		got = append(got, incident.ID+" "+incident.From+" "+incident.Serial)
	}
	for _, problem := range history.Problems {
		got = append(got, problem.Node+" "+problem.From+" "+problem.Serial)
	}
	if diff := cmp.Diff([]string{"1-2 agent SN1", "bug agent ", "cut-off objects SN10", "a agent SN2", "a objects SN2"}, got); diff != "" {
		t.Error(diff)
	}
}

func TestWithoutTheObjectsEachCommandSaysWhatItLacks(t *testing.T) {
	for why, deny := range map[string]func(*fakecluster.Cluster){
		"this cluster has no definition of GPUIncident": func(c *fakecluster.Cluster) { c.AbsentGroups = []string{"gpuwitness.io"} },
		"you may not list gpuincidents":                 func(c *fakecluster.Cluster) { c.Forbids = forbidsIncidents },
	} {
		c := fakecluster.Start(t, fleetNode("a", 8), fakecluster.AgentPod("a"))
		c.Agents["agent-a"] = agentWith()
		deny(c)
		wantInOrder(t, outputOf(t, c, "history"), "No incidents found", "deleted or replaced are missing, since "+why)
		wantInOrder(t, outputOf(t, c, "status"), "No problems seen")
		wantOneError(t, why, slices.Concat([]string{"report"}, c.Flags())...)
	}
}
