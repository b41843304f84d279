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
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/fleet"
	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

func fleetGPUs(count int64) corev1.ResourceList {
	return corev1.ResourceList{"nvidia.com/gpu": *resource.NewQuantity(count, resource.DecimalSI)}
}

// fleetNode returns a ready node with 8 GPUs. Each problem is a condition that is True.
func fleetNode(name string, offered int64, problems ...corev1.NodeCondition) *corev1.Node {
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"nvidia.com/gpu.count": "8"}},
		Status:     corev1.NodeStatus{Capacity: fleetGPUs(8), Allocatable: fleetGPUs(offered)},
	}
	for _, condition := range append([]corev1.NodeCondition{{Type: corev1.NodeReady}}, problems...) {
		condition.Status = corev1.ConditionTrue
		node.Status.Conditions = append(node.Status.Conditions, condition)
	}
	return node
}

func fleetPod(namespace, name, node string, gpus int64) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, CreationTimestamp: metav1.NewTime(time.Now().Add(-20 * time.Hour))},
		Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: "main", Resources: corev1.ResourceRequirements{Limits: fleetGPUs(gpus)}}}},
	}
}

func fleetNodeEvent(node, reason, message string, ago time.Duration) *corev1.Event {
	return &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Namespace: "default", Name: fmt.Sprint(node, reason, ago)},
		InvolvedObject: corev1.ObjectReference{Kind: "Node", Name: node}, Source: corev1.EventSource{Component: "gpuwitness", Host: node},
		Reason: reason, Message: message, FirstTimestamp: metav1.NewTime(time.Now().Add(-ago)),
	}
}

func answering[Answer api.GPUs | api.Incidents](answer Answer) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(answer) })
}

var (
	twoGPUsFailed = corev1.NodeCondition{Type: api.NodeGPUProblem, Message: "GPU 2 has failed. Xid 79. GPU 3 has failed. Drain the node and reboot it."}
	pluginDied    = corev1.NodeCondition{Type: api.NodePluginProblem, Message: "Its socket is gone."}
)

// troubledFleet has a node with each problem, named for it, and some with none.
func troubledFleet() []runtime.Object {
	dead, cordoned, dra := fleetNode("dead", 8), fleetNode("cordoned", 8), fleetNode("dra", 0)
	dead.Status.Conditions[0].Status, cordoned.Spec.Unschedulable = corev1.ConditionUnknown, true
	dra.Status.Capacity, dra.Labels["nvidia.com/gpu.present"] = nil, "true"
	claimant, done := fleetPod("ml", "claimant", "dra", 0), fleetPod("ml", "done", "fine", 8)
	claimant.Spec.ResourceClaims, done.Status.Phase = []corev1.PodResourceClaim{{Name: "gpu"}}, corev1.PodSucceeded
	blind, crashed, starting := fakecluster.AgentPod("blind"), fakecluster.AgentPod("crashed"), fakecluster.AgentPod("starting")
	blind.Status.Conditions, starting.Status, starting.CreationTimestamp = nil, corev1.PodStatus{}, metav1.NewTime(time.Now().Add(time.Hour))
	crashed.Status.ContainerStatuses[0] = corev1.ContainerStatus{Name: "agent", RestartCount: 3, State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}}}
	impostor := fakecluster.AgentPod("unwatched")
	impostor.Spec.HostNetwork = false
	objects := []runtime.Object{
		&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "cpu"}}, dead, cordoned, dra, claimant, done, blind, crashed, starting, impostor,
		fleetNode("failed", 6, twoGPUsFailed), fleetNode("unplugged", 0, pluginDied), fleetNode("withheld", 7),
		fleetPod("ml", "train", "failed", 8), fleetPod("ml", "serve", "fine", 2), fleetPod("ml", "big", "", 16), fleetPod("web", "small", "", 1), fleetPod("web", "cpu", "", 0),
		fleetNodeEvent("hot", api.ReasonDegraded, "GPU 1 on node hot needs attention.", time.Minute),
		fleetNodeEvent("hot", api.ReasonRecovered, "GPU 0 on node hot is healthy again.", time.Second),
		fleetNodeEvent("fine", api.ReasonDegraded, "GPU 1 on node fine needs attention.", time.Minute),
		fleetNodeEvent("fine", api.ReasonRecovered, "GPU 1 on node fine is healthy again.", time.Second),
	}
	for _, name := range []string{"fine", "hot", "blind", "crashed", "starting", "unwatched"} {
		objects = append(objects, fleetNode(name, 8))
	}
	for _, name := range []string{"fine", "hot", "dead", "cordoned", "dra", "failed", "unplugged", "withheld"} {
		objects = append(objects, fakecluster.AgentPod(name))
	}
	return objects
}

