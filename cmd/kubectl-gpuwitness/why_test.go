package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/why"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

// crashedPod exited 1 half an hour ago, after a run of three hours.
func crashedPod(name, node string) *corev1.Pod {
	pod := fleetPod("ml", name, node, 1)
	ended := time.Now().Add(-30 * time.Minute)
	pod.Status = corev1.PodStatus{Phase: corev1.PodFailed, ContainerStatuses: []corev1.ContainerStatus{{Name: "main", State: corev1.ContainerState{
		Terminated: &corev1.ContainerStateTerminated{ExitCode: 1, StartedAt: metav1.NewTime(ended.Add(-3 * time.Hour)), FinishedAt: metav1.NewTime(ended)},
	}}}}
	return pod
}

// watchedFleet has nodes n0, n1 and so on, each with an agent that has seen nothing.
func watchedFleet(tb testing.TB, nodes int, objects ...runtime.Object) *fakecluster.Cluster {
	tb.Helper()
	for i := range nodes {
		objects = append(objects, fleetNode(fmt.Sprint("n", i), 8), fakecluster.AgentPod(fmt.Sprint("n", i)))
	}
	c := fakecluster.Start(tb, objects...)
	for i := range nodes {
		c.Agents[fmt.Sprint("agent-n", i)] = agentRecalling()
	}
	return c
}

func agentRecalling(incidents ...api.Incident) http.Handler {
	routes := http.NewServeMux()
	routes.Handle("/incidents", agentWith(incidents...))
	routes.Handle("/gpus", answering(api.GPUs{GPUs: []api.GPU{{UUID: historyUUID(7), State: "healthy"}}}))
	return routes
}

func wantWhy(t *testing.T, answer why.Answer, cause string, unread ...string) {
	t.Helper()
	if len(answer.Findings) == 0 || answer.Findings[0].Cause != cause || len(answer.Unread) != len(unread) {
		t.Fatalf("want the cause %s and unread %q, got %+v", cause, unread, answer)
	}
	wantInOrder(t, strings.Join(slices.Sorted(slices.Values(answer.Unread)), " "), unread...)
}

func saveFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "saved")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

const savedCrash = `
kind: Pod
metadata: {name: chat, namespace: ml}
spec: {nodeName: n0, containers: [{name: main, resources: {limits: {nvidia.com/gpu: 1}}}]}
status: {phase: Failed, containerStatuses: [{name: main, state: {terminated: {exitCode: 1}}}]}
`

func TestWhyGivesTheAnswerThenTheLayerTheEvidenceAndTheFix(t *testing.T) {
	c := watchedFleet(t, 3, crashedPod("chat", "n1"))
	c.Logs["chat/main"] = "CUDA error: unspecified launch failure \x1b]0;title\a"
	c.Agents["agent-n1"] = agentRecalling(pastIncident("lost", 1, 1, 79, "ml chat Job/chat"))
	output := outputOf(t, c, "why", "-n", "ml", "chat")
	wantInOrder(t, output, "lost its work to the hardware: Xid 79 on GPU 1 of node n1", "Layer: hardware (hardware-fault)",
		"Evidence:", "started", "according to the agent", "exited with code 1", "launch failure", "Fix:", "kubectl --kubeconfig", "cordon n1")
	if strings.ContainsAny(output, "\x1b\a") {
		t.Errorf("the log's control characters reach the terminal: %q", output)
	}
}

func TestWhyOfAPlacedPodReadsOnlyItsOwnNode(t *testing.T) {
	c := watchedFleet(t, 3, crashedPod("chat", "n1"), crashedPod("other", "n2"))
	c.Logs["chat/main"] = "CUDA out of memory"
	wantWhy(t, answerOf[why.Answer](t, c, "why", "-n", "ml", "chat"), "cuda-out-of-memory")
	for _, asked := range c.Requests() {
		if asked.Resource == "nodes" && asked.Name != "n1" || asked.Subresource != "" && asked.Name != "chat" && asked.Name != "agent-n1" {
			t.Errorf("it asked for %+v", asked)
		}
	}
}

