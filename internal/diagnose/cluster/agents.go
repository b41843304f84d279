package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

const (
	agentLabel, agentName, agentPortName = "app.kubernetes.io/name", "gpuwitness", "http"

	mostAgentsAtOnce = 64
	largestAnswer    = 64 << 20
)

// ErrForbidden is an agent's error for a user who may not ask it.
var ErrForbidden = errors.New("you may neither create pods/portforward nor get pods/proxy in the agent's namespace")

// An Agent is the pod that watches one node.
type Agent struct {
	Pod  *corev1.Pod
	port int
}

// Node returns the name of the agent's node.
func (a Agent) Node() string { return a.Pod.Spec.NodeName }

// IsRunning reports whether the agent's container runs. One that is blind does too.
func (a Agent) IsRunning() bool {
	for _, status := range a.Pod.Status.ContainerStatuses {
		if status.State.Running != nil {
			return true
		}
	}
	return a.Pod.Status.Phase == corev1.PodRunning && len(a.Pod.Status.ContainerStatuses) == 0
}

// AgentsAmong returns the agents among pods, by node. An agent has the label, a
// port named http, and the host's network or a DaemonSet: the label alone is
// anybody's to take.
func AgentsAmong(pods []corev1.Pod) map[string]Agent {
	agents := map[string]Agent{}
	for i := range pods {
		pod := &pods[i]
		if pod.Labels[agentLabel] != agentName || pod.Spec.NodeName == "" {
			continue
		}
		owner := metav1.GetControllerOfNoCopy(pod)
		agent := Agent{pod, agentPort(pod)}
		if agent.port == 0 || !pod.Spec.HostNetwork && (owner == nil || owner.Kind != "DaemonSet") {
			continue
		}
		if other, ok := agents[agent.Node()]; !ok || agent.rank() > other.rank() {
			agents[agent.Node()] = agent
		}
	}
	return agents
}

// rank chooses between two agents on a node, as during an upgrade.
func (a Agent) rank() (rank int) {
	for _, isBetter := range []bool{a.Pod.Spec.HostNetwork, a.IsRunning(), a.Pod.DeletionTimestamp == nil} {
		if rank *= 2; isBetter {
			rank++
		}
	}
	return rank
}

func agentPort(pod *corev1.Pod) int {
	for i := range pod.Spec.Containers {
		for _, port := range pod.Spec.Containers[i].Ports {
			if port.Name == agentPortName {
				return int(port.ContainerPort)
			}
		}
	}
	return 0
}

// A Reply is one agent's answer, or why there is none.
type Reply[Answer api.GPUs | api.Incidents] struct {
	Agent  Agent
	Answer Answer
	// Nameless says that the answer came by pods/proxy, so that it names no pod.
	Nameless bool
	Err      error
}

// GPUs asks agents for /gpus. The replies are in the agents' order.
func (c *Client) GPUs(ctx context.Context, agents ...Agent) []Reply[api.GPUs] {
	return askAll[api.GPUs](ctx, c, agents, &url.URL{Path: "/gpus"})
}

// Incidents asks agents for /incidents. Of the filters, use only since, gpu and
// limit: an agent refuses the others by way of pods/proxy.
func (c *Client) Incidents(ctx context.Context, filters url.Values, agents ...Agent) []Reply[api.Incidents] {
	return askAll[api.Incidents](ctx, c, agents, &url.URL{Path: "/incidents", RawQuery: filters.Encode()})
}

func askAll[Answer api.GPUs | api.Incidents](ctx context.Context, c *Client, agents []Agent, route *url.URL) []Reply[Answer] {
	var done atomic.Int64
	defer show.Progress(c.stderr, func() string { return fmt.Sprintf("Asking the agents: %d of %d", done.Load(), len(agents)) })()
	replies := make([]Reply[Answer], len(agents))
	var group errgroup.Group
	group.SetLimit(mostAgentsAtOnce)
	for i, agent := range agents {
		group.Go(func() error {
			defer done.Add(1)
			body, nameless, err := c.ask(ctx, agent, route)
			replies[i] = Reply[Answer]{Agent: agent, Nameless: nameless, Err: err}
			if err == nil && json.Unmarshal(body, &replies[i].Answer) != nil {
				replies[i].Err = fmt.Errorf("port %d does not answer as a gpuwitness agent", agent.port)
			}
			return nil
		})
	}
	_ = group.Wait() // each error is in its reply
	return replies
}

// nodeTimeout bounds a request that goes on to a node, which may be dead.
func (c *Client) nodeTimeout() time.Duration { return cmp.Or(c.config.Timeout, 3*time.Second) }

// ask prefers a forwarded port, since an agent names pods only to callers on its node.
func (c *Client) ask(ctx context.Context, agent Agent, route *url.URL) (body []byte, nameless bool, err error) {
	if !agent.IsRunning() {
		return nil, false, errors.New("its pod is not running")
	}
	ctx, cancel := context.WithTimeout(ctx, c.nodeTimeout())
	defer cancel()
	var forwardErr error
	if _, isForbidden := c.cannotForward.Load(agent.Pod.Namespace); !isForbidden {
		if body, forwardErr = c.forward(ctx, agent, route); forwardErr == nil {
			return body, false, nil
		}
		if errors.Is(forwardErr, ErrForbidden) {
			c.cannotForward.Store(agent.Pod.Namespace, true)
			forwardErr = nil
		}
	}
	switch body, err = c.proxy(ctx, agent, route); {
	case err == nil:
		return body, true, nil
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return nil, false, fmt.Errorf("no answer in %s (--request-timeout allows more)", c.nodeTimeout())
	case forwardErr == nil && apierrors.IsForbidden(err):
		return nil, false, ErrForbidden
	default:
		return nil, false, cmp.Or(forwardErr, err)
	}
}

func (c *Client) proxy(ctx context.Context, agent Agent, route *url.URL) ([]byte, error) {
	request := c.get(Pods.resource, agent.Pod.Namespace).Name(agent.Pod.Name + ":" + strconv.Itoa(agent.port)).
		SubResource("proxy").Suffix(route.Path).MaxRetries(0)
	for name, values := range route.Query() {
		request.Param(name, values[0])
	}
	stream, err := request.Stream(ctx)
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	return io.ReadAll(io.LimitReader(stream, largestAnswer))
}
