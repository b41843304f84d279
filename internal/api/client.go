package api

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// DefaultPort is where an agent listens unless told otherwise.
const DefaultPort = "9479"

const (
	clientTimeout = 10 * time.Second
	largestAnswer = 64 << 20
)

// A Client asks one agent.
type Client struct {
	base *url.URL
}

// NewClient returns a Client for a URL, a host and port, a host, or a port.
func NewClient(address string) (*Client, error) {
	text := strings.TrimSpace(address)
	hasScheme := strings.Contains(text, "://")
	if !hasScheme {
		text = "http://" + text
	}
	base, err := url.Parse(text)
	if err != nil || base.Host == "" || base.Scheme != "http" && base.Scheme != "https" {
		return nil, fmt.Errorf("%q is not an address such as http://127.0.0.1:%s", address, DefaultPort)
	}
	if !hasScheme {
		base.Host = net.JoinHostPort(cmp.Or(base.Hostname(), "127.0.0.1"), cmp.Or(base.Port(), DefaultPort))
	}
	return &Client{base}, nil
}

// GPUs returns the agent's /gpus.
func (c *Client) GPUs(ctx context.Context) (GPUs, error) {
	return get[GPUs](ctx, c.base.JoinPath("gpus"))
}

// Incidents returns the agent's /incidents.
func (c *Client) Incidents(ctx context.Context, filters url.Values) (Incidents, error) {
	target := c.base.JoinPath("incidents")
	target.RawQuery = filters.Encode()
	return get[Incidents](ctx, target)
}

func get[Answer GPUs | Incidents](ctx context.Context, target *url.URL) (answer Answer, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return answer, err
	}
	// Never through a proxy: the agent would take its address for the caller's.
	client := http.Client{Timeout: clientTimeout, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Do(request)
	if err != nil {
		return answer, fmt.Errorf("no agent answers at %s (%w): run this on a GPU node, or name one with --agent", target.Host, errors.Unwrap(err))
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(io.LimitReader(response.Body, 300))
		return answer, fmt.Errorf("%s answers %s: %s", target.Host, response.Status, plain.Line(strings.TrimSpace(string(text))))
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, largestAnswer)).Decode(&answer); err != nil {
		return answer, fmt.Errorf("%s does not answer as a gpuwitness agent (%w): check --agent", target.Host, err)
	}
	return answer, nil
}