func TestWhySeesAllOfAWaitingPodThoughItTrimsTheOthers(t *testing.T) {
	pod := fleetPod("ml", "train-0", "", 1)
	pod.OwnerReferences, pod.Spec.NodeSelector = []metav1.OwnerReference{{Kind: "Job", Name: "train"}}, map[string]string{"pool": "absent"}
	c := watchedFleet(t, 1, pod, &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "train"}})
	for _, subject := range []string{"train-0", "job/train"} {
		wantInOrder(t, outputOf(t, c, "why", "-n", "ml", subject), "pool=absent")
	}
}

func TestWhyNamesWhatItMayNotRead(t *testing.T) {
	incident := pastIncident("lost", 1, 1, 79, "ml chat Job/chat")
	start := func(forbids func(fakecluster.Request) bool, objects ...runtime.Object) *fakecluster.Cluster {
		c := watchedFleet(t, 2, append(objects, crashedPod("chat", "n1"))...)
		c.Forbids, c.Logs["chat/main"], c.Agents["agent-n1"] = forbids, "bye", agentRecalling(incident)
		return c
	}
	c := start(fakecluster.Outside("ml"), podEventOf(t, "n1", incident))
	wantWhy(t, answerOf[why.Answer](t, c, "why", "-n", "ml", "chat"), "hardware-fault", "events in namespace default", "nodes", "the agents")
	wantOneError(t, "you may not read pods in namespace web", append(c.Flags(), "why", "-n", "web", "chat")...)

	c = start(func(r fakecluster.Request) bool { return r.Subresource == "portforward" || r.Subresource == "log" })
	answer := answerOf[why.Answer](t, c, "why", "-n", "ml", "chat")
	wantWhy(t, answer, "exit-error", "pods/log", "the agent on n1: only by pods/portforward")
	if ruledOut := strings.Join(answer.RuledOut, " "); strings.Contains(ruledOut, "GPU fault") {
		t.Errorf("with no word from the agent, it rules out: %s", ruledOut)
	}
}

func TestWhySearchesTheAgentsForPodsThatAreGone(t *testing.T) {
	c := watchedFleet(t, 3)
	c.Agents["agent-n2"] = agentRecalling(pastIncident("lost", 5, 1, 79, "ml train-0 Job/train"))
	delete(c.Agents, "agent-n0")
	for _, subject := range []string{"job/train", "Job train", "train-0"} {
		wantWhy(t, answerOf[why.Answer](t, c, append([]string{"why", "-n", "ml"}, strings.Fields(subject)...)...), "hardware-fault", "the agent on n0")
	}
	wantOneError(t, `there is no pod "trian-0" in namespace ml`, append(c.Flags(), "why", "-n", "ml", "trian-0")...)
}

func TestWhyStopsSearchingALargeFleetAndSaysSo(t *testing.T) {
	const nodes = 300
	job := &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "train"}}
	c := watchedFleet(t, nodes, job)
	for name := range c.Agents {
		c.Agents[name] = http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-t.Context().Done() })
	}
	answer := answerOf[why.Answer](t, c, "why", "-n", "ml", "job/train")
	wantInOrder(t, strings.Join(answer.Unread, " "), "300 agents", "kubectl gpuwitness history -n ml job/train")
	if answer.Verdict != why.Unknown || len(answer.RuledOut) > 0 {
		t.Errorf("with no agent heard, the answer is %+v", answer)
	}
	if slices.ContainsFunc(c.Requests(), func(r fakecluster.Request) bool { return r.Name == "agent-n99" }) {
		t.Error("it went on to the last agent after its time was up")
	}
}

func TestWhyOfAFileHasTheContractsJSON(t *testing.T) {
	output := outputOf(t, fakecluster.Start(t), "why", "-f", saveFile(t, savedCrash), "--logs", saveFile(t, "CUDA out of memory\r\n"), "-o", "json")
	var answer struct {
		Findings []map[string]json.RawMessage
		Clauses  json.RawMessage
	}
	if err := json.Unmarshal([]byte(output), &answer); err != nil || string(answer.Clauses) != "[]" || len(answer.Findings) != 1 {
		t.Fatalf("%v in:\n%s", err, output)
	}
	for field, start := range map[string]string{"layer": `"application"`, "cause": `"cuda-out-of-memory"`, "summary": `"Container main`, "evidence": "[", "fix": "["} {
		if got := string(answer.Findings[0][field]); !strings.HasPrefix(got, start) {
			t.Errorf("%s is %s, want %s", field, got, start)
		}
	}
}

