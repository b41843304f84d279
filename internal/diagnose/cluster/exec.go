package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream"
)

// UsualNamespace is where the agents are installed by default.
const UsualNamespace = "gpuwitness"

// execTimeout outlasts the command's own wait for the agent, which explains itself.
const execTimeout = 90 * time.Second

// TrustedAgent returns the agent of a node, for running commands in. It looks in namespace, if that is
// given. Otherwise it looks beyond UsualNamespace only if no agent at all is there.
func (c *Client) TrustedAgent(ctx context.Context, node, namespace string) (Agent, error) {
	searches := []Query{AgentPods.In(namespace).OnNode(node)}
	if namespace == "" {
		searches = []Query{AgentPods.In(UsualNamespace).OnNode(node), AgentPods.In(UsualNamespace), AgentPods}
	}
	var pods []corev1.Pod
	for _, search := range searches {
		var found Objects
		if err := c.Read(ctx, &found, search); err != nil {
			return Agent{}, err
		}
		if found.CouldNotRead(Pods) && search.namespace == "" {
			return Agent{}, fmt.Errorf("namespace %s has no agent, and you may not list pods in every namespace: give --agent-namespace", UsualNamespace)
		} else if found.CouldNotRead(Pods) {
			return Agent{}, fmt.Errorf("you may not list pods in namespace %s, which finding the agent needs "+
				"(--agent-namespace names another): ask for that, and for create on pods/exec there", search.namespace)
		}
		if pods = slices.DeleteFunc(found.Pods, mayBeTenants); len(pods) > 0 {
			break
		}
	}
	if at := slices.IndexFunc(pods, func(pod corev1.Pod) bool { return pod.Namespace != pods[0].Namespace }); at >= 0 {
		return Agent{}, fmt.Errorf("namespaces %s and %s both have pods that look like agents: name the real one with --agent-namespace",
			pods[0].Namespace, pods[at].Namespace)
	}
	agent, isFound := AgentsAmong(pods)[node]
	if !isFound {
		return agent, fmt.Errorf("no agent was found on a node %q: `kubectl gpuwitness status -o wide` lists the nodes and their agents", node)
	}
	if !agent.IsRunning() {
		return agent, fmt.Errorf("the agent on %s is not running: `kubectl gpuwitness status %s` says why", node, node)
	}
	return agent, nil
}

// mayBeTenants is false only for a DaemonSet's pod with the host's network and processes. Whoever may make that has the node already.
func mayBeTenants(pod corev1.Pod) bool {
	owner := metav1.GetControllerOfNoCopy(&pod)
	return !pod.Spec.HostNetwork || !pod.Spec.HostPID || owner == nil || owner.Kind != "DaemonSet"
}

// Address is where the agent listens, as seen from its own pod.
func (a Agent) Address() string { return fmt.Sprintf("http://127.0.0.1:%d", a.port) }

// Exec runs `gpuwitness` in an agent's pod, under the user's own rights. If the command fails, the error is what it said.
func (c *Client) Exec(ctx context.Context, agent Agent, args ...string) (stdout, stderr string, err error) {
	recorder := &statusRecorder{}
	executor, err := c.executor(agent, append([]string{agentName}, args...), recorder)
	if err != nil {
		return "", "", err
	}
	ctx, cancel := context.WithTimeout(ctx, max(execTimeout, c.config.Timeout))
	defer cancel()
	var output, complaints boundedBuffer
	err = executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: &output, Stderr: &complaints})
	_, hasExited := errors.AsType[exec.ExitError](err)
	switch {
	case err == nil:
		return output.text.String(), complaints.text.String(), nil
	case hasExited && complaints.text.Len() > 0:
		err = fmt.Errorf("on %s: %s", agent.Node(), strings.TrimPrefix(complaints.text.String(), agentName+": "))
	case recorder.isForbidden:
		err = fmt.Errorf("this needs the right to create pods/exec in namespace %s (%w)", agent.Pod.Namespace, err)
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		err = fmt.Errorf("the agent on %s did not answer in time, and may still act: see `kubectl gpuwitness status %[1]s`", agent.Node())
	default:
		err = c.explain("run the command in the agent on "+agent.Node(), err)
	}
	return "", "", err
}

// executor tries WebSockets and then SPDY, as kubectl does. It falls back only before the command has started.
func (c *Client) executor(agent Agent, command []string, recorder *statusRecorder) (remotecommand.Executor, error) {
	containers := agent.Pod.Spec.Containers
	own := max(slices.IndexFunc(containers, func(c corev1.Container) bool { return c.Name == "agent" }), 0)
	options := &corev1.PodExecOptions{Container: containers[own].Name, Command: command, Stdout: true, Stderr: true}
	target := c.get(Pods.resource, agent.Pod.Namespace).Name(agent.Pod.Name).SubResource("exec").VersionedParams(options, scheme.ParameterCodec).URL()
	webSocket, err := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, target.String())
	if err != nil {
		return nil, err
	}
	var upgrader spdy.Upgrader
	if recorder.next, upgrader, err = spdy.RoundTripperFor(c.config); err != nil {
		return nil, err
	}
	direct, err := remotecommand.NewSPDYExecutorForTransports(recorder, upgrader, http.MethodPost, target)
	if err != nil {
		return nil, err
	}
	return remotecommand.NewFallbackExecutor(webSocket, direct, callsForSPDY)
}

func callsForSPDY(err error) bool {
	return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
}

// A boundedBuffer drops what comes after its first MiB.
type boundedBuffer struct{ text bytes.Buffer }

func (b *boundedBuffer) Write(data []byte) (int, error) {
	const most = 1 << 20
	b.text.Write(data[:min(len(data), most-b.text.Len())])
	return len(data), nil
}
