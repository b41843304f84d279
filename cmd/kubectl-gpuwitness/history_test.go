package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/fleet"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

var verdictsByCode = map[int]api.Incident{
	31:  {Reach: "culprit", State: "healthy", Action: "restart-application"},
	45:  {Reach: "nobody", State: "healthy", Action: "none"},
	79:  {Reach: "all-holders", State: "failed", Action: "reboot-node"},
	92:  {Reach: "nobody", State: "degraded", Action: "watch"},
	137: {Reach: "nobody", State: "healthy", Action: "watch"},
	154: {Reach: "nobody", State: "draining", Action: "reboot-node"},
}

func historyUUID(gpu int) string { return fmt.Sprintf("GPU-%08d-0000-0000-0000-00000000000a", gpu) }

// pastIncident hit pods that are each "NAMESPACE POD OWNER".
func pastIncident(id string, hoursAgo, gpu, code int, pods ...string) api.Incident {
	incident := verdictsByCode[code]
	incident.ID, incident.GPU, incident.GPUIndex, incident.Codes, incident.Cause = id, historyUUID(gpu), new(gpu%8), []int{code}, fmt.Sprint("Xid ", code)
	incident.FirstSeen = time.Now().Add(-time.Duration(hoursAgo) * time.Hour)
	incident.LastSeen = incident.FirstSeen
	for _, pod := range pods {
		words := strings.Fields(pod)
		incident.Containers = append(incident.Containers, api.Involved{Container: api.Container{Namespace: words[0], Pod: words[1], Owner: words[2]}, Role: "victim"})
	}
	return incident
}

func podEventOf(t *testing.T, node string, incident api.Incident) *corev1.Event {
	t.Helper()
	annotation, err := json.Marshal(incident)
	if err != nil {
		t.Fatal(err)
	}
	event, hit := fleetNodeEvent(node, api.ReasonXid, "", time.Since(incident.FirstSeen)), incident.Containers[0]
	event.Namespace, event.Annotations = hit.Namespace, map[string]string{api.AnnotationIncident: string(annotation)}
	event.InvolvedObject = corev1.ObjectReference{Kind: "Pod", Namespace: hit.Namespace, Name: hit.Pod}
	return event
}

// agentWith names no pods to callers from outside its node, like a real one.
func agentWith(incidents ...api.Incident) http.Handler {
	nameless := slices.Clone(incidents)
	for i := range nameless {
		nameless[i].Containers = make([]api.Involved, len(nameless[i].Containers))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		told := incidents
		if r.Header.Get("X-Forwarded-For") != "" {
			told = nameless
		}
		answering(api.Incidents{Incidents: told}).ServeHTTP(w, r)
	})
}

// fleetWithAPast has agents that answer on nodes a and b, and one that does not on c.
func fleetWithAPast(t *testing.T) *fakecluster.Cluster {
	t.Helper()
	lost, cutOff := pastIncident("lost", 2, 1, 79, "ml train-0 Job/train"), pastIncident("cut-off", 1, 16, 79, "web chat-7d9f-x Deployment/chat")
	drill := pastIncident("drill", 3, 5, 79)
	drill.Drill = true
	owned := &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "train", OwnerReferences: []metav1.OwnerReference{{Kind: "StatefulSet", Name: "set", Controller: new(true)}}}}
	c := fakecluster.Start(t, fleetNode("a", 8), fleetNode("bare", 8), fakecluster.AgentPod("a"), fakecluster.AgentPod("b"), fakecluster.AgentPod("c"),
		podEventOf(t, "a", lost), podEventOf(t, "c", cutOff), owned)
	c.Agents["agent-a"] = agentWith(lost, drill, pastIncident("peer", 4, 2, 154), pastIncident("lost-before", 30, 1, 79), pastIncident("ancient", 24*20, 3, 79))
	c.Agents["agent-b"] = agentWith(
		pastIncident("bug-1", 5, 8, 31, "ml nightly-29000000-x Job/nightly-29000000"), pastIncident("bug-2", 6, 8, 31), pastIncident("bug-3", 7, 8, 137), pastIncident("kill", 8, 8, 45),
		pastIncident("wear-1", 9, 9, 92), pastIncident("wear-2", 10, 9, 92), pastIncident("wear-3", 11, 9, 92), pastIncident("bug-4", 12, 9, 31))
	return c
}

func incidentIDs(history fleet.History) string {
	var ids []string
	for _, incident := range history.Incidents {
		ids = append(ids, incident.ID)
	}
	return strings.Join(ids, " ")
}

func TestHistoryRanksGPUsByTheirOwnFaultsAlone(t *testing.T) {
	c := fleetWithAPast(t)
	var worst []string
	for _, record := range answerOf[fleet.History](t, c, "history").Worst {
		worst = append(worst, fmt.Sprint(record.Node, *record.GPUIndex, record.Failures, record.Hardware, record.Application))
	}
	if diff := cmp.Diff([]string{"a1 2 2 0", "c0 1 1 0", "b1 0 3 1"}, worst); diff != "" {
		t.Error(diff)
	}
	wantInOrder(t, outputOf(t, c, "history"), "13 incidents in the last 7d: 6 hardware, 3 application, 3 other, 1 drill.",
		"a 1 2 2 0", "reboot-node Xid 79", "c 0 hardware Xid 79 web/chat-7d9f-x (victim)", "Could not ask the agent on c", "from GPUIncidents and Events alone")
}