func TestWhyWarnsOfAnEmptyLogAndStillAnswers(t *testing.T) {
	var stdout, stderr strings.Builder
	if code := execute(t.Context(), []string{"why", "-f", saveFile(t, savedCrash), "--logs", saveFile(t, "\n")}, &stdout, &stderr); code != 0 {
		t.Fatalf("exit code %d: %s", code, &stderr)
	}
	wantInOrder(t, stderr.String(), "is empty", "--previous")
	wantInOrder(t, stdout.String(), "exit-error")
}

func TestWhyOfAFileLeadsToTheWorkloadThatCouldNotCreateItsPod(t *testing.T) {
	saved := saveFile(t, `{kind: Event, involvedObject: {kind: ReplicaSet, name: chat-5d, namespace: ml}, reason: FailedCreate,
  message: "exceeded quota: team, requested: pods=1, used: pods=9, limited: pods=9"}`)
	wantOneError(t, "ask about replicaset/chat-5d", "why", "-f", saved)
	wantWhy(t, answerOf[why.Answer](t, fakecluster.Start(t), "why", "replicaset/chat-5d", "-f", saved), "quota-exceeded")
}

func TestWhyRefusesAQuestionThatItCannotAnswer(t *testing.T) {
	saved, flags := saveFile(t, savedCrash), watchedFleet(t, 1).Flags()
	for want, args := range map[string][]string{
		"name a pod":                         {},
		"not one POD or TYPE/NAME":           {"ml/job/train"},
		`no type "jbo"`:                      {"jbo/train"},
		"not a pod, a workload or a node":    {"namespace/ml"},
		`there is no node "n9"`:              {"node/n9"},
		`there is no node "n0" in`:           {"node/n0", "-f", saved},
		"ask about its pod":                  {"node/n0", "--logs", saved},
		"there is no pod in":                 {"-f", saveFile(t, "{kind: Node, metadata: {name: n0}}")},
		"the pods there are ml/chat":         {"-f", saved, "embed"},
		"of namespace web":                   {"-f", saved, "-n", "web"},
		"cannot read absent.yaml":            {"-f", "absent.yaml"},
		"cannot read the log absent.log":     {"-f", saved, "--logs", "absent.log"},
		"only one of -f and --logs can read": {"-f", "-", "--logs", "-"},
	} {
		wantOneError(t, want, slices.Concat([]string{"why"}, flags, args)...)
	}
}

func BenchmarkWhyIn5000NodesAnd20000Pods(b *testing.B) {
	const nodes, ranks = 5000, 512
	labels := map[string]string{"job-name": "train"}
	objects := []runtime.Object{fleetPod("ml", "waiting", "", 8), &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "train"},
		Spec:       batchv1.JobSpec{Selector: &metav1.LabelSelector{MatchLabels: labels}},
	}}
	for i := range 3 * nodes {
		pod := fleetPod("ml", fmt.Sprint("pod-", i), fmt.Sprint("n", i%nodes), 1)
		if i < ranks {
			pod = crashedPod(pod.Name, pod.Spec.NodeName)
			pod.Labels, pod.OwnerReferences = labels, []metav1.OwnerReference{{Kind: "Job", Name: "train"}}
		}
		objects = append(objects, pod)
	}
	c := watchedFleet(b, nodes, append(objects, &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Namespace: "ml", Name: "gone"}})...)
	for i := range ranks {
		c.Logs[fmt.Sprint("pod-", i, "/main")] = strings.Repeat("NCCL INFO Channel 07/0 : 3[3] -> 11[3] [send] via NET/IB/3/GDRDMA\n", 199) + "ncclRemoteError"
	}
	for _, subject := range []string{"pod/pod-0", "pod/waiting", "job/train", "job/gone"} {
		b.Run(subject, func(b *testing.B) {
			for b.Loop() {
				outputOf(b, c, "why", "-n", "ml", subject)
			}
		})
	}
}
