package cluster

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/gpuwitness/gpuwitness/internal/plain"
)

// forward makes one request of an agent through pods/portforward. It opens no
// local port, which any other user of this machine could call.
func (c *Client) forward(ctx context.Context, agent Agent, route *url.URL) ([]byte, error) {
	recorder := &statusRecorder{}
	dialer, err := c.dialer(agent, recorder)
	if err != nil {
		return nil, err
	}
	// Neither the dialers nor the streams take a context.
	var body []byte
	done := make(chan error, 1)
	go func() {
		conn, _, err := dialer.Dial(portforward.PortForwardProtocolV1Name)
		if recorder.isForbidden {
			err = ErrForbidden
		}
		if err == nil {
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { conn.Close() })()
			body, err = exchange(conn, agent.port, route)
		}
		done <- err
	}()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case err := <-done:
		return body, err
	}
}

// dialer tries WebSockets and then SPDY, as kubectl does.
func (c *Client) dialer(agent Agent, recorder *statusRecorder) (httpstream.Dialer, error) {
	target := c.get(Pods.resource, agent.Pod.Namespace).Name(agent.Pod.Name).SubResource("portforward").URL()
	tunnel, err := portforward.NewSPDYOverWebsocketDialerForStreaming(target, c.config)
	if err != nil {
		return nil, err
	}
	var upgrader spdy.Upgrader
	if recorder.next, upgrader, err = spdy.RoundTripperFor(c.config); err != nil {
		return nil, err
	}
	direct := spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: recorder}, http.MethodPost, target)
	return portforward.NewFallbackDialerForStreaming(tunnel, direct, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	}), nil
}

// A statusRecorder keeps the status code, which the dialer reports only as text.
type statusRecorder struct {
	next        http.RoundTripper
	isForbidden bool
}

func (w *statusRecorder) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := w.next.RoundTrip(request)
	w.isForbidden = err == nil && response.StatusCode == http.StatusForbidden
	return response, err
}

// exchange opens the pair of streams that stands for one TCP connection.
func exchange(conn httpstream.Connection, port int, route *url.URL) ([]byte, error) {
	open := func(streamType string) (httpstream.Stream, error) {
		headers := http.Header{}
		headers.Set(corev1.StreamType, streamType)
		headers.Set(corev1.PortHeader, strconv.Itoa(port))
		headers.Set(corev1.PortForwardRequestIDHeader, "0")
		return conn.CreateStream(headers)
	}
	errorStream, err := open(corev1.StreamTypeError)
	if err != nil {
		return nil, err
	}
	errorStream.Close() // only our half of it
	runtimeError := make(chan string, 1)
	go func() {
		text, _ := io.ReadAll(io.LimitReader(errorStream, 1<<10))
		if runtimeError <- string(text); len(text) > 0 {
			conn.Close()
		}
	}()
	data, err := open(corev1.StreamTypeData)
	if err != nil {
		return nil, err
	}
	response, err := roundTrip(data, route)
	if err != nil {
		return nil, explainForward(port, <-runtimeError, err)
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, largestAnswer))
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("it answers %s: %s", response.Status, plain.Cut(strings.TrimSpace(string(body)), 200))
	}
	return body, errors.Join(err, response.Body.Close())
}

func roundTrip(stream io.ReadWriter, route *url.URL) (*http.Response, error) {
	request := &http.Request{Method: http.MethodGet, URL: route, Host: "localhost", Close: true}
	if err := request.Write(stream); err != nil {
		return nil, err
	}
	return http.ReadResponse(bufio.NewReader(stream), request)
}

// explainForward prefers the container runtime's error, without its sandbox IDs.
func explainForward(port int, runtimeError string, err error) error {
	switch {
	case strings.Contains(strings.ToLower(runtimeError), "connection refused"):
		return fmt.Errorf("nothing listens on its port %d", port)
	case runtimeError != "":
		return errors.New(runtimeError)
	default:
		return err
	}
}
