package cluster

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/plain"
)

const mostAgentsAtOnce, largestAnswer = 64, 64 << 20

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
	defer c.Progress(func() string { return fmt.Sprintf("Asking the agents: %d of %d", done.Load(), len(agents)) })()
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
		if errors.Is(forwardErr, errMayNotForward) {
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
		return nil, false, errors.New("you may neither create pods/portforward nor get pods/proxy in the agent's namespace")
	default:
		return nil, false, cmp.Or(forwardErr, err)
	}
}

// forward makes one request of an agent through pods/portforward.
func (c *Client) forward(ctx context.Context, agent Agent, route *url.URL) ([]byte, error) {
	conn, err := c.Dial(ctx, agent.Pod, agent.port)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	request := &http.Request{Method: http.MethodGet, URL: route, Host: "localhost", Close: true}
	if err := request.Write(conn); err != nil {
		return nil, err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), request)
	if err != nil {
		return nil, err
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, largestAnswer))
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("it answers %s: %s", response.Status, plain.Cut(strings.TrimSpace(string(body)), 200))
	}
	return body, errors.Join(err, response.Body.Close())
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
