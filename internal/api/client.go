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
	"strconv"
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

// ParseSince reads a time as the filter since takes it: a duration before now such
// as 90m or 3d, or an RFC 3339 time.
func ParseSince(text string, now time.Time) (since time.Time, ok bool) {
	if ago, err := time.ParseDuration(strings.ToLower(text)); err == nil && ago >= 0 {
		return now.Add(-ago), true
	}
	if number, isDays := strings.CutSuffix(strings.ToLower(text), "d"); isDays {
		if days, err := strconv.ParseUint(number, 10, 16); err == nil {
			return now.AddDate(0, 0, -int(days)), true
		}
	}
	// A "+" that was typed into a URL arrives as a space.
	since, err := time.Parse(time.RFC3339, strings.ReplaceAll(strings.ToUpper(text), " ", "+"))
	return since, err == nil
}