func agentsAsked(c *fakecluster.Cluster) (pods []string) {
	for _, request := range c.Requests() {
		if request.Subresource != "" {
			pods = append(pods, request.Name)
		}
	}
	slices.Sort(pods)
	return slices.Compact(pods)
}

func TestStatusPutsProblemsWorstFirstAndAsksEachAgentThatCanAnswer(t *testing.T) {
	c := fakecluster.Start(t, troubledFleet()...)
	status := answerOf[fleet.Status](t, c, "status")

	var problems []string
	for _, problem := range status.Problems {
		problems = append(problems, problem.Node+" "+problem.Cause)
		if problem.Summary == "" || len(problem.Fix) == 0 {
			t.Errorf("%+v lacks a summary or a fix", problem)
		}
	}
	want := []string{
		"failed gpu-failed", "dead node-not-ready", "unplugged device-plugin-down", "withheld gpus-not-offered",
		"hot gpu-degraded", "blind agent-blind", "crashed agent-down", "unwatched agent-missing",
	}
	if diff := cmp.Diff(want, problems); diff != "" {
		t.Error(diff)
	}
	// Free are 6 on fine, 7 on withheld, and 8 each on hot, blind, crashed, starting and unwatched.
	if diff := cmp.Diff(fleet.Counts{Present: 96, Offered: 77, InUse: new(int64(10)), Free: new(int64(53)), Failed: 2}, status.GPUs); diff != "" {
		t.Error(diff)
	}
	asked := []string{"agent-blind", "agent-cordoned", "agent-dra", "agent-failed", "agent-fine", "agent-hot", "agent-unplugged", "agent-withheld"}
	if diff := cmp.Diff(asked, agentsAsked(c)); diff != "" || len(status.Unreachable) != len(asked) {
		t.Errorf("unreachable are %v; asked: %s", status.Unreachable, diff)
	}
	wantInOrder(t, outputOf(t, c, "status"), "Problems on 8 of 12 GPU nodes", "cordon failed", "-c agent --previous",
		"10 ready, 1 cordoned, 1 not ready", "2 pods, for 17 GPUs; the longest has waited 20h", "why -n ml big", "nothing listens on its port 9479")
	wantInOrder(t, outputOf(t, c, "status", "-n", "web"), "1 pod, for 1 GPU")
	wantInOrder(t, outputOf(t, c, "status", "-o", "yaml"), "problems: - cause: gpu-failed")
}

func TestStatusPrefersTheAgentsWordAndKeepsItText(t *testing.T) {
	c := fakecluster.Start(t, troubledFleet()...)
	c.Agents["agent-hot"] = answering(api.GPUs{GPUs: []api.GPU{{Index: new(1), State: "healthy"}}})
	c.Agents["agent-fine"] = answering(api.GPUs{GPUs: []api.GPU{{Index: new(4), State: "draining", Action: "reset-when-idle"}}})
	c.Agents["agent-failed"] = answering(api.GPUs{GPUs: []api.GPU{{
		Index: new(2), UUID: "GPU-2", State: "failed", Action: "reboot-node", Advice: "Reboot.", Reasons: []string{"Xid 79\x1b[2J."},
		Holders: []api.Holder{{Container: api.Container{Namespace: "ml", Pod: "train"}}},
	}}})
	wantInOrder(t, outputOf(t, c, "status", "node/Failed", "hot", "fine", "--context", "fake"),
		"Problems on 2 of 3 GPU nodes", `failed: GPU 2 has failed. Xid 79\x1b[2J. Held by ml/train. Reboot.`, "--context fake cordon failed",
		"--context fake drain failed --ignore-daemonsets", "fine: GPU 4 is draining.", "24 present, 22 offered, 10 in use, 14 free, 1 failed", "failed 2 GPU-2 failed reboot-node ml/train")
}

