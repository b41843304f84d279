package main

import (
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/why"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

// agentWithPortDown has had a port down for an hour, under the pod ml/chat.
func agentWithPortDown() http.Handler {
	down := api.Episode{
		Problem: api.Problem{
			Code: "nic-port-down", Layer: "network", Subject: api.Subject{Kind: "nic", ID: "mlx5_2"}, State: "failed",
			Message: "Check its cable.", Since: time.Now().Add(-time.Hour),
		},
		Containers: []api.Container{{Namespace: "ml", Pod: "chat", Container: "main"}},
	}
	routes := http.NewServeMux()
	routes.Handle("/incidents", answering(api.Incidents{Problems: []api.Episode{down}}))
	routes.Handle("/gpus", answering(api.GPUs{GPUs: []api.GPU{{UUID: historyUUID(7), State: "healthy"}}, Problems: []api.Problem{down.Problem}}))
	return routes
}

func TestWhyJoinsAPortThatIsDownWithItsPodAndItsNode(t *testing.T) {
	c := watchedFleet(t, 3, crashedPod("chat", "n1"))
	c.Logs["chat/main"], c.Agents["agent-n1"] = "Watchdog caught collective operation timeout", agentWithPortDown()
	wantInOrder(t, outputOf(t, c, "why", "-n", "ml", "chat"), "NIC mlx5_2 of node n1", "Layer: network (nic-down)", "Watchdog", "cordon n1")
	wantInOrder(t, outputOf(t, c, "why", "node/n1"), "On node n1, NIC mlx5_2 is down", "It touches ml/chat", "cordon n1")
	for _, asked := range c.Requests() {
		if asked.Resource == "nodes" && asked.Name != "n1" || asked.Subresource != "" && asked.Name != "chat" && asked.Name != "agent-n1" {
			t.Errorf("it asked for %+v", asked)
		}
	}
}

func TestWhyCallsANodeWellOnlyIfItsAgentAnswers(t *testing.T) {
	c := watchedFleet(t, 2)
	delete(c.Agents, "agent-n1")
	if answer := answerOf[why.Answer](t, c, "why", "no", "n0"); answer.Verdict != why.Healthy {
		t.Errorf("a sound node gets %+v", answer)
	}
	answer := answerOf[why.Answer](t, c, "why", "node/n1")
	if answer.Verdict != why.Unknown || !strings.Contains(strings.Join(answer.Unread, " "), "the agent on n1") {
		t.Errorf("a node whose agent is silent gets %+v", answer)
	}
	c = watchedFleet(t, 1)
	c.Forbids = fakecluster.Outside("default")
	wantOneError(t, `you may not read node "n0"`, append(c.Flags(), "why", "node/n0")...)
}

func TestWhyExplainsASavedNode(t *testing.T) {
	saved := saveFile(t, `{kind: Node, metadata: {name: n0}, status: {conditions: [{type: GPUProblem, status: "True", message: GPU 2 has failed.}]}}`)
	wantWhy(t, answerOf[why.Answer](t, fakecluster.Start(t), "why", "-n", "ml", "Node/n0", "-f", saved), "gpu-failed")
}

func TestWhyReadsTheLabelThatProtectsAPod(t *testing.T) {
	pod := fleetPod("ml", "chat", "n0", 1)
	pod.Status.Phase = corev1.PodRunning
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "main", Ready: true, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}}
	for value, want := range map[string]why.Verdict{"restart": why.Healthy, "none": why.Explained} {
		c := watchedFleet(t, 1, pod, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "ml", Labels: map[string]string{api.KeyOnFault: value}}})
		if answer := answerOf[why.Answer](t, c, "why", "-n", "ml", "chat"); answer.Verdict != want {
			t.Errorf("with on-fault=%s it says %+v", value, answer)
		}
	}
	agent := fakecluster.AgentPod("n0")
	agent.Spec.Containers[0].Args = []string{"--on-fault=restart"}
	if answer := answerOf[why.Answer](t, fakecluster.Start(t, pod, agent, fleetNode("n0", 8)), "why", "-n", "ml", "chat"); answer.Verdict != why.Healthy {
		t.Errorf("with an agent that restarts by default it says %+v", answer)
	}
}