func TestHistoryIsNarrowedAsAsked(t *testing.T) {
	c := fleetWithAPast(t)
	for args, want := range map[string]string{
		"--since 150m":                "cut-off lost",
		"a --since 30D":               "lost drill peer lost-before ancient",
		"node/c":                      "cut-off",
		"--node a,c --gpu 0":          "cut-off",
		"--gpu " + historyUUID(1):     "lost lost-before",
		"-n ml":                       "lost bug-1",
		"namespace/web":               "cut-off",
		"-n ml train-0":               "lost",
		"-n ml job train":             "lost",
		"-n ml sts/set":               "lost",
		"-n ml cronjob/nightly":       "bug-1",
		"-n ml cronjob/night":         "",
		"deploy/chat":                 "",
		"deploy/chat -A":              "cut-off",
		"-n web replicaset/chat-7d9f": "cut-off",
		"bare":                        "",
	} {
		if got := incidentIDs(answerOf[fleet.History](t, c, append([]string{"history"}, strings.Fields(args)...)...)); got != want {
			t.Errorf("history %s: got %q, want %q", args, got, want)
		}
	}
}

func TestHistoryGivesWhatTheUsersRightsAllow(t *testing.T) {
	for name, test := range map[string]struct {
		forbids func(fakecluster.Request) bool
		want    []string
	}{
		"a namespace": {fakecluster.Outside("ml"), []string{"ml/train-0 (victim)", "events", "You may not look for the agents"}},
		"no portforward": {
			func(r fakecluster.Request) bool { return r.Subresource == "portforward" },
			[]string{"ml/train-0 (victim)", "agent", "by pods/proxy"},
		},
		"neither portforward nor proxy": {
			func(r fakecluster.Request) bool { return r.Subresource != "" },
			[]string{"ml/train-0 (victim)", "events", "you may neither create pods/portforward nor get pods/proxy"},
		},
		"the agents' namespace": {fakecluster.Outside("gpuwitness"), []string{"2 incidents", "events in namespace ml: forbidden"}},
	} {
		t.Run(name, func(t *testing.T) {
			c := fleetWithAPast(t)
			c.Forbids = test.forbids
			wantInOrder(t, outputOf(t, c, "history", "-n", "ml", "-o", "wide"), test.want...)
		})
	}
}

func TestHistoryRefusesWhatCouldMatchNothing(t *testing.T) {
	c := fleetWithAPast(t)
	for want, args := range map[string][]string{
		"neither a duration":  {"--since", "yesterday"},
		"is in the future":    {"--since", "2999-01-01T00:00:00Z"},
		"a whole UUID":        {"--gpu", "GPU-76dd"},
		`no node "typo"`:      {"--node", "typo"},
		`no type "jobbies"`:   {"jobbies/x"},
		"not a node, a pod o": {"job/"},
	} {
		wantOneError(t, want, slices.Concat([]string{"history"}, args, c.Flags())...)
	}
	wantInOrder(t, outputOf(t, c, "history", "typo"), "No incidents found of Pod/typo in namespace default", "There is no Pod/typo")
}

func TestHistoryDatesEachFaultOfAnIncident(t *testing.T) {
	incident := pastIncident("both", 3, 1, 79, "ml train-0 Job/train")
	first := incident.FirstSeen.UTC()
	lost := first.Add(21 * time.Second)
	incident.Count, incident.Faults = 5, []api.Tally{
		{Kind: "xid", Code: 31, Count: 2, FirstSeen: first},
		{Kind: "xid", Code: 48, Count: 1, FirstSeen: lost.Add(-time.Second)},
		{Kind: "xid", Code: 79, Count: 1, FirstSeen: lost},
		{Kind: "xid", Code: 45, Count: 1, FirstSeen: lost},
	}
	c := watchedFleet(t, 1)
	c.Agents["agent-n0"] = agentWith(incident)
	wantInOrder(t, outputOf(t, c, "history", "-o", "wide"), "Incidents",
		"hardware Xid 79, with Xid 48 ml/train-0 (victim) 3 reboot-node "+lost.Format(time.RFC3339),
		"application Xid 31 (GPU memory page fault), 2 times", "2 restart-application "+first.Format(time.RFC3339))
}

func TestHistoryDoesNotCountBystandersAsHit(t *testing.T) {
	incident := pastIncident("shared", 1, 1, 31, "ml idle-0 Job/idle", "ml buggy Job/buggy", "ml idle-1 Job/idle")
	for i, role := range []string{"bystander", "culprit", "bystander"} {
		incident.Containers[i].Role = role
	}
	c := watchedFleet(t, 1)
	c.Agents["agent-n0"] = agentWith(incident)
	if output := outputOf(t, c, "history"); !strings.HasSuffix(strings.TrimSpace(output), "ml/buggy (culprit)") {
		t.Errorf("want the culprit alone:\n%s", output)
	}
}