func TestStatusFitsOneScreenHoweverManyNodesFail(t *testing.T) {
	const nodes = 2100 // more than a page
	var objects []runtime.Object
	for i := range nodes {
		name := fmt.Sprint("gpu-", i)
		objects = append(objects, fleetNode(name, 0, twoGPUsFailed, pluginDied), fakecluster.AgentPod(name), fleetPod("ml", name, "", 1))
	}
	c := fakecluster.Start(t, objects...)
	output := outputOf(t, c, "status")
	wantInOrder(t, output, "Problems on 2100 of 2100", "4200 failed", "2100 pods", "Only the agents of the 256 worst nodes")
	if lines, asked := strings.Count(output, "\n"), len(agentsAsked(c)); lines > 24 || asked != 256 {
		t.Errorf("it asked %d agents, and printed %d lines:\n%s", asked, lines, output)
	}
}

func TestStatusClaimsNothingOfWhatItMayNotRead(t *testing.T) {
	c := fakecluster.Start(t, troubledFleet()...)
	c.Forbids = func(r fakecluster.Request) bool { return r.Resource != "nodes" && r.Namespace != "ml" }
	output := outputOf(t, c, "status", "-n", "ml")
	wantInOrder(t, output, "GPU failed", "? in use, ? free", "Agents 12 unknown", "1 pod, for 16 GPUs", "pods outside namespace ml: forbidden")
	if strings.Contains(output, "No agent") {
		t.Errorf("agents that cannot be seen are taken for missing:\n%s", output)
	}

	c = fakecluster.Start(t, troubledFleet()...)
	c.Forbids = fakecluster.Outside("ml")
	wantInOrder(t, outputOf(t, c, "status", "-n", "ml"), "you may not read nodes", "1 pod, for 16 GPUs", "nodes: forbidden")
}

func TestStatusRefusesWhatNamesNoGPUNode(t *testing.T) {
	c := fakecluster.Start(t, troubledFleet()...)
	for want, args := range map[string][]string{
		`no node "typo"`:               {"typo"},
		"node cpu has no GPU":          {"cpu"},
		`"pod/x" is not the name of a`: {"pod/x"},
		"not a label selector":         {"-l", "a=(b"},
		"either node names or -l":      {"fine", "-l", "a=b"},
		"use json, yaml or wide":       {"-o", "xml"},
		`no GPU node matches -l "a=b"`: {"-l", "a=b"},
	} {
		wantOneError(t, want, slices.Concat([]string{"status"}, args, c.Flags())...)
	}
}

func TestStatusGivesAWordForAPluginThatNothingIsKnownOf(t *testing.T) {
	c := fakecluster.Start(t, fleetNode("bare", 0), fleetNode("new", 0), fakecluster.AgentPod("new"))
	c.Agents["agent-new"] = answering(api.GPUs{DevicePlugin: api.DevicePlugin{State: "unknown"}})
	wantInOrder(t, outputOf(t, c, "status"), "Plugins 2 unknown Agents")
	for _, node := range answerOf[fleet.Status](t, c, "status").Nodes {
		if node.DevicePlugin != "unknown" {
			t.Errorf("the plugin of %s is %q", node.Name, node.DevicePlugin)
		}
	}
}

func TestStatusShowsAnyProblemOfTheAgentOnce(t *testing.T) {
	c := fakecluster.Start(t, fleetNode("a", 8), fakecluster.AgentPod("a"))
	c.Agents["agent-a"] = answering(api.GPUs{
		GPUs: []api.GPU{{UUID: historyUUID(1), State: "degraded", Reasons: []string{"It is hot."}}},
		Problems: []api.Problem{
			{Code: "too-hot", Subject: api.Subject{Kind: "gpu"}, State: "degraded", Message: "It is hot."},
			{Code: "port-down", Subject: api.Subject{Kind: "nic"}, State: "failed", Message: "A port is down."},
		},
	})
	wantInOrder(t, outputOf(t, c, "status", "a"), "a: "+historyUUID(1)+" is degraded.", "port-down: 1 node a: A port is down.")
	if got := answerOf[fleet.Status](t, c, "status", "a").Nodes[0].Problems; !slices.Equal(got, []string{"gpu-degraded", "port-down"}) {
		t.Errorf("the problems are %q", got)
	}
}
