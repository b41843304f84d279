package main

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

func installedAgent(namespace, node string) *corev1.Pod {
	pod := fakecluster.AgentPod(node)
	pod.Namespace, pod.Spec.HostPID = namespace, true
	pod.OwnerReferences = []metav1.OwnerReference{{Kind: "DaemonSet", Name: "gpuwitness", Controller: new(true)}}
	return pod
}

// The cluster refuses every exec, and so shows where one would have run.
func TestCommandsRunOnlyInTheRealAgent(t *testing.T) {
	labelled, networked, stopped := installedAgent("ml", "a"), installedAgent("web", "a"), installedAgent("gpuwitness", "a")
	labelled.Spec.HostNetwork, labelled.Spec.HostPID, networked.Spec.HostPID, stopped.Status = false, false, false, corev1.PodStatus{}
	const refusal = "needs the right to create pods/exec in namespace "
	for name, test := range map[string]struct {
		pods       []runtime.Object
		args, want string
	}{
		"beside impostors":     {[]runtime.Object{labelled, installedAgent("ml2", "a"), installedAgent("gpuwitness", "a")}, "clear node/A 3", refusal + "gpuwitness"},
		"installed elsewhere":  {[]runtime.Object{labelled, networked, installedAgent("infra", "a")}, "release a", refusal + "infra"},
		"the pod's node":       {[]runtime.Object{installedAgent("infra", "b"), installedAgent("infra", "a")}, "drill -n ml chat", refusal + "infra"},
		"told where":           {[]runtime.Object{installedAgent("ml", "a"), installedAgent("infra", "a")}, "gpus a --agent-namespace infra", refusal + "infra"},
		"only impostors":       {[]runtime.Object{labelled, networked}, "clear a --all", "no agent was found"},
		"a node without one":   {[]runtime.Object{installedAgent("ml", "a"), installedAgent("gpuwitness", "b")}, "drill ml/chat", "no agent was found"},
		"two that could be it": {[]runtime.Object{installedAgent("ml", "a"), installedAgent("infra", "b")}, "clear a 3", "--agent-namespace"},
		"one that is down":     {[]runtime.Object{installedAgent("ml", "a"), stopped}, "drill node/a", "is not running"},
	} {
		c := fakecluster.Start(t, append(test.pods, fleetPod("ml", "chat", "a", 1))...)
		c.Forbids = func(r fakecluster.Request) bool { return r.Subresource == "exec" }
		wantOneError(t, test.want, slices.Concat(strings.Fields(test.args), c.Flags())...)
		for _, r := range c.Requests() {
			if isMeant := r.Subresource == "exec" && r.Name == "agent-a" && test.want == refusal+r.Namespace; r.Subresource != "" && !isMeant {
				t.Errorf("%s: it asked for %+v", name, r)
			}
		}
	}
}

func TestCommandsForAnAgentRefuseWhatTheyCannotDo(t *testing.T) {
	c := fakecluster.Start(t, fleetPod("ml", "chat", "a", 1), fleetPod("ml", "waiting", "", 1))
	c.Forbids = fakecluster.Outside("ml")
	for args, want := range map[string]string{
		"clear a":                     "either the GPUs or NICs to clear or --all",
		"clear a 3 --all":             "either the GPUs or NICs to clear or --all",
		"clear pod/x 3":               "not the name of a node",
		"clear a 3 -n ml":             "may not list pods in namespace gpuwitness",
		"drill":                       "give one pod",
		"drill web/chat":              "may not get pods in namespace web",
		"drill -n web ml/chat":        "names another namespace",
		"drill ml/chat/main -c other": "names another namespace or container",
		"drill ml//main":              "is not POD",
		"drill -n ml pod/typo":        `no pod "typo"`,
		"drill -n ml waiting":         "on no node yet",
		"release":                     "give one node",
		"release a --resume --for 1m": "either --for or --resume",
		"release a --for 25h":         "out of bounds",
	} {
		wantOneError(t, want, slices.Concat(strings.Fields(args), c.Flags())...)
	}
}
