package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/version"
)

const (
	hostVariable  = "GPUWITNESS_HOST"
	podIPVariable = "GPUWITNESS_POD_IP"
	defaultPort   = "9479"
)

// findAgent returns the agent's base URL.
func (p program) findAgent(opts options) (string, error) {
	source, text := "--agent", opts.agent
	if text == "" {
		source, text = "$"+hostVariable, strings.TrimSpace(p.getenv(hostVariable))
	}
	const cure = "set " + hostVariable + " in the container's env, from fieldRef status.hostIP"
	if text == "" {
		return "", errors.New("no address for the agent; " + cure + ", or pass --agent")
	}
	if strings.Contains(text, "$") {
		return "", fmt.Errorf("%s is %q, with a variable that was not expanded; %s", source, text, cure)
	}
	agent, ok := parseAgent(text, opts.port)
	if !ok {
		return "", fmt.Errorf("%s is %q; want an address such as 10.0.0.7, [fd00::7]:9479 or http://10.0.0.7:9479", source, text)
	}
	return agent, nil
}

// parseAgent returns an address's base URL, using port if the address has none.
func parseAgent(text, port string) (string, bool) {
	text, _, _ = strings.Cut(text, ",") // status.hostIPs lists one address per family
	if address, err := netip.ParseAddr(text); err == nil {
		return (&url.URL{Scheme: "http", Host: net.JoinHostPort(address.String(), port)}).String(), true
	}
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	if err != nil || !isHTTP(u) || u.Hostname() == "" || strings.Trim(u.Path, "/") != "" || u.RawQuery != "" {
		return "", false
	}
	port = cmp.Or(u.Port(), port)
	_, err = strconv.ParseUint(port, 10, 16)
	return (&url.URL{Scheme: u.Scheme, Host: net.JoinHostPort(u.Hostname(), port)}).String(), err == nil
}

// ask sends query to the agent. Anything but a verdict is an error.
func ask(ctx context.Context, agent string, query model.Query) (model.Verdict, error) {
	client := &http.Client{
		Transport:     directTransport(),
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	response, err := get(ctx, client, agent+"/probe/"+string(query.Check)+"?"+encodeQuery(query))
	if err != nil {
		return model.Verdict{}, fmt.Errorf("no answer from the agent at %s (%w); "+
			"check that its pod runs on this node and that no NetworkPolicy blocks it", agent, err)
	}
	defer response.Body.Close()
	// The status and the header decide; a reason that is cut short still helps.
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxReason+1))
	reason := oneLine(strings.TrimSpace(string(body)))

	outcome := model.Outcome(response.Header.Get(verdictHeader))
	switch status := response.StatusCode; {
	case status == http.StatusServiceUnavailable && outcome == model.Fail,
		status == http.StatusOK && (outcome == model.OK || outcome == model.Unknown):
		return model.Verdict{Outcome: outcome, Reason: cmp.Or(reason, "the agent's verdict is "+string(outcome))}, nil
	case status == http.StatusBadRequest:
		return model.Verdict{}, fmt.Errorf("the agent at %s refused the question (%s); if it is older than this probe, upgrade it", agent, reason)
	default:
		return model.Verdict{}, fmt.Errorf("%s answered %s, which is no verdict; "+
			"check that this is the agent's address and port", agent, response.Status)
	}
}

// directTransport ignores HTTP_PROXY, which workloads set for their downloads.
func directTransport() *http.Transport {
	return &http.Transport{DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 1 << 20}
}

// get returns errors without the URL, which its callers word better.
func get(ctx context.Context, client *http.Client, target string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target, nil)
	if err != nil {
		return nil, err
	}
	// Applications let the kubelet's probes past their logins by this prefix.
	request.Header.Set("User-Agent", "kube-probe/1 gpuwitness-probe/"+version.Version)
	request.Header.Set("Accept", "*/*")
	response, err := client.Do(request)
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		return nil, urlErr.Err
	}
	return response, err
}

// encodeQuery is the reverse of parseQuery for a query about a pod. It leaves
// out what is not set, so that an older agent meets no parameter needlessly.
func encodeQuery(query model.Query) string {
	values := url.Values{}
	set := func(name, value string) {
		if value != "" {
			values.Set(name, value)
		}
	}
	set("uid", query.Who.UID)
	set("namespace", query.Who.Namespace)
	set("pod", query.Who.Pod)
	set("container", query.Who.Container)
	set("fail-on", string(query.FailOn))
	if query.Age.Known {
		set("age", strconv.FormatInt(int64(query.Age.Value/time.Second), 10))
	}
	return values.Encode()
}
